"""What a worker inherits from its rank, and what a hook's child inherits from the worker."""

import gc
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

from lightning_shards import FromDataset, ShardedDataModule
from tests.ranks import on_ranks, wait_until


class Scales(ShardedDataModule):
    def transform(self, record, split):
        import av

        frame = av.VideoFrame.from_ndarray(np.full((256, 256, 3), record, np.uint8), format="rgb24")
        return int(frame.to_ndarray(width=128, height=128, threads=2).mean().round())


def test_pyav_in_forks_of_a_process_that_has_used_it():
    def read(num_workers):
        data = Scales(FromDataset(range(8)), batch_size=8, shuffle=False, num_workers=num_workers)
        return next(iter(data.loader("train"))).tolist()

    assert on_ranks(1, lambda: [read(0), read(1), *on_ranks(1, lambda: read(0))]) == [[list(range(8))] * 3]


def test_a_worker_frees_none_of_the_ranks_garbage():
    freed = []

    class Pinned:
        def __del__(self):
            freed.append(os.getpid())

    class Collects(ShardedDataModule):
        def transform(self, record, split):
            gc.collect()
            return len(freed), gc.isenabled()

    def rank():
        gc.disable()
        batch = Pinned()
        batch.cycle = batch
        del batch
        return [column.tolist() for column in next(iter(Collects(FromDataset([0]), num_workers=1).loader("train")))]

    assert on_ranks(1, rank) == [[[0], [True]]]


def test_a_worker_thread_gets_the_ranks_gpu(monkeypatch):
    current = threading.local()
    current.device = 3
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "device", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))

    class Asks(ShardedDataModule):
        def transform(self, record, split):
            return torch.cuda.current_device()

    data = Asks(FromDataset(range(4)), batch_size=1, num_workers=2, worker_type="thread", pin_memory=False)
    assert [batch.item() for batch in data.loader("train")] == [3] * 4


@pytest.mark.parametrize("size", [1, 1 << 19], ids=["in the message", "in shared memory"])
def test_a_killed_worker_whose_hook_has_forked(tmp_path, size):
    class Forks(ShardedDataModule):
        def transform(self, record, split):
            if record == 2:
                if not os.fork():
                    threading.Event().wait()  # `on_ranks` ends it.
                time.sleep(0.2)  # The batch before is sent.
                (tmp_path / "dying").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.zeros(size)

    def rank():
        for _ in Forks(FromDataset(range(8)), batch_size=1, num_workers=1, shuffle=False).loader("train"):
            wait_until((tmp_path / "dying").exists)

    assert "was killed by SIGKILL" in on_ranks(1, rank, may_fail=True)[0].text
