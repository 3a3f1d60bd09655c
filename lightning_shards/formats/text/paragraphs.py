"""Finds where paragraphs begin and end, in memory that does not grow with their length."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from ...plan import Ints
from .blanks import WHITESPACE, are_filled, count_lines
from .lines import line_starts

# Each line of a chunk takes about 80 bytes here, and a line may be one byte.
_CHUNK = 1 << 18


class Paragraphs(NamedTuple):
    """The pieces that end in one chunk. A piece is a paragraph with the blank line after it, or only blank lines."""

    starts: Ints
    """Where each starts, and then where the next does."""
    lines: Ints
    counts: Ints
    """1 for a paragraph, else 0."""
    reached: int
    """How far that next piece is known to reach."""
    checksum: int


def find_paragraphs(stream: BinaryIO, offset: int, newline: bytes) -> Iterator[Paragraphs]:
    """`stream` is at `offset`, in line 1. It yields at least once."""
    starts, lines = np.array([offset]), np.array([1])
    line, checksum, final = 1, 0, False
    # Of the unfinished piece, it only matters whether it has a whole line, and whether the line after has text.
    stand_in = b""
    while not final:
        fresh = stream.read(_CHUNK)
        checksum, final = isal_zlib.crc32(fresh, checksum), not fresh
        data = stand_in + fresh
        if data.isspace():
            last = data.rfind(newline) + 1
            ends, rows = np.array([last]), np.array([count_lines(data, newline)])
            ends, rows, counts = ends[ends > 0], rows[ends > 0], np.zeros(int(last > 0), np.int64)
        else:
            bounds = line_starts(data, newline, final)
            last, filled = int(bounds[-1]), are_filled(data, bounds, WHITESPACE)
            is_last = ~filled
            is_last[-1:] |= final
            rows = np.flatnonzero(is_last) + 1
            ends, counts = bounds[rows], (filled | np.append(False, filled)[:-1])[is_last].astype(np.int64)
        starts = np.append(starts[-1], ends + offset - len(stand_in))
        lines = np.append(lines[-1], rows + line - stand_in.count(newline))
        offset, line = offset + len(fresh), line + count_lines(fresh, newline)
        yield Paragraphs(starts, lines, counts, offset, checksum)
        has_line = last > (ends[-1] if len(ends) else 0)
        stand_in = (b"x" + newline) * bool(has_line) + b"x" * bool(data[last:].strip())
