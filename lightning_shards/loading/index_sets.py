"""Sets of plan indexes as short text. They are dense, so a bit for each index is far smaller than a list."""

import base64
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def as_text(indexes: Iterable[Any]) -> str:
    """Base85 of zlib. Of the words of 64 indexes that have any: their gaps as int64, byte by byte, then their bits."""
    values = np.fromiter(indexes, np.int64)
    words, word = np.unique(values >> 6, return_inverse=True)
    bits = np.zeros((len(words), 64), np.uint8)
    bits[word, values & 63] = 1
    gaps = np.diff(words, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    # The bits are as good as random, so looking for repeats would only make them longer.
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflate.compress(gaps.T.tobytes()) + deflate.flush(zlib.Z_BLOCK)
    data += deflate.compress(np.packbits(bits, bitorder="little").tobytes()) + deflate.flush()
    return base64.b85encode(data).decode()


def from_text(text: str) -> tuple[int, ...]:
    """In ascending order."""
    gaps, bits = np.split(np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8), 2)
    word, bit = np.divmod(np.flatnonzero(np.unpackbits(bits, bitorder="little")), 64)
    words = gaps.reshape(8, -1).T.copy().view("<i8").cumsum()
    return tuple((words[word] * 64 + bit).tolist())
