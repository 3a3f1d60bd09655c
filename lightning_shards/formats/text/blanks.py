"""Deals with blank lines in bulk, so that a file of little else is read as fast as any other."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...contract import Block
from ...plan import Ints

WHITESPACE = b" \t\n\r\v\f"
_CHUNK = 1 << 16
_GAPS = {newline: re.compile(rb"%s\s*%s" % (newline, newline)) for newline in (b"\n", b"\r")}


def is_mostly_blank(data: bytes) -> bool:
    """Judged by a sample, so it may only choose between two ways to the same result."""
    sample = data[:: len(data) // 61 + 1]
    return len(sample.translate(None, WHITESPACE)) * 8 < len(sample)


def count_lines(data: bytes, newline: bytes) -> int:
    # bytes.count is several times slower where nearly every byte matches.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(newline)))


def count_filled_lines(data: bytes, newline: bytes) -> int:
    return 0 if data.isspace() else len(data.translate(None, WHITESPACE.replace(newline, b"")).split())


def are_filled(data: bytes, starts: Ints, blank: bytes) -> NDArray[np.bool_]:
    """For the piece between each two of the `starts`, whether it has a byte that is not `blank`."""
    table = _filled_bytes(blank)
    filled: NDArray[np.bool_] = np.frombuffer(table, bool)[np.frombuffer(data, np.uint8)[starts[:-1]]]
    unsure = np.flatnonzero(~filled)
    if len(unsure) * 256 > len(data):
        return np.logical_or.reduceat(np.frombuffer(data.translate(table), bool)[: starts[-1]], starts[:-1])
    for row in unsure.tolist():
        filled[row] = bool(data[starts[row] : starts[row + 1]].lstrip(blank))
    return filled


def split_at_gaps(data: bytes, newline: bytes) -> list[bytes]:
    """Cuts whole lines into runs that are all blank, and runs in which none is. Some are empty."""
    gaps = _GAPS[newline].finditer(b"".join([newline, data, newline]))
    cuts = [cut for gap in gaps for cut in (gap.start(), gap.end() - 1)]
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def without_long_gaps(stream: BinaryIO, block: Block, newline: bytes) -> Iterator[tuple[int, bytes]]:
    """Reads a block, and gives the parts between its long runs of blank lines, each with its first line."""
    held: list[bytes] = []
    first = line = block.line
    left, filled = block.size, False
    while left and (data := stream.read(min(left, _CHUNK))):
        left, count = left - len(data), count_lines(data, newline)
        line += count
        if not data.isspace():
            filled = True
        elif count > 1:
            if filled:
                yield first, b"".join([*held, data[: data.find(newline) + 1]])
            held, first, filled, data = [], line, False, data[data.rfind(newline) + 1 :]
        held.append(data)
    yield first, b"".join(held)


@cache
def _filled_bytes(blank: bytes) -> bytes:
    return bytes(byte not in blank for byte in range(256))
