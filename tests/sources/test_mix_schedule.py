"""A `Mix` whose weights go by optimizer step, and one whose steps have one part each."""

import json
import random
from collections import Counter
from itertools import islice

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_shards import (
    BadRecord,
    DataMonitor,
    FromDataset,
    Mix,
    Packing,
    ShardedDataModule,
    ShardsError,
    TokenBudget,
)
from lightning_shards.testing._job import play
from tests.ranks import make_trainer, on_ranks, warnings_from

SCHEDULE = {0: {"a": 9, "b": 1, "c": 0}, 200: {"a": 0.2, "b": 0.8, "c": 0}, 300: {"a": 1, "b": 1, "c": 8}}
LENGTHS = {"a": (2, 6), "b": (8, 24), "c": (4, 12)}


def shares_at(steps, schedule=SCHEDULE):
    shares = [[its[name] / sum(its.values()) for its in schedule.values()] for name in "abc"]
    return np.stack([np.interp(steps, list(schedule), of_part) for of_part in shares], 1)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A document's tokens name its part."""
    folder, rng = tmp_path_factory.mktemp("parts"), random.Random(0)
    for token, (name, lengths) in enumerate(LENGTHS.items(), 1):
        lines = (json.dumps([token] * rng.randint(*lengths)) + "\n" for _ in range(900 // token))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return {name: str(folder / f"{name}.jsonl") for name in LENGTHS}


class First(ShardedDataModule):
    def transform(self, record, split):
        return record if self.batching else {"input_ids": record[0]}


class Counts(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        info = self.trainer.datamodule.batch_info(batch_idx)
        tokens = batch["input_ids"].flatten().bincount(minlength=4)[1:].tolist()
        assert {"abc"[token - 1] for token in batch["input_ids"].unique().tolist() if token} == set(info.parts)
        if not info.is_padding:
            self.batches.append((self.global_step, info.ids, [info.parts.count(name) for name in "abc"], tokens))
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit(world_size, data, ckpt_path=None, **options):
    def on_rank():
        model = Counts()
        make_trainer(**{"max_epochs": -1, "max_steps": 400} | options).fit(model, data, ckpt_path=ckpt_path)
        return model.batches

    return sorted(batch for batches in on_ranks(world_size, on_rank) for batch in batches)


def worst_miss(batches, by="records", schedule=SCHEDULE, span=200):
    steps = np.arange(batches[0][0], batches[-1][0] + 1)
    counts = np.zeros((len(steps), 3))
    for step, _, records, tokens in batches:
        counts[step - steps[0]] += tokens if by == "tokens" else records
    due = shares_at(steps, schedule) * counts.sum(1, keepdims=True)
    got, due = (np.cumsum([np.zeros(3), *table], 0) for table in (counts, due))
    got, due = got[span:] - got[:-span], due[span:] - due[:-span]
    return (np.abs(got - due) / got.sum(1, keepdims=True)).max()


def saver(folder, every):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1)


@pytest.mark.parametrize(
    "by, options",
    [
        ("records", {"batch_size": 5}),
        ("tokens", {"batch_size": 1, "batching": Packing(32)}),
        pytest.param(
            "tokens", {"batch_size": 2, "batching": Packing(32, "split"), "steps_per_epoch": 70}, marks=pytest.mark.long
        ),
        pytest.param("records", {"batch_size": 2, "batching": Packing(32)}, marks=pytest.mark.long),
        pytest.param("tokens", {"batch_size": 99, "batching": TokenBudget(64)}, marks=pytest.mark.long),
    ],
)
def test_shares_follow_the_schedule_and_a_resume_on_other_ranks_has_the_same_batches(parts, tmp_path, by, options):
    data = First(Mix(parts, SCHEDULE, by=by), canonical_ranks=2, **options)
    whole = fit(2, data, callbacks=[saver(tmp_path, 130)])
    assert worst_miss(whole, by) < 0.02
    resumed = fit(1, data, tmp_path / "step=130.ckpt", accumulate_grad_batches=2)
    assert resumed == [batch for batch in whole if batch[0] >= 130]


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 30},
        {"callbacks": [LambdaCallback(on_train_epoch_start=lambda one, _: setattr(one, "accumulate_grad_batches", 2))]},
        {"callbacks": [GradientAccumulationScheduler({0: 3, 1: 1})]},
        pytest.param({"accumulate_grad_batches": 4}, marks=pytest.mark.long),
    ],
)
def test_it_keeps_to_the_optimizers_step_however_epochs_go(parts, options):
    assert worst_miss(fit(1, First(Mix(parts, SCHEDULE), batch_size=16), **options), span=40) < 0.02


