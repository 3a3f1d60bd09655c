"""gzip, which can be entered at any member, and at any deflate block given the 32 KB decoded before it."""

import struct
from collections.abc import Callable, Iterator

from isal import igzip_lib, isal_zlib

from . import system_zlib
from .input import CompressedInput, CorruptError, DecoderStart, drain, finish

_HAS_CRC, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT, _RESERVED = 2, 4, 8, 16, 0xE0
_TRAILER = 8

# Deflate blocks that hold no data, as bits in the order in which they are read.
_EMPTY_FIXED = "0" "10" "0000000"  # fmt: skip
_EMPTY_DYNAMIC = "".join(
    [
        "001",  # Not the last block, and with codes of its own:
        "00000" + "10000" + "1111",  # 257 for literals and lengths, 2 for distances, 19 for the lengths of those.
        "000" * 2 + "100" + "000" * 14 + "100" + "000",  # A 0 stands for "one bit long", a 1 for a run of unused codes.
        "0" + "1" + "1111111" + "1" + "0101011",  # The first literal takes one bit, and 138 + 117 are unused.
        "0" + "00",  # The end of the block and both distances take one bit.
        "1",  # The end of the block.
    ]
)


def decode(compressed: CompressedInput, start: DecoderStart) -> Iterator[bytes | DecoderStart]:
    """Fast, but blind to the places inside a member."""
    if start.state:
        decompressor = _after(start.state)
        if shift := start.bit % 8:
            yield from drain(decompressor, _lead_in(compressed.take(1)[0], shift), compressed)
        yield from finish(decompressor, compressed)
        compressed.take(_TRAILER)
    yield from _members(compressed, _inflate)


def survey(compressed: CompressedInput, start: DecoderStart) -> Iterator[bytes | DecoderStart]:
    """The whole file, with all its places."""
    return _members(compressed, system_zlib.inflate if system_zlib.is_available() else _inflate)


def _after(window: bytes) -> igzip_lib.IgzipDecompressor:
    """A decompressor that has just given these bytes. Its `zdict` would do, but isal before 1.9 frees that twice."""
    decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
    stored_block = struct.pack("<BHH", 0, len(window), len(window) ^ 0xFFFF) + window
    if decompressor.decompress(stored_block) != window:
        raise RuntimeError("isal held back part of a stored block. Install its latest version.")
    return decompressor


def _inflate(compressed: CompressedInput) -> Iterator[bytes]:
    return finish(igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE), compressed)


def _members(
    compressed: CompressedInput, inflate: Callable[[CompressedInput], Iterator[bytes | DecoderStart]]
) -> Iterator[bytes | DecoderStart]:
    while compressed.next_is(b"\x1f\x8b\x08"):
        yield DecoderStart(8 * compressed.position)
        _skip_header(compressed)
        crc = size = 0
        for item in inflate(compressed):
            if isinstance(item, bytes):
                crc, size = isal_zlib.crc32(item, crc), size + len(item)
            yield item
        if int.from_bytes(compressed.take(_TRAILER), "little") != (size & 0xFFFFFFFF) << 32 | crc:
            raise CorruptError(f"the member that ends at byte {compressed.position:,} fails its checksum")


def _skip_header(compressed: CompressedInput) -> None:
    flags = compressed.take(10)[3]
    if flags & _RESERVED:
        raise CorruptError(f"the header before byte {compressed.position:,} has unknown flags")
    if flags & _HAS_EXTRA:
        compressed.take(int.from_bytes(compressed.take(2), "little"))
    for text in (_HAS_NAME, _HAS_COMMENT):
        while flags & text and compressed.take(1) != b"\0":
            pass
    if flags & _HAS_CRC:
        compressed.take(2)


def _lead_in(byte: int, shift: int) -> bytes:
    """Replaces the low `shift` bits of a byte with empty blocks, since a decompressor takes only whole bytes.

    Shifting the data instead would break stored blocks, which are aligned to the bytes of the file.
    """
    bits = _EMPTY_DYNAMIC if shift % 2 else ""
    while len(bits) % 8 != shift:
        bits += _EMPTY_FIXED
    return (int(bits[::-1], 2) | byte >> shift << len(bits)).to_bytes(len(bits) // 8 + 1, "little")
