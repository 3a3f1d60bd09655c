"""Values in folder names as pyarrow's scalars. Needs pyarrow."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ...finding import Partitions


class HivePartitions(Partitions):
    """The keys of all files of a source. Each is an int32 if all its values are, and else a string."""

    def __init__(self, paths: Sequence[str], files: Sequence[str], only_inside: bool = False) -> None:
        super().__init__(paths, files, only_inside)
        self._types = {key: _type_of(values) for key, values in self.found.items()}

    def values(self, file: str) -> dict[str, Any]:
        """A scalar for each key, which is null where the file's folders lack it."""
        texts = self.texts(file)
        return {
            key: pa.scalar(texts.get(key), pa.string()) if kind == pa.string() else _number(texts.get(key))
            for key, kind in self._types.items()
        }

    def describe(self, files: Sequence[str]) -> str:
        """It differs if the values of any file do."""
        return repr([sorted(self.texts(file).items()) for file in files])


def _type_of(values: set[str | None]) -> Any:
    try:
        return pa.array(list(values), pa.string()).cast(pa.int32()).type
    except pa.ArrowInvalid:
        return pa.string()


def _number(text: str | None) -> Any:
    return pa.array([text], pa.string()).cast(pa.int32())[0]
