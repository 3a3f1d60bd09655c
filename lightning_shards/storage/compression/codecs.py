"""Recognising compressed bytes, and choosing their decoder."""

import lzma
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from isal import isal_zlib

from . import bz2_blocks, gzip_blocks, xz_blocks, zstd_frames
from .input import CompressedInput, CorruptError, DecoderStart

SUFFIXES = (".gz", ".gzip", ".bgz", ".bz2", ".zst", ".zstd", ".xz")

# What the decoders raise for a truncated or corrupt file.
DECODER_ERRORS: tuple[Any, ...] = (CorruptError, OSError, isal_zlib.error, lzma.LZMAError, zstd_frames.zstd.ZstdError)

Decoder = Callable[[CompressedInput, DecoderStart], Iterator[bytes | DecoderStart]]


class Codec(NamedTuple):
    magic: re.Pattern[bytes]
    decode: Decoder
    survey: Decoder
    """Like `decode`, from the start of the file, and it misses no place."""
    preview: int = 0
    """How many bytes after each seek point to keep in the table, where the first of them cost a whole block."""


CODECS = {
    "gzip": Codec(re.compile(rb"\x1f\x8b"), gzip_blocks.decode, gzip_blocks.survey),
    # A read ends up to one block of records (about 128 KB) past a seek point.
    "bz2": Codec(re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2_blocks.decode, bz2_blocks.decode, 136 << 10),
    "zstd": Codec(re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), zstd_frames.decode, zstd_frames.decode),
    "xz": Codec(re.compile(rb"\xfd7zXZ\x00"), xz_blocks.decode, xz_blocks.decode),
}


def detect_codec(head: bytes) -> str | None:
    """The compression that a file's first bytes show."""
    return next((name for name, codec in CODECS.items() if codec.magic.match(head)), None)
