"""xz, which can be entered at any block. A place's state is the header of the stream that it is in."""

import lzma
from collections.abc import Iterator

from .input import CompressedInput, CorruptError, DecoderStart, drain, finish

_HEADER = _FOOTER = 12


def decode(compressed: CompressedInput, start: DecoderStart) -> Iterator[bytes | DecoderStart]:
    if start.state:
        yield from _blocks(lzma.LZMADecompressor(lzma.FORMAT_XZ), start.state, compressed)
        # The stream's own index lists blocks that this decompressor has not seen, so it would be refused.
        _skip_index(compressed)
    while compressed.next_is(b"\xfd7zXZ\x00"):
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        yield from _blocks(decompressor, compressed.take(_HEADER), compressed)
        yield from finish(decompressor, compressed)


def _blocks(
    decompressor: lzma.LZMADecompressor, header: bytes, compressed: CompressedInput
) -> Iterator[bytes | DecoderStart]:
    yield from drain(decompressor, header, compressed)
    check = header[7]
    check_size = 4 << (check - 1) // 3 if check else 0
    # A block starts with the size of its header, and the index with a zero.
    while words := compressed.at_hand()[0]:
        begin = compressed.position
        yield DecoderStart(8 * begin, header)
        yield from drain(decompressor, compressed.take(4 * (words + 1)), compressed)
        while size := _chunk_size(compressed.peek(5)):
            yield from _pass_on(decompressor, size, compressed)
        padding = -(compressed.position + 1 - begin) % 4
        yield from drain(decompressor, compressed.take(1 + padding + check_size), compressed)


def _chunk_size(head: bytes) -> int:
    """The stored size of the LZMA2 chunk that starts like this, or 0 at the end of a block."""
    if not head or head[0] == 0:
        return 0
    if head[0] <= 2:
        return 3 + int.from_bytes(head[1:3]) + 1
    if head[0] < 0x80:
        raise CorruptError("a block holds a chunk of an unknown kind")
    return (6 if head[0] >= 0xC0 else 5) + int.from_bytes(head[3:5]) + 1


def _pass_on(decompressor: lzma.LZMADecompressor, size: int, compressed: CompressedInput) -> Iterator[bytes]:
    while size:
        data = compressed.at_hand()[:size]
        compressed.advance(len(data))
        size -= len(data)
        yield from drain(decompressor, data, compressed)


def _skip_index(compressed: CompressedInput) -> None:
    begin = compressed.position
    compressed.take(1)
    for _ in range(2 * _number(compressed)):
        _number(compressed)
    compressed.take(-(compressed.position - begin) % 4 + 4 + _FOOTER)


def _number(compressed: CompressedInput) -> int:
    value = shift = 0
    while (byte := compressed.take(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift
