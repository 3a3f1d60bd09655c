"""Batches that depend on the data, under a real Trainer."""

import os
import signal
import warnings

import pytest
import torch

from lightning_shards import FromIterable, Mix, Packing, ShardedDataModule, TokenBudget
from tests.ranks import Evaluates, Failed, Noisy, ids_of, make_trainer, on_ranks, without_warnings, write_records
from tests.trainer.test_fit import InPairs, workers_alive
from tests.trainer.test_resume import SaveAndStop, assert_continues, run

KEPT = [*range(100), 150, 299]


class Lopsided(Noisy):
    def keep(self, record, split):
        return record["id"] in KEPT


class ByLength(Noisy):
    def sample_length(self, sample):
        return 1 + sample["id"] * 7 % 23

    def collate(self, samples, split):
        flat = [sample for pack in samples for sample in pack] if isinstance(self.batching, Packing) else samples
        return torch.utils.data.default_collate(flat)


def stream():
    return ({"id": i} for i in range(101))


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 300)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("kind", ["filter", "stream"])
def test_equal_steps_each_record_once_and_an_exact_mean(path, kind, world_size):
    source, kept = (path, KEPT) if kind == "filter" else (FromIterable(stream), list(range(101)))
    other = write_records(path.with_name("b.jsonl"), 300) if kind == "filter" else source
    data = (Lopsided if kind == "filter" else Noisy)(
        source, *[other] * 3, batch_size=4, shuffle=False, num_workers=world_size - 2
    )

    def rank():
        model, trainer = Evaluates(), make_trainer(max_epochs=2, accumulate_grad_batches=4)
        model.on_train_epoch_end = lambda: limits.append(trainer.limit_train_batches)
        limits = []
        trainer.fit(model, data)
        assert repr(limits) == "[1.0, 1.0]" and trainer.global_step == 2 * -(-len(model.steps) // 8)
        means = trainer.callback_metrics["mean"].item(), trainer.test(model, data, verbose=False)[0]["mean"]
        predicted = [i for _, info in trainer.predict(model, data) if not info.is_padding for i in info.ids]
        assert not workers_alive()
        return model.steps, model.validations, means, predicted

    steps, validations, means, predicted = zip(*on_ranks(world_size, without_warnings(rank)), strict=True)
    assert {len(rank) for rank in steps} == {2 * -(-len(kept) // (4 * world_size))}
    assert ids_of(steps, 0) == ids_of(steps, 1) == sorted(i for rank in predicted for i in rank) == kept
    for epoch in range(2):
        assert sorted(i for rank in validations for _, i in rank[epoch]["seen"]) == kept
    assert means[0] == pytest.approx([sum(kept) / len(kept)] * 2)


def test_a_filter_that_keeps_nothing_is_an_error_on_every_rank(tmp_path):
    data = Lopsided(write_records(tmp_path / "a.jsonl", 20, start=1000))
    outcomes = on_ranks(2, lambda: run(data), may_fail=True)
    assert all("gives no batch: of 20 records" in outcome.text for outcome in outcomes)


def feature(kind, folder, **options):
    """A DataModule, and the ids that a pass holds."""
    files = [
        write_records(folder / f"{n}.jsonl", count, start)
        for n, (start, count) in enumerate([(0, 80), (80, 3), (83, 40)])
    ]
    options = {"val": write_records(folder / "val.jsonl", 3), "batch_size": 4, **options}
    if kind == "skip":
        files[0].write_text(files[0].read_text().replace('"id": 7,', "oops"))
    data = {
        "keep": lambda: Lopsided(files, **options),
        "skip": lambda: Noisy(files, on_error="skip", **options),
        "stream": lambda: Noisy(FromIterable(stream, buffer_records=32), **options),
        "files": lambda: Noisy(files, sharding="files", **options),
        "budget": lambda: ByLength(files, batching=TokenBudget(50), **options),
        "packing": lambda: ByLength(files, batching=Packing(25), **options | {"batch_size": 2}),
        "mix": lambda: Noisy(Mix({"a": files[0], "b": files[1:]}), shuffle_buffer="4KB", **options),
        "dispatch": lambda: Noisy(files, sharding="dispatch", **options),
    }[kind]()
    everything = [i for i in range(123) if (kind, i) != ("skip", 7)]
    return data, {"keep": KEPT[:100], "stream": list(range(101))}.get(kind, everything)


FEATURES = ["keep", "skip", "stream", "files", "budget", "packing", "mix", "dispatch"]


@pytest.mark.parametrize("steps_per_epoch", [None, 9])
@pytest.mark.parametrize("kind", FEATURES)
def test_resume_on_the_same_and_on_another_topology(tmp_path, kind, steps_per_epoch):
    data, expected = feature(kind, tmp_path, num_workers=0 if steps_per_epoch else 2, steps_per_epoch=steps_per_epoch)
    stop, epochs = SaveAndStop(tmp_path / "stop.ckpt", "step", 0), {"max_epochs": 3 if steps_per_epoch else 2}

    def rank():
        warnings.filterwarnings("ignore", "Skipp.* bad")
        whole, before = run(data, **epochs), run(data, stop=stop)
        after = run(data, stop.path, estimates=steps_per_epoch or kind not in ("stream", "files"), **epochs)
        assert assert_continues(whole, before, after) == 0 and after["validations"] == whole["validations"]
        return before["steps"]

    before = on_ranks(2, without_warnings(rank))
    data.num_workers = 0
    after = on_ranks(3, lambda: run(data, stop.path, **epochs))
    assert len({len(rank["steps"]) for rank in after}) == 1 and len(after[0]["validations"]) == epochs["max_epochs"]
    steps = [rank["steps"] for rank in after]
    if steps_per_epoch:
        in_time = [step for ranks in (before, steps) for together in zip(*ranks, strict=True) for step in together]
        ids = [i for step in in_time if not step["info"].is_padding for i in step["ids"]]
        assert len(steps[0]) == 27 - 5 and sorted(ids[: len(expected)]) == expected
    else:
        assert ids_of(before + steps, 0) == ids_of(steps, 1) == expected


@pytest.mark.parametrize(
    "kind", ["last batch", "last validation", "epoch end", "epoch start", "exception", "max_steps"]
)
def test_a_loader_without_a_length_resumes_from_every_kind_of_checkpoint(tmp_path, kind):
    data, _ = feature("keep", tmp_path)

    def rank():
        options = {"accumulate_grad_batches": 2}
        whole, stop = run(data, **options), SaveAndStop(tmp_path / "stop.ckpt", kind)
        before = run(data, stop=stop, max_steps=9 if kind == "max_steps" else -1, **options)
        for max_steps in -1, 1000:
            after = run(data, stop.path, max_steps=max_steps, **options)
            assert assert_continues(whole, before, after) <= 2 * (kind == "exception")
            assert before["validations"] + after["validations"] == whole["validations"]

    on_ranks(2, without_warnings(rank))


class Fails(ShardedDataModule):
    def keep(self, record, split):
        if record["id"] == 280:
            if self.killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a planted fault")
        return True


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("killed", [False, True])
def test_one_ranks_failure_stops_the_others(path, killed, world_size):
    data = Fails(path, batch_size=4, shuffle=False)
    data.killed = killed
    *others, last = on_ranks(world_size, lambda: run(data), may_fail=True)
    assert isinstance(last, Failed) and (killed or "a.jsonl, line 281" in last.text)
    assert all(("Another rank has failed" if killed else "a planted fault") in other.text for other in others)


def test_tensor_parallel_partners_agree_in_groups_of_their_own(path):
    ranks = on_ranks(4, lambda: InPairs.steps_on(Lopsided(path, batch_size=4)))
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and ids_of(ranks[::2]) == KEPT


def test_loaders_in_plain_torch_agree_over_the_default_group(path):
    def rank():
        number = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=number, world_size=2)
        loader = Lopsided(path, batch_size=4, shuffle=False).loader("train", rank=number, world_size=2)
        return [batch["id"].tolist() for batch in loader]

    ranks = on_ranks(2, rank)
    assert len(ranks[0]) == len(ranks[1]) and sorted(i for rank in ranks for batch in rank for i in batch) == KEPT


def only_on_rank_zero():
    assert os.environ["LOCAL_RANK"] == "0"
    return ({"id": i, "text": f"record {i}"} for i in range(2))


@pytest.mark.parametrize("length", [2, None])
def test_under_dispatch_no_other_rank_touches_the_source(tmp_path, length):
    def rank():
        mine = write_records(tmp_path / "a.jsonl", 50) if os.environ["LOCAL_RANK"] == "0" else "missing.jsonl"
        data = ShardedDataModule(
            mine, predict=FromIterable(only_on_rank_zero, length), sharding="dispatch", batch_size=4
        )
        data.setup("fit")
        return run(data, max_epochs=1)["steps"], make_trainer().predict(Evaluates(), data)

    steps, predicted = zip(*on_ranks(3, rank), strict=True)
    assert ids_of(steps) == list(range(50)) and {len(rank) for rank in steps} == {5}
    assert sorted(text for rank in predicted for batch, _ in rank for text in batch["text"]) == ["record 0", "record 1"]
