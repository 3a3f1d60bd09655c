"""The unpacked copy of a table is an Arrow stream with no compression."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa

from ...sources.contract.unpacking import Written
from ...storage.unpacked import Content


def as_stream(blocks: Iterable[list[Any]]) -> Content:
    """Of the batches that make up each block. There must be some."""
    batches, written = chain.from_iterable(blocks), Written()
    first = next(batches)
    with pa.ipc.new_stream(written, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            yield written.take()
    yield written.take()
