"""Batches that depend on the data, with all ranks played in one process. tests/trainer has the real ranks."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, FromIterable, Mix, Packing, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.batching import packing, token_budget
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.ranks import write_records


class Filtered(ShardedDataModule):
    rule = staticmethod(lambda i: True)

    def keep(self, record, split):
        return self.rule(record["id"])

    def transform(self, record, split):
        return {"input_ids": [record["id"]] * length_of(record["id"]), "noise": random.random()}

    def collate(self, samples, split):
        packs = samples if isinstance(self.batching, Packing) else [[sample] for sample in samples]
        return [[(s["input_ids"][0], len(s["input_ids"]), s["noise"]) for s in pack] for pack in packs]


def length_of(i):
    return 1 + i * 7 % 23


def real(played):
    return [sample[0] for steps in played.ranks for step in steps if step.ids for pack in step.value for sample in pack]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    (folder / "files").mkdir()
    for number, (start, count) in enumerate([(0, 90), (90, 1), (91, 0), (91, 160), (251, 9), (260, 30), (290, 10)]):
        write_records(folder / "files" / f"{number}.jsonl", count, start)
    write_records(folder / "large.jsonl", 250)
    write_records(folder / "small.jsonl", 50, 250)
    return folder


def records():
    return ({"id": i} for i in range(300))


DATA = {
    "blocks": lambda folder: {"train": folder / "files"},
    "stride": lambda folder: {"train": folder / "files", "sharding": "stride"},
    "files": lambda folder: {"train": folder / "files", "sharding": "files"},
    "dispatch": lambda folder: {"train": folder / "files", "sharding": "dispatch"},
    "stream": lambda folder: {"train": FromIterable(records, buffer_records=70)},
    "dataset": lambda folder: {"train": FromDataset(list(records()))},
    "mix": lambda folder: {"train": Mix({"a": folder / "large.jsonl", "b": folder / "small.jsonl"})},
}
RULES = [lambda i: True, lambda i: i < 100, lambda i: i % 3 == 0, lambda i: i in (5, 299), lambda i: i > 280 or i == 0]
topologies = st.tuples(st.integers(1, 4), st.sampled_from([0, 0, 2]))


@pytest.mark.parametrize("kind", DATA)
@settings(max_examples=25)
@given(
    rule=st.sampled_from(RULES),
    batcher=st.sampled_from([None, TokenBudget(60), Packing(40)]),
    batch_size=st.integers(1, 9),
    shuffle=st.booleans(),
    pool=st.sampled_from([30, 30, 160, 400]),
    chain=st.lists(st.tuples(topologies, st.floats(0, 1)), min_size=1, max_size=3),
)
def test_once_in_equal_steps_across_chains_of_resumes(folder, kind, rule, batcher, batch_size, shuffle, pool, chain):
    options = {"batch_size": batch_size, "batching": batcher, "shuffle": shuffle, "shuffle_buffer": "6KB"}
    data = Filtered(**DATA[kind](folder), **options, worker_type="thread")
    data.rule = rule
    expected, seen, state = list(filter(rule, range(300))), [], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_budget, "_POOL_SAMPLES", pool)
        patch.setattr(packing, "_POOL_PACKS", 4)
        for topology, share in chain:
            rest = play(data, topology, state=state)
            assert sorted(seen + real(rest)) == expected
            (steps,) = {len(rank) for rank in rest.ranks}
            if batcher is None:
                assert steps == math.ceil((len(expected) - len(seen)) / topology[0] / batch_size)
            for step in (step for rank in rest.ranks for step in rank):
                lengths = [sum(sample[1] for sample in pack) for pack in step.value]
                assert 1 <= len(lengths) <= batch_size
                assert not isinstance(batcher, Packing) or max(lengths) <= 40
                assert not isinstance(batcher, TokenBudget) or max(lengths) * len(lengths) <= 60
            assert all(step.ids for rank in rest.ranks for step in rank[:-1])
            done = int(share * steps)
            head = play(data, topology, state=state, steps=done)
            seen, state = seen + real(head), head.state
            tail = play(data, topology, state=state)
            if topology[1]:  # Threads promise the order, and not the noise.
                assert real(tail) == real(rest._replace(ranks=[rank[done:] for rank in rest.ranks]))
            else:
                assert tail.ranks == [rank[done:] for rank in rest.ranks]


@pytest.mark.parametrize("kind", ["files", "dispatch", "stream", "mix"])
def test_the_public_check_covers_these_too(folder, kind):
    data = Filtered(**DATA[kind](folder), batch_size=16)
    data.rule = RULES[2]
    check(data)


@pytest.mark.parametrize("count", [1, 3, 13, 24, 25])
def test_dispatch_keeps_the_length_and_pads_only_when_it_must(count):
    played = play(ShardedDataModule(FromDataset(range(count)), batch_size=4, sharding="dispatch"), (3, 0))
    assert played.lengths == [len(rank) for rank in played.ranks] == [math.ceil(count / 12)] * 3
    assert sum(not step.ids for rank in played.ranks for step in rank) == max(3 - count, 0)


def test_drop_last_gives_full_batches_only(folder):
    data = Filtered(folder / "files", batch_size=8, drop_last=True)
    data.rule = RULES[1]
    assert [[len(step.ids) for step in rank] for rank in play(data, (3, 0)).ranks] == [[8] * 4] * 3


def test_an_unshuffled_filter_keeps_file_order_with_workers(folder):
    data = Filtered(val=folder / "files", batch_size=7, num_workers=2)
    data.rule = RULES[2]
    assert [pack[0][0] for batch in data.loader("val") for pack in batch] == list(range(0, 300, 3))


def test_without_a_process_group_a_rank_gets_its_own_share(folder):
    data = Filtered(folder / "files", batch_size=8)
    data.rule = RULES[1]
    loaders = [data.loader("train", rank=rank, world_size=2) for rank in range(2)]
    with pytest.raises(TypeError, match="no length"):
        len(loaders[0])
    first = next(iter(loaders[0]))
    state = loaders[0].state_dict()
    loaders[0].load_state_dict(state)
    assert sorted(pack[0][0] for batch in [first, *loaders[0], *loaders[1]] for pack in batch) == list(range(100))
    with pytest.raises(ShardsError, match="without a process group"):
        loaders[1].load_state_dict(state)


def test_files_start_without_an_index(folder, tmp_path):
    data = ShardedDataModule(folder / "files", sharding="files", cache_dir=tmp_path, shuffle=False)
    data.prepare_data()
    assert not list(tmp_path.iterdir()) and data.plan("train").steps is None
    loader = data.loader("train")
    assert next(iter(loader))["id"].tolist() == list(range(32)) and loader.batch_info(0).ids is None


def broken(path, count, bad):
    path.write_text("".join("{oops\n" if i in bad else json.dumps({"id": i}) + "\n" for i in range(count)))
    return path


def test_skipped_records_are_counted_named_and_keep_their_ids(tmp_path):
    data = ShardedDataModule(broken(tmp_path / "a.jsonl", 100, {3, 77}), on_error="skip", batch_size=8)
    with pytest.warns(UserWarning, match=r"(?s)Skipped 2 bad of 100 train records.*a\.jsonl, line 78"):
        steps = [step for rank in play(data, (3, 0)).ranks for step in rank if step.ids]
    assert all(step.ids == step.value["id"].tolist() for step in steps)
    assert Counter(i for step in steps for i in step.ids) == Counter(set(range(100)) - {3, 77})


def test_too_many_bad_records_are_an_error(tmp_path):
    path = broken(tmp_path / "a.jsonl", 200, range(0, 200, 5))
    with pytest.raises(ShardsError, match=r"(?s)max_bad_share=0\.1.*a\.jsonl, line"):
        list(ShardedDataModule(path, on_error="skip").loader("train"))
    with pytest.warns(UserWarning, match="Skipped 40 bad"):
        list(ShardedDataModule(path, on_error="skip", max_bad_share=0.2).loader("train"))


SAMPLES = [{"input_ids": [1, 2, 3], "labels": [4, 5, 6], "n": 7}, {"input_ids": [8], "labels": [9], "n": 1}]


def only_batch(samples, batcher):
    (batch,) = ShardedDataModule(FromDataset(samples), batching=batcher).loader("train")
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


def test_the_default_collate_pads_and_packs():
    assert only_batch(SAMPLES, TokenBudget(6, pad_id=-1)) == {
        "input_ids": [[1, 2, 3], [8, -1, -1]],
        "labels": [[4, 5, 6], [9, -100, -100]],
        "n": [7, 1],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
    }
    assert only_batch(SAMPLES, Packing(5)) == {
        "input_ids": [[1, 2, 3, 8, 0]],
        "labels": [[4, 5, 6, 9, -100]],
        "n": [[7, 1]],
        "position_ids": [[0, 1, 2, 0, 0]],
        "segment_ids": [[1, 1, 1, 2, 0]],
    }


@pytest.mark.parametrize("kind", [TokenBudget, Packing])
def test_a_sample_that_is_too_long(kind):
    with pytest.raises(ShardsError, match=r"record 0: the sample has length 3.*too_long="):
        only_batch(SAMPLES, kind(2))
    assert only_batch(SAMPLES[:1], kind(2, "truncate"))["labels"] == [[4, 5]]
    with pytest.warns(UserWarning, match="Skipped 1 train samples"):
        assert only_batch(SAMPLES, kind(2, "skip"))["labels"][0][0] == 9
    with pytest.raises(ShardsError, match="`sample_length` hook"):
        only_batch(["text"], kind(2))


def test_the_first_batch_is_the_costliest():
    samples = [[1] * random.Random(i).randint(1, 200) for i in range(900)]
    costs = [
        b["input_ids"].numel()
        for b in ShardedDataModule(FromDataset(samples), batching=TokenBudget(999)).loader("train")
    ]
    assert costs[0] == max(costs) <= 999 and costs != sorted(costs, reverse=True)


class Lengths(ShardedDataModule):
    def sample_length(self, sample):
        return sample[1]

    def collate(self, samples, split):
        return samples


def by_length(lengths, budget, **options):
    samples = FromDataset(list(enumerate(lengths)))
    return Lengths(samples, samples, batching=TokenBudget(budget), batch_size=64, **options)


def costs_of(played):
    """The padded sizes, by rank and step."""
    return np.array([[len(step.value) * max(n for _, n in step.value) for step in rank] for rank in played.ranks])


SKEWED = [int(random.Random(i).lognormvariate(5, 0.4)) for i in range(1200)]


@pytest.mark.parametrize(("ranks", "pool"), [(3, 2048), (7, 2048), (6, 600)])
def test_small_shares_are_sorted_together(monkeypatch, ranks, pool):
    monkeypatch.setattr(token_budget, "_POOL_SAMPLES", pool)
    played = play(by_length(SKEWED, 4000), (ranks, 0))
    assert sorted(i for rank in played.ranks for step in rank for i in step.ids) == list(range(1200))
    monkeypatch.setattr(token_budget, "_ENOUGH_BATCHES", 0)
    together, apart = costs_of(played), costs_of(play(by_length(SKEWED, 4000), (ranks, 0)))
    assert together.sum() - sum(SKEWED) < 0.6 * (apart.sum() - sum(SKEWED))
    assert together.max() <= 4000 and (together[:, 0] >= together[:, :-2].max(axis=1)).all()


def test_samples_stay_on_their_rank_where_it_has_batches_enough():
    data = by_length(SKEWED, 1000)
    played = play(data, (2, 0))
    for rank, steps in enumerate(played.ranks):
        own = {i for batch in data.loader("train", rank=rank, world_size=2) for i, _ in batch}
        assert own.issuperset(i for step in steps[:60] for i in step.ids)


def test_the_last_batches_cost_alike():
    assert costs_of(play(by_length([10] * 51, 100), (3, 0))).T.tolist() == [[100] * 3, [70] * 3]


def test_data_within_one_pool_comes_in_a_new_order_for_each_epoch_and_seed():
    def orders(split, seed):
        loader = by_length(range(1, 300), 999, seed=seed).loader(split)
        return {tuple(batch[0] for batch in loader) for _ in range(3)}

    assert len(orders("train", 1) | orders("train", 2)) == 6
    assert len(orders("val", 1) | orders("val", 2)) == 1


def test_a_token_budget_with_drop_last_loses_less_than_a_step():
    played = play(by_length([10] * 200, 70, drop_last=True), (3, 0))
    assert costs_of(played).tolist() == [[70] * 9] * 3
