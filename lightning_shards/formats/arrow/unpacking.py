"""The unpacked copy of a table is an Arrow stream with no compression."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa

from ...sources.contract.unpacking import Written
from ...storage.unpacked import Content

# A batch of a block's size is read by pyarrow in one call, and a part of one by Python, a column at a time.
_BATCH_BYTES = 30 << 10
# A batch's header takes about a tenth of this.
_BYTES_PER_COLUMN = 512


def as_stream(blocks: Iterable[list[Any]]) -> Content:
    """Of the batches that make up each block. There must be some."""
    batches, written = chain.from_iterable(blocks), Written()
    first = next(batches)
    with pa.ipc.new_stream(written, first.schema) as writer:
        for batch in chain([first], batches):
            size = max(_BATCH_BYTES, _BYTES_PER_COLUMN * batch.num_columns)
            rows = max(batch.num_rows * size // max(batch.nbytes, 1), 1)
            for start in range(0, batch.num_rows, rows):
                writer.write_batch(batch.slice(start, rows))
            yield written.take()
    yield written.take()
