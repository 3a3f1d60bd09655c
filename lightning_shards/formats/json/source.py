"""JSON, a value to a line or one array to a file."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from ...errors import DataError
from ...sources.contract.index_key import IndexKey
from ...sources.contract.indexing import Block
from ...sources.contract.source import decoder
from ...storage.datafile import DataFile
from ...storage.names import format_suffix
from ..text.lines import WHITESPACE, LineSource, newline_of
from .array import NotOneArray, find_elements, split_elements
from .rows import JsonRows, decode_one

_HEAD = 1 << 16


class JsonLines(LineSource):
    """A record is the parsed value of a line, as `json.loads` gives it. Blank lines are not records.

    If a file holds one array and is not named `.jsonl` or `.ndjson`, its elements are the records.
    """

    suffixes = (".jsonl", ".ndjson", ".json")
    _index_key = IndexKey("lightning_shards.sources.json_lines")

    def scan(self, file: DataFile) -> Iterator[Block]:
        if format_suffix(file.name) not in (".jsonl", ".ndjson"):
            offset = self._sniff(file)
            with self._open_text(file, offset, _HEAD) as stream:
                head = stream.read(_HEAD)
            if head.lstrip().startswith(b"{"):
                _refuse_spread_object(file, head)
            elif head.lstrip()[:1] in b"[":
                with suppress(NotOneArray):
                    return iter(self._scan_array(file, offset, cr=b"\r" in head and b"\n" not in head))
        return super().scan(file)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        if "array" not in file.notes:
            return super().locate_in(file, block, row)
        (data,) = self._bytes_of(file, [block])
        elements = split_elements(data)
        start = sum(map(len, elements[: row + 1])) + row - len(elements[row].lstrip())
        line = block.line + data.count(newline_of(file), 0, start)
        # A whole array may be on one line. Offsets into recoded text would match no editor's.
        return f"line {line}" if "recode" in file.notes else f"line {line}, byte {block.offset + start}"

    @decoder(bulk=lambda source, lines: JsonRows(list(lines), source.decode), random=False)
    def decode(self, raw: Any) -> Any:
        try:
            return decode_one(raw)
        except (ValueError, TypeError, msgspec.DecodeError, RecursionError):
            # msgspec refuses some lines that json takes (NaN, lone surrogates), and explains less.
            text = self._text(raw)
        try:
            # Files joined with `cat` bring their byte order marks along.
            return json.loads(text.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            raise ValueError(_not_json(error)) from None
        except RecursionError:
            raise ValueError("the JSON value is nested too deeply") from None

    def _blank_bytes(self, file: DataFile) -> bytes:
        return WHITESPACE

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        return split_elements(data) if "array" in file.notes else super()._split(file, data)

    def _scan_array(self, file: DataFile, offset: int, cr: bool) -> list[Block]:
        """A list, since only what follows the array shows that it was not the first of many lines."""
        blocks: list[Block] = []
        with self._open_text(file, offset) as stream:
            for found in find_elements(stream, file.name, b"\r" if cr else b"\n"):
                too_long = np.flatnonzero(np.diff(found.starts, append=found.reached) > self.max_record_bytes + 1)
                if len(too_long):
                    raise self._too_large(file, f"line {found.lines[too_long[0]]}")
                blocks += self._cut(file, offset, found.starts, found.lines, np.ones_like(found.starts[1:]))
        file.notes.update(array=True, checksum=found.checksum)
        if cr:
            file.notes["cr"] = True
        return blocks


def _refuse_spread_object(file: DataFile, head: bytes) -> None:
    """Tells an object that goes on over several lines from JSON lines whose first line is broken."""
    lines = [line.strip() for line in head.splitlines() if line.strip()]
    if len(lines) < 2 or (lines[0].endswith(b"}") and lines[1].startswith(b"{")):
        return
    if lines[0].endswith((b"{", b"[")) or (lines[0].endswith(b",") and not lines[1].startswith(b"{")):
        raise DataError(
            f"{file.name} holds a pretty-printed JSON object, not an array of records or a record to a line. "
            "Write its records a line each, as `jq -c '.data[]'` does for those under the key \"data\"."
        )


def _not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "not valid JSON: the array has a comma too many. Remove it"
    if text in ("[", "{"):
        return (
            f"not valid JSON: {text!r} starts a value that goes on over several lines. Write each record on one "
            "line (`jq -c`), or if the file is one array, name it .json"
        )
    place = max(error.pos - (len(error.doc) - len(error.doc.lstrip())), 0)
    near = text[max(place - 40, 0) : place + 40]
    return f"not valid JSON: {error.msg.removesuffix(' at')} at character {place + 1} of the record, in {near!r}"
