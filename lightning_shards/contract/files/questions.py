"""What the layers above ask of a source that may be a file format, with no index at hand."""

import copy
from pathlib import Path

from ...storage.datafile import DataFile
from ...storage.index_cache import IndexCache
from ...storage.stored import StoredFile
from ..source import Source
from .headings import heading_of
from .indexing import sample_of
from .source import FileSource


def first_columns_of(source: Source, cache_dir: Path, files: list[StoredFile] | None = None) -> list[str]:
    """Those of a table's first file: from its cached index, or else by scanning it up to its first block."""
    if not isinstance(source, FileSource) or not source._notes_columns:
        return []
    source, cache = copy.copy(source), IndexCache(cache_dir, source._index_name(), source._is_quick_to_scan)
    for stored in (files or source._list_files(cache_dir))[:1]:
        if entry := cache.load([stored])[0]:
            findings = entry.findings
        else:
            file = DataFile(stored, source._codec_of(stored, sample_of(stored)), cache)
            blocks, findings = iter(source.scan(file)), file.findings
            if "columns" not in findings:
                next((block for block in blocks if block.records), None)
        if "columns" in findings and (heading := heading_of(findings["columns"])).row is None:
            return list(heading.types)
    return []


def mixes_finely(source: Source) -> bool:
    return isinstance(source, FileSource) and source._unpack and not source._has_large_blocks


def unpacks(source: Source) -> bool:
    return isinstance(source, FileSource) and source._unpack
