"""Items that are built once per node, and memory-mapped by every rank and worker."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO

from ..base.errors import DataError, OptionError
from ..base.torch_internals import default_store
from ..cache import ItemReader, ItemWriter, NodeStore, UnstorableError, current_job
from ..contract import Index, Source, decoder
from .factory_names import describe, name_of, next_name


class Shared(Source):
    """Keeps one copy of in-memory data on each machine, and not one in each rank. A record is one item of `factory()`.

    One process on each machine runs the factory and writes the items to a file in `cache_dir`, which all ranks and
    workers memory-map. The file is built anew in each run. It does not work on Windows.

    Items are stored one by one, so a generator never has to fit in memory. Each read gives a new copy, with tensors on
    the CPU. `cache_dir` needs room for all items, file locks and hard links, and a local disk is best. The last process
    to drop the source removes the file. What a killed run leaves is removed by the next `Shared` on that machine, or by
    one on any machine after a week.

    Construct the source on every rank, with the same function bound to the same values. Otherwise each rank runs the
    factory, and files that turn out identical are merged. That also happens if the source is indexed before a Trainer
    has started, unless the ranks are from torchrun or Lightning's own launcher, on Linux.

    Args:
        factory: A function without arguments that returns an iterable or a map-style dataset. Pass the function, not
            its result. Items may be made of arrays, tensors, strings, bytes, numbers, None, and plain dicts, lists and
            tuples. It must give the same items on every machine, which the ranks and a resume check. Only one rank runs
            it, so it must not make a collective call of `torch.distributed`.

    Example:
        >>> def load():
        ...     return [{"x": np.float32(number)} for number in range(3)]
        >>> list(ShardedDataModule(Shared(load), shuffle=False).loader("train"))
        [{'x': tensor([0., 1., 2.])}]
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.factory = factory

    @property
    def factory(self) -> Callable[[], Any]:
        """The function that builds the items. If you assign another, the items are built again when next needed."""
        return self._factory

    @factory.setter
    def factory(self, factory: Callable[[], Any]) -> None:
        if not callable(factory):
            raise OptionError(
                f"Shared needs a function that builds the items, not a {type(factory).__name__}, "
                "which every rank has already loaded. Pass Shared(load), not Shared(load())."
            )
        self._factory = factory
        self._label = name_of(factory)
        # Named now, because the ranks construct their sources in step but do not index them in step.
        self._description = describe(factory)
        self._name = next_name(self._description)
        self._path: Path | None = None
        self._store: NodeStore | None = None
        self._reader: ItemReader | None = None
        self._is_copy = False

    def index(self, cache_dir: Path) -> Index:
        if self._store is None or self._store.items.pid != os.getpid() or not self._store.items.path.exists():
            self._store = self._inherited() or self._find_or_build(cache_dir)
            self._path, self._reader, self._is_copy = self._store.items.path, None, False
        self._store.announce(self._name, current_job(default_store))
        count = self._items().count
        checksum = self._store.items.path.stem[:32]
        return Index(counts=[count] if count else [], fingerprint={"content": checksum}, random_access=True)

    @decoder(random=False)
    def decode(self, raw: int) -> Any:
        return self._items().read(raw)

    def locate(self, index: Index, block: int, row: int) -> str:
        return f"{self!r}, item {row}"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_store": None, "_reader": None}
        if get_spawning_popen() is None:
            state["_is_copy"] = True
        elif self._path is not None and not self._is_copy:
            # The parent holds the items, so a lambda or a large closure need not travel.
            state["_factory"] = _left_behind
        state["_keeps_name"] = get_spawning_popen() is not None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy's factory may be bound to other values by the time that it runs, or be loaded in a later run.
        if not vars(self).pop("_keeps_name"):
            self._name = next_name(self._description)

    def __repr__(self) -> str:
        return f"Shared({self._label})"

    def _items(self) -> ItemReader:
        if self._reader is None:
            if self._path is None:
                raise OptionError(f"{self!r} has no items yet. Call index() before decode().")
            try:
                self._reader = ItemReader.mapped(self._path)
            except FileNotFoundError:
                raise DataError(
                    f"{self._path}, which held {self!r}, is gone. Leave cache_dir alone in a run."
                ) from None
        return self._reader

    def _inherited(self) -> NodeStore | None:
        if self._path is not None and not self._is_copy:
            with suppress(FileNotFoundError):
                return NodeStore(self._path)
        return None

    def _find_or_build(self, cache_dir: Path) -> NodeStore:
        if sys.platform == "win32":
            raise OptionError(
                f"{self!r} does not work on Windows, since it needs POSIX file locks. "
                "Use FromDataset(factory()), which holds a copy in each process, or run under WSL."
            )
        try:
            return NodeStore.find_or_build(cache_dir, self._name, current_job(default_store), self._write)
        except OSError as error:
            raise DataError(
                f"{self!r} cannot store its items in {cache_dir}: {error}. Set cache_dir to a folder that can be "
                "written, has room for all items, and supports locks and hard links, best on a local disk."
            ) from error

    def _write(self, file: BinaryIO) -> str:
        writer = ItemWriter(file.write)
        for number, item in enumerate(self._produce()):
            try:
                writer.add(item)
            except UnstorableError as error:
                raise DataError(
                    f"{self!r} cannot store item {number}{error.place}, {error}. Convert it in the factory to arrays, "
                    "tensors, strings, bytes, numbers, None, or plain dicts, lists and tuples, and back in transform."
                ) from None
        checksum = writer.finish()
        file.flush()
        return checksum

    def _produce(self) -> Iterator[Any]:
        try:
            made = self._factory()
            kind = type(made)
            # Iterating over these gives keys, column names or letters, which would be stored without complaint.
            misleads = isinstance(made, Mapping | str | bytes) or hasattr(kind, "columns")
            if not misleads and hasattr(kind, "__iter__"):
                yield from made
            elif not misleads and hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
                yield from (made[number] for number in range(len(made)))
            else:
                raise OptionError(
                    f"{self!r} returned a {kind.__name__}. Return a list, a generator or a map-style dataset, "
                    "with one item for each record."
                )
        except OSError as error:
            # Or it would pass for a fault of the cache folder.
            raise DataError(f"{self!r} failed in its factory: {error}") from error


def _left_behind() -> Any:
    raise DataError("The items that the parent process built for Shared are gone. Leave cache_dir alone in a run.")
