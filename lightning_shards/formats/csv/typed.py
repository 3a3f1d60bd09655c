"""Blocks as columns with types. Whichever way a block is split into cells, pyarrow parses every float."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...base.errors import BadValuesError
from ...base.sizes import gathered
from ...contract import Block, Rows, concat
from ...contract.arrow_rows import ArrowTable
from ...plan import Ints
from .bulk import read_columns
from .first_row import MISSING
from .schema import Schema, cells_of

# A call to pyarrow costs as much as parsing some 20 KB, so neighbouring blocks share one.
_AT_ONCE = 1 << 20
# pyarrow parses nothing that this refuses, and it spares an exception for each bad cell.
_FLOAT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan.*|inf.*)$"
_is_decimal = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]{1,4})?").fullmatch
_is_hex = re.compile(r"0[xX][0-9a-fA-F]{1,16}").fullmatch


def typed_blocks(
    schema: Schema, blocks: Iterable[tuple[Block, bytes]], rows_in: Callable[[Block, bytes], list[bytes]]
) -> Iterator[Rows]:
    """`rows_in` cuts a block into its rows."""
    types = _types_of(schema)
    for group in gathered(blocks, lambda pair: len(pair[1]), _AT_ONCE):
        data, count = b"".join(data for _, data in group), sum(block.records for block, _ in group)
        causes: NDArray[np.object_] | None = None
        if schema.added or (batch := read_columns(schema, data, count, types)) is None:
            causes = np.full(count, None)
            if (texts := _texts_of(schema, data, count)) is None:
                texts = _split(schema, [row for pair in group for row in rows_in(*pair)], causes)
            batch = _converted(texts, types, causes)
        at = 0
        for block, _ in group:
            table = ArrowTable(batch.slice(at, block.records) if len(group) > 1 else batch)
            yield table if causes is None else _with_causes(table, causes[at : at + block.records])
            at += block.records


def _types_of(schema: Schema) -> tuple[str, ...]:
    types = schema.options.types
    if isinstance(types, dict):
        return tuple(types.get(key, "string") for key in schema.keys)
    return tuple(types if types and key not in schema.words else "string" for key in schema.keys)


def _texts_of(schema: Schema, data: bytes, count: int) -> Any | None:
    """As `read_columns`, with every cell as text, and with those from the names of folders."""
    places, named = schema.places or range(len(schema.keys)), len(schema.names)
    own = [place for place in places if place < named] or [0]
    keys = list(map(str, own))
    batch = read_columns(schema._replace(keys=keys, places=own), data, count, ("string",) * len(own))
    if batch is None:
        return None
    columns = dict(zip(own, batch.columns, strict=True))
    columns |= {place: pa.repeat(text, count) for place, text in enumerate(schema.added, named)}
    return pa.RecordBatch.from_arrays([columns[place] for place in places], schema.keys)


def _split(schema: Schema, rows: list[bytes], causes: NDArray[np.object_]) -> Any:
    """A record batch of the cells that `decode` would give. It notes in `causes` why a row has none."""
    table = []
    for number, row in enumerate(rows):
        try:
            table.append(cells_of(schema, row))
        except ValueError as error:
            causes[number] = str(error)
            table.append(["0"] * len(schema.keys))
    return pa.RecordBatch.from_arrays([pa.array(cells, pa.string()) for cells in zip(*table, strict=True)], schema.keys)


def _converted(texts: Any, types: tuple[str, ...], causes: NDArray[np.object_]) -> Any:
    """The record batch with these types. It notes in `causes` each row's first cell that is no number."""
    names, columns = texts.schema.names, texts.columns
    for place, (name, kind, cells) in enumerate(zip(names, types, texts.columns, strict=True)):
        if kind != "string":
            columns[place], bad = _numbers(pc.ascii_trim(cells, " \t"), pa.type_for_alias(kind))
            for row in bad:
                causes[row] = causes[row] or _not_a_number(name, kind, cells[row])
    return pa.RecordBatch.from_arrays(columns, names)


def _numbers(texts: Any, kind: Any) -> tuple[Any, list[int]]:
    """The numbers, with 0 for each text that is none, and the places of those."""
    if pa.types.is_integer(kind):
        return _integers(texts, kind)
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING)), "nan", texts)
    try:
        return texts.cast(kind), []
    except pa.ArrowInvalid:
        good = pc.match_substring_regex(texts, _FLOAT)
    if refused := _refused(texts.filter(good), kind):
        good = pc.and_not(good, pc.is_in(texts, pa.array(refused, pa.string())))
    return pc.if_else(good, texts, "0").cast(kind), np.flatnonzero(~good.to_numpy(zero_copy_only=False)).tolist()


def _integers(texts: Any, kind: Any) -> tuple[Any, list[int]]:
    if not pc.any(pc.starts_with(texts, "0x", ignore_case=True)).as_py():
        with suppress(pa.ArrowInvalid):
            return texts.cast(kind), []
    limits, coded = np.iinfo(str(kind)), texts.dictionary_encode()
    values = [_whole_number(text, limits.min, limits.max) for text in coded.dictionary.to_pylist()]
    numbers = pa.array(values, kind).take(coded.indices)
    return numbers.fill_null(0), np.flatnonzero(numbers.is_null().to_numpy(zero_copy_only=False)).tolist()


def _whole_number(text: str, least: int, most: int) -> int | None:
    """Also of 1.0 and 1e+00, as pandas and NumPy write whole numbers among floats."""
    number = Decimal(text) if _is_decimal(text) else int(text, 16) if _is_hex(text) else None
    return int(number) if number is not None and least <= number <= most and number == int(number) else None


def _refused(texts: Any, kind: Any) -> list[str]:
    """pyarrow tells only whether all of them parse."""
    try:
        texts.cast(kind)
    except pa.ArrowInvalid:
        texts = texts.unique()
        half = len(texts) // 2
        return _refused(texts[:half], kind) + _refused(texts[half:], kind) if half else texts.to_pylist()
    return []


def _not_a_number(name: str, kind: str, cell: Any) -> str:
    start = cell.as_buffer()[:80].to_pybytes().decode(errors="ignore")
    if not start.strip():
        return (
            f"the cell in column {name!r} is empty, which {kind} cannot hold. To get NaN, give that column a float "
            "type in Csv(..., types={...})"
        )
    return (
        f"the cell {start!r} in column {name!r} is not a number of type {kind}. Correct it, or give the column another "
        "type in Csv(..., types={...}), or none to keep it as text"
    )


def _with_causes(table: Rows, causes: NDArray[np.object_]) -> Rows:
    """`causes` has None for each good row, and says what is wrong with any other."""
    return _TableWithBadRows(table, causes) if np.count_nonzero(causes) else table


class _TableWithBadRows(Rows):
    """Rows that did not parse fail only when a stage converts them, in the reader that owns them.

    The table has a stand-in for each, so that a window's blocks still join into one table.
    """

    def __init__(self, table: Rows, causes: NDArray[np.object_]) -> None:
        self.table, self.causes = table, causes

    def __len__(self) -> int:
        return len(self.causes)

    def take(self, rows: Ints) -> Rows:
        return _with_causes(self.table.take(rows), self.causes[rows])

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        return cls(concat([part.table for part in parts]), np.concatenate([part.causes for part in parts]))

    def records(self) -> list[Any]:
        self._fail()

    def has_fields(self) -> bool:
        self._fail()

    def _fail(self) -> NoReturn:
        raise BadValuesError({row: ValueError(self.causes[row]) for row in np.flatnonzero(self.causes).tolist()})
