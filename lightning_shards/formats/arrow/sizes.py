"""How many bytes Arrow's rows and strings take."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_BYTE_STRINGS = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()}
_BYTE_STRING_IDS = {kind.id for kind in _BYTE_STRINGS}


def first_row_above(batch: Any, limit: int) -> int | None:
    """The first row that takes more than `limit` bytes."""
    if batch.get_total_buffer_size() <= limit or sum(map(_leaf_bytes, _leaves(batch.columns))) <= limit:
        return None
    if batch.num_rows == 1:
        return 0
    half = batch.num_rows // 2
    if (row := first_row_above(batch.slice(0, half), limit)) is not None:
        return row
    row = first_row_above(batch.slice(half), limit)
    return None if row is None else half + row


def string_bytes(batch: Any) -> list[int]:
    """For each of a batch's Parquet columns, the total length of its strings, however Arrow holds them."""
    return [_leaf_bytes(leaf) if leaf.type.id in _BYTE_STRING_IDS else 0 for leaf in _leaves(batch.columns)]


def _leaves(columns: list[Any]) -> Iterator[Any]:
    for column in columns:
        kind = column.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from _leaves([column.storage])
        elif pa.types.is_dictionary(kind):
            yield column.dictionary_decode()
        elif pa.types.is_map(kind):
            first, end = column.offsets[0].as_py(), column.offsets[-1].as_py()
            yield from _leaves([column.values[first:end]])
        elif pa.types.is_struct(kind):
            yield from _leaves(column.flatten())
        elif kind.num_fields:
            yield from _leaves([column.flatten()])
        else:
            yield column


def _leaf_bytes(leaf: Any) -> int:
    if leaf.type.id not in _BYTE_STRING_IDS:
        return leaf.nbytes
    if leaf.type in (pa.string_view(), pa.binary_view()):
        leaf = leaf.cast(pa.large_binary())
    return pc.sum(pc.binary_length(leaf)).as_py() or 0
