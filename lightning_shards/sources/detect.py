"""From what a user gives as a split to a source."""

import os

from ..errors import DataError, OptionError
from ..formats.csv.source import Csv
from ..formats.json.source import JsonLines
from ..formats.numpy.source import Arrays, refuse_bare_npz
from ..formats.parquet.source import Parquet
from ..formats.tar.source import Tar
from ..formats.text.source import TextLines
from ..storage.discovery import find_files
from ..storage.names import format_suffix
from .contract.files import FileSource, Paths
from .contract.source import Source

Data = Source | Paths

FORMATS: list[type[FileSource]] = [JsonLines, TextLines, Csv, Parquet, Arrays, Tar]
_BY_SUFFIX = {suffix: source for source in FORMATS for suffix in source.suffixes}


def check_data(data: object, option: str) -> None:
    """Refuses what is neither paths nor a source, without touching a file."""
    listed = data if isinstance(data, list | tuple) else [data]
    if not isinstance(data, Source) and not all(isinstance(path, str | os.PathLike) for path in listed):
        raise OptionError(
            f"{option} takes a path, a list of paths or a Source, not {type(data).__name__}. Wrap a dataset or "
            "a list of records in FromDataset(...), and a generator function in FromIterable(...)."
        )


def as_source(data: Data, *, text_by_default: bool = False) -> Source:
    """A source as it is, or the one that the files' extensions call for."""
    check_data(data, "The data")
    if isinstance(data, Source):
        return data
    paths = TextLines(data).paths
    examples: dict[type[FileSource], str] = {}
    files = find_files(paths, list(_BY_SUFFIX))
    for file in [file for file in files if file.size] or files[:1]:
        source = _BY_SUFFIX.get(format_suffix(file.name), TextLines if text_by_default else None)
        if source is None:
            names = ", ".join(source.__name__ for source in FORMATS)
            raise DataError(
                f"The format of {file.name} does not follow from its extension. Name it with one of {names}, "
                "as in TextLines(path)."
            )
        examples.setdefault(source, file.name)
    if len(examples) > 1:
        found = ", ".join(f"{source.__name__} ({name})" for source, name in examples.items())
        raise DataError(f"The files are of several formats: {found}. Choose with a glob, or by naming the source.")
    (chosen,) = examples
    if chosen is Arrays:
        refuse_bare_npz(files)
    return chosen(paths)
