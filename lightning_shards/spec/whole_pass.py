"""Gives a function each record of a split once, as columns, in an order that no topology has a say in."""

import heapq
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any
from weakref import WeakSet

from ..base.errors import BadValuesError
from ..base.generators import HookContext, borrowed_generators, enter_context, seed_generators, set_place
from ..contract import Chunk, ColumnMap, IndexedSource
from ..plan import PassPosition, Topology, key_of
from ..reading.stages.decode import Decode, to_columns
from ..reading.stages.runner import Skips, Stage, run_stages
from ..reading.stages.transform import PerRecord
from ..sources.mix import mixture_of
from .planned.opening import Opened, plan_data
from .spec import Spec

# Not the batch size, which changes with the number of ranks. A record with random access may be a whole file.
_MOST_RECORDS, _MOST_BYTES, _WITH_RANDOM_ACCESS = 512, 16 << 20, 32


def call_on_whole_pass(function: Callable[[Iterator[Any]], Any], spec: Spec) -> Any:
    """Of the hooks, only `keep` runs. The generators are seeded for the call, and are as before afterwards."""
    asked: tuple[Any, ...] = ()
    while True:
        enter_context(HookContext(has_ids=isinstance(spec.opened, IndexedSource)))
        with borrowed_generators(), closing(_Passes(partial(_batches, spec, asked))) as batches:
            seed_generators(key_of("whole pass", spec.seed))
            set_place("whole pass", spec.seed)
            try:
                return function(batches)
            except _BadColumn as bad:
                asked += bad.args


class _Passes(Iterator[Any]):
    """Each loop is a new pass. One that follows `next` goes on from there, as the caller of `next` expects."""

    def __init__(self, start: Callable[[], Generator[Any, None, None]]) -> None:
        self._start, self._open = start, WeakSet[Generator[Any, None, None]]()
        self._begun: Generator[Any, None, None] | None = None

    def __iter__(self) -> Generator[Any, None, None]:
        batches, self._begun = self._begun or self._start(), None
        self._open.add(batches)
        return batches

    def __next__(self) -> Any:
        batch = next(batches := self.__iter__())
        self._begun = batches
        return batch

    def close(self) -> None:
        for batches in list(self._open):
            batches.close()


class _BadColumn(BaseException):
    """A column has bad records, and the function has seen their other columns. It starts again, without them.

    It is no `Exception`, so that the function's own handlers let it pass.
    """


class _Watched(ColumnMap):
    def __init__(self, chunk: Chunk, skips: Skips) -> None:
        super().__init__(chunk.rows)
        self._chunk, self._skips = chunk, skips

    def __getitem__(self, name: Any) -> Any:
        return self._asked(ColumnMap.__getitem__, name)

    def get(self, name: Any, default: Any = None) -> Any:
        return self._asked(partial(ColumnMap.get, default=default), name)

    def _asked(self, ask: Callable[[ColumnMap, Any], Any], name: Any) -> Any:
        try:
            return ask(self, name)
        except BadValuesError as error:
            self._skips.bad(self._chunk, *min(error.causes.items()))
            raise _BadColumn((ask, name)) from None


@dataclass(frozen=True)
class _Ask(Stage):
    """Finds the bad records of these columns, or of the only one."""

    asked: tuple[Any, ...]
    """Each is a method of the columns, and the name that it was given."""

    timed_as = "decode"

    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        if isinstance(columns := chunk.rows.columns(), ColumnMap):
            for ask, name in self.asked:
                if name in columns:
                    ask(columns, name)
        return chunk


def _batches(spec: Spec, asked: tuple[Any, ...]) -> Generator[Any, None, None]:
    """A mixture's parts take turns by their sizes, so that any start of the pass is a fair sample."""
    mix, keep, skips = mixture_of(spec.opened), spec.hooks.keep, spec.skips()
    parts: dict[Any, Opened] = {name: one for name, one in mix.named.items() if one.records} if mix else {}
    parts = parts or {None: spec.opened}
    records = sum(getattr(part, "records", 0) for part in parts.values())
    stages = [Decode(to_columns), *([PerRecord(spec.hooks.split, keep, keeps_form=True)] if keep else []), _Ask(asked)]
    readers = [_chunks(spec, part, name, spec.options.buffer_bytes // len(parts) + 1) for name, part in parts.items()]
    try:
        for _, raw in heapq.merge(*readers, key=itemgetter(0)):
            chunk = run_stages(stages, raw, skips)
            skips.counts.check(spec.options.max_bad_share, records, finished=False)
            if len(chunk):
                columns = chunk.rows.columns()
                yield _Watched(chunk, skips) if isinstance(columns, ColumnMap) else columns
    finally:
        for reader in readers:
            reader.close()


def _chunks(spec: Spec, part: Opened, name: str | None, buffer: int) -> Generator[tuple[float, Chunk], None, None]:
    """Each with the share of the part that lies before its middle."""
    size = _MOST_RECORDS
    if isinstance(part, IndexedSource):
        part = part.without_weights()
        if part.index.random_access:
            size = _WITH_RANDOM_ACCESS
        elif part.sizes is not None:
            size = min(size, _MOST_BYTES * part.records // max(int(part.sizes.sum()), 1) + 1)
    options = replace(spec.options, shuffle=True, shuffle_buffer=buffer, drop_last=False, num_workers=0)
    data = plan_data(part, options, spec.hooks.split, key_of("whole pass", spec.seed, name))
    with closing(data.reader(PassPosition(0, Topology(1, 1, size)), 0)) as reader:
        for start in range(0, data.records, size) if data.records else count(0, size):
            some = min(size, data.records - start) if data.records else size
            for chunk in reader.read(some, start):
                yield (start + some / 2) / (data.records or 1), replace(chunk, part=name)
            if reader.ended:
                return
