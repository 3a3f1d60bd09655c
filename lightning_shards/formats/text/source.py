"""Plain text, a line or a paragraph to a record."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ...base.errors import DataError, OptionError
from ...contract import Block, Paths, decoder
from ...storage.datafile import DataFile
from .blanks import WHITESPACE, split_at_gaps
from .lines import LineSource, newline_of
from .paragraphs import find_paragraphs


class TextLines(LineSource):
    r"""Reads plain text. A record is one line as a `str`, without its line ending.

    Blank lines are records too, so that parallel files stay aligned. To leave them out, override the `keep` hook.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        encoding: The text encoding of files that have no byte order mark. It is never guessed.
        records: "lines" or "paragraphs". A paragraph is the lines between blank lines, as one `str`. A line of only
            spaces and tabs counts as blank.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> _ = Path("poem.txt").write_text("one\ntwo\n\nthree\n")
        >>> list(ShardedDataModule(TextLines("poem.txt"), shuffle=False).loader("train"))
        [['one', 'two', '', 'three']]
        >>> list(ShardedDataModule(TextLines("poem.txt", records="paragraphs"), shuffle=False).loader("train"))
        [['one\ntwo', 'three']]
    """

    suffixes = (".txt", ".text")
    _short_name = "text"

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str = "utf-8",
        records: Literal["lines", "paragraphs"] = "lines",
        **options: Any,
    ) -> None:
        super().__init__(paths, encoding=encoding, **options)
        if records not in ("lines", "paragraphs"):
            raise OptionError(f'records={records!r} must be "lines" or "paragraphs".')
        self.records = records

    @decoder(random=False)
    def decode(self, raw: Any) -> str:
        text = self._text(raw)
        if self.records != "lines":
            return text.replace("\r\n", "\n").removesuffix("\n")
        return text[:-1].removesuffix("\r") if text.endswith("\n") else text

    def _scan_lines(self, file: DataFile, offset: int, line: int = 1) -> Iterator[Block]:
        if self.records == "lines":
            return super()._scan_lines(file, offset, line)
        return self._scan_paragraphs(file, offset)

    def _scan_paragraphs(self, file: DataFile, offset: int) -> Iterator[Block]:
        # A paragraph of just the limit still has room for CRLF and a blank line.
        limit = self.max_record_bytes + 4
        with self._open_text(file, offset) as stream:
            for found in find_paragraphs(stream, offset, newline_of(file)):
                too_long = (np.diff(found.starts, append=found.reached) > limit) & np.append(found.counts > 0, True)
                if too_long.any():
                    error = self._too_large(file, f"line {found.lines[too_long.argmax()]}")
                    raise DataError(f'{error} If no blank lines separate the records, leave out records="paragraphs".')
                yield from self._cut(file, 0, found.starts, found.lines, found.counts)
        file.notes.update(records=self.records, checksum=found.checksum)

    def _blank_bytes(self, file: DataFile) -> bytes:
        return b"" if self.records == "lines" else WHITESPACE

    def _skips_gaps(self, file: DataFile) -> bool:
        return self.records != "lines"

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        if self.records == "lines":
            return super()._split(file, data)
        newline = newline_of(file)
        return [piece.replace(newline, b"\n") for piece in split_at_gaps(data, newline)]
