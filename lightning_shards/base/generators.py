"""What users' code finds around it in this thread: the epoch, and the random generators that it draws on."""

import hashlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

# A worker thread sets `is_worker`: it runs beside training, so it must not seed or restore the generators.
THIS_THREAD = threading.local()


class HookContext(NamedTuple):
    epoch: int = 0
    has_ids: bool = True
    generators: tuple[tuple[Any, int], ...] = ()
    """Those that the user's objects hold, each with a key of its own. They are seeded along with the global ones."""
    gpu_share: float = 0.0
    """Of the pictures, which `Images` leaves for the GPU to decode."""


def enter_context(context: HookContext) -> None:
    THIS_THREAD.context = context


def hook_context() -> HookContext:
    return getattr(THIS_THREAD, "context", None) or HookContext()


def set_place(*place: Any) -> None:
    """Names what this thread's hooks are about to work on. `own_generator` is seeded from that, if it is asked for."""
    THIS_THREAD.place, THIS_THREAD.generator = place, None


def own_generator() -> np.random.Generator:
    if (generator := getattr(THIS_THREAD, "generator", None)) is None:
        place = getattr(THIS_THREAD, "place", None)
        seed = place and int.from_bytes(hashlib.blake2b(ascii(place).encode(), digest_size=16).digest(), "little")
        generator = THIS_THREAD.generator = np.random.Generator(np.random.PCG64(seed))
    return generator


def seed_generators(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key >> 1)
    for generator, own in hook_context().generators:
        _seed(generator, key ^ own)


def is_generator(value: Any) -> bool:
    kinds = (
        np.random.Generator,
        np.random.RandomState,
        random.Random,
        getattr(sys.modules.get("torch"), "Generator", ()),
    )
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    else:
        getattr(generator, "manual_seed", generator.seed)(key >> 32)


def save_generators() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    numpy_state = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        # `set_state` takes the 624 words one by one, which is several times faster from a list.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    own = [(generator, state_of(generator)) for generator, _ in hook_context().generators]
    return random.getstate(), numpy_state, torch and torch.get_rng_state(), own


def restore_generators(saved: tuple[Any, ...]) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    if saved[2] is not None:
        sys.modules["torch"].set_rng_state(saved[2])
    for generator, state in saved[3]:
        _set_state(generator, state)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    saved = save_generators()
    try:
        yield
    finally:
        restore_generators(saved)


def generators_alone() -> AbstractContextManager[object]:
    """Keeps `transform_on_device`, which runs in a thread, from drawing while the generators are seeded for a step."""
    return _lock_of(os.getpid())


@cache
def _lock_of(process: int) -> AbstractContextManager[object]:
    return threading.RLock()
