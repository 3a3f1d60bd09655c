"""Notices files that have the same columns in another order. A hook gets them in the order of its records' file."""

import zlib
from collections.abc import Iterable, Sequence

from ...storage.datafile import DataFile


def note_columns(file: DataFile, names: Sequence[str]) -> None:
    """As two checksums, since a table may have thousands of columns."""
    file.findings["columns"] = [zlib.crc32(ascii(order).encode()) for order in (sorted(names), list(names))]


def files_in_another_order(files: Iterable[DataFile]) -> tuple[str, str] | None:
    firsts: dict[int, tuple[int, str]] = {}
    for file in files:
        if "columns" in file.findings:
            names, order = file.findings["columns"]
            if (first := firsts.setdefault(names, (order, file.name)))[0] != order:
                return first[1], file.name
    return None
