"""What the decoders share: their input, and the places at which they can start."""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ...base.cancelling import stop_if_unwanted

_READ_AT_ONCE = 1 << 16


class DecoderStart(NamedTuple):
    """Where decoding can start."""

    bit: int
    """The number of bits of the stored file that lie before it."""
    state: bytes = b""
    """What the decoder must know of those bits."""


class CorruptError(Exception):
    """The bytes break the rules of their codec."""


class CompressedInput:
    """Compressed bytes on their way into a decoder."""

    def __init__(self, raw: BinaryIO, position: int, expected: int | None = None) -> None:
        self.position = position
        """The offset in the stored file of the next byte to take."""
        self.wanted = _READ_AT_ONCE
        """The most that the decoder should give at once, so that it does not run ahead of its reader."""
        self._raw, self._expected = raw, expected or 0
        self._data, self._at = b"", 0

    def peek(self, size: int) -> bytes:
        """The next bytes, without taking them. There are fewer only at the end of the file."""
        while len(self._data) - self._at < size and self._fill():
            pass
        return self._data[self._at : self._at + size]

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        if len(data) < size:
            raise self.ended()
        self.advance(size)
        return data

    def at_hand(self, beyond: int = 0) -> memoryview:
        """All that has been read and not taken. It reads on if that is no more than `beyond` bytes."""
        if len(self._data) - self._at <= beyond and not self._fill():
            raise self.ended()
        return memoryview(self._data)[self._at :]

    def advance(self, size: int) -> None:
        """Takes bytes that are at hand. A negative size hands back some of those just taken."""
        self._at += size
        self.position += size

    def next_is(self, *magic: bytes) -> bool:
        """Passes any padding. True if a stream starts there, and false at the end of the file."""
        while (first := self.peek(1)) == b"\0":
            data = bytes(self.at_hand())
            self.advance(len(data) - len(data.lstrip(b"\0")))
        if first and not self.peek(max(map(len, magic))).startswith(magic):
            raise CorruptError(f"what follows the first {self.position:,} bytes is not the start of another stream")
        return bool(first)

    def ended(self) -> CorruptError:
        return CorruptError("the file ends in the middle of a stream")

    def _fill(self) -> bool:
        stop_if_unwanted()
        # A read that reaches past the expected bytes may cost a remote file another request.
        fresh = self._raw.read(min(self._expected, _READ_AT_ONCE) if self._expected > 0 else _READ_AT_ONCE)
        self._expected -= len(fresh)
        self._data, self._at = self._data[self._at :] + fresh, 0
        return bool(fresh)


def drain(decompressor: Any, data: bytes | memoryview, compressed: CompressedInput) -> Iterator[bytes]:
    """All that this data lets a decompressor give. It has the interface of `lzma.LZMADecompressor`."""
    while not decompressor.eof:
        output, data = decompressor.decompress(data, compressed.wanted), b""
        # Some ask for input while they still hold output, so only an empty answer counts.
        if output:
            yield output
        elif decompressor.needs_input:
            return


def finish(decompressor: Any, compressed: CompressedInput) -> Iterator[bytes]:
    """The rest of a decompressor's stream. The input is left just after it."""
    while not decompressor.eof:
        data = compressed.at_hand()
        compressed.advance(len(data))
        yield from drain(decompressor, data, compressed)
    compressed.advance(-len(decompressor.unused_data))
