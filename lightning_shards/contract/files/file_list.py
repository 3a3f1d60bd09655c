"""Files that are listed but not indexed, for `sharding="files"`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ...base.errors import OptionError
from ...storage.stored import StoredFile
from ..indexed import IndexedSource
from ..source import Source
from .indexing import sample_of
from .source import FileSource


class FileList:
    def __init__(self, source: Source, cache_dir: Path) -> None:
        if not isinstance(source, FileSource):
            raise OptionError(f'sharding="files" deals out files, and {source!r} is not a file format. Use "auto".')
        self.source, self._cache_dir = source, cache_dir
        self.files = source._list_files(cache_dir)
        self.sizes = [file.size for file in self.files]
        self.order: Sequence[str] = ()
        """Of the columns."""
        ends = b"".join(map(sample_of, self.files[:1] + self.files[-1:]))
        self._digest = hashlib.blake2b(ends + repr(self.sizes).encode(), digest_size=8).hexdigest()

    def fingerprint(self) -> dict[str, int | str]:
        return {"files": len(self.sizes), "bytes": sum(self.sizes), "content": self._digest}

    def stored_files(self) -> list[StoredFile]:
        return self.files

    def name(self, number: int) -> str:
        return self.files[number].name

    def indexed(self, numbers: Sequence[int]) -> IndexedSource:
        """Indexes some of the files, when a reader gets to them."""
        index = self.source._index_of([self.files[number] for number in numbers], self._cache_dir, quiet=True)
        index.details.order_columns(self.order)
        return IndexedSource(self.source, self._cache_dir, index)
