"""What only a CUDA device can show. Each test runs in new processes, since CUDA does not survive a fork."""

import os

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy

from lightning_shards import DataMonitor, Files, FromDataset, Images, ShardedDataModule
from lightning_shards.reading.images.gpu import Pictures
from tests import pictures
from tests.counting import Counting
from tests.ranks import Trains, make_trainer, on_ranks, write_records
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


def spoilt(records_streams):
    """With a GPU that lags far behind Python: how many of 200 batches change under it?"""
    if not records_streams:
        torch.Tensor.record_stream = lambda *_: None

    class Filled(ShardedDataModule):
        def collate(self, samples, split):
            return {"x": [torch.full((1 << 20,), samples[0])]}

    work, wrong = torch.randn(4096, 4096, device="cuda"), []
    loader = Filled(FromDataset(range(200)), batch_size=1, shuffle=False).loader("train", device="cuda")
    for number, batch in enumerate(loader):
        for _ in range(4):
            work @ work
        wrong.append((batch["x"][0] != number).any())
    return int(sum(wrong))


def test_no_batch_is_spoilt_by_a_later_copy():
    assert on_ranks(1, lambda: spoilt(True)) == [0]
    assert on_ranks(1, lambda: spoilt(False))[0] > 0, "the test cannot see the fault"


class Looks(Trains):
    def training_step(self, batch, batch_idx):
        self.steps.append(
            {name: (value.device.type, value.tolist()) for name, value in batch.items() if name != "text"}
        )
        return self.weight.sum()


def test_the_trainer_gets_batches_that_are_on_the_gpu_already(train):
    class Doubles(ShardedDataModule):
        def transform_on_device(self, batch, split):
            assert batch["id"].device == split.device and torch.cuda.current_stream() != torch.cuda.default_stream()
            return {"id": 2 * batch["id"]}

    class Moves(ShardedDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"id": torch.tensor([batch["id"].is_cpu and batch["id"].is_pinned()])}

    def rank():
        models = Looks(), Looks()
        for kind, model in zip((Doubles, Moves), models, strict=True):
            make_trainer(accelerator="cuda").fit(model, kind(train, batch_size=1, shuffle=False))
        return [model.steps for model in models]

    ((doubled, moved),) = on_ranks(1, rank)
    assert doubled == [{"id": ("cuda", [2 * number])} for number in range(RECORDS)]
    assert moved == [{"id": ("cuda", [True])}] * RECORDS


def test_a_hook_that_uses_cuda_runs_without_workers(eager_workers):
    class OnCuda(ShardedDataModule):
        def transform(self, record, split):
            return int(torch.tensor(record, device="cuda") + 1)

    def rank():
        with pytest.warns(UserWarning, match="are not used.*CUDA"):
            return torch.cat(
                list(OnCuda(FromDataset(range(400)), batch_size=2, shuffle=False).loader("train"))
            ).tolist()

    assert on_ranks(1, rank) == [list(range(1, 401))]


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_gpu_decodes_the_same_crops_as_the_cpu(tmp_path, split):
    pytest.importorskip("simplejpeg")
    for name, data in pictures.KINDS.items():
        (tmp_path / name).write_bytes(data())

    def rank():
        pytest.importorskip("torchcodec")
        Pictures._on_the_cpu = None  # So that nothing falls back.
        batches = []
        for device in "cpu", "cuda":
            data = ShardedDataModule(**{split: Files(tmp_path, match="*")}, images=Images(64, device=device))
            (batch,) = data.loader(split, device="cuda")
            batches.append(batch["image"].cpu().float())
        return dict(zip(batch["path"], (batches[0] - batches[1]).abs().mean((1, 2, 3)).tolist(), strict=True))

    (distances,) = on_ranks(1, rank)
    assert len(distances) == len(pictures.KINDS) and 0 < max(distances.values()) < 2, distances
