"""`transform_batch` under a real Trainer, alone and with each feature that changes how batches are made."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

from lightning_shards import Aligned, Mix, Packing, ShardedDataModule, TokenBudget
from tests.ranks import ids_of, on_ranks, without_warnings, write_records
from tests.trainer.test_resume import SaveAndStop, assert_continues, run

COUNT = 157


class InBulk(ShardedDataModule):
    def transform_batch(self, columns, split):
        ids = np.asarray(columns["id"], np.int64)
        assert "text" not in columns or columns["text"] == [f"record {i}" for i in ids]
        return {"id": ids, "noise": torch.rand(len(ids))}


class Filtered(InBulk):
    def keep(self, record, split):
        return record["id"] < 60 or record["id"] % 3 == 0


class ByLength(InBulk):
    def sample_length(self, sample):
        return 1 + sample["id"] * 7 % 23

    def collate(self, samples, split):
        flat = [sample for pack in samples for sample in pack] if isinstance(self.batching, Packing) else samples
        return torch.utils.data.default_collate(flat)


def feature(kind, folder):
    """A DataModule, and the ids that a pass holds."""
    ids, table = np.arange(COUNT, dtype=np.int32), folder / "a.parquet"
    pq.write_table(pa.table({"id": ids, "text": [f"record {i}" for i in ids]}), table, row_group_size=20)
    np.save(folder / "ids.npy", ids)
    (folder / "texts.txt").write_text("".join(f"record {i}\n" for i in ids))
    lines = write_records(folder / "a.jsonl", 40, COUNT)
    broken = write_records(folder / "broken.jsonl", COUNT)
    broken.write_text(broken.read_text().replace('"id": 7,', "oops"))
    options = {"val": write_records(folder / "val.jsonl", 5), "batch_size": 4, "shuffle_buffer": "4KB"}
    data = {
        "alone": lambda: InBulk(table, **options),
        "keep": lambda: Filtered(table, **options),
        "budget": lambda: ByLength(table, batching=TokenBudget(50), **options),
        "packing": lambda: ByLength(table, batching=Packing(25), **options | {"batch_size": 2}),
        "mix": lambda: InBulk(Mix({"a": table, "b": lines}), **options),
        "aligned": lambda: InBulk(Aligned({"id": folder / "ids.npy", "text": folder / "texts.txt"}), **options),
        "skip": lambda: InBulk(broken, on_error="skip", **options),
        "dispatch": lambda: InBulk(table, sharding="dispatch", **options),
    }[kind]()
    expected = [i for i in range(COUNT + 40 * (kind == "mix")) if (kind, i) != ("skip", 7)]
    return data, [i for i in expected if kind != "keep" or data.keep({"id": i}, "train")]


@pytest.mark.parametrize("kind", ["alone", "keep", "budget", "packing", "mix", "aligned", "skip", "dispatch"])
def test_each_record_comes_once_in_equal_steps_on_two_and_three_ranks_and_across_a_resume(tmp_path, kind):
    data, expected = feature(kind, tmp_path)
    stop = SaveAndStop(tmp_path / "stop.ckpt", "step", 0)

    def on_two():
        warnings.filterwarnings("ignore", "Skipp.* bad|.* is shuffled poorly")
        data.num_workers = 2
        whole, before = run(data, max_epochs=1), run(data, stop=stop)
        assert assert_continues(whole, before, run(data, stop.path, max_epochs=1)) == 0
        return whole["steps"], before["steps"]

    whole, before = zip(*on_ranks(2, without_warnings(on_two)), strict=True)
    after = on_ranks(3, lambda: run(data, stop.path, max_epochs=2)["steps"])
    for ranks in whole, after:
        assert len({tuple(step["epoch"] for step in steps) for steps in ranks}) == 1
    assert 0 < len(ids_of(before)) < len(expected)
    assert ids_of(whole) == ids_of([*before, *after]) == ids_of(after, epoch=1) == expected
    steps = [step for rank in (*whole, *after) for step in rank]
    assert all(step["ids"] == step["info"].ids for step in steps)
