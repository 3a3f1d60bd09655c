"""Weights that are sharded over the ranks: `fully_shard` under Lightning's ModelParallelStrategy, on CPU."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_shards import ShardedDataModule
from lightning_shards.trainer.faults import failure_notices
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, write_records
from tests.trainer.faults.test_failure import At, fail

RECORDS = 77
pytestmark = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP on CPU")


class Sharded(Counting):
    """The counts are an embedding's rows, since FSDP gathers weights when a module is called."""

    def __init__(self):
        super().__init__(0)
        del self.counts
        self.rows = torch.nn.Embedding.from_pretrained(torch.zeros(RECORDS, 2), freeze=False)

    def configure_model(self):
        fully_shard(self.rows, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return -self.rows(batch["id"])[:, self.current_epoch].sum() * self.trainer.world_size


def fit(data, folder, *callbacks, ckpt_path=None):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    saver, model = ModelCheckpoint(folder, save_on_exception=True, save_last=True), Sharded()
    make_trainer(strategy=strategy, max_epochs=2, callbacks=[saver, *callbacks]).fit(model, data, ckpt_path=ckpt_path)
    return model.rows.weight.full_tensor().unique().tolist(), model.global_step


@pytest.mark.parametrize(("ranks", "saved_at"), [([0, 1], 13), ([1], 10)], ids=["all ranks", "one rank"])
def test_an_error_ends_the_job_and_the_last_checkpoint_resumes(tmp_path, monkeypatch, ranks, saved_at):
    """One rank cannot save alone, so that leaves the checkpoint of the epoch before."""
    monkeypatch.setattr(failure_notices, "MEET_WITHIN", 0.5 if ranks == [1] else 30)
    data = ShardedDataModule(write_records(tmp_path / "train.jsonl", RECORDS), batch_size=4)
    for outcome in on_ranks(2, lambda: fit(data, tmp_path, At(ranks, fail, step=13)), may_fail=True):
        assert "the first error" in outcome.text
    assert torch.load(tmp_path / "last.ckpt" / "meta.pt")["global_step"] == saved_at
    assert on_ranks(2, lambda: fit(data, tmp_path, ckpt_path=tmp_path / "last.ckpt")) == [([1.0], 20)] * 2
