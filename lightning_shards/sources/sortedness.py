"""Notices, as a stream is read, that it is sorted by a label."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

# Of each buffer's worth of items, about so many are looked at.
_LOOKS = 256
# Two values that each come so often in a row are no chance.
_LONG_RUN = 12
_FIELDS, _LONGEST_TEXT = 64, 200


class SortWatch:
    """A field stays suspect while each of its values comes in one long run. In most streams, soon none is."""

    def __init__(self, buffer_records: int) -> None:
        self._buffer, self._every, self._seen = buffer_records, max(buffer_records // _LOOKS, 1), 0
        self._runs: dict[str, dict[Any, int]] | None = None
        """For each suspect field: its values in the order in which they came, and how often each has."""
        self._found: str | None = None

    def sorted_by(self, block: list[Any]) -> str | None:
        """Takes the next items. It gives a field once, when that is sorted and the stream has outgrown the buffer."""
        for item in block[-self._seen % self._every :: self._every] if self._runs != {} else ():
            self._look_at(dict(_labels_in(item)))
        self._seen += len(block)
        if self._found is None or self._seen <= self._buffer:
            return None
        found, self._found, self._runs = self._found, None, {}
        return found

    def _look_at(self, labels: dict[str, Any]) -> None:
        if self._runs is None:
            self._runs = {field: {} for field in labels}
        for field, runs in list(self._runs.items()):
            value = labels.get(field)
            last = next(reversed(runs), value)
            if value != last and (value in runs or (len(runs) > 1 and runs[last] < _LONG_RUN)):
                del self._runs[field]
                continue
            runs[value] = runs.get(value, 0) + 1
            if runs[value] == _LONG_RUN and sum(count >= _LONG_RUN for count in runs.values()) > 1:
                self._found = field


def _labels_in(item: Any) -> Iterator[tuple[str, Any]]:
    """Its single numbers and short texts, each with the field's name for a message."""
    fields: Iterable[tuple[str, Any]] = [("their value", item)]
    if isinstance(item, Mapping):
        fields = ((repr(key), value) for key, value in item.items())
    elif isinstance(item, tuple):
        fields = ((f"item[{place}]", value) for place, value in enumerate(item))
    for name, value in islice(fields, _FIELDS):
        if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT):
            yield name, value
        elif getattr(value, "ndim", None) == 0 and hasattr(value, "item") and isinstance(value.item(), int | float):
            yield name, value.item()
