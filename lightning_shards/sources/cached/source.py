"""The source."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...base.errors import OptionError
from ...contract import Data, Index, IndexedSource, Records, Source, as_rows, concat, decoder
from ..factory_names import name_of
from ..wrapper import Wrapper
from .results import Results


class Cached(Wrapper):
    r"""Has `function(record)` in place of each record. That is computed once, and kept in `cache_dir` for later runs.

    All ranks and their spare cores share the work before the first step, and a build that was stopped goes on. Ids
    and holdouts are those of the source. Each start calls the function on about 64 records. It builds anew if their
    results have changed, or the data, `version`, the function's name or the vocabulary of a tokenizer that it uses. A
    function whose results are random is an error.

    Args:
        source: Paths, or any source with a length but a `Mix`. For that, wrap the parts.
        function: It takes one record, and returns arrays, tensors, strings, bytes, numbers, None, or plain dicts, lists
            and tuples of those. It may raise `BadRecord`, and is then called again whenever that record is read.
        version: A number or text. Change it after a change that the sample may miss, such as one to rare records, or to
            files that the function opens. Data in no file is read whole at each start, unless this is set.

    Example:
        >>> _ = Path("words.txt").write_text("ab\ncd\n")
        >>> def tokenize(text):
        ...     return list(text.encode())
        >>> data = ShardedDataModule(Cached("words.txt", tokenize), batching=Packing(4), cache_dir="cache")
        >>> [sorted(batch["input_ids"][0].tolist()) for batch in data.loader("train")]
        [[97, 98, 99, 100]]
    """

    def __init__(self, source: Data, function: Callable[[Any], Any], *, version: int | str | None = None) -> None:
        super().__init__(source)
        if not callable(function):
            raise OptionError(f"Cached takes a function of one record, and not {function!r:.100}.")
        if not isinstance(version, int | float | str | None):
            raise OptionError(f"Cached takes a number or text as version, and not {version!r:.100}.")
        self.function, self.version = function, version

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        inner = index.details.inner
        if not (self._in_its_place and _have_same_records(inner, self._results.data)):
            self._results: Results = Results(inner, self.function, self.version, repr(self))
        details = replace(index.details, stored=self._results)
        return replace(index, details=details, concurrency=1)

    def read(self, index: Index, start: int, stop: int) -> Iterator[Any]:
        results: Results = index.details.stored
        spans = pairwise(map(int, index.details.inner.offsets[start : stop + 1]))
        return (list(range(*span)) for span in spans) if results.go_by_id else results.read(spans)

    def _decode_all(self, raws: Sequence[Any]) -> Any:
        if self._results.go_by_id:
            ids = (getattr(raw, "number", raw) for raw in raws)
            raws = concat(list(self._results.read((number, number + 1) for number in ids)))
        return raws if type(self).convert is Wrapper.convert else self.convert(as_rows(raws).columns())

    @decoder(bulk=_decode_all, random=False)
    def decode(self, raw: Any) -> Any:
        return as_rows(self._decode_all(Records([raw])))[0]

    def _to_open(self, cache_dir: Path) -> Source:
        """A copy, since `decode` goes by the last index, and an earlier loader may have other files."""
        return copy.copy(self)

    def __repr__(self) -> str:
        name = name_of(self.function)
        return f"{type(self).__name__}({repr(self.source) if isinstance(self.source, Source) else 'paths'}, {name})"


def _have_same_records(one: IndexedSource, other: IndexedSource) -> bool:
    """Of two forms of some data, such as an unpacked copy, or some of its files."""
    return one.records == other.records and list(one.layout.names()) == list(other.layout.names())
