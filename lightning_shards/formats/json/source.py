"""JSON: a value to a line, one array to a file, objects one after another, or the records inside one document."""

import copy
import io
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...base.errors import DataError
from ...base.sizes import format_bytes
from ...contract import Block, Index, Paths, decoder, note_columns
from ...contract.files.headings import by_heading
from ...storage.datafile import DataFile
from ...storage.names import format_suffix
from ..text.blanks import WHITESPACE
from ..text.lines import LineSource, newline_of
from .cursor import Cursor, Spans
from .field import DOCUMENT, Field, parse_field, read_field, written
from .keys import are_data, first_keys, fitted
from .lexer import MOST_GROWTH, parses_to_more_than, split_documents, split_elements
from .members import MemberKeys, as_record
from .outline import NO_OUTLINE, Outline, is_spread, outline_of
from .rows import JsonRows, decode_one, parse_or_explain

_HEAD = 1 << 16
_LARGE_RECORD = 1 << 16
# So much of a record that is too large is searched for the keys to name in the error.
_SEARCHED = 16 << 20
# A low max_record_bytes is meant for the text, so a record may always grow to this when it is parsed.
_PARSED_BYTES_ALLOWED = 16 << 20
_MOST_REPEATED_KEYS = 100_000


class _TooLargeError(DataError):
    pass


