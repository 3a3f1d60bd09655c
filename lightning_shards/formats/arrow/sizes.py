"""How many bytes Arrow's rows and strings take."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_BYTE_STRINGS = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()}
_BYTE_STRING_IDS = {kind.id for kind in _BYTE_STRINGS}


class OversizeError(Exception):
    """One row is larger than a record may be, or `count` rows that are read together need too much memory."""

    def __init__(self, row: int, count: int = 1) -> None:
        super().__init__(row, count)
        self.row, self.count = row, count


def first_row_above(batch: Any, limit: int) -> int | None:
    """The first row that takes more than `limit` bytes."""
    return None if batch.get_total_buffer_size() <= limit else first_expanded_row_above(batch, limit)


def first_expanded_row_above(batch: Any, limit: int) -> int | None:
    """Also for a small batch, whose rows may use a string of a dictionary many times."""
    if sum(map(_leaf_bytes, leaves_of(batch.columns))) <= limit:
        return None
    if batch.num_rows == 1:
        return 0
    half = batch.num_rows // 2
    if (row := first_expanded_row_above(batch.slice(0, half), limit)) is not None:
        return row
    row = first_expanded_row_above(batch.slice(half), limit)
    return None if row is None else half + row


def string_bytes(batch: Any) -> list[int]:
    """For each of a batch's Parquet columns, the total length of its strings, however Arrow holds them."""
    return [_leaf_bytes(leaf) if _holds_strings(leaf.type) else 0 for leaf in leaves_of(batch.columns)]


def leaves_of(columns: list[Any]) -> Iterator[Any]:
    """The arrays without children. Strings that lie in a dictionary stay there."""
    for column in columns:
        kind = column.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from leaves_of([column.storage])
        elif pa.types.is_dictionary(kind):
            yield column if _holds_strings(kind) else column.dictionary_decode()
        elif pa.types.is_map(kind):
            first, end = column.offsets[0].as_py(), column.offsets[-1].as_py()
            yield from leaves_of([column.values[first:end]])
        elif pa.types.is_struct(kind):
            yield from leaves_of(column.flatten())
        elif kind.num_fields:
            yield from leaves_of([column.flatten()])
        else:
            yield column


def _holds_strings(kind: Any) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind).id in _BYTE_STRING_IDS


def _leaf_bytes(leaf: Any) -> int:
    return (pc.sum(_lengths(leaf)).as_py() or 0) if _holds_strings(leaf.type) else leaf.nbytes


def _lengths(strings: Any) -> Any:
    if pa.types.is_dictionary(strings.type):
        return _lengths(strings.dictionary).take(strings.indices)
    if strings.type in (pa.string_view(), pa.binary_view()):
        strings = strings.cast(pa.large_binary())
    return pc.binary_length(strings)
