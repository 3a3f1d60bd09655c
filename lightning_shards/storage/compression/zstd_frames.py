"""zstd, which can be entered at any frame."""

import sys
from collections.abc import Iterator

from .input import CompressedInput, DecoderStart, finish

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A frame of data, or one of the sixteen kinds that decoders pass over.
_MAGIC = (b"\x28\xb5\x2f\xfd", *(bytes([kind]) + b"\x2a\x4d\x18" for kind in range(0x50, 0x60)))


def decode(compressed: CompressedInput, start: DecoderStart) -> Iterator[bytes | DecoderStart]:
    while compressed.next_is(*_MAGIC):
        yield DecoderStart(8 * compressed.position)
        yield from finish(zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}), compressed)
