"""Files that are listed but not indexed, for `sharding="files"`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ..errors import OptionError
from .contract.files import FileSource, index_files, list_files
from .contract.indexing import sample_of
from .contract.source import Source
from .indexed import IndexedSource


class FileList:
    def __init__(self, source: Source, cache_dir: Path) -> None:
        if not isinstance(source, FileSource):
            raise OptionError(f'sharding="files" deals out files, and {source!r} is not a file format. Use "auto".')
        self.source, self._cache_dir = source, cache_dir
        self.files = list_files(source, cache_dir)
        self.sizes = [file.size for file in self.files]
        ends = b"".join(map(sample_of, self.files[:1] + self.files[-1:]))
        self._digest = hashlib.blake2b(ends + repr(self.sizes).encode(), digest_size=8).hexdigest()

    def fingerprint(self) -> dict[str, int | str]:
        return {"files": len(self.sizes), "bytes": sum(self.sizes), "content": self._digest}

    def name(self, number: int) -> str:
        return self.files[number].name

    def indexed(self, numbers: Sequence[int]) -> IndexedSource:
        """Indexes some of the files, when a reader gets to them."""
        index = index_files(self.source, [self.files[number] for number in numbers], self._cache_dir, quiet=True)
        return IndexedSource(self.source, self._cache_dir, index)