class JsonLines(LineSource):
    """Reads JSON Lines and JSON files. A record is the value on one line, as `json.loads` gives it.

    Blank lines are ignored. If a file holds one array and is not named .jsonl or .ndjson, the array's elements are the
    records. If it holds indented objects, each is a record. If the records lie inside one large object, give `field`.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        encoding: The text encoding of files that have no byte order mark. It is never guessed.
        field: Where the records are, in a file that is one JSON document. "data" gives the elements of the array under
            that key, and "a.b" follows nested keys. "*" and "a.*" give each value of an object, with its key under
            "__key__", which replaces any that it has. "." makes the whole document one record. Put a backslash before a
            dot or star that is part of a key. Of a repeated key, only the last value counts.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> _ = Path("reviews.json").write_text('{"version": 1, "data": [{"stars": 5}, {"stars": 2}]}')
        >>> source = JsonLines("reviews.json", field="data")
        >>> list(ShardedDataModule(source, shuffle=False).loader("train"))
        [{'stars': tensor([5, 2])}]
    """

    suffixes = (".jsonl", ".ndjson", ".json")
    scan_version = 2
    _notes_columns = True
    _short_name = "jsonl"

    def __init__(self, paths: Paths, *, encoding: str = "utf-8", field: str | None = None, **options: Any) -> None:
        super().__init__(paths, encoding=encoding, **options)
        if field not in (None, DOCUMENT):
            parse_field(field)
        self.field = field

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        if self.field is None and self._only_files is None:
            _refuse_lookup_tables(index)
        return index

    def scan(self, file: DataFile) -> Iterator[Block]:
        offset = self._sniff(file)
        with self._open_text(file, offset, _HEAD) as stream:
            head = stream.read(_HEAD)
        return self._checked(file, offset, head, self._find_blocks(file, offset, head))

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        return self._read_members(file, blocks) if "keyed" in file.notes else super().read_blocks(file, blocks)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        if _is_lines(file):
            return super().locate_in(file, block, row)
        (data,) = self._bytes_of(file, [block])
        offset, piece = self._pieces(file, block, data)[row]
        start = offset + len(piece) - len(piece.lstrip())
        line = block.line + data.count(newline_of(file), 0, start - block.offset)
        # A whole array may be on one line. Offsets into recoded text would match no editor's.
        return f"line {line}" if "recode" in file.notes else f"line {line}, byte {start}"

    @decoder(bulk=lambda source, lines: JsonRows(list(lines), source.decode), random=False)
    def decode(self, raw: Any) -> Any:
        try:
            return decode_one(raw)
        except (ValueError, TypeError, msgspec.DecodeError, RecursionError):
            text = self._text(raw)
        return parse_or_explain(text)

    def _first_record(self, file: DataFile, block: Block) -> object:
        plain = copy.copy(self)
        plain._folder_values = None  # noqa: SLF001 - a copy of self
        return LineSource._first_record(plain, file, block)  # noqa: SLF001

    def _chosen_part(self) -> object:
        return self.field

    def _finished(self, index: Index) -> Index:
        """Refuses a file whose only record seems to hold the real ones. That depends on the files beside it."""
        files = index.details.files
        known = _keys_of_lines(index) if any("outline" in file.findings for file in files) else set()
        for file in files:
            if "outline" in file.findings:
                outline, is_alone = Outline(*file.findings["outline"]), len(files) == 1
                keys = _keys_of([file])
                if _is_named_lines(file) or (_is_lines(file) and 2 * len(keys & known) > len(keys)):
                    # A shard may well have one line. Spark names its shards .json.
                    is_wrapper = outline.shape in ("array", "columns") or (
                        is_alone and not file.stored.origin and outline.shape in ("wrapper", "keyed")
                    )
                else:
                    is_wrapper = is_alone or outline.shape != "fields"
                if is_wrapper:
                    raise _holds_records(file, outline)
        return index

    def _raw(self, file: DataFile, records: list[bytes]) -> Sequence[Any]:
        raws = super()._raw(file, records)
        added = self._folder_values.plain_values(file.name) if self._folder_values else {}
        return [fitted(raw, file.fit, added) for raw in raws] if file.fit or added else raws

    def _blank_bytes(self, file: DataFile) -> bytes:
        return WHITESPACE

    def _skips_gaps(self, file: DataFile) -> bool:
        return _is_lines(file)

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        if _is_lines(file):
            return super()._split(file, data)
        return split_documents(data) if "documents" in file.notes else split_elements(data)

    def _too_large(self, file: DataFile, place: str) -> DataError:
        return _TooLargeError(*super()._too_large(file, place).args)

    def _find_blocks(self, file: DataFile, offset: int, head: bytes) -> Iterator[Block]:
        start, named_lines = head.lstrip()[:1], _is_named_lines(file)
        if b"\r" in head and b"\n" not in head:
            file.notes["cr"] = True
        if self.field not in (None, DOCUMENT):
            yield from self._scan_field(file, offset, parse_field(self.field))
            return
        may_be_spread = start == b"{" or (start == b"[" and self.field == DOCUMENT)
        if may_be_spread and is_spread(head, newline_of(file), named_lines):
            yield from self._scan_documents(file, offset)
            return
        may_be_array = start in b"[" and not named_lines and self.field is None
        if may_be_array and (blocks := self._scan_array(file, offset)) is not None:
            yield from blocks
            return
        # For lines, a LF that comes after the head counts too.
        file.notes.pop("cr", None)
        if b"\n" not in head and self._ends_lines_with_cr(file, offset):
            file.notes["cr"] = True
        yield from self._scan_lines(file, offset)

    def _checked(self, file: DataFile, offset: int, head: bytes, blocks: Iterable[Block]) -> Iterator[Block]:
        """Passes the blocks on, and then looks into those that are large, or that hold the file's only record."""
        records, last, large = 0, None, []
        try:
            for block in blocks:
                if block.records:
                    if not records and (keys := first_keys(head[block.offset - offset :], file.notes["encoding"])):
                        note_columns(file, keys)
                    records, last = records + block.records, block
                    large += [block] * (block.size * MOST_GROWTH > self._most_parsed())
                yield block
            if large:
                self._refuse_growth(file, large)
        except _TooLargeError as error:
            may_wrap = self.field is None and records < 2 and "array" not in file.notes
            outline = self._outline(file, offset, _SEARCHED) if may_wrap else NO_OUTLINE
            raise DataError(f"{error} The file is {outline.advice()}" if outline.shape else str(error)) from None
        if records == 1 and last and self.field is None and "array" not in file.notes:
            outline = self._outline(file, last.offset, last.size, head[last.offset - offset :])
            if outline.has_objects and "documents" in file.notes:
                raise _holds_records(file, outline)
            if outline.shape:
                file.findings["outline"] = list(outline)

    def _outline(self, file: DataFile, offset: int, size: int, known: bytes = b"") -> Outline:
        """`known` is the text from `offset` on, as far as it is at hand."""
        if size <= len(known) and b"[" not in known and known.count(b"{") < 2:
            return NO_OUTLINE
        with io.BytesIO(known) if size <= len(known) else self._open_text(file, offset, size) as stream:
            return outline_of(Cursor(stream, file, offset, offset + size), size > _LARGE_RECORD)

    def _most_parsed(self) -> int:
        return max(3 * self.max_record_bytes, _PARSED_BYTES_ALLOWED)

    def _refuse_growth(self, file: DataFile, blocks: Sequence[Block]) -> None:
        # A subclass's `read_blocks` may give something other than the records' text.
        for block, records in zip(blocks, JsonLines.read_blocks(self, file, blocks), strict=True):
            for row, record in enumerate(records):
                if isinstance(record, bytes) and parses_to_more_than(record, self._most_parsed()):
                    raise self._too_many_values(file, block, row, len(record))

    def _too_many_values(self, file: DataFile, block: Block, row: int, size: int) -> DataError:
        # A line that is all of its block is not read once more to be located.
        place = f"line {block.line}" if _is_lines(file) and size == block.size else self.locate_in(file, block, row)
        return _TooLargeError(
            f"{file.name}, {place}: a record of {format_bytes(size)} holds so many values that it would take over "
            f"{format_bytes(self._most_parsed())} once parsed. If that is right, raise the limit: "
            f"{type(self).__name__}(..., max_record_bytes=...)."
        )

    def _blocks_of(self, file: DataFile, found: Iterable[Spans]) -> Iterator[Block]:
        for starts, lines, reached, _ in found:
            too_long = np.flatnonzero(np.diff(starts, append=reached) > self.max_record_bytes + 1)
            if len(too_long):
                raise self._too_large(file, f"line {lines[too_long[0]]}")
            yield from self._cut(file, 0, starts, lines, np.ones_like(starts[1:]))

    def _scan_array(self, file: DataFile, offset: int) -> list[Block] | None:
        """None if the text does not start with an array, or if that is only the first of several lines."""
        with self._open_text(file, offset) as stream:
            cursor = Cursor(stream, file, offset)
            if cursor.peek() != b"[":
                return None
            file.notes["array"], first_line = True, cursor.line
            cursor.enter_array()
            # Checkpoints hold this checksum. It runs from the first element to the end of the array's last chunk.
            cursor.peek()
            cursor.restart_checksum()
            blocks = list(self._blocks_of(file, cursor.remaining_items(1, b"]")))
            checksum, last_line = cursor.checksum, cursor.line
            if not cursor.peek():
                file.notes["checksum"] = checksum
                return blocks
        if first_line == last_line < cursor.line:
            del file.notes["array"]
            return None
        raise cursor.fault(
            "more follows the end of the JSON array. A file must hold one array, or one record to a line."
        )

    def _scan_documents(self, file: DataFile, offset: int) -> Iterator[Block]:
        with self._open_text(file, offset) as stream:
            cursor = Cursor(stream, file, offset)
            yield from self._blocks_of(file, cursor.documents())
        file.notes.update(documents=True, checksum=cursor.checksum)

    def _scan_field(self, file: DataFile, offset: int, field: Field) -> list[Block]:
        """A list, since the key may come again."""

        def read(depth: int) -> tuple[list[Block], MemberKeys | None]:
            keys = MemberKeys(file.notes["encoding"]) if cursor.peek() == b"{" else None
            blocks: list[Block] = []
            for spans in cursor.items(depth):
                blocks += self._blocks_of(file, [spans])
                if keys:
                    keys.add(spans)
            return blocks, keys

        with self._open_text(file, offset) as stream:
            cursor = Cursor(stream, file, offset)
            if not cursor.peek():
                return []
            blocks, keys = read_field(cursor, field, read)
        file.notes.update({"keyed" if keys else "array": True}, field=written(*field), checksum=cursor.checksum)
        return self._without_replaced(file, blocks, keys) if keys else blocks

    def _without_replaced(self, file: DataFile, blocks: list[Block], keys: MemberKeys) -> list[Block]:
        """As in `json.loads`, only the last value of a key counts."""
        if not (hashes := keys.repeated_hashes()):
            return blocks
        read = zip(blocks, self._bytes_of(file, blocks), strict=True)
        members = (piece for block, data in read for piece in self._pieces(file, block, data))
        replaced = sorted(islice(keys.replaced(members, hashes), _MOST_REPEATED_KEYS + 1))
        if len(replaced) > _MOST_REPEATED_KEYS:
            raise DataError(
                f"{file.name}: over {_MOST_REPEATED_KEYS:,} values have a key that comes again, and would be lost. "
                "Write the records as an array."
            )
        file.notes["replaced"] = replaced
        return [block._replace(records=block.records - len(_replaced_in(file, block))) for block in blocks]

    def _pieces(self, file: DataFile, block: Block, data: bytes) -> list[tuple[int, bytes]]:
        """The offset and the text of each record of a block that is not lines."""
        pieces, comma, replaced = self._split(file, data), "documents" not in file.notes, _replaced_in(file, block)
        offsets = accumulate((len(piece) + comma for piece in pieces), initial=block.offset)
        return [(offset, piece) for offset, piece in zip(offsets, pieces, strict=False) if offset not in replaced]

    def _read_members(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        for block, data in zip(blocks, self._bytes_of(file, blocks), strict=True):
            records = [as_record(member) for _, member in self._pieces(file, block, data)]
            if len(records) != block.records:
                raise file.stored.changed()
            yield self._raw(file, records)


def _holds_records(file: DataFile, outline: Outline) -> DataError:
    return DataError(f'{file.name} holds {outline.advice()} If the file is one record, use field=".".')


def _refuse_lookup_tables(index: Index) -> None:
    """Such as {"a.jpg": 1, "b.jpg": 0}. Files that are one record each have keys in common."""
    files, groups = index.details.files, index.details.headings
    keys = [key for heading, _ in groups for key in heading.types]
    if np.sum(index.counts) == len(files) == len(groups) and len(set(keys)) == len(keys):
        for heading, (file,) in groups:
            if are_data(own := list(heading.types)) and not (_is_named_lines(file) or "array" in file.notes):
                raise DataError(
                    f"{file.name} is one object, whose keys look like data: {own[:3]!r:.200}. For a record of each "
                    'key, use JsonLines(..., field="*"). If the file is one record, use field=".".'
                )


def _keys_of(files: list[DataFile]) -> set[str]:
    return {key for heading, _ in by_heading(files) for key in heading.types}


def _keys_of_lines(index: Index) -> set[str]:
    """Those of the first records of the files that have several lines."""
    spans = zip(index.details.files, pairwise(index.details.first_blocks), strict=True)
    files = [file for file, (start, stop) in spans if _is_lines(file) and sum(index.counts[start:stop][:2]) > 1]
    return _keys_of(files)


def _is_named_lines(file: DataFile) -> bool:
    return format_suffix(file.name) in (".jsonl", ".ndjson")


def _is_lines(file: DataFile) -> bool:
    return not ("array" in file.notes or "keyed" in file.notes or "documents" in file.notes)


def _replaced_in(file: DataFile, block: Block) -> set[int]:
    offsets = file.notes.get("replaced", [])
    return set(offsets[bisect_left(offsets, block.offset) : bisect_left(offsets, block.offset + block.size)])
