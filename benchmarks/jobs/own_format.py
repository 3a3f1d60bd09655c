"""A format written from docs/reference/writing-a-source.md alone."""

import pyarrow.parquet as pq

from lightning_shards import Block, FileSource


class OwnParquet(FileSource):
    """Parquet files as Arrow tables. A block's `offset` is its row group, and its `line` its first row there."""

    suffixes = (".parquet",)
    releases_gil = True

    def scan_options(self):
        return {"version": 2}

    def scan(self, file):
        with file.open() as stream:
            parquet = pq.ParquetFile(stream, pre_buffer=False)
            if not parquet.metadata.num_rows:
                return
            # The footer has only encoded sizes, and a block's size is its bytes once read.
            sample = next(parquet.iter_batches(256, use_threads=False))
        width = file.notes["row_bytes"] = max(1, sample.nbytes // len(sample))
        for group in range(parquet.num_row_groups):
            rows = parquet.metadata.row_group(group).num_rows
            step = max(1, rows if rows * width <= 6 << 20 else (1 << 20) // width)
            for row in range(0, rows, step):
                count = min(step, rows - row)
                yield Block(records=count, offset=group, size=count * width, line=row, joined=row > 0)

    def read_blocks(self, file, blocks):
        with file.open() as stream:
            parquet = pq.ParquetFile(stream, pre_buffer=False)  # Pre-buffering reads in pyarrow's own threads.
            group, table, width = None, None, file.notes["row_bytes"]
            if parquet.metadata.row_group(blocks[0].offset).num_rows * width > 50 << 20:
                step = max(1, (1 << 20) // width)  # Too large to hold: decode it from its start, a block at a time.
                pieces = parquet.iter_batches(step, [blocks[0].offset], use_threads=False)
                yield from (piece for number, piece in enumerate(pieces) if number * step >= blocks[0].line)
                return
            for block in blocks:
                if block.offset != group:
                    group, table = block.offset, parquet.read_row_group(block.offset, use_threads=False)
                yield table.slice(block.line, block.records)

    def locate_in(self, file, block, row):
        return f"row {block.line + row} of row group {block.offset}"
