"""Gathers all doubts about some data. Training, `plan` and `check` warn of the same ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from ..errors import printable
from ..formats.files.source import Files, doubts_about_files
from ..storage.stored import StoredFile
from .aligned import Aligned
from .contract.doubt import Doubt
from .contract.files import FileSource
from .contract.indexing import FileLayout
from .file_list import FileList
from .indexed import IndexedSource, Subset
from .listing_doubts import listing_doubts

# With sharding="files", a file up to this size is indexed at the start, to stand for the others.
_SAMPLE_FILE = 16 << 20


def doubts_about(data: IndexedSource | FileList) -> list[str]:
    if isinstance(data, FileList):
        smallest = sorted(range(len(data.sizes)), key=data.sizes.__getitem__)[:1]
        samples = [data.indexed([number]) for number in smallest if data.sizes[number] <= _SAMPLE_FILE]
        in_files = [doubt for sample in samples for doubt in _in_files(sample)]
        return _one_of_each_kind([*listing_doubts(data.source, data.files), *in_files])
    data = data.whole if isinstance(data, Subset) else data
    texts = [text for part in data.parts() for text in doubts_about(part)]
    if isinstance(data.source, FileSource):
        texts += _one_of_each_kind([*listing_doubts(data.source, files_of(data)), *_in_files(data)])
    if isinstance(data.source, Files):
        texts += doubts_about_files(data.source, data.index.details)
    if isinstance(data.source, Aligned):
        texts += _shifted_pairs(data)[:1]
    return list(dict.fromkeys(texts))


def files_of(data: IndexedSource | FileList) -> list[StoredFile]:
    if isinstance(data, FileList):
        return data.files
    if isinstance(layout := data.index.details, FileLayout):
        return [file.stored for file in layout.files]
    return [file for part in data.parts() for file in files_of(part)]


def warn_of(doubts: Iterable[str]) -> None:
    for text in doubts:
        warnings.warn(printable(text), stacklevel=1)


def _in_files(data: IndexedSource) -> Iterator[Doubt]:
    source, layout = data.source, data.index.details
    if isinstance(source, FileSource) and isinstance(layout, FileLayout):
        for file, start, stop in zip(layout.files, layout.first_blocks, layout.first_blocks[1:], strict=False):
            yield from source._doubts(file, layout.blocks(start, min(stop, start + 2)))  # noqa: SLF001 - not for users


def _shifted_pairs(aligned: IndexedSource) -> list[str]:
    """Parts with as many files as each other most likely pair up file by file."""
    lengths = [
        (layout.files, np.diff(part.offsets[layout.first_blocks]))
        for part in aligned.parts()
        if isinstance(layout := part.index.details, FileLayout)
    ]
    return [
        f"The parts of {aligned.label} have as many files each, but {files[at].name} has {counts[at]:,} records and "
        f"{others[at].name} has {other_counts[at]:,}. Records are paired by their number through all of a part's "
        "files, so from there on they are paired across files. If that is not meant, mend the files. If it is, join "
        "one part's files."
        for (files, counts), (others, other_counts) in combinations(lengths, 2)
        if len(files) == len(others)
        for at in np.flatnonzero(counts != other_counts)[:1].tolist()
    ]


def _one_of_each_kind(doubts: list[Doubt]) -> list[str]:
    by_kind = defaultdict(list)
    for doubt in doubts:
        by_kind[doubt.kind].append(doubt.text)
    return [first + (f" The same goes for {len(rest):,} more." if rest else "") for first, *rest in by_kind.values()]
