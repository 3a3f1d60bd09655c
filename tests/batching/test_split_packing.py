"""`too_long="split"` and `separator`, with all ranks played in one process."""

import math
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, FromIterable, Mix, Packing, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.documents import WIDTH, Documents, all_tokens, lengths_of, tokens_of, write_documents

LENGTHS = [*lengths_of(100), 900, 0, 0, *lengths_of(96, 1), 350]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for start in range(0, 200, 40):
        write_documents(folder / f"{start}.jsonl", LENGTHS[start : start + 40], start)
    return folder


def records():
    return ({"id": i, "n": n} for i, n in enumerate(LENGTHS))


DATA = {
    "blocks": lambda folder: {"train": folder},
    "stride": lambda folder: {"train": folder, "sharding": "stride"},
    "files": lambda folder: {"train": folder, "sharding": "files"},
    "dispatch": lambda folder: {"train": folder, "sharding": "dispatch"},
    "stream": lambda folder: {"train": FromIterable(records, buffer_records=70)},
    "mix": lambda folder: {"train": Mix({"a": sorted(folder.iterdir())[:4], "b": sorted(folder.iterdir())[4:]})},
}


def tokens_in(played):
    batches = [step.value["input_ids"] for rank in played.ranks for step in rank if step.ids]
    return [token for batch in batches for token in batch[batch > 0].tolist()]


def rows_in(played):
    return [[step.value["input_ids"].tolist() for step in rank] for rank in played.ranks]


