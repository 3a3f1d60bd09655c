"""What only a CUDA device can show. Each test runs in new processes, since CUDA does not survive a fork."""

import os

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy

from lightning_shards import DataMonitor, FromDataset, ShardedDataModule
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, write_records
from tests.trainer.faults.test_failure import At, fail

GPUS = torch.cuda.device_count()  # Unlike is_available(), this does not start CUDA.
RANKS, RECORDS = min(GPUS, 2), 77

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no CUDA device")]


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


class SmallAndLarge(ShardedDataModule):
    def collate(self, samples, split):
        return {"small": torch.tensor(samples), "large": torch.full((1 << 19,), samples[0])}


@pytest.fixture
def train(tmp_path):
    return write_records(tmp_path / "train.jsonl", RECORDS)


@pytest.mark.parametrize(("num_workers", "worker_type"), [(0, "process"), (2, "process"), (2, "thread")])
def test_batches_are_pinned_and_descriptors_stay_level(num_workers, worker_type):
    def rank():
        options = {"num_workers": num_workers, "worker_type": worker_type, "persistent_workers": False}
        loader = SmallAndLarge(FromDataset(range(16)), batch_size=2, pin_memory=True, **options).loader("train")
        pinned, descriptors = [], []
        for epoch in range(8):
            loader.set_epoch(epoch)
            pinned += [tensor.is_pinned() for batch in loader for tensor in batch.values()]
            descriptors.append(psutil.Process().num_fds())
        return pinned, max(descriptors) - descriptors[1]

    ((pinned, growth),) = on_ranks(1, rank)
    assert pinned == [True] * 128 and growth <= 2


class WithState(Counting):
    """Under FSDP, Lightning cannot load an optimizer that has no state."""

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        optimizers[0].param_groups[0]["momentum"] = 1e-12  # Too small to change a count.
        return optimizers, schedulers


def fit(data, folder, *callbacks, strategy="ddp", ckpt_path=None):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    saver, model = ModelCheckpoint(folder, save_on_exception=True, save_last=True), WithState(RECORDS)
    trainer = make_trainer(accelerator="cuda", strategy=strategy, max_epochs=2, callbacks=[saver, *callbacks])
    trainer.fit(model, data, ckpt_path=ckpt_path)
    counts = trainer.strategy.lightning_module_state_dict().get("counts")
    return counts.unique().tolist() if trainer.is_global_zero else None


@pytest.mark.parametrize("strategy", [lambda: "ddp", FSDPStrategy], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps], ids=["known length", "with the gloo group"])
def test_an_error_on_the_last_rank_and_a_resume_under_nccl(train, tmp_path, kind, strategy):
    data = kind(train, batch_size=4, num_workers=2, pin_memory=True)
    stop = At([RANKS - 1], fail, step=26 // RANKS)
    failed = on_ranks(RANKS, lambda: fit(data, tmp_path, stop, strategy=strategy()), may_fail=True)
    assert "the first error" in failed[-1].text
    resumed = on_ranks(RANKS, lambda: fit(data, tmp_path, strategy=strategy(), ckpt_path=tmp_path / "last.ckpt"))
    assert resumed[0] == [1.0]


def test_the_monitor_logs_gpu_memory(train, tmp_path):
    def rank():
        callbacks, logger = [DataMonitor(every_n_steps=2)], CSVLogger(tmp_path, version=0)
        trainer = make_trainer(accelerator="cuda", callbacks=callbacks, logger=logger, log_every_n_steps=1)
        trainer.fit(Counting(RECORDS), ShardedDataModule(train, batch_size=4, num_workers=1))

    on_ranks(RANKS, rank)
    assert "gpu_memory" in (tmp_path / "lightning_logs" / "version_0" / "metrics.csv").read_text()
