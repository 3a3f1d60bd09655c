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


def test_a_view_brings_only_its_own_numbers():
    batch = assert_same_with_workers()
    assert batch["slice"].add_(1).untyped_storage().nbytes() == 12


def test_without_shared_memory_batches_take_the_pipe(monkeypatch):
    def refused(*args):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("mmap.mmap", refused)
    assert assert_same_with_workers()["large"].add_(1).shape == (600_000,)


class Filled(ShardedDataModule):
    def collate(self, samples, split):
        return torch.full((1 << 16,), samples[0])


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_the_memory_of_a_batch_is_used_again_only_once_no_view_of_it_is_left(context):
    data = Filled(FromDataset(range(600)), batch_size=1, num_workers=1, shuffle=False, multiprocessing_context=context)
    kept, places = {}, set()
    for number, batch in enumerate(data.loader("train")):
        places.add(batch.data_ptr() >> 28)
        if number % 150 == 0:
            kept[number] = batch.numpy()[-5:]
    assert {number: view.tolist() for number, view in kept.items()} == {number: [number] * 5 for number in kept}
    assert len(places) < 12


def test_the_ids_that_a_loader_remembers_keep_no_batch_in_memory():
    loader = Filled(FromDataset(range(1 << 19)), batch_size=1 << 13, num_workers=1).loader("train")
    assert len({batch.data_ptr() >> 28 for batch in loader}) < 8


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
