import gzip
import itertools

import pytest

from lightning_shards import Block, FileSource, Index, ShardedDataModule, Source
from lightning_shards.testing import check
from tests.ranks import Noisy, write_records


def saved(path, content):
    path.write_bytes(content)
    return path


LINES = b"".join(b"line %d\n" % i for i in range(900))


def test_hooks_and_options_are_checked_too(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 200)
    data = Noisy(path, {"a": path}, batch_size=16, drop_last=True, sharding="stride")
    check(data)
    check(data, "val", name="a")


class Squares(Source):
    def index(self, cache_dir):
        return Index(counts=[100] * 5, sizes=[20_000] * 5)

    def read(self, index, start, stop):
        return (range(block * 100, block * 100 + 100) for block in range(start, stop))

    def decode(self, raw):
        return raw**2


class FixedWidth(FileSource):
    def scan(self, file):
        with file.open() as stream:
            for offset in itertools.count(0, 400):
                if not (data := stream.read(400)):
                    return
                yield Block(records=len(data) // 4, offset=offset, size=len(data))

    def read_blocks(self, file, blocks):
        with file.open(blocks[0].offset) as stream:
            for block in blocks:
                yield [stream.read(4) for _ in range(block.records)]


def test_a_users_own_sources_pass(tmp_path):
    check(Squares())
    content = b"".join(i.to_bytes(4, "little") for i in range(450))
    check(FixedWidth([saved(tmp_path / "a.bin", content), saved(tmp_path / "b.gz", gzip.compress(content))]))


class IgnoresStart(Squares):
    def read(self, index, start, stop):
        return super().read(index, 0, stop - start)


class Miscounts(Squares):
    def read(self, index, start, stop):
        return (block[1:] for block in super().read(index, start, stop))


class Remembers(ShardedDataModule):
    counter = itertools.count()

    def transform(self, record, split):
        return next(self.counter)


@pytest.mark.parametrize(
    ("broken", "message"),
    [(IgnoresStart(), "Once"), (Miscounts(), "gave 99 records"), (Remembers(Squares()), "Resume")],
)
def test_a_broken_one_is_caught(broken, message):
    with pytest.raises(AssertionError, match=message):
        check(broken)