def test_it_keeps_to_the_step_on_another_global_batch_and_no_part_repeats_early(parts, tmp_path):
    before = fit(1, First(Mix(parts, SCHEDULE), batch_size=2), callbacks=[saver(tmp_path, 90)], max_steps=90)
    after = fit(1, First(Mix(parts, SCHEDULE), batch_size=7), tmp_path / "step=90.ckpt")
    assert worst_miss(after, span=40) < 0.02
    seen = Counter(i for _, ids, _, _ in before + after for i in ids)
    for first, count in (0, 900), (900, 450), (1350, 300):
        assert np.ptp([seen[i] for i in range(first, first + count)]) <= 1


def test_a_schedule_may_be_given_or_changed_on_a_resume_if_that_is_asked_for(parts, tmp_path):
    fit(1, First(Mix(parts, SCHEDULE[0]), batch_size=4), callbacks=[saver(tmp_path, 120)], max_steps=120)
    with pytest.raises(AssertionError, match="weights by step"):
        fit(1, First(Mix(parts, SCHEDULE), batch_size=8), tmp_path / "step=120.ckpt")
    data = First(Mix(parts, SCHEDULE), batch_size=8, on_change="continue")
    after = fit(1, data, tmp_path / "step=120.ckpt", callbacks=[saver(tmp_path, 250)])
    assert worst_miss(after, span=40) < 0.02
    assert fit(1, data, tmp_path / "step=250.ckpt") == [batch for batch in after if batch[0] >= 250]


def test_a_sudden_change_comes_at_its_step_without_a_trainer_too(parts):
    sudden = {"5": {"a": 1, "b": 0, "c": 0}, "6": {"a": 0, "b": 0, "c": 1}}
    data = First(Mix(parts, sudden), val=0.1, batch_size=6)

    def tokens(loader, count):
        return [batch["input_ids"].unique().tolist() for batch in islice(loader, count)]

    assert tokens(data.loader("train", accumulate=2), 16) == [[1]] * 12 + [[3]] * 4
    tokens(first := data.loader("train"), 4)
    (wider := data.loader("train", world_size=3)).load_state_dict(first.state_dict())
    assert tokens(wider, 4) == [[1]] * 2 + [[3]] * 2
    assert {token for batch in tokens(data.loader("val"), 99) for token in batch} == {1, 2, 3}


def test_the_monitor_logs_each_parts_share(parts, tmp_path):
    data = First(Mix(parts, {"a": 5, "b": 3, "c": 2}, by="tokens"), batching=Packing(64), batch_size=8)
    fit(2, data, max_steps=16, callbacks=[DataMonitor(15)], logger=CSVLogger(tmp_path, "", ""))
    header, row, *_ = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().splitlines())
    shares = [float(row[header.index(f"data/share/{name}")]) for name in "abc"]
    assert shares == pytest.approx([0.5, 0.3, 0.2], abs=0.04)


def numbered(sizes, **options):
    return Mix({f"p{n}": FromDataset([n] * size) for n, size in enumerate(sizes)}, batches="one_part", **options)


