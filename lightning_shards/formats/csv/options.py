"""The options of `Csv` that say how cells are written, what columns are called, and which of them a record has."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...base.checks import check_names
from ...base.errors import OptionError
from .dialect import ALIGNED

_TYPES = "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905


class TableOptions(NamedTuple):
    quotechar: str = '"'
    escapechar: str | None = None
    header: bool | None = None
    names: list[str] | None = None
    columns: list[str] | None = None
    fill: str | None = None
    types: str | dict[str, str] | None = None

    @property
    def has_header(self) -> bool:
        return self.names is None if self.header is None else self.header

    def stated(self) -> dict[str, Any]:
        """Those that change what a file's bytes mean. A `header` that says what holds anyway is not one."""
        implied = self._replace(header=None) if self.has_header == (self.names is None) else self
        return {name: value for name, value in implied._asdict().items() if value != self._field_defaults[name]}


def checked_options(delimiter: str | None, given: TableOptions) -> TableOptions:
    """With lists copied, and types under NumPy's names."""
    marks = {"quotechar": given.quotechar} | ({} if given.escapechar is None else {"escapechar": given.escapechar})
    for option, mark in marks.items():
        if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()) or mark.isspace() or mark in ",;|":
            cure = " For a file with no quoting, give quoting=False." if option == "quotechar" else ""
            raise OptionError(f"{option}={mark!r} must be one ASCII character, and no space or delimiter.{cure}")
    if given.quotechar == given.escapechar:
        raise OptionError(
            f"escapechar={given.escapechar!r} is the quote. Leave it out: doubled quotes are always read."
        )
    if delimiter is not None and not _is_delimiter(delimiter, "".join(marks.values())):
        raise OptionError(
            f'delimiter={delimiter!r} must be the ASCII characters between cells, such as ";", "::" or a tab, or else '
            f'"{ALIGNED}". It is not a pattern, and cannot hold the quote or the escape character.'
        )
    if given.header is not None and not isinstance(given.header, bool):
        raise OptionError(
            f"header={given.header!r} must be True, False or None. For lines above the header, give skip_lines."
        )
    if given.fill is not None and not isinstance(given.fill, str):
        raise OptionError(f'fill={given.fill!r} must be the text of a missing cell, such as "", "0" or "nan".')
    return given._replace(
        names=check_names("names", given.names, '["text", "label"]'),
        columns=check_names("columns", given.columns, '["text", "label"]'),
        types=checked_types(given.types),
    )


def _is_delimiter(text: object, marks: str) -> bool:
    if text == ALIGNED:
        return True
    if not (isinstance(text, str) and text and text.isascii()) or set(text) & set(marks + "\r\n"):
        return False
    # "tab", "\\t" and "\\s+" are meant as something else, and would give one column.
    return len(text) == 1 or not (text.isalpha() or "\\" in text)


def checked_types(types: object) -> str | dict[str, str] | None:
    if not isinstance(types, Mapping):
        return None if types is None else _type_name(types)
    if not types or not all(isinstance(name, str) for name in types):
        raise OptionError(f'types={types!r:.200} must give types by column name, as in {{"label": "int64"}}.')
    return {name: _type_name(types[name]) for name in sorted(types)}


def _type_name(kind: Any) -> str:
    with suppress(TypeError, ValueError, SyntaxError):
        if kind is not None and (name := np.dtype(kind).name) in _TYPES:
            return name
    raise OptionError(
        f"types= takes one of {', '.join(_TYPES)}, or a dict of those by column name, and not {kind!r:.80}. "
        "A column that the dict leaves out is text."
    )
