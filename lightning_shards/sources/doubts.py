"""Gathers all doubts about some data. Training, `plan` and `check` warn of the same ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..storage.stored import StoredFile
from .contract.doubt import Doubt
from .contract.files import FileSource
from .contract.indexing import FileLayout
from .file_list import FileList
from .indexed import IndexedSource
from .listing_doubts import listing_doubts

# With sharding="files", a file up to this size is indexed at the start, to stand for the others.
_SAMPLE_FILE = 16 << 20


def doubts_about(data: IndexedSource | FileList) -> list[str]:
    if isinstance(data, FileList):
        smallest = sorted(range(len(data.sizes)), key=data.sizes.__getitem__)[:1]
        samples = [data.indexed([number]) for number in smallest if data.sizes[number] <= _SAMPLE_FILE]
        in_files = [doubt for sample in samples for doubt in _in_files(sample)]
        return _one_of_each_kind([*listing_doubts(data.source, data.files), *in_files])
    texts = [text for part in data.parts() for text in doubts_about(part)]
    if isinstance(data.source, FileSource):
        texts += _one_of_each_kind([*listing_doubts(data.source, files_of(data)), *_in_files(data)])
    return list(dict.fromkeys(texts))


def files_of(data: IndexedSource | FileList) -> list[StoredFile]:
    if isinstance(data, FileList):
        return data.files
    if isinstance(layout := data.index.details, FileLayout):
        return [file.stored for file in layout.files]
    return [file for part in data.parts() for file in files_of(part)]


def warn_of(doubts: Iterable[str]) -> None:
    for text in doubts:
        warnings.warn(text, stacklevel=1)


def _in_files(data: IndexedSource) -> Iterator[Doubt]:
    source, layout = data.source, data.index.details
    if isinstance(source, FileSource) and isinstance(layout, FileLayout):
        for file, start, stop in zip(layout.files, layout.first_blocks, layout.first_blocks[1:], strict=False):
            yield from source._doubts(file, layout.blocks(start, min(stop, start + 2)))  # noqa: SLF001 - not for users


def _one_of_each_kind(doubts: list[Doubt]) -> list[str]:
    by_kind = defaultdict(list)
    for doubt in doubts:
        by_kind[doubt.kind].append(doubt.text)
    return [first + (f" The same goes for {len(rest):,} more." if rest else "") for first, *rest in by_kind.values()]
