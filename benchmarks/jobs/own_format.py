"""A format written from docs/writing-a-source.md alone."""

from itertools import groupby, islice

import pyarrow.parquet as pq

from lightning_shards import Block, FileSource


class OwnParquet(FileSource):
    """Parquet files as record batches. A block's `offset` is its row group, and its `line` its first row there."""

    suffixes = (".parquet",)
    block_bytes = 4 << 20

    def scan_options(self):
        return {"block_bytes": self.block_bytes}

    def scan(self, file):
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            if not parquet.metadata.num_rows:
                return
            # The footer has only encoded sizes, and a block's size is its bytes once read.
            sample = next(parquet.iter_batches(256, use_threads=False))
        row_bytes = max(1, sample.nbytes // len(sample))
        step = file.notes["step"] = max(1, self.block_bytes // row_bytes)
        for group in range(parquet.num_row_groups):
            rows = parquet.metadata.row_group(group).num_rows
            for row in range(0, rows, step):
                count = min(step, rows - row)
                yield Block(records=count, offset=group, size=count * row_bytes, line=row, joined=row > 0)

    def read_blocks(self, file, blocks):
        step = file.notes["step"]
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            for group, run in groupby(blocks, lambda block: block.offset):
                run = list(run)
                skip = run[0].line // step  # A row group can only be decoded from its start.
                yield from islice(parquet.iter_batches(step, row_groups=[group]), skip, skip + len(run))

    def locate_in(self, file, block, row):
        return f"row {block.line + row} of row group {block.offset}"
