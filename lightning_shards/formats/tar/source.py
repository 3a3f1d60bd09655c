"""Tar archives in the WebDataset convention: neighbouring members with one key make a record."""

import io
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib

from ...base.errors import DataError
from ...contract import Block, FileSource, Index, decoder
from ...storage.datafile import DataFile, skip
from ...storage.names import DATA_SUFFIXES, format_suffix
from .headers import FILE, LINK, OTHER, SPARSE, BadArchiveError, members, padded

# A larger block is parsed from the stream: it would be held twice, or is mostly members that are ignored.
_BUFFERED_BLOCK = 4 << 20
_SEEK_FROM = 64 << 10
_METADATA = re.compile(r"__[^/]*__(/|$)")
_REFUSED = {
    LINK: "is a link, which holds no data. Pack the files again with `tar --dereference --hard-dereference`",
    SPARSE: "is stored as a sparse file. Pack the files again without `--sparse` (bsdtar: with `--no-read-sparse`)",
}
_UNSUPPORTED = "is of an unknown type, or continues another volume. Pack the files again as one plain archive"
_SORT = "Pack the files again in order, as with `tar --sort=name`."
# Archives with more members than this are shards, whatever those are.
_FEW_MEMBERS = 16
_TABLES = set(DATA_SUFFIXES) - {".json", ".txt", ".text", ".npy", ".npz", ".safetensors"}


class Tar(FileSource):
    """Reads tar archives in the WebDataset layout. A record is a group of files with one name and different extensions.

    The record is a dict of each file's `bytes` by lower-case extension, with the common name under "__key__". The
    extension starts at the first dot of the file name. Hidden files and files with no extension are ignored. The files
    of a record must lie next to each other in the archive, so pack it with `tar --sort=name`.

    It also takes the options that all file formats share. See `FileSource`.

    Args:
        paths: A path, glob, folder or URL, or a list of those.

    Example:
        >>> import tarfile
        >>> _ = Path("001.txt").write_text("a cat"), Path("001.cls").write_text("3")
        >>> with tarfile.open("shard.tar", "w") as archive:
        ...     archive.add("001.cls")
        ...     archive.add("001.txt")
        >>> list(ShardedDataModule(Tar("shard.tar")).loader("train"))
        [{'__key__': ['001'], 'cls': [b'3'], 'txt': [b'a cat']}]
    """

    suffixes = (".tar",)
    scan_version = 2

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        if self._is_detected and self._only_files is None:
            _refuse_packed_tables(index.details.files)
        for before, after in pairwise(file for file in index.details.files if "first" in file.notes):
            (key, *extensions), (next_key, *others) = before.notes["last"], after.notes["first"]
            if key == next_key and set(extensions).isdisjoint(others):
                raise DataError(
                    f"The members of {key} are split between {before.name} and {after.name}. Pack the files "
                    "again, so that each record lies in one archive."
                )
        return index

    def _finished(self, index: Index) -> Index:
        for file in index.details.files:
            ends: list[list[str]] = [file.notes[end] for end in ("first", "last") if end in file.notes]
            if ends and all(map(_is_numbered, ends)) and len(outline := max(ends, key=len)) > 2:
                key, *extensions = (text[1:-1] for text in outline)
                raise DataError(
                    f"{file.name}: {key}.{extensions[0]} and {key}.{extensions[1]} would be one record, since a key "
                    "ends at the first dot. If each file is a record, unpack or zip them, and use Files(...). Or pack "
                    "them with a number in each key, as in cat_0.jpg."
                )
        return index

    def scan(self, file: DataFile) -> Iterator[Block]:
        target, hashes = self._block_bytes(file), array("q")
        records = offset = reached = 0
        for key, start, end in self._spans(file):
            if records and end - offset > target:
                yield Block(records, offset, reached - offset, len(hashes) - records)
                records = 0
            offset = offset if records else start
            records, reached = records + 1, end
            hashes.append(hash(key))
        yield Block(records, offset, reached - offset, len(hashes) - records)
        self._check_adjacent(file, hashes)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        at = blocks[0].offset
        with file.open(at, blocks[-1].offset + blocks[-1].size - at) as stream:
            for block in blocks:
                _pass_over(file, stream, block.offset - at)
                source = io.BytesIO(stream.read(block.size)) if block.size <= _BUFFERED_BLOCK else stream
                try:
                    records = _records(source, block)
                except BadArchiveError as error:
                    raise DataError(f"{file.name}, {error}.") from None
                yield records
                at = block.offset + block.size

    @decoder(random=False)
    def decode(self, raw: Any) -> Any:
        # A record may be handed out again, as padding, after a hook has changed it.
        return dict(raw)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        (records,) = Tar.read_blocks(self, file, [block])
        return f"key {records[row]['__key__']!r}"

    def _spans(self, file: DataFile) -> Iterator[tuple[str, int, int]]:
        """The key of each record, and where its members start and end."""
        key, extensions, start, end, total = None, set[str](), 0, 0, 0
        for name, its_key, extension, size, its_start, its_end in _checked_members(file):
            if its_key != key:
                if key is not None:
                    if "first" not in file.notes:
                        file.notes["first"] = _outline(key, extensions)
                    yield key, start, end
                key, extensions, start, total = its_key, set(), its_start, 0
            if extension in extensions or extension == "__key__":
                raise DataError(
                    f"{file.name}, member {name!r}: its record already has an entry {extension!r}. Pack the files "
                    "again with each name once."
                )
            extensions.add(extension)
            end, total = its_end, total + size + len(extension)
            if total > self.max_record_bytes:
                raise self._too_large(file, f"member {name!r}")
        if key is not None:
            file.notes["last"] = _outline(key, extensions)
            file.notes.setdefault("first", file.notes["last"])
            yield key, start, end

    def _check_adjacent(self, file: DataFile, hashes: "array[int]") -> None:
        """Hashes take 8 bytes a record. Only if two are equal is the archive read again, to compare the keys."""
        ordered = np.frombuffer(hashes, np.int64)
        ordered.sort()
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        suspects, seen = set(repeated[:1000].tolist()), set()
        for key, start, _ in self._spans(file) if suspects else ():
            if key in seen:
                raise DataError(f"{file.name}, byte {start}: the members of {key!r} are not adjacent. {_SORT}")
            if hash(key) in suspects:
                seen.add(key)


