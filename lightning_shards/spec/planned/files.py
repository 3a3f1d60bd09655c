"""`sharding="files"`: readers get whole files, and index each when they get to it."""

from collections.abc import Iterator
from typing import Any

from ...contract import Chunk, FileList, IndexedSource, decodes_randomly
from ...plan import ENDLESS, FileGroup, FilesPlan, PassPosition, Plan, Topology, windows_of
from ...reading.reader import Reader, WindowReader
from ...reading.stats import status_writer
from ..options import Options
from .data import PlannedData
from .source import plan_of, reading_threads


class PlannedFiles(PlannedData):
    records = None
    sharding = "files"
    has_ids = False

    def __init__(self, files: FileList, options: Options, seed: int) -> None:
        self._files, self._options = files, options
        self.plan = Plan(ENDLESS, None, options.buffer_bytes, True, options.shuffle, False, seed)
        self._files_plan = FilesPlan(files.sizes, self._records_in, options.buffer_bytes, options.shuffle, seed)
        self.decodes_randomly = decodes_randomly(files.source)

    def fingerprint(self) -> dict[str, Any]:
        return self._files.fingerprint()

    def reader(self, position: PassPosition, rank: int) -> Reader:
        return _FilesReader(self._readers(*self._files_plan.shard(position, rank), position.pass_number))

    def explain(self, topology: Topology) -> tuple[str, float]:
        reason = "whole files are dealt out, and each is indexed when its reader gets to it, so there is no length"
        if len(self._files.sizes) < topology.readers:
            reason += f". With only {len(self._files.sizes)} files, some of the {topology.readers} readers are idle"
        return reason, 1.0

    def _indexed(self, files: tuple[int, ...]) -> IndexedSource:
        status_writer()(f"indexing {self._files.name(files[0])}{' and others' * (len(files) > 1)}")
        return self._files.indexed(files)

    def _records_in(self, files: tuple[int, ...]) -> int:
        return self._indexed(files).records

    def _readers(self, groups: Iterator[FileGroup], skip: int, pass_number: int) -> Iterator[tuple[Reader, int]]:
        """A reader for each group of files, and the number of records that it has."""
        for group in groups:
            source = self._indexed(group.files)
            left = group.remaining(source.records)
            if skip < left.total:
                plan = plan_of(source, self._options, self._options.buffer_bytes, self._files_plan.seed_of(group))
                windows = windows_of(plan.order(pass_number), left, skip)
                yield WindowReader(source, windows, threads=reading_threads(source, self._options)), left.total - skip
            skip = max(skip - left.total, 0)


class _FilesReader(Reader):
    def __init__(self, readers: Iterator[tuple[Reader, int]]) -> None:
        self._readers = readers
        self._reader: Reader | None = None
        self._left = 0
        self.ended = False

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        for reader, some in self._next(count):
            chunks += reader.read(some, plan_index)
            plan_index += some
        return chunks

    def skip(self, count: int) -> None:
        for reader, some in self._next(count):
            reader.skip(some)

    def _next(self, count: int) -> Iterator[tuple[Reader, int]]:
        """The readers that have the next records, and how many each has."""
        while count and not self.ended:
            if not self._left:
                self.close()
                self._reader, self._left = next(self._readers, (None, 0))
                self.ended = self._reader is None
            if self._reader is not None:
                some = min(count, self._left)
                count, self._left = count - some, self._left - some
                yield self._reader, some

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None
