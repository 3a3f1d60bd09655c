"""A compressed .npz file, as `numpy.savez` would have written it."""

import zipfile
import zlib

from ...errors import DataError
from ...sources.contract.unpacking import Written
from ...storage.compression.codecs import DECODER_ERRORS
from ...storage.stored import StoredFile
from ...storage.unpacked import Content
from . import npy


def without_deflate(file: StoredFile, members: list[zipfile.ZipInfo]) -> Content:
    written = Written()
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as packed, zipfile.ZipFile(written, "w") as copy:
            for member in members:
                # A new entry has a fixed date, so the copy is the same on every machine.
                entry = zipfile.ZipInfo(member.filename)
                with packed.open(member) as source, copy.open(entry, "w", force_zip64=True) as target:
                    while data := source.read(4 * npy.CHUNK):
                        target.write(data)
                        yield written.take()
    except (zipfile.BadZipFile, zlib.error, *DECODER_ERRORS) as error:
        raise DataError(f"{file.name}: its compressed data is corrupt ({error}). {npy.CORRUPT}.") from None
    yield written.take()
