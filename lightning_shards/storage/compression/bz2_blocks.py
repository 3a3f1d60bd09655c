"""bz2, which can be entered at any block.

Blocks are independent, but start at any bit, and only a 48-bit mark shows where. Each is shifted to a byte
boundary and given to a decompressor of its own, which checks the block's CRC.
"""

import bz2
from collections.abc import Iterator

import numpy as np

from .input import CompressedInput, CorruptError, DecoderStart, drain

_BLOCK_MARK, _END_MARK = 0x314159265359, 0x177245385090
# 900,000 symbols of at most 20 bits each, and the tables.
_LARGEST_BLOCK = 3 << 20
_SEARCH_AT_ONCE = 1 << 15

# Each mark covers an aligned pair of bytes that starts 0 to 15 bits into it.
_PAIRS = [(mark >> 32 - lead & 0xFFFF, lead) for mark in (_BLOCK_MARK, _END_MARK) for lead in range(16)]
_LEADS = {pair: [lead for other, lead in _PAIRS if other == pair] for pair, _ in _PAIRS}
_IS_PAIR = np.zeros(1 << 16, bool)
_IS_PAIR[list(_LEADS)] = True


def decode(compressed: CompressedInput, start: DecoderStart) -> Iterator[bytes | DecoderStart]:
    if start.bit:
        yield from _blocks(compressed, start.bit % 8, whole=False)
    while compressed.next_is(b"BZh"):
        compressed.take(4)
        yield from _blocks(compressed, 0, whole=True)


def _blocks(compressed: CompressedInput, shift: int, *, whole: bool) -> Iterator[bytes | DecoderStart]:
    """The blocks up to the end of a stream. The first starts `shift` bits into the next byte."""
    combined = 0
    while True:
        size = (shift + 80 + 7) // 8
        if len(head := compressed.peek(size)) < size:
            raise compressed.ended()
        mark, crc = divmod(_bits(head, shift, 80), 1 << 32)
        if mark == _END_MARK and (crc == combined or not whole):
            compressed.advance(size)
            return
        if mark != _BLOCK_MARK:
            raise CorruptError(f"a block is missing or damaged before byte {compressed.position + size:,}")
        combined = (combined << 1 & 0xFFFFFFFF | combined >> 31) ^ crc
        yield DecoderStart(8 * compressed.position + shift)
        for end in _marks(compressed, shift + 80):
            size = (end - shift + 7) // 8
            block = _bits(compressed.at_hand(), shift, 8 * size).to_bytes(size)
            outputs = drain(bz2.BZ2Decompressor(), b"BZh9" + block, compressed)
            # Part of a block gives nothing. Then the mark was one that the data spells by chance.
            if first := next(outputs, None):
                yield first
                yield from outputs
                break
        compressed.advance(end // 8)
        shift = end % 8


def _marks(compressed: CompressedInput, after: int) -> Iterator[int]:
    """The bits from `after` on at which a mark starts, counted from the input's position. It never runs out."""
    searched = 0
    while searched < _LARGEST_BLOCK:
        data = compressed.at_hand(beyond=searched + 6)
        # A pair is looked at once the rest of its mark is at hand too.
        count = min(len(data) - searched - 4, _SEARCH_AT_ONCE) // 2
        pairs = np.frombuffer(data, ">u2", max(count, 0), searched)
        for number in np.flatnonzero(_IS_PAIR.take(pairs)).tolist():
            for lead in _LEADS[int(pairs[number])]:
                bit = 8 * searched + 16 * number - lead
                if bit >= after and _bits(data, bit, 48) in (_BLOCK_MARK, _END_MARK):
                    yield bit
        searched += 2 * len(pairs)
    raise CorruptError(f"the block at byte {compressed.position:,} has no end")


def _bits(data: bytes | memoryview, start: int, count: int) -> int:
    stop = start + count
    return int.from_bytes(data[start // 8 : (stop + 7) // 8]) >> -stop % 8 & (1 << count) - 1
