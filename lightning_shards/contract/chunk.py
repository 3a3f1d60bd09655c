"""Some records on their way from a reader to a batch."""

from dataclasses import dataclass, replace

import numpy as np

from ..plan import Ints
from .indexed import IndexedSource
from .rows import Rows, concat


@dataclass(slots=True)
class Chunk:
    """Never change one. It is not frozen only because each step makes several, and frozen ones are slow to make."""

    rows: Rows
    ids: Ints
    """Each record's position in its split, in file order."""
    plan_index: Ints
    """Each record's position in the plan, which is how a checkpoint names it."""
    part: str | None = None
    """The part of a mixture that the records are from."""
    source: IndexedSource | None = None
    """For naming a record in an error. It stays in the worker."""
    lengths: Ints | None = None
    """Of the samples, once they are measured for `batching`."""

    def __len__(self) -> int:
        return len(self.ids)

    def with_rows(self, rows: Rows) -> "Chunk":
        """The same records in another form."""
        return Chunk(rows, self.ids, self.plan_index, self.part, self.source, self.lengths)

    def take(self, rows: Ints, taken: Rows | None = None) -> "Chunk":
        """Some of the records. `taken` is their new form, if they have one."""
        lengths = None if self.lengths is None else self.lengths[rows]
        taken = self.rows.take(rows) if taken is None else taken
        return Chunk(taken, self.ids[rows], self.plan_index[rows], self.part, self.source, lengths)

    def slice(self, start: int, stop: int) -> "Chunk":
        lengths = None if self.lengths is None else self.lengths[start:stop]
        rows = self.rows.slice(start, stop)
        return Chunk(rows, self.ids[start:stop], self.plan_index[start:stop], self.part, self.source, lengths)

    def locate(self, row: int) -> str:
        assert self.source is not None
        return self.source.locate(int(self.ids[row]))

    def detached(self) -> "Chunk":
        """Fit to be sent to another process."""
        return replace(self, part=None, source=None)


def concat_chunks(chunks: list[Chunk]) -> Chunk:
    """The result has the first one's part and source."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    return Chunk(
        concat([chunk.rows for chunk in chunks]),
        np.concatenate([chunk.ids for chunk in chunks]),
        np.concatenate([chunk.plan_index for chunk in chunks]),
        first.part,
        first.source,
        None if first.lengths is None else np.concatenate([chunk.lengths for chunk in chunks]),
    )
