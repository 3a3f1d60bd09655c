"""Reads tar headers in the ustar, GNU and pax formats, several times faster than `tarfile`."""

import zlib
from collections.abc import Callable, Iterator

_HEADER = 512
_ZEROS = bytes(_HEADER)
_MAX_EXTENSION = 16 << 20

FILE, LINK, SPARSE, OTHER, UNKNOWN = "file", "link", "sparse", "other", "unknown"
_KINDS = {
    **dict.fromkeys(b"0\x007", FILE),
    **dict.fromkeys(b"12", LINK),
    **dict.fromkeys(b"3456DV", OTHER),
    ord("S"): SPARSE,
}
_NO_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"xXgLK")
# A stretch of zeros in the middle of a damaged archive looks the same, so what follows is never just passed over.
_AFTER_THE_END = (
    "other bytes follow the archive's end marker, such as a signature or the rest of an older file. If `tar -tf` lists "
    "all that you expect, cut the uncompressed archive off at this byte, or pack the files again"
)

Member = tuple[str, str, int, int, int]
"""Name, kind, size, and the offsets of its first header and of its end, padding included."""


class BadArchiveError(ValueError):
    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(f"byte {offset}: {cause}")


def padded(size: int) -> int:
    return (size + _HEADER - 1) & -_HEADER


def members(read: Callable[[int], bytes], at: int = 0, stop: int | None = None) -> Iterator[Member]:
    """The members from offset `at` up to `stop`. After each, the caller consumes its `padded(size)` bytes.

    With no `stop`, it checks each header and that the archive is whole. It reads on past an end marker,
    because archives get joined with `cat`.
    """
    start, zeros = at, 0
    extended: dict[bytes, bytes] = {}
    while stop is None or at < stop:
        header = read(_HEADER)
        if len(header) < _HEADER:
            if stop is None and zeros and not any(header):
                return
            raise BadArchiveError(at, _AFTER_THE_END if zeros > 1 else _short(at, header, zeros))
        if header == _ZEROS:
            if start != at:
                raise BadArchiveError(at, "a header is missing, so the archive is corrupt. Copy or download it again")
            start = at = at + _HEADER
            zeros += 1
            continue
        if stop is None and (zeros == 1 or not _is_intact(header)):
            raise BadArchiveError(at, _AFTER_THE_END if zeros > 1 else _not_a_header(at))
        zeros, flag, size = 0, header[156], _number(header[124:136])
        if size < 0:
            raise BadArchiveError(at, _not_a_header(at))
        if flag in _EXTENSIONS:
            _extend(extended, flag, read, at, size)
            at += _HEADER + padded(size)
            start = at if flag == ord("g") and not extended else start
            continue
        name, kind = header[:100].partition(b"\0")[0], _KINDS.get(flag, UNKNOWN)
        # GNU keeps times where ustar keeps the name's first part.
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
            size = int(extended.get(b"size") or size)
            kind = SPARSE if any(key.startswith(b"GNU.sparse.") for key in extended) else kind
            extended = {}
        if flag in _NO_DATA:
            size = 0
        at += _HEADER + padded(size)
        yield name.decode("utf-8", "surrogateescape"), kind, size, start, at
        start = at


def _extend(extended: dict[bytes, bytes], flag: int, read: Callable[[int], bytes], at: int, size: int) -> None:
    """Reads a header that describes the member after it."""
    if size > _MAX_EXTENSION:
        raise BadArchiveError(at, f"an extended header claims {size:,} bytes, so the archive is corrupt")
    data = read(padded(size))[:size]
    if len(data) < size:
        raise BadArchiveError(at, _short(at + _HEADER, data, 0))
    if flag == ord("L"):
        extended.setdefault(b"path", data.partition(b"\0")[0])
    # Most pax headers hold only times.
    elif flag != ord("K") and (b" path=" in data or b" size=" in data or b" GNU.sparse." in data):
        fields = _pax_fields(data, at)
        if flag != ord("g"):
            extended.update(fields)
        elif fields.get(b"path") or fields.get(b"size"):
            raise BadArchiveError(at, "a global header sets one name or size for all members. Pack the files again")


def _pax_fields(data: bytes, at: int) -> dict[bytes, bytes]:
    """Each field is "<its length> <key>=<value>" and a newline."""
    fields, start = {}, 0
    while start < len(data) and data[start]:
        digits = data[start : start + 20].partition(b" ")[0]
        end = start + (int(digits) if digits.isdigit() else 0)
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        is_size = value[:-1].isdigit() and len(value) < 20
        if not equals or end > len(data) or not value.endswith(b"\n") or (key == b"size" and not is_size):
            raise BadArchiveError(at, "a pax header is corrupt. Copy or download the archive again")
        fields[key], start = value[:-1], end
    return fields


def _number(field: bytes) -> int:
    """Octal text, or GNU's binary form for large numbers. Negative if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _is_intact(header: bytes) -> bool:
    """The checksum is the sum of the bytes, with its own field taken as spaces."""
    stated, rest = _number(header[148:156]), header[:148] + header[156:]
    # The low half of Adler-32 is that sum, plus its start value, modulo 65,521, and is much faster than sum().
    if stated >= 0 and zlib.adler32(rest, 8 * ord(" ")) & 0xFFFF == stated % 65521:
        return True
    # Some old tars add the bytes as signed.
    return stated == sum(memoryview(rest).cast("b")) + 8 * ord(" ")


def _short(at: int, data: bytes, zeros: int) -> str:
    if zeros or (data and not at):
        return _not_a_header(at)
    return "the archive ends without its end marker, so it is truncated. Copy or download it again"


def _not_a_header(at: int) -> str:
    if not at:
        return "it does not start with a tar header, so it is corrupt or not a tar archive"
    return "this is not a valid tar header, so the archive is corrupt. Copy or download it again"
