"""Windows of a source as a reader holds them, and a record of the bytes that it reads."""

import io
import tracemalloc

import numpy as np

from lightning_shards import ShardsError
from lightning_shards.contract.conversion import decode_rows, rows_of
from lightning_shards.contract.rows import concat
from lightning_shards.storage.stored import StoredFile
from tests.reading import indexed_of


def window_of(source):
    """Every second block whole and every third row of the others, with the number of each record in the window."""
    indexed = indexed_of(source)
    parts, ids = [], []
    for number, block in enumerate(indexed.read(0, len(indexed.counts))):
        rows = np.arange(0, len(block), 3 if number % 2 else 1)
        parts.append(rows_of(block, rows if number % 2 else None))
        ids += (indexed.offsets[number] + rows).tolist()
    return concat(parts), ids


def decoded_at(source, window, rows):
    return decode_rows(source, window.take(np.array(rows, np.int64)))


def records_at(source, window, rows):
    return decoded_at(source, window, rows).records()


def batch_at(source, window, rows):
    """The batch that a DataModule without hooks makes."""
    from lightning_shards.batching.collate import collate_rows

    return collate_rows(decoded_at(source, window, rows).for_collate())


def assert_collates_as_its_records(source, window, rows):
    """To the same batch, or with the same error."""
    from lightning_shards.batching.collate import collate
    from tests.batching.test_collate import spelled_out

    outcomes = []
    for make in lambda: batch_at(source, window, rows), lambda: collate(records_at(source, window, rows)):
        try:
            outcomes.append(spelled_out(make()))
        except ShardsError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def scattered(count):
    return [row * 7919 % count for row in range(64)]


def assert_same_batch(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_same_batch(ours[key], theirs[key])
    elif isinstance(theirs, list):
        assert ours == theirs
    else:
        assert (ours.dtype, ours.shape, ours.tolist()) == (theirs.dtype, theirs.shape, theirs.tolist())


def record_reads(monkeypatch):
    """A list that gets the offset and the size hint of each open, and the bytes then read."""
    opens = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            data = super().read(size)
            self.entry[2] += len(data)
            return data

    def counted_open(stored, offset=0, size=None):
        file = Counted(stored.name)
        file.seek(offset)
        file.entry = [offset, size, 0]
        opens.append(file.entry)
        return file

    monkeypatch.setattr(StoredFile, "open", counted_open)
    return opens


def peak_of_a_pass(source):
    """The most bytes that Python and NumPy hold while the source is indexed and read, and its number of records."""
    tracemalloc.start()
    try:
        indexed = indexed_of(source)
        records = sum(map(len, indexed.read(0, len(indexed.counts))))
        return tracemalloc.get_traced_memory()[1], records
    finally:
        tracemalloc.stop()
