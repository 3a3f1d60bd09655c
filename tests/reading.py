"""Reads a source straight through its contract, with no plan and no torch."""

from itertools import chain

import numpy as np

from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.catalog.detect import as_source
from lightning_shards.contract.conversion import decode_rows, rows_of
from lightning_shards.contract.indexed import IndexedSource
from lightning_shards.reading.blocks import BlockReader


def indexed_of(data):
    return IndexedSource(as_source(data), default_cache_dir())


def decoded(indexed, block):
    return decode_rows(indexed.source, rows_of(block)).records()


def read_all(data):
    """All records. Each block is also read alone, as it is when the plan cuts the file there."""
    indexed = indexed_of(data)
    count = len(indexed.counts)
    together = [decoded(indexed, block) for block in BlockReader(indexed).read(list(range(count)))]
    for number in np.unique(np.linspace(0, count - 1, min(count, 40), dtype=int)).tolist():
        (alone,) = indexed.read(number, number + 1)
        assert repr(decoded(indexed, alone)) == repr(together[number])
    return list(chain.from_iterable(together))
