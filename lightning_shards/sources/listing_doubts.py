"""Doubts about which files a source has taken, from their names."""

from collections.abc import Iterator, Sequence

from ..storage.stored import StoredFile
from .contract.doubt import Doubt
from .contract.files import FileSource


def listing_doubts(source: FileSource, files: Sequence[StoredFile]) -> Iterator[Doubt]:
    return iter(())
