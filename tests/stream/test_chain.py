"""A new link in the rank's chain needs only its own work. Positions, resumes and errors are seen to for it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_shards import FromDataset, ShardedDataModule
from lightning_shards.stream import chain
from tests.ranks import ids_of, on_ranks, write_records
from tests.trainer.test_resume import SaveAndStop, run


class Marks(chain.Link):
    """Adds a field in a thread, three batches ahead."""

    ahead = 3

    def __init__(self, spec, workers, target):
        super().__init__(spec, workers, target)
        self.thread = ThreadPoolExecutor(1)

    @staticmethod
    def is_wanted(spec, target):
        return spec.hooks.split == "train"

    def start(self, batch):
        return self.thread.submit(lambda: batch._replace(value={**batch.value, "noise": batch.value["id"] / 2})).result


@pytest.fixture
def marks(monkeypatch):
    monkeypatch.setattr(chain, "LINKS", [*chain.LINKS, Marks])


class Filters(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 5 > 0


class Fails(ShardedDataModule):
    def transform(self, record, split):
        return {"id": 12 // (record - 6)}


KINDS = pytest.mark.parametrize("kind", [ShardedDataModule, Filters])


@KINDS
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 5}, {"num_workers": 1, "collate_in_workers": True}])
def test_batches_and_states_are_the_same_with_a_link(kind, options, tmp_path, request):
    def epochs():
        loader = kind(write_records(tmp_path / "a.jsonl", 50), batch_size=4, **options).loader("train")
        return [(batch, loader.state_dict()) for _ in range(4) for batch in loader]

    plain = epochs()
    request.getfixturevalue("marks")
    for (batch, state), (marked, its_state) in zip(plain, epochs(), strict=True):
        assert torch.equal(marked["noise"], batch["id"] / 2) and its_state == state


def test_an_error_comes_at_its_own_step(marks):
    batches = iter(Fails(FromDataset(range(10)), batch_size=2, shuffle=False).loader("train"))
    assert len([next(batches) for _ in range(3)]) == 3
    with pytest.raises(ZeroDivisionError):
        next(batches)


@KINDS
def test_a_resume_on_other_ranks_repeats_nothing_that_a_link_had_started(kind, marks, tmp_path):
    records = write_records(tmp_path / "a.jsonl", 90)
    data, path = kind(records, write_records(tmp_path / "b.jsonl", 8), batch_size=4), tmp_path / "a.ckpt"
    before = on_ranks(2, lambda: run(data, stop=SaveAndStop(path, "step", 0, 2), max_epochs=1)["steps"])
    after = on_ranks(3, lambda: run(data, path, max_epochs=1)["steps"])
    assert ids_of(before + after) == [i for i in range(90) if i % 5 or kind is not Filters]
    assert all(step["noise"] == [i / 2 for i in step["ids"]] for steps in before + after for step in steps)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_pinning_is_off_the_training_thread(num_workers, monkeypatch):
    threads = set()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: threads.add(index))
    monkeypatch.setattr(chain, "pin_memory", lambda batch: threads.add(threading.current_thread()) or batch + 1)
    data = ShardedDataModule(
        FromDataset(range(4)), batch_size=2, shuffle=False, num_workers=num_workers, pin_memory=True
    )
    assert [batch.tolist() for batch in data.loader("train")] == [[1, 2], [3, 4]]
    assert (threading.main_thread() in threads, 3 in threads) == (False, True)
