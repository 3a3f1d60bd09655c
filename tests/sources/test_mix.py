from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, FromIterable, Mix, ShardedDataModule, ShardsError
from lightning_shards.plan import Pattern
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.ranks import write_records

SIZES = {"large": 700, "medium": 150, "tiny": 2, "empty": 0, "dataset": 40, "stream": 30}


class Named(ShardedDataModule):
    def transform(self, record, split):
        return split.name, record["id"]

    def collate(self, samples, split):
        return samples


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    parts = {
        name: write_records(folder / f"{name}.jsonl", SIZES[name]) for name in ("large", "medium", "tiny", "empty")
    }
    stream = FromIterable(lambda: ({"id": i} for i in range(30)), 30, buffer_records=8)
    return {**parts, "dataset": FromDataset([{"id": i} for i in range(40)]), "stream": stream}


def by_step(played):
    return [[pair for step in steps if step.ids for pair in step.value] for steps in zip(*played.ranks, strict=True)]


@settings(max_examples=30)
@given(
    weights=st.fixed_dictionaries({name: st.integers(name == "large", 9) for name in SIZES}),
    options=st.fixed_dictionaries(
        {"batch_size": st.integers(1, 20), "shuffle": st.booleans(), "sharding": st.sampled_from(["auto", "stride"])}
    ),
    chain=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 2]), st.integers(0, 12)), max_size=3),
)
def test_a_part_repeats_only_after_all_of_it_was_seen(parts, weights, options, chain):
    data = Named(Mix(parts, weights, length=500), shuffle_buffer="16KB", worker_type="thread", **options)
    steps, state = [], None
    for world_size, workers, count in [*chain, *[(2, 0, None)] * 3]:
        played = play(data, (world_size, workers), state=state, steps=count)
        steps, state = steps + by_step(played), played.state
    seen = {name: Counter() for name in SIZES}
    for step in steps:
        for name, i in step:
            seen[name][i] += 1
        for name, counts in seen.items():
            assert max(counts.values(), default=0) <= 1 + (
                min(counts.values()) if len(counts) == SIZES[name] > 0 else 0
            )
    assert state["drawn"] == {name: counts.total() for name, counts in seen.items()}
    passes, total = state["pass"], sum(weights.values()) - weights["empty"]
    for name in SIZES.keys() - {"empty"}:
        assert abs(seen[name].total() - passes * 500 * weights[name] / total) <= passes


def test_the_length_is_that_of_the_parts_and_the_weights_hold_at_every_step(parts):
    data = Named(Mix({name: parts[name] for name in ("large", "medium")}, {"large": 0.7, "medium": 0.3}), batch_size=10)
    played = play(data, (2, 0))
    assert played.lengths == [43, 43]
    assert {Counter(name for name, _ in step)["medium"] for step in by_step(played)[:-1]} == {6}
    step = played.ranks[0][0]
    assert step.ids == [i + 700 * (name == "medium") for name, i in step.value]


def test_without_weights_each_record_comes_once_and_validation_stays_the_same(parts):
    assert Counter(pair for batch in Named(Mix(parts)).loader("train") for pair in batch) == Counter(
        (name, i) for name, size in SIZES.items() for i in range(size)
    )
    data = Named(val=Mix(parts, length=100))
    assert list(data.loader("val")) == list(data.loader("val", epoch=3))


def test_the_guarantees_hold(parts):
    check(Named(Mix(parts, dict.fromkeys(parts, 1), length=400), shuffle_buffer="16KB"))


def test_other_weights_are_refused_on_resume(parts):
    state = Named(Mix(parts)).loader("train").state_dict()
    with pytest.raises(ShardsError, match=r"by weight was.*restore_position=False"):
        Named(Mix(parts, dict.fromkeys(parts, 1))).loader("train").load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix({"a": "a.txt"}, {"b": 1}), "one weight for each"),
        (lambda: Mix({"a": "a.txt"}, {"a": -1}), "0 or more"),
        (lambda: Mix({"a": FromDataset([])}), "holds no records"),
        (lambda: Mix({"a": FromIterable(list)}), "Give it length="),
        (lambda: Mix({"a": Mix({"b": FromDataset([1])})}), "outermost"),
    ],
)
def test_bad_mixtures(make, message):
    with pytest.raises(ShardsError, match=message):
        Named(make()).plan("train")


def test_slots_are_counted_exactly_in_a_huge_pass():
    counts = (700_000_000_001, 299_999_999_999)
    slots = np.array([0, 1, 123_456_789_012, 10**12])
    expected = [(int(slot) * counts[0] + 10**12 // 2) // 10**12 for slot in slots]
    assert next(Pattern([counts]).below(slots)).tolist() == expected
