"""Which of a table's columns a record has: those of its file, and those that its folders' names give."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...base.errors import DataError
from ...contract import TEXT, Fit


class ColumnSelection(NamedTuple):
    """For one file."""

    wanted: Sequence[str] | None
    from_folders: Mapping[str, Any]
    """A pyarrow scalar for each partition key."""

    def among(self, file: str, names: list[str]) -> list[str]:
        """The columns to read from a file that has these."""
        known = set(names)
        if missing := [name for name in self.wanted or () if name not in known and name not in self.from_folders]:
            cure = "Name in columns= only those that every file has."
            if any(f"{name}=" in file for name in missing) and not self.from_folders:
                cure = 'For the values in folder names, pass partitioning="hive", and the folder above those.'
            raise DataError(f"{file} has no column {', '.join(map(repr, missing))}. Its columns are {names}. {cure}")
        chosen = [name for name in self.wanted or names if name in known]
        if len(known) < len(names) and (twice := [name for name in chosen if names.count(name) > 1]):
            raise DataError(
                f"{file} has two columns named {twice[0]!r}, and a record can hold only one. "
                "Rename one, or leave them out with columns=[...]."
            )
        return chosen

    def completed(self, batch: Any) -> Any:
        """Like `batch`, for columns that were read as a record batch."""
        if self.from_folders:
            return self.batch(dict(zip(batch.schema.names, batch.columns, strict=True)), batch.num_rows)
        return batch.select(list(self.wanted)) if self.wanted else batch

    def batch(self, columns: dict[str, Any], rows: int) -> Any:
        """A record batch of the arrays that were read, and of the values from the folders."""
        import pyarrow as pa

        for name, value in self.from_folders.items():
            # pyarrow refuses a file whose own column of that name has another type. That column knows better.
            if name in (self.wanted or [name]) and (name not in columns or columns[name].type == value.type):
                columns[name] = pa.repeat(value, rows)
        if not (names := list(self.wanted or columns)):
            return without_columns(rows)
        return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def type_name(kind: Any) -> str:
    """For `note_columns`."""
    import pyarrow as pa

    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) in ("string", "large_string", "string_view"):
        return TEXT
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) else ""


def fitted(batch: Any, fit: Fit | None) -> Any:
    if fit is None:
        return batch
    import pyarrow as pa

    for name, kind in fit.types.items():
        place = batch.schema.get_field_index(name)
        # Whole numbers that a float cannot hold stay as they are.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            batch = batch.set_column(place, name, batch.column(place).cast(pa.type_for_alias(kind)))
    return batch.select(fit.names(batch.schema.names))


def without_columns(rows: int) -> Any:
    import pyarrow as pa

    return pa.record_batch([pa.nulls(rows)], [""]).select([])
