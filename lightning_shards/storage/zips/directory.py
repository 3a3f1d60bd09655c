"""The list of members at the end of a zip."""

import stat
import struct
import zipfile
import zlib
from typing import NamedTuple

from ...base.errors import DataError
from ..compression.codecs import detect_codec
from ..stored import StoredFile

_TAIL = 64 << 10
_ENCRYPTED, _UTF8 = 0x41, 0x800
_UNICODE_PATH = struct.pack("<H", 0x7075)
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz"}


class ZipEntry(NamedTuple):
    header_at: int
    packed_size: int
    size: int
    crc: int
    deflated: bool
    fault: str = ""
    """Why it cannot be read. That is an error only if the member is asked for."""


ZipDirectory = dict[str, ZipEntry]
"""The files, by their paths. A path has single slashes between its names, and is never used on a disk."""


def read_directory(file: StoredFile) -> ZipDirectory | None:
    """None where `read_members` gives that."""
    if (members := read_members(file)) is None:
        return None
    directory: ZipDirectory = {}
    for info in members:
        if path := _path_of(info):
            fault = "is in the zip twice" if path in directory else fault_of(info, file.size)
            deflated = info.compress_type == zipfile.ZIP_DEFLATED
            directory[path] = ZipEntry(
                info.header_offset, info.compress_size, info.file_size, info.CRC, deflated, fault
            )
    return directory


def read_members(file: StoredFile) -> list[zipfile.ZipInfo] | None:
    """As the zip lists them. None for a file that is compressed in another way, and only named like a zip."""
    if not file.size:
        raise DataError(f"{file.name} has 0 bytes, and no zip has. Copy or download it again, or delete it.")
    try:
        with file.open(max(file.size - _TAIL, 0), _TAIL) as stream:
            # The first read takes the whole hint in one request, which serves zipfile's jumps within it.
            stream.read(1)
            with zipfile.ZipFile(stream) as archive:
                members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error) as error:
        file.check()
        with file.open(0, 16) as stream:
            if detect_codec(stream.read(16)):
                return None
        raise DataError(
            f"{file.name} is not a whole zip: its directory is missing or corrupt ({error}). Copy or download it "
            "again. If it is of another format, give it that extension."
        ) from None
    file.check()
    return members


def _path_of(info: zipfile.ZipInfo) -> str:
    """Empty for a folder."""
    name, is_legible = _name_of(info)
    # Some tools on Windows write backslashes. In Shift JIS or Big5, that byte is also the second half of a character.
    parts = (name.replace("\\", "/") if is_legible or "/" not in name else name).split("/")
    return "/".join([part for part in parts if part not in ("", ".")]) if parts[-1] else ""


def _name_of(info: zipfile.ZipInfo) -> tuple[str, bool]:
    """With whether its encoding is known."""
    if info.flag_bits & _UTF8 or (info.filename.isascii() and _UNICODE_PATH not in info.extra):
        return info.filename, True
    raw, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<2sH", extra)
        # The checksum shows that no later tool has renamed the member.
        if kind == _UNICODE_PATH and size > 5 and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(raw)):
            raw = extra[9 : 4 + size]
            break
        extra = extra[4 + size :]
    try:
        # macOS and Info-ZIP write UTF-8 without saying so.
        return raw.decode().partition("\0")[0], True
    except UnicodeError:
        return info.filename, False


def fault_of(info: zipfile.ZipInfo, zip_size: int) -> str:
    """Why a member cannot be read, or nothing if it can."""
    if info.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return f"is packed with {_METHODS.get(info.compress_type, f'method {info.compress_type}')}, and not deflate"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link"
    sizes_differ = info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size
    if sizes_differ or (info.CRC and not info.file_size) or not 0 <= info.header_offset < zip_size - info.compress_size:
        return "has a corrupt entry in the zip's directory"
    return ""
