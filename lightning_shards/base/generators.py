"""The global random generators of `random`, NumPy and torch, which users' code draws on."""

import hashlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# A worker thread sets `is_worker`: it runs beside training, so it must not seed or restore the generators.
THIS_THREAD = threading.local()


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


def save_generators() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    numpy_state = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        # `set_state` takes the 624 words one by one, which is several times faster from a list.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    return random.getstate(), numpy_state, torch and torch.get_rng_state()


def restore_generators(saved: tuple[Any, ...]) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    if saved[2] is not None:
        sys.modules["torch"].set_rng_state(saved[2])


@contextmanager
def borrowed_generators() -> Iterator[None]:
    saved = save_generators()
    try:
        yield
    finally:
        restore_generators(saved)