def _checked_members(file: DataFile) -> Iterator[tuple[str, str, str, int, int, int]]:
    """Name, key, extension, size, start and end of each member that belongs to a record."""
    checksum, nameless, found = 0, None, list[str]()
    with file.open() as stream:
        try:
            for name, kind, size, start, end in members(stream.read):
                key, extension = _split(name)
                if key and kind == FILE:
                    if len(found) <= _FEW_MEMBERS:
                        found.append(ascii(name)[1:-1])
                    yield name, key, extension, size, start, end
                elif kind != OTHER and (key or kind not in (FILE, LINK)):
                    raise DataError(f"{file.name}, member {name!r}: it {_REFUSED.get(kind, _UNSUPPORTED)}.")
                elif kind == FILE and size:
                    nameless = name
                checksum = isal_zlib.crc32(b"%a %d" % (name, size), checksum)
                if size < _SEEK_FROM:
                    checksum = isal_zlib.crc32(stream.read(padded(size)), checksum)
                elif file.codec is None and end > file.stored.size:
                    raise DataError(f"{file.name}, member {name!r}: it is truncated. Copy or download the file again.")
                else:
                    _pass_over(file, stream, padded(size))
        except BadArchiveError as error:
            raise DataError(f"{file.name}, {error}.") from None
    if nameless and not found:
        raise DataError(
            f"{file.name} holds files, such as {nameless!r}, but no record. Name its members <key>.<extension>."
        )
    file.notes["checksum"], file.findings["members"] = checksum, found if len(found) <= _FEW_MEMBERS else None


def _refuse_packed_tables(files: list[DataFile]) -> None:
    """Such as "x.csv.tar.gz". A JSON or text file is likely a sample, unless it is alone in each archive."""
    members = [file.findings.get("members") for file in files]
    tables = DATA_SUFFIXES if all(len(names or ()) < 2 for names in members) else _TABLES
    for file in () if None in members else files:
        if name := next((name for name in file.findings["members"] if format_suffix(name) in tables), None):
            raise DataError(
                f"{file.name}, member '{name}': all of it would be in one record, as in a WebDataset shard. To read "
                "its rows, unpack it with `tar -xf`, or pack it as a zip. If it is one sample, use Tar(...)."
            )


def _records(stream: BinaryIO, block: Block) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    record: dict[str, Any] = {"__key__": None}
    read = stream.read
    for name, kind, size, _, _ in members(read, block.offset, block.offset + block.size):
        key, extension = _split(name)
        if not key or kind != FILE:
            skip(stream, padded(size))
            continue
        if key != record["__key__"]:
            records.append(record := {"__key__": key})
        record[extension] = data = read(size)
        if len(data) + len(read(padded(size) - size)) < padded(size):
            raise BadArchiveError(block.offset, f"member {name!r} is truncated. Copy or download the file again")
    return records


def _split(name: str) -> tuple[str, str]:
    """A member's key and extension. The key is empty if it belongs to no record."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base or (name[0] == "_" and _METADATA.match(name)):
        return "", ""
    return name[:dot], name[dot + 1 :].lower()


def _outline(key: str, extensions: set[str]) -> list[str]:
    """In a form that notes can hold: a name need not be valid Unicode."""
    return [ascii(key), *sorted(map(ascii, extensions))]


def _is_numbered(outline: list[str]) -> bool:
    """As "cat.0.jpg" and "cat.1.jpg" are. The frames of "clip7.0.jpg" and "clip7.1.jpg" do belong together."""
    key, *extensions = outline
    numbered = [extension for extension in extensions if re.match(r"'[0-9]+\.", extension)]
    return len(numbered) == len(extensions) and not re.search("[0-9]", key.rpartition("/")[2])


def _pass_over(file: DataFile, stream: BinaryIO, size: int) -> None:
    # In a remote file, a seek costs a request.
    if file.codec is None and size >= _SEEK_FROM * file.stored.concurrency:
        stream.seek(size, io.SEEK_CUR)
    else:
        skip(stream, size)
