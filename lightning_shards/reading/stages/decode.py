"""The first stage: from raw records to records."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...base.errors import cause_of
from ...contract import BulkError, Chunk, Records, Rows, concat, decode_rows
from ...contract.source import decodes_randomly, decoding_of
from .runner import Skips, Stage


def to_records(rows: Rows) -> Rows:
    return rows if type(rows) is Records else Records(rows.records())


def to_columns(rows: Rows) -> Rows:
    """Columns with a schema are left for `transform_batch` to ask for."""
    return rows.parsed()


def to_batch(rows: Rows) -> Rows:
    return rows.for_collate()


@dataclass(frozen=True)
class Decode(Stage):
    convert: Callable[[Rows], Rows]
    """To the form that the next stage wants, so that whatever cannot be converted fails here."""

    timed_as = "decode"

    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        assert chunk.source is not None
        source = chunk.source.source
        # A `bulk` function over a block of a file is taken to draw nothing that matters.
        is_by_record = chunk.source.index.random_access or decoding_of(source).bulk is None
        seed = skips.seed_record if is_by_record and decodes_randomly(source) else None
        try:
            if seed is None:
                return chunk.with_rows(self.convert(decode_rows(source, chunk.rows)))
        except BulkError:
            raise
        except Exception as error:
            together = cause_of(error)
        good, decoded = [], []
        for row in range(len(chunk)):
            if seed is not None:
                seed("decode", int(chunk.ids[row]))
            try:
                decoded.append(self.convert(decode_rows(source, chunk.rows.take(np.array([row])))))
                good.append(row)
            except Exception as error:
                skips.bad(chunk, row, error)
        if len(good) == len(chunk) and seed is None:
            warnings.warn(
                f"{chunk.source.label} failed on a step's records together, but not on each alone, which is "
                f"slower. {together}",
                stacklevel=1,
            )
        return chunk.take(np.array(good, np.int64), concat(decoded))
