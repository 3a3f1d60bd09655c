import json
import os
import random
import tracemalloc

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_shards import Packing, PredictionWriter, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.callbacks import predictions_formats, predictions_spill
from tests.ranks import Failed, make_trainer, on_ranks, write_records

FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])


class Predicts(L.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.weight, self.step = torch.nn.Parameter(torch.zeros(1)), step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(batch)


class Tokens(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 5 != 0

    def transform(self, record, split):
        return {"input_ids": [1] * (1 + record["id"] * 7 % 11), "id": record["id"]}


def predict(path, data, step=lambda batch: batch, **options):
    trainer = make_trainer(callbacks=[PredictionWriter(path)], **options)
    trainer.predict(Predicts(step), data, return_predictions=False)
    return read(path)


def read(path):
    if not path.exists():
        return None
    if path.suffix == ".parquet":
        return pq.ParquetFile(path).read(use_threads=False).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def expected(count):
    return [{"record_id": i, "id": i, "text": f"record {i}"} for i in range(count)]


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    for name, value in {"_RUN_BYTES": 4000, "_CHUNK_BYTES": 1000, "_RUNS_AT_ONCE": 3}.items():
        monkeypatch.setattr(predictions_spill, name, value)
    monkeypatch.setattr(predictions_formats, "_PIECE_BYTES", 20)
    monkeypatch.setattr(predictions_formats, "_GROUP_BYTES", 2000)


@pytest.fixture
def three(tmp_path):
    return ShardedDataModule(predict=write_records(tmp_path / "in.jsonl", 3), batch_size=2)


@FORMATS
@pytest.mark.parametrize(("count", "ranks"), [(1003, 3), (1, 4)])
def test_every_record_gives_one_row_in_input_order(tmp_path, name, count, ranks):
    data = ShardedDataModule(predict=write_records(tmp_path / "in.jsonl", count))
    path = tmp_path / "new" / name
    assert on_ranks(ranks, lambda: predict(path, data)) == [expected(count)] * ranks
    assert os.listdir(path.parent) == [name]


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"batching": TokenBudget(40), "num_workers": 2}, lambda batch: batch["id"]),
        ({"batching": Packing(24), "batch_size": 2}, lambda batch: [i for pack in batch["id"] for i in pack]),
        ({"batching": TokenBudget(40), "sharding": "dispatch"}, lambda batch: batch["id"]),
    ],
)
def test_filtered_and_regrouped_records_are_put_back_in_order(tmp_path, options, step):
    data = Tokens(predict=write_records(tmp_path / "in.jsonl", 300), **options)
    rows, _ = on_ranks(2, lambda: predict(tmp_path / "out.jsonl", data, step))
    assert rows == [{"record_id": i, "prediction": i} for i in range(300) if i % 5]


@FORMATS
def test_sets_follow_each_other_in_the_order_given(tmp_path, name):
    sets = {"z": write_records(tmp_path / "z.jsonl", 5), "a": write_records(tmp_path / "a.jsonl", 1)}
    rows, _ = on_ranks(2, lambda: predict(tmp_path / name, ShardedDataModule(predict=sets, batch_size=2)))
    assert rows == [{"set": key, **row} for key, count in [("z", 5), ("a", 1)] for row in expected(count)]


