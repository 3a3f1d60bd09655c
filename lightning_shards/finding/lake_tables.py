"""Refuses the folders of tables that keep their deleted and replaced rows among the live ones."""

import re
from collections.abc import Iterator, Sequence

from ..base.errors import DataError
from ..storage.names import PARQUET_SUFFIXES, format_suffix
from .walk import Tree

_CURES = {
    "a Delta": "Parquet(deltalake.DeltaTable({table!r}).file_uris()). If the table has deletion vectors, first run "
    "REORG TABLE ... APPLY (PURGE) on it",
    "a Hudi": "the newest base file of each file group, after a compaction. Or export the table as plain Parquet",
    "an Iceberg": "Parquet([task.file.file_path for task in table.scan().plan_files()]), with pyiceberg. If the table "
    "has delete files, export it as plain Parquet",
}
_ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")
# By these names, a table's "data" folder is known where the folder above it is not listed.
_ICEBERG_FILE = re.compile(r"(.*/)data/(.*/)?[0-9]{5}-[0-9]+-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*")


def refuse_lake_tables(tree: Tree, taken: Sequence[str]) -> None:
    for kind, folder in _tables(tree, taken):
        inside = (path for path in taken if (tree.start + path).startswith(folder))
        if any(format_suffix(path) in PARQUET_SUFFIXES for path in inside):
            table = folder.rstrip("/\\")
            raise DataError(
                f"{table} is {kind} table, whose folder also holds the rows that were deleted or replaced. Pass its "
                f"live files as a list: {_CURES[kind].format(table=table)}."
            )


def _tables(tree: Tree, taken: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from (("a Delta", folder) for folder in tree.folders_with("_delta_log"))
    yield from (("a Hudi", folder) for folder in tree.folders_with(".hoodie"))
    for folder in tree.folders_with("metadata"):
        if folder.startswith(tree.start):
            (held,) = tree.children([f"{folder.removeprefix(tree.start)}metadata{tree.sep}"], for_glob=True)
            if any(_ICEBERG_METADATA.fullmatch(name) for name, _ in held.files):
                yield "an Iceberg", folder
    if match := _ICEBERG_FILE.fullmatch(tree.start + taken[0]):
        yield "an Iceberg", match[1]
