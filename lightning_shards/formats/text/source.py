"""Plain text, a line to a record."""

from typing import Any

from ...sources.contract.source import decoder
from .lines import LineSource


class TextLines(LineSource):
    """A record is a line as `str`, without its ending. Blank lines are records too."""

    suffixes = (".txt", ".text")

    @decoder(random=False)
    def decode(self, raw: Any) -> str:
        text = self._text(raw)
        return text[:-1].removesuffix("\r") if text.endswith("\n") else text
