"""Worker processes on platforms and devices with limits of their own."""

import ntpath
import resource
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_shards import FromDataset, FromIterable, ShardedDataModule, ShardsError, Shared
from lightning_shards.finding import disk
from lightning_shards.stream import chain
from tests.ranks import on_ranks


class Images(ShardedDataModule):
    side = 256

    def collate(self, samples, split):
        images = torch.arange(4 * self.side**2, dtype=torch.float32).view(1, 4, self.side, self.side) + samples[0]
        return images.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("side", [8, 256])
def test_channels_last_is_kept(side):
    data = Images(FromDataset(range(4)), batch_size=1, num_workers=1, shuffle=False)
    data.side = side
    for number, batch in enumerate(data.loader("train")):
        assert batch.is_contiguous(memory_format=torch.channels_last) and not batch.is_contiguous()
        assert batch.equal(data.collate([number], "train"))


class Megabytes(ShardedDataModule):
    def collate(self, samples, split):
        return [torch.full((1 << 18,), sample, dtype=torch.int32) for sample in samples]


@pytest.mark.parametrize("batch_size", [1, 300])
def test_keeping_300_large_tensors_with_256_descriptors(batch_size):
    def rank():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = Megabytes(FromDataset(range(300)), batch_size=batch_size, num_workers=2)
        kept = [tensor for batch in data.loader("train") for tensor in batch]
        return sorted(int(tensor[-1]) for tensor in kept)

    assert on_ranks(1, rank) == [list(range(300))]


def pretend_device(monkeypatch, kind):
    """Returns the list of batches that were pinned."""
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(chain, "pin_memory", lambda batch: pinned.append(None) or batch)
    return pinned


@pytest.mark.parametrize("num_workers", [0, 1])
def test_nothing_is_pinned_on_mps(monkeypatch, num_workers):
    pinned = pretend_device(monkeypatch, "mps")
    data = ShardedDataModule(FromDataset(range(8)), batch_size=2, num_workers=num_workers, pin_memory=True)
    with pytest.warns(UserWarning, match="no effect on MPS"):
        assert len(list(data.loader("train"))) == 4
    assert not pinned


def test_workers_that_start_anew_in_each_epoch_leave_no_descriptors(monkeypatch):
    pinned, counts = pretend_device(monkeypatch, "cuda"), []
    data = Megabytes(FromDataset(range(8)), batch_size=2, num_workers=2, pin_memory=True, persistent_workers=False)
    loader = data.loader("train")
    for epoch in range(8):
        loader.set_epoch(epoch)
        assert sum(1 for _ in loader) == 4
        counts.append(psutil.Process().num_fds())
    assert pinned and max(counts) <= counts[0] + 2


def test_a_lambda_with_workers_that_are_not_forked_says_what_to_do():
    data = ShardedDataModule(FromIterable(lambda: range(8)), num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(ShardsError, match=r"In place of a lambda.*top level of a module"):
        list(data.loader("train"))


def test_a_missing_drive_on_windows(monkeypatch):
    monkeypatch.setattr(disk, "os", SimpleNamespace(path=ntpath))
    with pytest.raises(ShardsError, match=r"there is no drive or share Q:\\"):
        disk._DiskTree(r"Q:\data\*.jsonl")


def test_shared_says_that_it_does_not_work_on_windows(monkeypatch, tmp_path):
    source = Shared(list)
    with pytest.raises(ShardsError, match="does not work on Windows"), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        source.index(tmp_path)
