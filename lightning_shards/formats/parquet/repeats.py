"""Finds a row whose lists repeat a dictionary's strings past the limit, before they are copied. Needs pyarrow.

A file stores such a string once, and pyarrow copies it for each use, so a few hundred bytes can ask for terabytes.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..arrow.sizes import OversizeError, first_expanded_row_above, leaves_of

_STEP_VALUES, _STEP_BYTES = 256 << 10, 256 << 10


def may_exceed(chunk: Any, limit: int) -> bool:
    """By the footer's figures for one column of a row group. No string is longer than all of them together."""
    has_dictionary = not {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}.isdisjoint(chunk.encodings)
    most = chunk.total_uncompressed_size * chunk.num_values
    return chunk.physical_type == "BYTE_ARRAY" and has_dictionary and most > limit


def rows_in_a_step(chunk: Any, rows: int) -> int:
    steps = max(chunk.num_values / _STEP_VALUES, chunk.total_uncompressed_size / _STEP_BYTES, 1)
    return max(int(rows / steps), 1)


class RepeatCheck:
    """Goes through one column of a row group, ahead of its reader, and only as far as a row could be too large."""

    def __init__(self, batches: Iterator[Any], first_row: int, values: int, limit: int) -> None:
        """`batches` hold only this column, as indices and a dictionary. It has `values` in all."""
        self._batches: Iterator[Any] | None = batches
        self._first_row, self._values, self._limit = first_row, values, limit
        self._checked = self._entries = 0

    def check(self, rows: int) -> None:
        """Raises `OversizeError` if one of the group's first `rows` is too large."""
        while self._batches is not None and self._checked < rows:
            try:
                batch = next(self._batches, None)
            except MemoryError:
                raise
            except (pa.ArrowException, OSError):
                # pyarrow makes no dictionary of some encodings. If the cause is damage, the reader will name it.
                batch = None
            if batch is None or not self._check(batch):
                self._batches = None

    def _check(self, batch: Any) -> bool:
        """Returns whether later rows need a look."""
        if (row := first_expanded_row_above(batch, self._limit)) is not None:
            raise OversizeError(self._first_row + self._checked + row)
        self._checked += batch.num_rows
        (strings,) = leaves_of(batch.columns)
        if not pa.types.is_dictionary(strings.type):
            return False
        # A dictionary grows once the writer has given it up. From there on, each use of a string is in the file.
        has_grown, self._entries = 0 < self._entries < len(strings.dictionary), len(strings.dictionary)
        longest = pc.max(pc.binary_length(strings.dictionary)).as_py()
        return not has_grown and (longest is None or longest * self._values > self._limit)
