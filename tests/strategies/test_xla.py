"""Lightning's own XLAStrategy, on CPU processes, with a stand-in for `torch_xla`."""

import os
import queue
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import XLAStrategy

from lightning_shards import ShardedDataModule
from tests.counting import Counting
from tests.ranks import Evaluates, make_trainer, on_ranks, write_records
from tests.trainer.faults.test_failure import At, fail

RECORDS = 77


class MpDeviceLoader:
    """As XLA's: a thread reads ahead from `iter()` on, and an error in it only ends the iteration."""

    def __init__(self, loader, device):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        batches = queue.Queue(8)

        def read():
            try:
                for batch in self._loader:
                    batches.put(batch)
            finally:
                batches.put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(batches.get, None)


def stand_in():
    """The ranks talk through a group that `torch.distributed` does not know of."""
    rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["TEST_WORLD_SIZE"])
    group = dist.ProcessGroupGloo(dist.FileStore("store", size), rank, size)

    def total(tensor):
        group.allreduce([tensor]).wait()
        return tensor

    def broadcast(tensors, root_ordinal):
        length = total(torch.tensor([tensors[0].numel() * (rank == root_ordinal)]))
        tensors[0] = total(tensors[0] if rank == root_ordinal else tensors[0].new_zeros(length))

    def reduce_gradients(optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            total(weight.grad).div_(size)

    xm = SimpleNamespace(
        xla_device=lambda: torch.device("cpu"),
        broadcast_master_param=lambda model: None,
        mark_step=lambda: None,
        rendezvous=lambda name: total(torch.zeros(1)),
        mesh_reduce=lambda name, value, how: total(value.clone()),
        collective_broadcast=broadcast,
        reduce_gradients=reduce_gradients,
        _maybe_convert_to_cpu=lambda data, convert: data,
        save=lambda checkpoint, path, **_: torch.save(checkpoint, path),
    )
    runtime = SimpleNamespace(world_size=lambda: size, host_index=int)
    runtime.global_ordinal = runtime.local_ordinal = lambda: rank
    core = SimpleNamespace(xla_model=xm)
    sys.modules["torch_xla"] = SimpleNamespace(core=core, runtime=runtime)
    sys.modules.update({"torch_xla.core": core, "torch_xla.core.xla_model": xm})
    sys.modules["torch_xla.distributed.parallel_loader"] = SimpleNamespace(MpDeviceLoader=MpDeviceLoader)
    for name, module in list(sys.modules.items()):
        if name.startswith("lightning.") and name.endswith(".xla") and ".accelerators." not in name:
            module._XLA_AVAILABLE = module._XLA_GREATER_EQUAL_2_1 = True


class Launched(XLAStrategy):
    def _configure_launcher(self):
        pass


def xla_trainer(**options):
    if "torch_xla" not in sys.modules:
        stand_in()
    strategy = Launched()
    return make_trainer(strategy=strategy, plugins=[strategy.precision_plugin], **options)


@pytest.fixture
def data(tmp_path):
    train, val = write_records(tmp_path / "train.jsonl", RECORDS), write_records(tmp_path / "val.jsonl", 19)
    return ShardedDataModule(train, val, batch_size=4, num_workers=1)


def test_fit_resume_and_validate(data, tmp_path):
    def rank():
        callbacks = [At([0, 1], fail, step=13), OnExceptionCheckpoint(tmp_path, "stopped")]
        with pytest.raises(ZeroDivisionError):
            xla_trainer(max_epochs=2, callbacks=callbacks).fit(Counting(RECORDS), data)
        model, evaluates = Counting(RECORDS), Evaluates()
        xla_trainer(max_epochs=2).fit(model, data, ckpt_path=tmp_path / "stopped.ckpt")
        (logged,) = xla_trainer().validate(evaluates, data, verbose=False)
        return model.outcome(), logged["mean"], dist.is_initialized()

    right = {"counts other than 1": {}, "global_step": 20, "scheduler steps": [20, 2]}
    assert on_ranks(2, rank) == [(right, pytest.approx(9), False)] * 2


def test_an_error_in_the_reading_thread_reaches_the_trainer(data):
    data.train.write_text("{\n" * RECORDS)
    for outcome in on_ranks(2, lambda: xla_trainer().fit(Counting(RECORDS), data), may_fail=True):
        assert "DataError" in outcome.text and "train.jsonl" in outcome.text


def test_what_needs_the_ranks_to_talk_is_refused(data):
    data.on_error = "skip"
    for outcome in on_ranks(2, lambda: xla_trainer().fit(Counting(RECORDS), data), may_fail=True):
        assert "The ranks have to talk to each other, and Launched gives them no" in outcome.text
