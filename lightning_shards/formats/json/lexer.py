"""Follows the strings and the nesting of JSON text, a chunk at a time, without parsing it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...plan import Ints

_IS_MARK = bytes(byte in b'"[]{},\r\n' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

# What Python takes for a dict, a list, a further item and half a string, in bytes.
_PARSED_BYTES = np.zeros(256, np.int64)
_PARSED_BYTES[list(b'{[,"')] = 64, 56, 16, 20
_MEASURED_AT_ONCE = 1 << 18

MOST_GROWTH = int(_PARSED_BYTES.max()) + 1
"""No byte of text counts for more."""


class Marks(NamedTuple):
    """The quotes, brackets, commas and line breaks of a chunk."""

    masked: bytes
    """The chunk, with other characters in place of escaped quotes and backslashes."""
    places: Ints
    marks: NDArray[np.uint8]
    in_string: NDArray[np.bool_]
    depths: Ints
    """How many brackets are open just after each."""


class Lexer:
    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, data: bytes) -> Marks:
        if self._escaped and data[:1] in (b"\\", b'"'):
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = data.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(data.translate(_IS_MARK), bool))
        marks = np.frombuffer(data, np.uint8)[places]
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        depths = np.cumsum(_DEPTH_STEP.take(marks) * ~in_string, dtype=np.int64) + self._depth
        if len(places):
            self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        return Marks(data, places, marks, in_string, depths)


def is_closer(marks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.logical_or(marks == ord("]"), marks == ord("}"))


def split_elements(data: bytes) -> list[bytes]:
    """The elements of a block, in which each is followed by its comma or by the closing bracket."""
    _, places, marks, in_string, depths = Lexer().feed(data)
    ends = places[((marks == ord(",")) & (depths == 0) & ~in_string) | (depths < 0)]
    return [data[start + 1 : end] for start, end in pairwise([-1, *ends.tolist()])]


def split_documents(data: bytes) -> list[bytes]:
    """The outermost objects and arrays of a block, each with the space before it."""
    _, places, marks, in_string, depths = Lexer().feed(data)
    ends = places[is_closer(marks) & ~in_string & (depths == 0)] + 1
    return [data[start:end] for start, end in pairwise([0, *ends.tolist()])]


def parses_to_more_than(text: bytes, limit: int) -> bool:
    """Whether the text's value would take more than about so many bytes of memory."""
    if len(text) * MOST_GROWTH <= limit:
        return False
    lexer, size = Lexer(), len(text)
    for at in range(0, len(text), _MEASURED_AT_ONCE):
        _, _, marks, in_string, _ = lexer.feed(text[at : at + _MEASURED_AT_ONCE])
        size += int(_PARSED_BYTES[marks[~in_string | (marks == ord('"'))]].sum())
        if size > limit:
            return True
    return False
