"""A table in which some rows did not parse. They fail only when a stage converts them, in the reader that owns them."""

from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import BadValuesError
from ...plan.hashing import Ints
from ...sources.contract.rows import Rows, concat


def with_causes(table: Rows, causes: NDArray[np.object_]) -> Rows:
    """`causes` has None for each good row, and says what is wrong with any other."""
    return TableWithBadRows(table, causes) if np.count_nonzero(causes) else table


class TableWithBadRows(Rows):
    """The table has a stand-in for each bad row, so that a window's blocks still join into one table."""

    def __init__(self, table: Rows, causes: NDArray[np.object_]) -> None:
        self.table, self.causes = table, causes

    def __len__(self) -> int:
        return len(self.causes)

    def take(self, rows: Ints) -> Rows:
        return with_causes(self.table.take(rows), self.causes[rows])

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        return cls(concat([part.table for part in parts]), np.concatenate([part.causes for part in parts]))

    def records(self) -> list[Any]:
        self._fail()

    def has_fields(self) -> bool:
        self._fail()

    def _fail(self) -> NoReturn:
        raise BadValuesError({row: ValueError(self.causes[row]) for row in np.flatnonzero(self.causes).tolist()})
