"""Whether files need unpacked copies to shuffle well. Every rank decides alike, from the index and the buffer alone."""

import shutil

import numpy as np

from ...base.errors import DataError
from ...base.sizes import format_bytes
from ...cache import UNPACKED_COPIES, files_of
from ...storage.unpacked import WITHOUT_COPIES
from ..indexed import IndexedSource

# A reader mixes several files of a corpus, and others in each pass. A copy of it all would cost too much.
_CORPUS_FILES = 16
# A window of so many units has 9 of 10 labels, however they are sorted.
_ENOUGH_UNITS = 24
# The choice must hold on any topology, so it is made for one with so many readers.
_READERS = 8
# Units below these are what gzip or large records give anyway, and are not worth a copy.
_SMALL_BYTES, _FEW_RECORDS = 1 << 20, 16


def needs_copies(data: IndexedSource, files: int, buffer: int) -> bool:
    """A single block needs none, since each reader gets a random sample of it."""
    if data.sizes is None or len(data.sizes) < 2 or files >= _CORPUS_FILES:
        return False
    sizes, total = np.add.reduceat(data.sizes, np.flatnonzero(~data.joined), dtype=np.int64), int(data.sizes.sum())
    window = min(buffer, total // _READERS)
    is_coarse = (sizes > max(window // _ENOUGH_UNITS, _SMALL_BYTES)) & (data.unit_counts() > _FEW_RECORDS)
    return 4 * int(sizes[is_coarse].sum()) > total


def check_room(data: IndexedSource) -> None:
    """Spares the user a copy that fills the disk and then fails. Copies that are there may be the ones needed."""
    assert data.sizes is not None
    folder = next(folder for folder in (data.cache_dir, *data.cache_dir.absolute().parents) if folder.exists())
    needed, free = int(data.sizes.sum()), shutil.disk_usage(folder).free
    # The size is an estimate, so a copy may be well below it.
    if needed > free and needed > free + 2 * sum(copy.size for copy in files_of(UNPACKED_COPIES, data.cache_dir)):
        raise DataError(
            f"{data.label} can be read only in large pieces, as with one row group or zstd frame, so a shuffle needs "
            f"an unpacked copy of about {format_bytes(needed)}. {data.cache_dir} has {format_bytes(free)} free. Make "
            f"room, or set cache_dir to a folder that has it. {WITHOUT_COPIES}"
        )