@pytest.mark.parametrize("kind", DATA)
@settings(max_examples=15)
@given(
    shuffle=st.booleans(),
    chain=st.lists(
        st.tuples(
            st.tuples(st.integers(1, 4), st.sampled_from([0, 0, 2])),
            st.integers(1, 5),
            st.sampled_from([16, 16, 33, 200]),
            st.floats(0, 1),
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_each_token_comes_once_across_chains_of_resumes(folder, kind, shuffle, chain):
    data = Documents(**DATA[kind](folder), shuffle=shuffle, shuffle_buffer="3KB", worker_type="thread")
    seen, state = [], None
    for topology, data.batch_size, length, share in chain:
        data.batching = Packing(length, "split")
        rest = play(data, topology, state=state)
        assert sorted(seen + tokens_in(rest)) == all_tokens(LENGTHS)
        (steps,) = {len(rank) for rank in rest.ranks}
        assert all(step.value["input_ids"].all() for rank in rest.ranks for step in rank[:-1])
        assert all(len(step.value["input_ids"]) == data.batch_size for rank in rest.ranks for step in rank[:-2])
        assert steps == math.ceil(len(tokens_in(rest)) / (topology[0] * data.batch_size * length))
        done = int(share * steps)
        head = play(data, topology, state=state, steps=done)
        seen, state = seen + tokens_in(head), head.state
        assert rows_in(play(data, topology, state=state)) == [rank[done:] for rank in rows_in(rest)]


def test_without_a_shuffle_the_rows_are_the_documents_end_to_end(folder):
    loader = Documents(val=folder, batch_size=3, batching=Packing(16, "split", separator=WIDTH - 1)).loader("val")
    stream = []
    for number, batch in enumerate(loader):
        tokens = batch["input_ids"][batch["segment_ids"] > 0].tolist()
        owners = np.searchsorted(np.cumsum(np.add(LENGTHS, 1)), np.arange(len(tokens)) + len(stream), "right")
        assert loader.batch_info(number).ids == sorted(set(owners.tolist()))
        assert not batch["position_ids"][:, 0].any()
        stream += tokens
    assert stream == [token for i, n in enumerate(LENGTHS) for token in (*tokens_of(i, n), WIDTH - 1)]


def test_the_parts_of_a_mixture_are_spread_over_the_rows(tmp_path):
    parts = {name: write_documents(tmp_path / f"{name}.jsonl", [4] * 200, 200 * at) for at, name in enumerate("ab")}
    batches = list(Documents(Mix(parts), batch_size=4, batching=Packing(16, "split")).loader("train"))
    assert all(0 < (batch["input_ids"] > 200 * WIDTH).sum() < 64 for batch in batches)


class Shuffles(Documents):
    def transform(self, record, split):
        tokens = super().transform(record, split)
        return random.sample(tokens, len(tokens))


def test_a_begun_document_goes_on_with_the_draws_that_it_had(folder):
    data = Shuffles(folder, batch_size=2, batching=Packing(16, "split"))
    seen, state = [], None
    for ranks, steps in (2, 30), (3, 1), (4, 2), (1, None):
        played = play(data, (ranks, 0), state=state, steps=steps)
        seen, state = seen + tokens_in(played), played.state
    assert sorted(seen) == all_tokens(LENGTHS)


def test_a_rank_without_a_group_goes_on_with_its_share_of_what_is_begun(folder):
    data = Documents(folder, batch_size=2, batching=Packing(16, "split"))
    head = play(data, (3, 0), steps=9)
    seen = tokens_in(head)
    for rank in range(2):
        loader = data.loader("train", rank=rank, world_size=2)
        loader.load_state_dict(head.state)
        seen += [token for batch in loader for token in batch["input_ids"].flatten().tolist() if token]
    assert sorted(seen) == all_tokens(LENGTHS)


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        (None, "start of some documents"),
        (TokenBudget(1000), "start of some documents"),
        (Packing(16, "split", separator=5), "another length now"),
    ],
)
def test_what_cannot_finish_a_begun_document_is_refused(batching, message):
    data = ShardedDataModule(FromDataset([[1] * 100] * 4), batch_size=2, batching=Packing(16, "split"))
    state = play(data, (1, 0), steps=1).state
    data.batching = batching
    with pytest.raises(ShardsError, match=message):
        play(data, (1, 0), state=state)


def test_drop_last_loses_less_than_a_step(folder):
    played = play(Documents(folder, batch_size=3, batching=Packing(50, "split"), drop_last=True), (2, 0))
    assert len(set(tokens_in(played))) == sum(LENGTHS) // 300 * 300


def test_the_public_check_counts_tokens(folder):
    check(Documents(folder, batch_size=8, batching=Packing(32, "split")))


def batches_of(samples, batching, **options):
    batches = ShardedDataModule(FromDataset(samples), batching=batching, shuffle=False, **options).loader("train")
    return [{key: getattr(value, "tolist", lambda v=value: v)() for key, value in one.items()} for one in batches]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_fields_with_a_value_per_token_are_extended_and_cut_alike(form):
    samples = [
        {"input_ids": form([1, 2, 3]), "labels": form([-100, 2, 3]), "weights": form([0.0, 0.5, 0.5]), "name": "a"},
        {"input_ids": form([4]), "labels": form([-100]), "weights": form([0.25]), "name": "b"},
    ]
    assert batches_of(samples, Packing(3, "split", separator=9)) == [
        {
            "input_ids": [[1, 2, 3], [9, 4, 9]],
            "labels": [[-100, 2, 3], [9, -100, -100]],
            "weights": [[0, 0.5, 0.5], [0.5, 0.25, 0.25]],
            "name": [["a"], ["a", "b"]],
            "position_ids": [[0, 1, 2], [0, 0, 1]],
            "segment_ids": [[1, 1, 1], [1, 2, 2]],
        }
    ]


@pytest.mark.parametrize("sample", [np.array([1, 2], np.uint8), torch.tensor([1, 2], dtype=torch.uint8)])
def test_a_separator_need_not_fit_the_type_and_follows_whole_samples_too(sample):
    assert batches_of([sample], Packing(4, separator=256))[0]["input_ids"] == [[1, 2, 256, 0]]
    with pytest.raises(ShardsError, match=r'has length 3.*running text "split" to lose nothing'):
        batches_of([sample], Packing(2, separator=256))


def test_samples_that_cannot_be_cut_or_extended_are_refused():
    class Pairs(ShardedDataModule):
        def sample_length(self, sample):
            return len(sample[0])

    for batching, message in (Packing(2, "split"), "record 0.*cannot cut this tuple"), (Packing(9, separator=1), "put"):
        with pytest.raises(ShardsError, match=message):
            list(Pairs(FromDataset([([1, 2, 3], "a")]), batching=batching).loader("train"))


@pytest.mark.parametrize(("too_long", "verb", "lost"), [("truncate", "Truncated", 37.5), ("skip", "Skipped", 62.5)])
def test_what_is_cut_is_told_early_and_after_each_pass(too_long, verb, lost):
    samples = [[1] * 10, [2] * 2, [3] * 2, [4] * 2] * 500
    loader = ShardedDataModule(FromDataset(samples), batch_size=2, batching=Packing(4, too_long)).loader("train")
    with pytest.warns(UserWarning, match=f"{verb} .* train samples.*So far") as caught:
        list(islice(loader, 3))
    assert len(caught) == 1
    loader = ShardedDataModule(FromDataset(samples), batching=Packing(4, too_long)).loader("train")
    with pytest.warns(UserWarning) as caught:
        list(loader), list(loader)
    assert len(caught) == 3
    for number, warning in enumerate(caught[1:], 1):
        assert str(warning.message).startswith(
            f"{verb} 500 train samples that are too long for 4. In pass {number}, that is 25.0% of the 2,000 samples, "
            f"and loses {lost}% of their 8,000 tokens."
        )


def test_left_padding():
    samples = [{"input_ids": [1, 2, 3], "labels": [4, 5, 6]}, {"input_ids": [8], "labels": [9]}]
    assert batches_of(samples, TokenBudget(6, pad_id=7, padding_side="left")) == [
        {
            "input_ids": [[1, 2, 3], [7, 7, 8]],
            "labels": [[4, 5, 6], [-100, -100, 9]],
            "attention_mask": [[1, 1, 1], [0, 0, 1]],
        }
    ]


def test_each_split_has_its_own_policy():
    class Passes(ShardedDataModule):
        def collate(self, samples, split):
            return super().collate(samples, split)

    samples = FromDataset([np.ones(2, int)] * 4)
    data = Passes(samples, samples, predict=samples, batching={"train": Packing(8), "predict": TokenBudget(6)})
    assert [list(batch["input_ids"].shape) for split in ("train", "predict") for batch in data.loader(split)] == [
        [1, 8],
        [3, 2],
        [1, 2],
    ]
    assert len(data.loader("val")) == 1 and next(iter(data.loader("val"))).shape == (4, 2)
    with pytest.raises(ShardsError, match="has the key 'validation'"):
        ShardedDataModule(batching={"validation": Packing(8)})
    with pytest.raises(ShardsError, match=r"batching takes Pad.*TokenBudget"):
        ShardedDataModule(batching={"val": 8})
