"""For the tests of `Csv`: small files, and their records as ranks get them."""

from lightning_shards import Csv, ShardedDataModule
from tests.formats.cutting import cut_small
from tests.reading import read_all


def saved(folder, text, name="a.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


class AsRecords(ShardedDataModule):
    def collate(self, samples, split):
        return samples


def batches_on(ranks, data):
    """The ids and the batch of each step that is not padding."""
    loaders = [data.loader("train", rank=rank, world_size=ranks) for rank in range(ranks)]
    steps = [(loader.batch_info(number), batch) for loader in loaders for number, batch in enumerate(loader)]
    return [(info.ids, batch) for info, batch in steps if not info.is_padding]


def records_of(source):
    """All records, from blocks of a row or two. They must be the same when shuffled, on 1 rank and on 3."""
    with cut_small(Csv, 50, 12):
        records = read_all(source)
    for ranks in 1, 3:
        batches = batches_on(ranks, AsRecords(source, batch_size=2, shuffle_buffer=64))
        seen = sorted((pair for ids, batch in batches for pair in zip(ids, batch, strict=True)), key=lambda one: one[0])
        assert repr(seen) == repr(list(enumerate(records)))
    return records


def rows_of(source):
    return [list(record.values()) for record in records_of(source)]
