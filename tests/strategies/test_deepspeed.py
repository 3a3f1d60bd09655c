"""Lightning's DeepSpeedStrategy. The long tests run the real DeepSpeed on CPU, which `make test-all` installs."""

import importlib.util

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_shards import Packing, ShardedDataModule
from tests.counting import Counting
from tests.ranks import Evaluates, make_trainer, on_ranks, write_records
from tests.trainer.faults.test_failure import At, fail

RECORDS = 72  # 9 steps in an epoch, so that accumulation runs on into the next

real = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


@pytest.fixture
def files(tmp_path):
    return write_records(tmp_path / "train.jsonl", RECORDS), write_records(tmp_path / "val.jsonl", 19)


class AsksTheBatchSize(DDPStrategy):
    def setup(self, trainer):
        self.batch_size = DeepSpeedStrategy._auto_select_batch_size(self)
        super().setup(trainer)


def test_lightning_finds_the_batch_size_in_every_stage(files):
    def asked(stage, data):
        trainer = make_trainer(strategy=AsksTheBatchSize(), limit_train_batches=0)
        getattr(trainer, stage)(Evaluates(), data)
        return trainer.strategy.batch_size

    def rank():
        train, val = files
        return [
            asked("fit", ShardedDataModule(train, batch_size=4)),
            asked("fit", ShardedDataModule(train, batching=Packing(16))),
            asked("test", ShardedDataModule(train, test=val, batch_size=4)),
            asked("test", ShardedDataModule(test=val, batch_size=4)),
        ]

    assert on_ranks(1, rank) == [[4, 32, 4, 1]]


class OnCpu(DeepSpeedStrategy):
    """Without Lightning's check for CUDA. DeepSpeed itself has a CPU accelerator."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    @property
    def root_device(self):
        return torch.device("cpu", 0)


class OneScheduler(Counting):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def deepspeed_trainer(**options):
    strategy = OnCpu(stage=1, process_group_backend="gloo", zero_allow_untested_optimizer=True)
    trainer = make_trainer(strategy=strategy, max_epochs=2, **options)
    assert isinstance(trainer.precision_plugin, DeepSpeedPrecision)
    return trainer


@real
@pytest.mark.long
@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
@pytest.mark.parametrize(("accumulate", "step"), [(1, 7), (2, 3), (2, 5), (2, 7), (3, 4)])
def test_fit_resume_and_test(files, tmp_path, kind, accumulate, step):
    data = kind(*files, test=files[1], batch_size=4)

    def rank():
        callbacks = [At([0, 1], fail, step=step), OnExceptionCheckpoint(tmp_path, "stopped")]
        with pytest.raises(ZeroDivisionError):
            deepspeed_trainer(callbacks=callbacks, accumulate_grad_batches=accumulate).fit(OneScheduler(RECORDS), data)
        model, trainer = OneScheduler(RECORDS), deepspeed_trainer(accumulate_grad_batches=accumulate)
        trainer.fit(model, data, ckpt_path=tmp_path / "stopped.ckpt")
        (logged,) = deepspeed_trainer().test(Evaluates(), kind(test=files[1], batch_size=4), verbose=False)
        # Lightning and DeepSpeed each divide the loss by the number of accumulated batches.
        return (model.counts * accumulate).round(decimals=3).unique().tolist(), logged["mean"]

    assert on_ranks(2, rank) == [([1.0], pytest.approx(9))] * 2


@real
@pytest.mark.long
def test_loss_scale_weighs_each_of_deepspeeds_accumulations(tmp_path):
    class Weighs(ShardedDataModule):
        def count_targets(self, batch):
            return (batch["id"] + 1).sum()

    class Scales(OneScheduler):
        def training_step(self, batch, batch_idx):
            self.scales.append(self.trainer.datamodule.batch_info(batch_idx).loss_scale)
            return super().training_step(batch, batch_idx)

    def rank():
        model, model.scales = Scales(RECORDS), []
        deepspeed_trainer(accumulate_grad_batches=2).fit(model, Weighs(tmp_path / "a.jsonl", batch_size=4))
        return model.scales

    write_records(tmp_path / "a.jsonl", RECORDS)
    scales = torch.tensor(on_ranks(2, rank)).view(2, 9, 2)
    assert scales.std() > 0.1 and torch.allclose(scales.mean((0, 2)), torch.ones(9))
