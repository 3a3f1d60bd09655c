"""Records that are each a run of numbers, such as tokens, held in one array."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..plan import Ints, offsets_of
from .rows import Rows


class Ragged(Rows):
    """A record is a list of Python's numbers, or else an array. The values are never written to."""

    def __init__(self, values: NDArray[Any], lengths: Ints, are_lists: bool, starts: Ints | None = None) -> None:
        """Without `starts`, the records lie end to end and fill the values. Those of lists may have a narrow type."""
        self._values, self.lengths, self.are_lists, self._starts = values, lengths, are_lists, starts
        self._offsets = starts

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.flat(), self.lengths, self.are_lists)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def flat(self) -> NDArray[Any]:
        """All records end to end."""
        if self._starts is None:
            return self._values
        # Copying each record at once is several times quicker than an index for each number.
        spans = map(slice, self._starts.tolist(), (self._starts + self.lengths).tolist())
        return np.frombuffer(b"".join(map(self._values.data.__getitem__, spans)), self.dtype)

    def take(self, rows: Ints) -> "Ragged":
        return Ragged(self.take_lazily(rows).flat(), self.lengths[rows], self.are_lists)

    def take_lazily(self, rows: Ints) -> "Ragged":
        return Ragged(self._values, self.lengths[rows], self.are_lists, self.starts()[rows])

    def starts(self) -> Ints:
        if self._offsets is None:
            self._offsets = offsets_of(self.lengths)[:-1]
        return self._offsets

    def cut(self, skipped: Ints, lengths: Ints) -> "Ragged":
        """A piece of each record."""
        return Ragged(self._values, lengths, self.are_lists, self.starts() + skipped)

    def followed_by(self, last: int) -> "Ragged":
        """For integers. Each record gets one more."""
        dtype = np.promote_types(self.dtype, np.min_scalar_type(last)) if self.are_lists else np.int64
        values = np.insert(self.flat().astype(dtype, copy=False), self.lengths.cumsum(), last)
        return Ragged(values, self.lengths + 1, self.are_lists)

    def records(self) -> list[Any]:
        values, bounds = self.flat(), pairwise(offsets_of(self.lengths).tolist())
        if not self.are_lists:
            return [values[start:stop].copy() for start, stop in bounds]
        return [values[start:stop].tolist() for start, stop in bounds]

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(np.concatenate([part.flat() for part in parts]), lengths, parts[0].are_lists)

    def kind(self) -> object:
        return Ragged, self.dtype.kind == "f" if self.are_lists else self.dtype.str
