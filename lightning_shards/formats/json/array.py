"""Finds where the elements of one JSON array begin and end, without parsing them.

`Cursor` can do so too, but cuts the text at other places, and stored checkpoints depend on the blocks made here.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from ...errors import DataError
from ...plan.hashing import Ints
from .lexer import Lexer

_CHUNK = 1 << 20


class NotOneArray(Exception):
    """The text does not start with an array, or has one on each of several lines."""


class Elements(NamedTuple):
    starts: Ints
    """Where each element starts, just past its comma. The last is not finished yet, or is past the array."""
    lines: Ints
    reached: int
    """How far the unfinished element is known to reach."""
    checksum: int


class _Ends(NamedTuple):
    ends: Ints
    """The commas between elements, and then the bracket that closes the array, if it is here."""
    closed: bool
    breaks_in_strings: Ints


def _find_ends(lexer: Lexer, data: bytes) -> _Ends:
    """For a lexer that began just inside the array."""
    _, places, marks, in_string, depths = lexer.feed(data)
    if not len(places):
        return _Ends(places, False, places)
    is_end = (marks == ord(",")) & (depths == 1) & ~in_string
    closed = bool(depths.min() < 1)
    stop = int(np.argmax(depths < 1)) + 1 if closed else len(places)
    is_end[stop - 1] |= closed
    is_break = in_string & (marks <= ord("\r"))
    return _Ends(places[:stop][is_end[:stop]], closed, places[:stop][is_break[:stop]])


def split_elements(data: bytes) -> list[bytes]:
    """The elements of a block, in which each is followed by its comma or by the closing bracket."""
    return [data[begin + 1 : end] for begin, end in pairwise([-1, *_find_ends(Lexer(1), data).ends.tolist()])]


def find_elements(stream: BinaryIO, name: str, newline: bytes) -> Iterator[Elements]:
    """Goes through the text in bounded memory. It yields at least once, or raises."""
    data, offset, line = _skip_space(stream, b"", 0, 1, newline)
    if not data.startswith(b"["):
        raise NotOneArray
    first_line = line
    data, offset, line = _skip_space(stream, data[1:], offset + 1, line, newline)
    lexer, checksum, empty = Lexer(1), 0, data.startswith(b"]")
    starts, lines = np.array([offset]), np.array([line])
    while data:
        checksum = isal_zlib.crc32(data, checksum)
        ends, closed, breaks = _find_ends(lexer, data)
        if len(breaks):
            # Past this point strings and structure have changed places, so no later boundary can be trusted.
            line += data.count(newline, 0, breaks[0])
            raise DataError(f"{name}, line {line}: not valid JSON: a string is not closed on its line. Close it.")
        newlines = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(newline))
        starts = np.append(starts[-1], ends + offset + 1)
        lines = np.append(lines[-1], np.searchsorted(newlines, ends) + line)
        if closed:
            line = int(lines[-1])
            if data[ends[-1]] != ord("]"):
                raise DataError(f"{name}, line {line}: not valid JSON: a '}}' closes no object. Mend the brackets.")
            more, _, next_line = _skip_space(stream, data[ends[-1] + 1 :], 0, line, newline)
            if more and first_line == line < next_line:
                raise NotOneArray
            if more:
                raise DataError(
                    f"{name}, line {next_line}: more follows the end of the JSON array. A file must hold one "
                    "array, or one record to a line."
                )
            yield Elements(starts[empty:], lines[empty:], int(starts[-1]), checksum)
            return
        offset, line = offset + len(data), line + len(newlines)
        yield Elements(starts, lines, offset, checksum)
        data = stream.read(_CHUNK)
    raise DataError(
        f"{name}, line {lines[-1]}: the JSON array is never closed. The file is cut short, or the element that "
        "follows here lacks a bracket or a quote."
    )


def _skip_space(stream: BinaryIO, data: bytes, offset: int, line: int, newline: bytes) -> tuple[bytes, int, int]:
    """The data from its next visible character on, reading more if need be, with that one's offset and line."""
    while data or (data := stream.read(_CHUNK)):
        rest = data.lstrip()
        skipped = len(data) - len(rest)
        data, offset, line = rest, offset + skipped, line + data.count(newline, 0, skipped)
        if data:
            break
    return data, offset, line
