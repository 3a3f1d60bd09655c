"""A place in JSON text that moves forward. It holds one chunk, and passes over values without parsing them."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from ...base.errors import DataError
from ...plan import Ints
from ...storage.datafile import DataFile
from ..text.encoding import not_decodable
from ..text.lines import newline_of
from .lexer import Lexer, is_closer

_CHUNK = 1 << 20
_LONGEST_KEY = 1 << 20
_VISIBLE = re.compile(rb"\S")
_KINDS = {b"]": "array", b"}": "object"}
_OPEN_STRING = "a string is not closed on its line. Close it."
_STRAY_BRACKET = "a bracket closes nothing. Mend the brackets."


class Spans(NamedTuple):
    """The records that end in one chunk."""

    starts: Ints
    """Where each starts, and then where the next would."""
    lines: Ints
    reached: int
    """How far that next one is known to reach."""
    text: bytes
    """The bytes from where the spans before had reached up to there."""


class Cursor:
    """`stream` is at `offset`, outside any value. The text ends at `stop`, if not before."""

    def __init__(self, stream: BinaryIO, file: DataFile, offset: int, stop: int | None = None) -> None:
        self._stream, self._file, self._stop = stream, file, stop
        self._newline, self._lexer = ord(newline_of(file)), Lexer()
        self._data, self._at, self._base, self._first_line = b"", 0, offset, 1
        self._newlines = np.zeros(0, np.int64)
        self._syntax_error: DataError | None = None
        self.checksum = 0
        """Of the chunks that have been read."""

    @property
    def line(self) -> int:
        return self._first_line + int(self._newlines.searchsorted(self._at))

    @property
    def offset(self) -> int:
        return self._base + self._at

    def restart_checksum(self) -> None:
        """Leaves the text before this place out of it."""
        self.checksum = isal_zlib.crc32(self._data[self._at :])

    def peek(self) -> bytes:
        """Moves to the next visible character and gives it, or nothing at the end."""
        while not (found := _VISIBLE.search(self._data, self._at)):
            if not self._load():
                return b""
        self._at = found.start()
        return found[0]

    def ahead(self) -> str:
        """A little of the text from here on, for a message."""
        return self._data[self._at : self._at + 40].decode(errors="replace")

    def keys(self, depth: int) -> Iterator[str]:
        """Goes through the object that starts here, stopping at each value. The caller may go into that, or not.

        `depth` counts the open brackets, with this object's.
        """
        self._expect(b"{")
        if self.peek() == b"}":
            self._at += 1
            return
        while True:
            key = self._key()
            self._expect(b":")
            yield key
            self._pass_value(depth)
            if self._expect(b",}") == b"}":
                return

    def enter_array(self) -> None:
        self._expect(b"[")

    def items(self, depth: int) -> Iterator[Spans]:
        """Goes through the array or object that starts here. Each item's span ends with its comma or bracket."""
        return self.remaining_items(depth, b"]" if self._expect(b"[{") == b"[" else b"}")

    def remaining_items(self, depth: int, closer: bytes) -> Iterator[Spans]:
        """Like `items`, from just inside the opening bracket."""
        if self.peek() != closer:
            spans = self._no_spans()
            while True:
                end = self._next(self._ends(depth, commas=False))
                stop = len(self._data) if end is None else end + 1
                ends = self._ends(depth)
                spans = self._spans(spans, ends[(ends >= self._at) & (ends < stop)], stop)
                yield spans
                if end is not None:
                    break
                if not self._load():
                    raise DataError(
                        f"{self._file.name}, line {spans.lines[-1]}: the JSON {_KINDS[closer]} is never closed. The "
                        "file is cut short, or the element that follows here lacks a bracket or a quote."
                    )
            self._at = end
        self._expect(closer)
        if depth > 1:
            # Else a stray bracket would end the records early, and the rest would be passed over.
            self._expect(b",}")
            self._at -= 1

    def documents(self) -> Iterator[Spans]:
        """Goes through all the text. Each span ends with the bracket that closes an outermost array or object."""
        self.peek()
        spans, unfinished = self._no_spans(), False
        while self._data:
            ends = self._ends(1, commas=False)
            rest = _VISIBLE.search(self._data, int(ends[-1]) + 1 if len(ends) else 0)
            unfinished = rest is not None or (unfinished and not len(ends))
            spans = self._spans(spans, ends, len(self._data))
            yield spans
            self._load()
        if unfinished:
            raise DataError(
                f"{self._file.name}, line {spans.lines[-1]}: what follows here is not a whole JSON object. The file "
                "is cut short, or a bracket or a quote is missing."
            )

    def fault(self, cause: str) -> DataError:
        return DataError(f"{self._file.name}, line {self.line}: {cause}")

    def _load(self) -> bool:
        if self._syntax_error:
            raise self._syntax_error
        self._base += len(self._data)
        self._first_line += len(self._newlines)
        size = _CHUNK if self._stop is None else min(_CHUNK, self._stop - self._base)
        self._data, self._at = self._stream.read(size), 0
        self.checksum = isal_zlib.crc32(self._data, self.checksum)
        self._masked, places, marks, in_string, depths = self._lexer.feed(self._data)
        self._newlines = places[np.flatnonzero(marks == self._newline)]
        if (wrong := (in_string & (marks <= ord("\r"))) | (depths < 0)).any():
            first = int(wrong.argmax())
            self._end_at(int(places[first]), _OPEN_STRING if in_string[first] else _STRAY_BRACKET)
            places, marks, in_string, depths = places[:first], marks[:first], in_string[:first], depths[:first]
        self._places, self._depths = places, depths
        self._closes, self._commas = is_closer(marks) & ~in_string, (marks == ord(",")) & ~in_string
        self._found: dict[tuple[int, bool], Ints] = {}
        return bool(self._data)

    def _end_at(self, place: int, cause: str) -> None:
        """No boundary can be trusted past such a fault. Going there is an error, but a caller may stop before it."""
        self._at = place
        self._syntax_error = self.fault(f"not valid JSON: {cause}")
        self._data, self._masked, self._at = self._data[: place + 1], self._masked[: place + 1], 0

    def _load_more(self) -> None:
        if not self._load():
            raise self._cut_short()

    def _cut_short(self) -> DataError:
        return self.fault("the JSON document is never closed. The file is cut short, or lacks a bracket or a quote.")

    def _ends(self, depth: int, commas: bool = True) -> Ints:
        """The closing brackets in this chunk of the arrays and objects of that depth, with or without their commas."""
        if (depth, commas) not in self._found:
            ending = self._closes & (self._depths == depth - 1)
            if commas:
                ending |= self._commas & (self._depths == depth)
            self._found[depth, commas] = self._places[ending]
        return self._found[depth, commas]

    def _next(self, places: Ints) -> int | None:
        row = places.searchsorted(self._at)
        return int(places[row]) if row < len(places) else None

    def _pass_value(self, depth: int) -> None:
        while (end := self._next(self._ends(depth))) is None:
            self._load_more()
        self._at = end

    def _expect(self, choices: bytes) -> bytes:
        if not (found := self.peek()):
            raise self._cut_short()
        if found not in choices:
            wanted = " or ".join(map(repr, choices.decode()))
            raise self.fault(f"not valid JSON: {wanted} should come before {self.ahead()!r}. Mend it.")
        self._at += 1
        return found

    def _key(self) -> str:
        text = self._expect(b'"')
        while (end := self._masked.find(b'"', self._at)) < 0:
            text += self._data[self._at :]
            if len(text) > _LONGEST_KEY:
                raise self.fault("a key is longer than 1 MB. Is a quote missing?")
            self._load_more()
        text, self._at = text + self._data[self._at : end + 1], end + 1
        try:
            key: str = json.loads(text.decode(self._file.notes["encoding"]))
        except UnicodeDecodeError as error:
            raise self.fault(f"{not_decodable(error, 'JsonLines')}.") from None
        except json.JSONDecodeError as error:
            raise self.fault(f"not valid JSON: {error.msg.removesuffix(' at')} in the key {error.doc!r:.80}.") from None
        return key

    def _no_spans(self) -> Spans:
        return Spans(np.array([self._base + self._at]), np.array([self.line]), self._base + self._at, b"")

    def _spans(self, before: Spans, ends: Ints, stop: int) -> Spans:
        starts = np.append(before.starts[-1], ends + self._base + 1)
        lines = np.append(before.lines[-1], self._newlines.searchsorted(ends) + self._first_line)
        return Spans(starts, lines, self._base + stop, self._data[self._at : stop])
