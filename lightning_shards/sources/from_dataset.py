"""Any map-style dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..base.errors import DataError, OptionError
from ..base.generators import hook_context
from ..contract import Index, Source, decoder
from ..storage import redact
from .glimpses import Glimpse, glimpsed, what_differs
from .looking import look_at


class FromDataset(Source):
    """Reads a map-style dataset or a list. A record is one item, and all indices are shuffled together.

    Every rank holds its own copy of the dataset. For one copy on each machine, use `Shared`. The copies must have the
    same items in the same order, also on a resume. A few items are compared, and a difference is an error. Random
    augmentation in `__getitem__` is no difference.

    The check fetches 32 items twice, and leaves the global generators and the dataset's attributes as they were. It can
    miss a difference in under a quarter of the items, and passes a dataset that gives fewer than 16 in a second. It
    compares numbers, text, arrays and images, also in lists and dicts, and a `Subset`'s indices. Of a path or URL, only
    the file's name counts. Arrays and floats may differ by rank or epoch if another field is the same.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or a function without arguments that builds such an object.
            The function runs once in each rank, and again in each worker process that is not forked.

    Example:
        >>> source = FromDataset([{"x": 1}, {"x": 2}, {"x": 3}])
        >>> list(ShardedDataModule(source, shuffle=False).loader("train"))
        [{'x': tensor([1, 2, 3])}]
    """

    _seen: Mapping[str, Glimpse] | None = None
    _fault: str | None = None

    def __init__(self, dataset: Callable[[], Any] | Any) -> None:
        self.dataset = dataset
        self._epoch: tuple[int, int] | None = None
        """The last that `set_epoch` was called with, and the process that did so."""
        _refuse_look_alikes(dataset)
        self._built = dataset if _is_dataset(dataset) else None
        if self._built is None and not callable(dataset):
            raise OptionError(
                f"FromDataset needs __len__ and __getitem__, which {type(dataset).__name__} lacks. "
                "For a stream, use FromIterable(make_stream), with a function that returns it."
            )

    def index(self, cache_dir: Path) -> Index:
        # Its items may follow the epoch that it was last told, so the first look holds.
        kept = self._seen if hasattr(self._built, "set_epoch") else None
        self._seen = self._fault = None
        length = len(items := self._items())
        layout = glimpsed(self, lambda: kept or look_at(items))
        self._seen = layout.seen
        return Index(counts=[length] if length else [], random_access=True, details=layout)

    def _fetch_all(self, numbers: Sequence[int]) -> list[Any]:
        items = self._in_this_epoch()
        fetch_many = getattr(items, "__getitems__", None)
        return list(fetch_many(list(numbers))) if fetch_many else [items[number] for number in numbers]

    @decoder(bulk=_fetch_all)
    def decode(self, raw: int) -> Any:
        return self._in_this_epoch()[raw]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": self._built if self._built is self.dataset else None}

    def __repr__(self) -> str:
        return f"FromDataset({getattr(self.dataset, '__name__', type(self.dataset).__name__)})"

    def _in_this_epoch(self) -> Any:
        items, epoch = self._items(), hook_context().epoch
        if hasattr(items, "set_epoch") and self._epoch != (os.getpid(), epoch):
            items.set_epoch(epoch)
            self._epoch = os.getpid(), epoch
        return items

    def _items(self) -> Any:
        if self._built is None:
            built = self.dataset()
            _refuse_look_alikes(built)
            if not _is_dataset(built):
                raise OptionError(f"{self!r} built a {type(built).__name__}, which lacks __len__ or __getitem__.")
            self._built = built
            self._fault = what_differs(self._seen, look_at(built)) if self._seen else None
        if self._fault:
            raise DataError(f"{self!r} built another dataset in a worker than in its rank: {self._fault}")
        return self._built


def dataset_of(source: FromDataset) -> Any:
    return source._items()  # noqa: SLF001 - this module's own


def _refuse_look_alikes(value: Any) -> None:
    """These have `__len__` and `__getitem__`, but their i-th item is no record."""
    if isinstance(value, str | os.PathLike):
        raise OptionError(
            f"FromDataset takes a dataset, and got the text {redact(os.fspath(value))!r:.100}. Give a path to the "
            "DataModule as it is. For one record of text, use a list: FromDataset([text])."
        )
    if hasattr(type(value), "iloc") and hasattr(type(value), "columns"):
        raise OptionError(
            'FromDataset cannot take a DataFrame, whose items are columns. Use FromDataset(frame.to_dict("records")), '
            "or save it with frame.to_parquet(path) and give the path."
        )
    if isinstance(value, Mapping) and value and isinstance(key := next(iter(value)), str) and 0 not in value:
        raise OptionError(
            f"FromDataset takes one dataset, and got a {type(value).__name__} with the keys {list(islice(value, 8))}. "
            f"If they are splits, choose one: FromDataset(dataset[{key!r}]). If they are columns, give a list of rows."
        )


def _is_dataset(value: Any) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")
