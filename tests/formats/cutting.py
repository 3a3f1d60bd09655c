"""For the tests of text formats: tiny chunks and blocks, and errors as the stream words them."""

from contextlib import contextmanager

import pytest
from hypothesis import strategies as st

from lightning_shards.formats.json import cursor
from lightning_shards.formats.text import blanks, lines, paragraphs
from tests.reading import indexed_of

CUTS = st.tuples(st.integers(1, 20), st.integers(1, 20))


@contextmanager
def cut_small(source, chunk, block):
    with pytest.MonkeyPatch.context() as patch:
        for module in (lines, blanks, paragraphs, cursor):
            patch.setattr(module, "_CHUNK", chunk)
        patch.setattr(source, "_block_bytes", lambda self, file: block)
        yield


def first_fault(data):
    """The place and the cause of the first record that cannot be decoded."""
    indexed = indexed_of(data)
    raws = [raw for block in indexed.read(0, len(indexed.counts)) for raw in block]
    for record, raw in enumerate(raws):
        try:
            indexed.source.decode(raw)
        except ValueError as error:
            return f"{indexed.locate(record)}: {error}"
    pytest.fail("Every record can be decoded.")