def test_tensor_parallel_partners_write_once(tmp_path):
    class Pairs(DDPStrategy):
        @property
        def distributed_sampler_kwargs(self):
            return {"num_replicas": 2, "rank": self.global_rank // 2}

    data = ShardedDataModule(predict=write_records(tmp_path / "in.jsonl", 101))
    assert on_ranks(4, lambda: predict(tmp_path / "out.jsonl", data, strategy=Pairs())) == [expected(101)] * 4


def test_ranks_need_no_shared_folder(tmp_path):
    data = ShardedDataModule(predict=write_records(tmp_path / "in.jsonl", 101))
    results = on_ranks(2, lambda: predict(tmp_path / f"node{os.environ['LOCAL_RANK']}" / "out.jsonl", data))
    assert results == [expected(101), None] and not (tmp_path / "node1").exists()


@pytest.mark.parametrize("place", ["step", "write"])
def test_a_failure_on_one_rank_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, place):
    def step(batch):
        assert place != "step" or 199 not in batch["id"], "the model broke"
        return batch

    def write(self, rows, schemas, file):
        file.write(next(rows))
        raise OSError("the disk broke")

    monkeypatch.setattr(predictions_formats._JsonLines, "write", write)
    data = ShardedDataModule(predict=write_records(tmp_path / "in.jsonl", 200))
    (path := tmp_path / "out.jsonl").write_text("old")
    results = on_ranks(2, lambda: predict(path, data, step), may_fail=True)
    assert all(isinstance(result, Failed) for result in results)
    assert any(("the model broke" if place == "step" else "the disk broke") in result.text for result in results)
    assert path.read_text() == "old" and sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def every_kind(batch):
    ids = batch["id"]
    return {
        "half": (ids / 2).bfloat16(),
        "grid": np.ones((len(ids), 1, 2), np.int16),
        "ragged": [torch.arange(i // 2) for i in ids],
        "late": [None if i < 2 else "é\n" for i in ids],
        "wider": [1 if i < 2 else float("inf") for i in ids],
        "inner": {"odd": ids % 2 == 1},
    }


def test_the_bytes_of_jsonl_version_1(tmp_path, three):
    predict(tmp_path / "out.jsonl", three, every_kind)
    assert (tmp_path / "out.jsonl").read_bytes() == (
        b'{"record_id":0,"half":0.0,"grid":[[1,1]],"ragged":[],"late":null,"wider":1,"inner":{"odd":false}}\n'
        b'{"record_id":1,"half":0.5,"grid":[[1,1]],"ragged":[],"late":null,"wider":1,"inner":{"odd":true}}\n'
        b'{"record_id":2,"half":1.0,"grid":[[1,1]],"ragged":[0],"late":"\xc3\xa9\\n","wider":Infinity,'
        b'"inner":{"odd":false}}\n'
    )


def test_parquet_has_its_version_and_types_that_fit_every_batch(tmp_path, three):
    assert predict(tmp_path / "out.parquet", three, every_kind) == predict(tmp_path / "out.jsonl", three, every_kind)
    schema = pq.read_schema(tmp_path / "out.parquet")
    assert schema.metadata[b"lightning_shards.predictions.version"] == b"1"
    assert schema.names[:3] == ["record_id", "half", "grid"]
    assert schema.types[:3] == [pa.int64(), pa.float32(), pa.list_(pa.list_(pa.int16()))]


@pytest.mark.parametrize(
    ("name", "result", "message"),
    [
        ("out.jsonl", torch.zeros(3), "has 3 entries for a batch of 2 records"),
        ("out.jsonl", {"a": {"b": [1]}}, r"result\['a'\]\['b'\] has 1 entries"),
        ("out.jsonl", {"loss": torch.zeros(())}, "is a single number"),
        ("out.jsonl", (torch.zeros(2), torch.zeros(2)), "of type tuple"),
        ("out.jsonl", "ab", "of type str"),
        ("out.jsonl", {"record_id": [1, 2]}, "Rename it"),
        ("out.jsonl", [{1}, {2}], "holds a set"),
        ("out.jsonl", [b"a", b"b"], r"Write a \.parquet"),
        ("out.parquet", [1, "b"], "one type for each key"),
    ],
)
def test_results_that_make_no_rows_are_refused(tmp_path, three, name, result, message):
    with pytest.raises(ShardsError, match=message):
        predict(tmp_path / name, three, lambda batch: result)
    assert os.listdir(tmp_path) == ["in.jsonl"]


def test_a_tuple_of_texts_is_a_column(tmp_path, three):
    rows = predict(tmp_path / "out.jsonl", three, lambda batch: {"text": tuple(batch["text"])})
    assert [row["text"] for row in rows] == ["record 0", "record 1", "record 2"]


@pytest.mark.parametrize("value", ["a\ud83d", ["fine", "\ud83d"], {"text": "\ud83d"}, {"\ud83d": 1}])
def test_a_lone_surrogate_is_named_for_parquet_and_kept_in_jsonl(tmp_path, three, value):
    def step(batch):
        return {"answer": [value if number == 1 else None for number in batch["id"].tolist()]}

    with pytest.raises(ShardsError, match=r"record 1, column 'answer', holds the lone surrogate '\\ud83d'.*\.jsonl"):
        predict(tmp_path / "out.parquet", three, step)
    assert os.listdir(tmp_path) == ["in.jsonl"]
    assert predict(tmp_path / "out.jsonl", three, step)[1]["answer"] == value


def test_a_result_for_each_pack_is_refused(tmp_path):
    data = Tokens(predict=write_records(tmp_path / "in.jsonl", 30), batching=Packing(64))
    with pytest.raises(ShardsError, match="for each sample, pack after pack"):
        predict(tmp_path / "out.jsonl", data, lambda batch: batch["input_ids"])


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, three):
    (tmp_path / "folder.jsonl").mkdir()
    for path, data, message in [
        (tmp_path / "out.jsonl", ShardedDataModule(predict=three.predict, sharding="files"), "has no ids"),
        (tmp_path / "out.jsonl", torch.utils.data.DataLoader([1]), "from a ShardedDataModule"),
        (tmp_path / "out.txt", three, r"End it in \.csv, \.jsonl or \.parquet"),
        (tmp_path / "folder.jsonl", three, "it is a folder"),
        (tmp_path / "in.jsonl" / "out.jsonl", three, "cannot write"),
        ("memory://out.jsonl", three, "not a URL"),
    ]:
        with pytest.raises(ShardsError, match=message):
            predict(path, data, lambda batch: pytest.fail("a step ran"))


def test_sorting_holds_a_small_part_of_the_rows(tmp_path):
    ids, spill = random.Random(0).sample(range(2000), 2000), predictions_spill.Spill(tmp_path)
    tracemalloc.start()
    try:
        for i in ids:
            spill.add((0, i, b"%2000d" % i))
        assert sum(row == (0, i, b"%2000d" % i) for i, row in enumerate(spill.sorted())) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2000 * 2000 / 10
    finally:
        tracemalloc.stop()
        spill.close()
