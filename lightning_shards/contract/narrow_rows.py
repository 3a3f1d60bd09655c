"""Rows of integers, held in the file's own narrow type and widened to int64 only on the way out."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..plan import Ints
from .rows import Rows


class NarrowRows(Rows):
    def __init__(self, array: NDArray[Any]) -> None:
        """It is never written to, so rows may share memory."""
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Ints) -> Rows:
        # `take` would first copy all of an array whose rows overlap.
        return NarrowRows(self.array[rows])

    def slice(self, start: int, stop: int) -> Rows:
        """A view, since no conversion shares its memory."""
        return NarrowRows(self.array[start:stop])

    def records(self) -> list[Any]:
        return [row.astype(np.int64) for row in self.array]

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        return NarrowRows(np.concatenate([part.array for part in parts]))

    def kind(self) -> object:
        # NumPy would join uint64 and a signed type as floats.
        return NarrowRows, self.array.shape[1], self.array.dtype == np.uint64

    def column(self) -> Any:
        return self.array.astype(np.int64, order="C")

    def for_collate(self) -> Rows:
        return self

    def stacked(self) -> Any:
        return self.column()
