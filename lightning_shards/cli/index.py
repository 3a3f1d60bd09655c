"""`index`: builds what a job would otherwise build before its first step."""

import os
import warnings
from argparse import Namespace

from ..base.sizes import format_bytes
from ..cache import default_cache_dir
from ..contract import IndexedSource
from ..finding import listing_once
from .data import cache_of, source_of
from .output import Report, counted


def run(args: Namespace) -> Report:
    cache_dir = cache_of(args)
    with listing_once():
        indexed = IndexedSource(source_of(args), cache_dir)
    writable = cache_dir.is_dir() and os.access(cache_dir, os.W_OK)
    if indexed.records and cache_dir != default_cache_dir() and not writable:
        warnings.warn(f"{cache_dir} cannot be written, so new entries go to {default_cache_dir()}.", stacklevel=1)
    # A listing of `Files` has no sizes.
    files, size = int(indexed.index.fingerprint["files"]), indexed.index.fingerprint.get("bytes")
    facts = {"files": files, "bytes": size, "records": indexed.records, "cache_dir": str(cache_dir)}
    found = f"{counted(indexed.records, 'record')} in {counted(files, 'file')}"
    found += "" if size is None else f" ({format_bytes(int(size))})"
    return Report(facts, f"Indexed {found}. The cache folder is {cache_dir}.")
