"""JSON objects that follow one another, and that line ends do not separate."""

import json
import re

# An empty object is on one line, indented or not, so it tells nothing.
_SKIPPED = re.compile(rb"\s*(?:\{\}[ \t\r]*\n\s*)*")
_VISIBLE = re.compile(rb"\S")
_JOINED = re.compile(rb"\}\s*\{")


def is_spread(head: bytes, newline: bytes, named_lines: bool) -> bool:
    """Whether a file that starts so holds such objects, and is not JSON lines whose first line may be broken."""
    skipped = _SKIPPED.match(head)
    start = skipped.end() if skipped else 0
    end = start + len(head[start:].partition(newline)[0])
    first, found = head[start:end].rstrip(), _VISIBLE.search(head, end)
    if not found:
        return bool(_JOINED.search(first) and _JOINED.match(first, _end_of_value(first) - 1))
    if not first.startswith((b"{", b"[")):
        return False
    following = found[0]
    if first + following in (b'{"', b"[{"):
        return True
    if named_lines or (first.endswith((b"}", b"]")) and following == first[:1]):
        return False
    if first.endswith((b"{", b"[")) or (first.endswith(b",") and following != b"{"):
        return True
    return len(first) < _end_of_value(head[start:])


def _end_of_value(data: bytes) -> int:
    """0 unless the data starts with a whole valid value."""
    try:
        return json.JSONDecoder().raw_decode(data.decode("latin-1"))[1]
    except (ValueError, RecursionError):
        return 0
