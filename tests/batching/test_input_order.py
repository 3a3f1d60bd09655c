"""Predictions come in the input's order, whatever the batching."""

import json
import random

import lightning as L
import pytest

from lightning_shards import FromDataset, Packing, PredictionWriter, ShardedDataModule, TokenBudget
from tests.ranks import make_trainer, on_ranks

SAMPLES = [{"input_ids": [1] * random.Random(i).randint(1, 30), "id": i} for i in range(300)]


class Ids(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen = []

    def predict_step(self, batch, batch_idx):
        is_packed = "segment_ids" in batch
        ids = [i for pack in batch["id"] for i in pack] if is_packed else batch["id"].tolist()
        assert len(batch["input_ids"]) <= 4 and (is_packed or batch["input_ids"].numel() <= 70)
        self.seen += ids
        return ids


def data_of(batching, **options):
    return ShardedDataModule(predict=FromDataset(SAMPLES), batch_size=4, batching=batching, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batching", [TokenBudget(70), TokenBudget(70, pool_size=20), Packing(32)], ids=str)
def test_predict_gives_the_inputs_order(batching, workers):
    results = make_trainer().predict(Ids(), data_of(batching, num_workers=workers, worker_type="thread"))
    assert [i for ids in results for i in ids] == list(range(300))
    assert len(results) < 130


def test_so_does_a_loader_with_no_trainer():
    assert [i for batch in data_of(TokenBudget(70)).loader("predict") for i in batch["id"]] == list(range(300))


@pytest.mark.parametrize("batching", [TokenBudget(70), Packing(32)], ids=str)
def test_samples_are_sorted_only_where_a_writer_hides_it(tmp_path, batching):
    def predict(returns):
        module, path = Ids(), tmp_path / "out.jsonl"
        make_trainer(callbacks=[PredictionWriter(path)]).predict(module, data_of(batching), return_predictions=returns)
        assert [json.loads(line)["prediction"] for line in path.read_text().splitlines()] == list(range(300))
        return module.seen

    assert predict(True) == list(range(300)) != predict(False)
    on_ranks(2, lambda: predict(True))
