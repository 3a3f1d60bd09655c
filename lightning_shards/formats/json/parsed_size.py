"""Tells from JSON text about how much memory its value would take, without parsing it."""

import numpy as np

from .lexer import Lexer

# What Python takes for a dict, a list, a further item and half a string, in bytes.
_PARSED_BYTES = np.zeros(256, np.int64)
_PARSED_BYTES[list(b'{[,"')] = 64, 56, 16, 20
_CHUNK = 1 << 18

MOST_GROWTH = int(_PARSED_BYTES.max()) + 1
"""No byte of text counts for more."""


def parses_to_more_than(text: bytes, limit: int) -> bool:
    if len(text) * MOST_GROWTH <= limit:
        return False
    lexer, size = Lexer(), len(text)
    for at in range(0, len(text), _CHUNK):
        _, _, marks, in_string, _ = lexer.feed(text[at : at + _CHUNK])
        size += int(_PARSED_BYTES[marks[~in_string | (marks == ord('"'))]].sum())
        if size > limit:
            return True
    return False
