"""Finds where deflate blocks end. zlib can stop there, but Python's module does not pass that on."""

import ctypes
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_uint, c_ulong, c_void_p
from functools import cache

from .input import CompressedInput, CorruptError, DecoderStart

_WINDOW = 1 << 15
_OUTPUT = 1 << 18
_STREAM_END, _NO_MEMORY, _NO_PROGRESS = 1, -4, -5
# The parts of `data_type`.
_UNUSED_BITS, _IN_LAST_BLOCK, _BETWEEN_BLOCKS = 63, 64, 128


class _Stream(ctypes.Structure):
    """`z_stream`. zlib refuses to start if the size is not its own."""

    _fields_ = (
        ("next_in", c_char_p),
        ("avail_in", c_uint),
        ("total_in", c_ulong),
        ("next_out", c_void_p),
        ("avail_out", c_uint),
        ("total_out", c_ulong),
        ("msg", c_char_p),
        ("state", c_void_p),
        ("zalloc", c_void_p),
        ("zfree", c_void_p),
        ("opaque", c_void_p),
        ("data_type", c_int),
        ("adler", c_ulong),
        ("reserved", c_ulong),
    )


def is_available() -> bool:
    return _library() is not None


def inflate(compressed: CompressedInput) -> Iterator[bytes | DecoderStart]:
    """One deflate stream, with a place between each two of its blocks. The input is left just after it."""
    library, stream = _library(), _Stream()
    assert library is not None
    if _start(library, stream):
        raise MemoryError("zlib cannot start")
    output, status = ctypes.create_string_buffer(_OUTPUT), 0
    try:
        while status != _STREAM_END:
            # A trailer follows every stream, so in a whole file there is always a byte at hand.
            stream.next_in = data = bytes(compressed.at_hand())
            stream.avail_in = len(data)
            stream.next_out = ctypes.addressof(output)
            stream.avail_out = room = min(compressed.wanted, _OUTPUT)
            status = library.inflate(byref(stream), zlib.Z_BLOCK)
            if status == _NO_MEMORY:
                raise MemoryError("zlib cannot go on")
            if status not in (0, _STREAM_END, _NO_PROGRESS):
                raise CorruptError(f"{(stream.msg or b'invalid data').decode()} after byte {compressed.position:,}")
            compressed.advance(len(data) - stream.avail_in)
            if stream.avail_out < room:
                yield ctypes.string_at(output, room - stream.avail_out)
            if stream.data_type & (_BETWEEN_BLOCKS | _IN_LAST_BLOCK) == _BETWEEN_BLOCKS:
                size = c_uint()
                library.inflateGetDictionary(byref(stream), output, byref(size))
                if size.value:
                    bit = 8 * compressed.position - (stream.data_type & _UNUSED_BITS)
                    yield DecoderStart(bit, ctypes.string_at(output, size.value)[-_WINDOW:])
    finally:
        library.inflateEnd(byref(stream))


def _start(library: ctypes.CDLL, stream: _Stream) -> int:
    # zlib compares only the first digit of the version.
    return library.inflateInit2_(byref(stream), -zlib.MAX_WBITS, b"1", ctypes.sizeof(stream))


@cache
def _library() -> ctypes.CDLL | None:
    for name in filter(None, ["libz.so.1", "libz.1.dylib", getattr(zlib, "__file__", None), "zlib1.dll", "zlib.dll"]):
        with suppress(OSError, AttributeError):
            library, stream = ctypes.CDLL(name), _Stream()
            if library.inflateGetDictionary and not _start(library, stream):
                library.inflateEnd(byref(stream))
                return library
    warnings.warn(
        "The zlib shared library (libz.so.1, libz.1.dylib or zlib1.dll) was not found, so gzip files are split only "
        "between members, and in another order than on machines that have it. Install zlib.",
        stacklevel=1,
    )
    return None
