"""What is kept in `cache_dir`: one store for all that outlives a run, and the node store for the items of `Shared`."""

from .checksums import EntryReader, size_on_disk
from .folder import (
    HOLDOUT_FIELDS,
    INDEXES,
    KINDS,
    LISTINGS,
    REMOTE_PAGES,
    RESULTS,
    SEEK_TABLES,
    UNPACKED_COPIES,
    cache_path,
    default_cache_dir,
    files_of,
)
from .item_file import ItemReader, ItemWriter, UnstorableError
from .jobs import current_job
from .node_store import NodeStore
from .store import EntryKey, Store
