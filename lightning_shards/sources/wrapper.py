"""The base of a source that is made of one other."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..catalog.detect import as_source, check_data
from ..contract import (
    Data,
    Index,
    IndexedSource,
    RawBlock,
    Records,
    Source,
    Wrapped,
    as_rows,
    decode_rows,
    decoder,
    decodes_randomly,
)
from .mix import index_part


class Wrapper(Source):
    r"""The base class for a source that has the records of another, each changed in some way. Override `convert`.

    All that it does not change is that of the wrapped source: the order, the ids, the sides of a holdout, `locate`,
    `on_change`, and the speed of reading. So wrapping a source does not move a checkpoint's place in it.

    Args:
        source: The data to wrap: paths, or any source with a length but a `Mix`. For that, wrap the parts.

    Example:
        >>> class Halved(Wrapper):
        ...     def convert(self, columns):
        ...         return columns / 2
        >>> np.save("x.npy", np.arange(3, dtype=np.float32))
        >>> list(ShardedDataModule(Halved("x.npy"), shuffle=False).loader("train"))
        [tensor([0.0000, 0.5000, 1.0000])]
    """

    def __init__(self, source: Data) -> None:
        check_data(source, f"{type(self).__name__}'s source")
        self.source = source
        self._in_its_place: IndexedSource | None = None
        """For a copy that has only some of the files."""

    def convert(self, columns: Any) -> Any:
        """Changes many records in one call. It must draw no random numbers, and keep no state.

        Args:
            columns: The records, as `transform_batch` gets them.

        Returns:
            What `transform_batch` may return, with one row for each record.
        """
        return columns

    def index(self, cache_dir: Path) -> Index:
        kind = type(self)
        inner = self._in_its_place or index_part(as_source(self.source, cache_dir), cache_dir, kind.__name__)
        self._inner_source = inner.source
        keeps_raw = kind.read is Wrapper.read
        keeps_records = keeps_raw and kind.decode is Wrapper.decode and kind.convert is Wrapper.convert
        wrapped = Wrapped(inner, self._wrapping, keeps_raw, keeps_records, inner.weights)
        return replace(inner.index, releases_gil=inner.index.releases_gil and keeps_raw, details=wrapped)

    def read(self, index: Index, start: int, stop: int) -> Iterator[RawBlock]:
        inner: IndexedSource = index.details.inner
        return inner.read(start, stop)

    def _decode_all(self, raws: Sequence[Any]) -> Any:
        rows = decode_rows(self._inner_source, as_rows(raws))
        return rows if type(self).convert is Wrapper.convert else self.convert(rows.parsed().columns())

    @decoder(bulk=_decode_all, random=lambda self: decodes_randomly(self._inner_source))
    def decode(self, raw: Any) -> Any:
        return as_rows(self._decode_all(Records([raw])))[0]

    def locate(self, index: Index, block: int, row: int) -> str:
        inner: IndexedSource = index.details.inner
        return inner.source.locate(inner.index, block, row)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({repr(self.source) if isinstance(self.source, Source) else 'paths'})"

    def _made_of(self) -> Iterable[Data]:
        return [self.source]

    def _wrapping(self, other: IndexedSource) -> IndexedSource:
        alike = copy.copy(self)
        alike._in_its_place = other  # noqa: SLF001 - of this class
        return IndexedSource(alike, other.cache_dir)
