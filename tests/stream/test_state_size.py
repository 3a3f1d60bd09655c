"""States that name many held samples, and what a resume reads again."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, JsonLines, Packing, ShardedDataModule, TokenBudget
from lightning_shards.spec import position_values
from lightning_shards.spec.position_values import as_text, from_text
from lightning_shards.testing._job import play
from tests.ranks import write_records


class Lengths(ShardedDataModule):
    longest = 9

    def sample_length(self, sample):
        return sample * sample % self.longest

    def collate(self, samples, split):
        return samples


@given(st.sets(st.integers(0, 300) | st.integers(0, 2**60)))
def test_a_set_comes_back_from_its_text(indexes):
    assert from_text(as_text(indexes)) == tuple(sorted(indexes))


@settings(max_examples=20)
@given(length=st.integers(8, 30), batch_size=st.integers(1, 9), ranks=st.integers(1, 3), steps=st.integers(1, 60))
def test_packs_come_back_from_their_first_samples(length, batch_size, ranks, steps):
    data = Lengths(FromDataset(range(2500)), batch_size=batch_size, batching=Packing(length))
    whole = play(data, (ranks, 0)).ranks
    steps = min(steps, len(whole[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(position_values, "_LONGEST_LIST", 0)
        state = play(data, (ranks, 0), steps=steps).state
        assert play(data, (ranks, 0), state=state, steps=0).state == state
    assert play(data, (ranks, 0), state=state).ranks == [its[steps:] for its in whole]


def test_a_state_takes_under_a_byte_for_a_held_sample_and_loses_none_if_the_lengths_change():
    data = Lengths(FromDataset(range(20_000)), batch_size=2, batching=Packing(400))
    first = play(data, (2, 0), steps=3)
    moved = play(data, (3, 0), state=first.state, steps=0).state
    for state in first.state, moved:
        assert state["lightning_shards_format"] == 3
        assert len(json.dumps(state)) < 5000
    data.longest = 11
    for state, ranks in (first.state, 2), (moved, 3):
        steps = [step for its in first.ranks + play(data, (ranks, 0), state=state).ranks for step in its]
        assert sorted(i for step in steps for i in step.ids) == list(range(20_000))


class Long(ShardedDataModule):
    def transform(self, record, split):
        return np.arange(record)

    def collate(self, samples, split):
        return [[(int(piece[0]), len(piece)) for piece in pack] for pack in samples]


def test_a_state_does_not_grow_with_the_length_of_documents_that_are_split():
    sizes = []
    for tokens in 2000, 200_000:
        data = Long(FromDataset(range(tokens, tokens + 130)), batch_size=8, batching=Packing(512, "split"))
        state = json.loads(text := json.dumps(play(data, (2, 0), steps=3).state))
        assert play(data, (2, 0), state=state, steps=9).ranks == [its[3:] for its in play(data, (2, 0), steps=12).ranks]
        sizes.append(len(text))
    assert sizes[1] < 1.3 * sizes[0] < 20_000


class Counted(JsonLines):
    blocks = 0

    def read_blocks(self, file, blocks):
        Counted.blocks += len(blocks)
        return super().read_blocks(file, blocks)


class Selective(Lengths):
    def keep(self, record, split):
        return record["id"] % 150 == 0

    def transform(self, record, split):
        return record["id"]


@pytest.mark.parametrize("batching", [TokenBudget(20), Packing(10)])
def test_a_resume_reads_a_window_once_for_all_its_held_samples(tmp_path, batching):
    data = Selective(Counted(write_records(tmp_path / "a.jsonl", 30_000)), batch_size=2, batching=batching)
    Counted.blocks = 0
    state = play(data, (1, 0), steps=1).state
    window, Counted.blocks = Counted.blocks, 0
    play(data, (1, 0), state=state, steps=1)
    assert 0 < Counted.blocks <= 2 * window