def ids_by_step(played):
    for step in zip(*played.ranks, strict=True):
        assert len({part for batch in step for part in batch.value.tolist()}) == 1
        yield [i for batch in step for i in batch.ids]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3),
)
def test_each_step_has_one_part_and_each_record_comes_once_through_any_resumes(sizes, runs):
    seen, state = [], None
    for number, (ranks, batch_size, steps) in enumerate(runs, 1):
        data = ShardedDataModule(numbered(sizes), batch_size=batch_size)
        played = play(data, (ranks, 0), state=state, steps=None if number == len(runs) else steps)
        seen += [i for ids in ids_by_step(played) for i in ids]
        if (state := played.state)["epoch"]:
            break
        assert number > 1 or played.lengths == [data.plan(world_size=ranks).steps] * ranks
    assert sorted(seen) == list(range(sum(sizes)))


@pytest.mark.parametrize("workers", [0, 2])
def test_one_part_from_files_on_real_ranks_keeps_the_shares(parts, tmp_path, workers):
    weights = {"a": 2, "b": 5, "c": 3}
    data = First(Mix(parts, weights, batches="one_part"), batch_size=2, shuffle_buffer="2KB", num_workers=workers)
    batches = fit(2, data, max_steps=260, callbacks=[saver(tmp_path, 260)])
    assert worst_miss(batches, schedule={0: weights}) < 0.02
    batches += fit(3, data, tmp_path / "step=260.ckpt", max_steps=-1, max_epochs=1)
    by_step = np.zeros((batches[-1][0] + 1, 3))
    for step, _, records, _ in batches:
        by_step[step] += records
    assert ((by_step > 0).sum(1) == 1).all() and by_step.sum(0).tolist() == [330, 825, 495]
    seen = Counter(i for _, ids, _, _ in batches for i in ids)
    assert max(seen[i] for i in range(900)) == 1 and {seen[i] for i in range(900, 1650)} == {1, 2}


@pytest.mark.filterwarnings("ignore:A bad")
def test_the_stand_in_for_a_batch_of_bad_records_is_of_the_steps_part():
    class Picky(ShardedDataModule):
        def transform(self, record, split):
            if split.ids[0] % 3 == 0:
                raise BadRecord("a third")
            return record

    played = play(Picky(numbered([60, 60]), batch_size=1, on_error="shrink", max_bad_share=1), (2, 0))
    assert sum(map(len, ids_by_step(played))) == 80


def test_a_schedule_takes_names_and_steps_that_were_computed(parts):
    schedule = {np.int64(0): SCHEDULE[0], 0.8 * 10: SCHEDULE[300]}
    batches = fit(1, First(Mix({np.str_(name): part for name, part in parts.items()}, schedule)), max_steps=12)
    assert worst_miss(batches, schedule=schedule, span=4) < 0.02


def test_one_part_goes_on_with_other_weights():
    data = ShardedDataModule(numbered([50, 70]), batch_size=3)
    first = play(data, (2, 0), steps=7)
    data = ShardedDataModule(numbered([50, 70], weights={"p0": 1, "p1": 3}), batch_size=4, on_change="continue")
    played = []
    assert warnings_from(lambda: played.append(play(data, (3, 0), state=first.state)), "goes from")
    seen = Counter(i for one in (first, *played) for ids in ids_by_step(one) for i in ids)
    assert seen.total() == 120 and max(seen[i] for i in range(50)) == 1


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Mix({"a": "x"}, {0: {"a": 1}, "late": {"a": 1}}), "optimizer steps"),
        (lambda: Mix({"a": "x"}, {0: {"a": 1}, 5: {"b": 1}}), "one weight for each"),
        (lambda: Mix({"a": "x"}, {0: {"a": 1}, 5: {"a": 0}}), "not all 0"),
        (lambda: Mix({"a": "x"}, {0: {"a": 1}}, batches="one_part"), "takes no schedule"),
        (lambda: ShardedDataModule(numbered([9, 9]), on_error="skip").plan(), "Use Pad"),
        (lambda: ShardedDataModule(numbered([99, 9]), drop_last=True).plan(), "leave the part 'p1' out"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ShardsError, match=message):
        make()
