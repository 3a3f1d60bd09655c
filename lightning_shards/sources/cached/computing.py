"""Calls the function on records that are asked for by their ids."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ...base.errors import BadRecord, DataError, ShardsError, cause_of
from ...cache import ItemWriter, UnstorableError
from ...contract import IndexedSource, Records, Rows, decode_rows
from .groups import Failure, as_item

_MOST_AT_ONCE, _MOST_FILES_AT_ONCE = 1024, 32


class Computing:
    """It keeps its place in the data, so that going on in a file that cannot seek costs nothing."""

    def __init__(self, data: IndexedSource, function: Callable[[Any], Any], label: str) -> None:
        self._data, self._function, self._label = data, function, label
        self._blocks: Iterator[tuple[int, Rows]] = iter(())
        self._block = self._stop = -1
        self._raws: Rows = Records([])

    def groups(self, first: int, stop: int, most: int = _MOST_AT_ONCE) -> Iterator[tuple[int, list[Any]]]:
        """Each with its first id, and within one block."""
        while first < stop:
            records = self._records(self._next_raws(first, min(stop, first + most), stop))
            yield first, [self._result(number, record) for number, record in enumerate(records, first)]
            first += len(records)

    def result(self, number: int) -> Any:
        return next(self.groups(number, number + 1))[1][0]

    def write(self, writer: ItemWriter, first: int, results: list[Any]) -> None:
        try:
            writer.add(as_item(results))
        except UnstorableError:
            for number, result in enumerate(results, first):
                try:
                    ItemWriter(len).add(None if type(result) is Failure else result)
                except UnstorableError as error:
                    raise DataError(
                        f"{self._data.locate(number)}: {self._label} cannot store result{error.place}, {error}. Return "
                        "arrays, tensors, strings, bytes, numbers, None, or plain dicts, lists and tuples of those."
                    ) from None
            raise

    def close(self) -> None:
        getattr(self._blocks, "close", tuple)()
        self._block = self._stop = -1

    def _next_raws(self, first: int, stop: int, will_stop: int) -> Rows:
        data = self._data
        if data.index.random_access:
            return Records(data.layout.raw_records(range(first, min(stop, first + _MOST_FILES_AT_ONCE))))
        block, last = data.blocks_of(np.array([first, will_stop - 1])).tolist()
        if not (self._block <= block < self._stop and data.joined[self._block + 2 : block + 1].all()):
            self.close()
            self._block, self._stop = block - 1, data.unit_end(last)
            self._blocks = data.raw_rows(block, self._stop)
        while self._block < block:
            self._block, self._raws = self._block + 1, next(self._blocks)[1]
        start = int(data.offsets[block])
        return self._raws.slice(first - start, min(stop - start, len(self._raws)))

    def _records(self, raws: Rows) -> list[Any]:
        try:
            return decode_rows(self._data.source, raws).records()
        except Exception as error:
            if isinstance(error, MemoryError) or (isinstance(error, ShardsError) and not isinstance(error, BadRecord)):
                raise
            if len(raws) == 1:
                return [Failure(cause_of(error))]
        return [self._records(raws.slice(row, row + 1))[0] for row in range(len(raws))]

    def _result(self, number: int, record: Any) -> Any:
        if type(record) is Failure:
            return record
        try:
            result = self._function(record)
        except BadRecord as error:
            return Failure(cause_of(error))
        except Exception as error:
            error.add_note(f"Raised by the function of {self._label} on {self._data.locate(number)}.")
            raise
        # Such as what a tokenizer returns.
        return dict(result) if type(result) not in (dict, list) and isinstance(result, Mapping) else result
