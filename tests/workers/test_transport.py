import time
from itertools import islice

import psutil
import pytest
import torch

from lightning_shards import FromDataset, ShardedDataModule, ShardsError


class Tensors(ShardedDataModule):
    def collate(self, samples, split):
        large = torch.arange(600_000.0) + samples[0]
        rows = [
            {"tensors": large + i, "arrays": large.numpy() + i, "mixed": large.long() if i else large} for i in (0, 1)
        ]
        small = {"slice": large[:3], "half": large[:3].bfloat16(), "one": large[0]}
        return {"large": large, "view": large[::2], **small, **super().collate(rows, split)}


def assert_same_with_workers():
    with_workers, without = (Tensors(FromDataset(range(8)), batch_size=2, num_workers=n) for n in (2, 0))
    batches = list(with_workers.loader("train"))
    torch.testing.assert_close(batches, list(without.loader("train")), rtol=0, atol=0)
    return batches[0]


def test_only_large_tensors_use_shared_memory():
    batch = assert_same_with_workers()
    assert [name for name, tensor in batch.items() if not tensor.is_shared()] == ["slice", "half", "one"]
    assert batch["slice"].add_(1).untyped_storage().nbytes() == 12


def test_a_full_dev_shm_is_named_and_worked_around(monkeypatch):
    def full(size):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    with pytest.warns(UserWarning, match="--shm-size"):
        assert not assert_same_with_workers()["large"].is_shared()


def test_thousands_of_small_batches_hold_no_descriptors():
    before = psutil.Process().num_fds()
    batches = list(ShardedDataModule(FromDataset(range(3000)), batch_size=1, num_workers=2).loader("train"))
    assert len(batches) == 3000 and psutil.Process().num_fds() < before + 50


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    class Lambdas(ShardedDataModule):
        def collate(self, samples, split):
            return lambda: samples

    with pytest.raises(ShardsError, match="cannot be sent from its worker"):
        list(Lambdas(FromDataset(range(8)), num_workers=1).loader("train"))


class Sized(ShardedDataModule):
    """Messages that are too small for the shared ring, that go through it, and that are too large."""

    def collate(self, samples, split):
        (number,) = samples
        time.sleep(0.002 * (number % 3))
        return number, bytes([number]) * [100, 300_000, 900_000, 60_000, 5_000_000][number % 5]


@pytest.mark.parametrize("prefetch_factor", [1, 3])
def test_messages_of_any_size_stay_whole_while_workers_run_ahead_and_restart(prefetch_factor):
    data = Sized(FromDataset(range(60)), batch_size=1, num_workers=3, prefetch_factor=prefetch_factor, shuffle=False)
    loader = data.loader("train")
    for count in 7, 1, 60, 60:
        slow = [time.sleep(0.003) or batch for batch in islice(loader, count)]
        assert slow == [data.collate([number], "train") for number in range(count)]
