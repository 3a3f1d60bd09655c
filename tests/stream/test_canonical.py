"""`canonical_ranks`: the batches of a job with so many ranks, on any topology."""

import copy
import random
import shutil
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromIterable, Mix, Packing, ShardedDataModule, TokenBudget
from lightning_shards.base.errors import OptionError
from lightning_shards.testing._job import play
from tests.documents import lengths_of, tokens_of, write_documents

COUNT = 700


class Augments(ShardedDataModule):
    def transform(self, record, split):
        return [*tokens_of(record["id"], record["n"]), random.randrange(9)]

    def collate(self, samples, split):
        return samples, torch.rand(()).item()


class Keeps(Augments):
    def keep(self, record, split):
        """Some ranks get far more than others."""
        return record["id"] % (2 if record["id"] < COUNT // 3 else 9) == 0


def write_files(folder):
    lengths = lengths_of(COUNT)
    return [write_documents(folder / f"{at:03}.jsonl", lengths[at : at + 100], at) for at in range(0, COUNT, 100)]


def cases(files, **options):
    options = {"batch_size": 3, "shuffle_buffer": "8KB"} | options
    mix = Mix({"a": files[:6], "b": files[6]}, {"a": 1, "b": 1})
    stream = FromIterable(lambda: ({"id": i, "n": 2} for i in range(301)), buffer_records=50)
    return {
        "plain": Augments(files, **options),
        "mix": Augments(mix, **options),
        "keep": Keeps(files, **options),
        "budget": Augments(files, batching=TokenBudget(100), **options),
        "packing": Keeps(files, batching=Packing(60), **options),
        "split": Augments(mix, batching=Packing(30, "split"), **options),
        "files": Augments(files, sharding="files", **options),
        "stream": Augments(stream, **options),
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("canonical"))


def in_turn(played):
    """All ranks' batches, in the order of the canonical ranks."""
    return [step for steps in zip(*played.ranks, strict=True) for step in steps]


@pytest.mark.filterwarnings("ignore:The state is from within a step")
@settings(max_examples=40)
@given(
    name=st.sampled_from(list(cases(["unused"] * 7))),
    drop_last=st.booleans(),
    chain=st.lists(st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(0, 40)), max_size=3),
)
def test_any_chain_of_topologies_gives_the_batches_of_the_job_with_that_many_ranks(files, name, drop_last, chain):
    expected = in_turn(play(cases(files, drop_last=drop_last)[name], (6, 0)))
    data, state, found = cases(files, drop_last=drop_last, canonical_ranks=6)[name], None, []
    for ranks, steps in [*chain, (2, None)]:
        played, again = play(data, (ranks, 0), state=state, steps=steps), len(found) % ranks
        batches, state = in_turn(played), played.state
        assert not any(step.ids for step in batches[:again])
        found += batches[again:]
        if state["epoch"]:
            break
        assert state["done"] == len(found) // ranks
    assert found == expected


@pytest.mark.parametrize("name", cases(["unused"] * 7))
def test_the_workers_do_not_matter(files, name):
    data = cases(files, canonical_ranks=2)[name]
    expected = in_turn(play(data, (2, 0)))
    assert in_turn(play(data, (1, 1))) == in_turn(play(data, (1, 4))) == expected


@pytest.mark.parametrize("name", ["plain", "packing", "budget", "split"])
def test_one_process_replays_what_any_rank_saw(files, name):
    data = cases(files, canonical_ranks=4)[name]
    job = play(data, (2, 0))
    for rank, steps in enumerate(job.ranks):
        assert list(data.loader("train", rank=rank, world_size=2)) == [step.value for step in steps]
    # Its state serves all ranks, since it has played them all.
    assert len(list(islice(replay := data.loader("train", rank=1, world_size=2), 4))) == 4
    assert in_turn(play(data, (4, 0), state=replay.state_dict())) == in_turn(job)[8:]


@pytest.mark.parametrize("name", ["plain", "mix", "budget", "split"])
def test_a_state_from_within_a_step_resumes_without_the_option(files, name):
    data = cases(files, canonical_ranks=4)[name]
    first, other = play(data, (1, 0), steps=7), copy.copy(data)
    other.canonical_ranks = None
    rest = play(other, (4, 0), state=first.state)
    assert sorted(i for step in in_turn(first) + in_turn(rest) for i in step.ids) == sorted(
        i for step in in_turn(play(data, (1, 0))) for i in step.ids
    )


def test_repeated_batches_are_told_of(files):
    data = cases(files, canonical_ranks=4)["plain"]
    with pytest.warns(UserWarning, match="3 of the 4 canonical ranks.*On 2 ranks, 1 of their batches"):
        data.loader("train", world_size=2).load_state_dict(play(data, (1, 0), steps=7).state)


def test_lengths_count_a_ranks_batches_and_evaluation_is_left_alone(files, tmp_path):
    data = ShardedDataModule(files, val=shutil.copy(files[0], tmp_path), batch_size=3, canonical_ranks=4)
    assert [len(data.loader("train", world_size=ranks)) for ranks in (1, 2, 4)] == [236, 118, 59]
    assert data.plan(world_size=2).steps == 118
    assert "accumulate_grad_batches=2" in str(data.plan(world_size=2))
    assert len(data.loader("val", world_size=3)) == 12
    data.steps_per_epoch = 40
    first = data.loader("train", world_size=2)
    assert len(list(first)) == 80
    later = data.loader("train", world_size=2, epoch=1)
    assert [batch["id"].tolist() for batch in first] == [batch["id"].tolist() for batch in later]


def test_what_cannot_work_is_refused(files):
    with pytest.raises(OptionError, match=r"canonical_ranks=12 .* 5 ranks.* 1, 2, 3, 4, 6, 12\."):
        ShardedDataModule(files, canonical_ranks=12).loader("train", world_size=5)
    with pytest.raises(OptionError, match="at least 1"):
        ShardedDataModule(files, canonical_ranks=0)
    with pytest.raises(OptionError, match="every rank to read"):
        ShardedDataModule(files, canonical_ranks=2, sharding="dispatch")
