"""`stats`, and the estimates behind `steps_per_epoch="auto"` and `Mix(by="tokens")`."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import (
    FromDataset,
    FromIterable,
    Mix,
    Packing,
    ShardedDataModule,
    ShardedDataset,
    ShardsError,
    TokenBudget,
)
from lightning_shards.plan.sampling import sample_of_records
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.documents import WIDTH, Documents, lengths_of, write_documents


class Odd(Documents):
    def keep(self, record, split):
        return record["id"] % 2


@given(
    blocks=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 1 << 30), st.booleans()), min_size=1, max_size=200),
    wanted=st.integers(1, 2000),
)
def test_a_sample_is_of_different_records_that_stand_for_all(blocks, wanted):
    counts, sizes, joined = map(np.array, zip(*blocks, strict=True))
    joined[0] = False
    ids, weights = sample_of_records(counts, sizes, joined, wanted)
    assert 0 <= ids[0] <= ids[-1] < counts.sum() and (np.diff(ids) > 0).all() and len(ids) <= wanted + len(counts)
    assert len(weights) == len(ids) and weights.sum() == pytest.approx(counts.sum())


def test_a_sample_of_large_data_touches_few_blocks_and_finds_the_rare_long_records():
    """A block in fifty is one long record, and the others have 200."""
    counts = np.where(np.random.default_rng(0).random(16_000) < 0.02, 1, 200)
    sizes = np.where(counts == 1, 1 << 20, 128 << 10)
    ids, weights = sample_of_records(counts, sizes, np.zeros(len(counts), bool), 10_000)
    blocks = np.cumsum(counts).searchsorted(ids, "right")
    assert sizes[np.unique(blocks)].sum() < 0.04 * sizes.sum()
    assert (sizes / counts)[blocks] @ weights == pytest.approx(sizes.sum(), rel=0.01)


def test_a_stream_that_cannot_seek_is_not_gone_through_to_its_end():
    counts, sizes = np.full(100_000, 100), np.full(100_000, 1 << 20)
    ids, _ = sample_of_records(counts, sizes, np.arange(100_000) > 0, 10_000)
    assert 1000 * 100 < ids[-1] < 2048 * 100


@pytest.mark.filterwarnings("ignore:Truncated")
def test_all_records_give_exact_figures(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [5, 1, 5, 3, 5, 8, 5, 19] * 25)
    data = Odd(path, batch_size=2, batching=Packing(16, "truncate", separator=1))
    stats = data.stats("train", records=None, world_size=2)
    assert (stats.records, stats.sampled, stats.kept_share, stats.total_length) == (200, 200, 0.5, 25 * 35)
    assert stats.histogram == ((2, 2, 0.25), (3, 4, 0.25), (5, 8, 0), (9, 16, 0.25), (17, 32, 0.25))
    assert (stats.too_long_share, stats.cut_share, stats.estimated) == (0.25, pytest.approx(4 / 35), ("steps",))
    assert stats.steps == len(play(data, (2, 0)).ranks[0])
    assert "25.0% of the samples are over 16, and are truncated, which loses 11.4% of the length" in str(stats)
    assert str(stats).count("about") == 1 and f"about {stats.steps} on each of 2 ranks" in stats._repr_html_()


@pytest.fixture(scope="module")
def sorted_by_length(tmp_path_factory):
    lengths = sorted(int(random.Random(i).lognormvariate(2.5, 0.7)) + 1 for i in range(12_000))
    path = write_documents(tmp_path_factory.mktemp("sorted") / "a.jsonl", lengths)
    (packed := path.with_suffix(".jsonl.gz")).write_bytes(gzip.compress(path.read_bytes()))
    return packed


@pytest.mark.filterwarnings("ignore:(Skipped|Truncated)")
@pytest.mark.parametrize("batching", [None, Packing(64, "split"), Packing(64, "skip"), TokenBudget(100, "truncate")])
def test_a_sample_gives_figures_near_the_real_ones_and_says_that_they_are_estimates(sorted_by_length, batching):
    data = Odd(sorted_by_length, batch_size=8, batching=batching, seed=1)
    data.collate = lambda samples, split: None
    some, whole = data.stats(records=4000, world_size=2), data.stats(records=None, world_size=2)
    assert some.sampled < 4100 and {"steps", "total_length", "kept_share"} <= set(some.estimated)
    assert some.total_length == pytest.approx(whole.total_length, rel=0.04) and "about" in str(some)
    assert "estimated share of samples" in str(some) and "estimated share" not in str(whole)
    real = len(play(data, (2, 0)).ranks[0])
    assert some.steps == pytest.approx(real, rel=0.04) and whole.steps == pytest.approx(real, rel=0.015)
    assert whole.steps == real or whole.estimated == ("steps",)
    data.seed, data.steps_per_epoch = 2, "auto"
    assert data.stats(records=4000, world_size=2) == some
    assert len(data.loader("train", world_size=2)) == data.stats(world_size=2).steps


def test_samples_without_a_length_and_bad_records(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 9 + "{oops\n")
    stats = ShardedDataModule(path, on_error="skip", batch_size=3).stats()
    assert (stats.kept_share, stats.total_length, stats.steps) == (0.9, None, 3) and "sample_length" in str(stats)
    with pytest.raises(ShardsError, match="line 10"):
        ShardedDataModule(path).stats()


def test_the_sample_leaves_the_generators_alone_and_draws_the_same_each_time(tmp_path):
    data = Documents(write_documents(tmp_path / "a.jsonl", [3] * 500))
    data.keep = lambda record, split: random.random() < 0.5
    before = random.getstate()
    first = data.stats()
    assert random.getstate() == before and random.random() and data.stats() == first


def mixture(folder, **options):
    lengths = {"long": lengths_of(300, longest=300), "short": lengths_of(900, longest=19), "unused": [1]}
    parts = {
        name: write_documents(folder / f"{name}.jsonl", lengths[name], 1000 * at) for at, name in enumerate(lengths)
    }
    return Mix(parts, {"long": 0.7, "short": 0.3, "unused": 0}, by="tokens", **options)


@pytest.mark.filterwarnings("ignore:Truncated")
@pytest.mark.parametrize(("too_long", "val"), [("split", None), ("truncate", 0.1)])
def test_weights_by_tokens_count_what_reaches_the_batches(tmp_path, too_long, val):
    data = Odd(mixture(tmp_path, length=6000), val, batching=Packing(64, too_long))
    tokens = np.concatenate([batch["input_ids"].numpy().ravel() for batch in data.loader("train")])
    assert np.mean(tokens[tokens > 0] < 1000 * WIDTH) == pytest.approx(0.7, abs=0.015)
    stats = data.stats()
    assert list(stats.parts) == ["long", "short"] and sum(part.records for part in stats.parts.values()) == 6000
    assert stats.total_length * (1 - stats.cut_share) == pytest.approx(np.count_nonzero(tokens), rel=0.03)
    assert str(stats).splitlines()[-2].startswith("long ") and str(stats).endswith("30.0%")


def test_weights_by_tokens_hold_without_batching_and_in_a_dataset(tmp_path):
    data = Documents(mix := mixture(tmp_path), batch_size=50)
    data.collate = lambda samples, split: samples
    check(data)
    dataset = ShardedDataset(mix, batch_size=50, transform=lambda record: data.transform(record, ""), collate=list)
    assert list(dataset) == list(data.loader("train"))
    counts = Counter(token < 1000 * WIDTH for batch in dataset for sample in batch for token in sample)
    assert counts[True] / counts.total() == pytest.approx(0.7, abs=0.03)


def test_plan_shows_a_part_to_a_row(tmp_path):
    lines = str(Documents(mixture(tmp_path)).plan()).splitlines()
    assert lines[-4].split("  ")[0] == "part" and "share of tokens" in lines[-4]
    assert [line.split()[:2] for line in lines[-3:]] == [["long", "300"], ["short", "900"], ["unused", "1"]]
    assert "about 70.0%" in lines[-3] and max(len(line) for line in lines if not line.startswith("files")) < 120


def test_a_change_from_records_to_tokens_is_refused_on_resume(tmp_path):
    mix = mixture(tmp_path)
    state = Documents(Mix(mix.parts, mix.weights)).loader("train").state_dict()
    with pytest.raises(ShardsError, match="weights by was None and is 'tokens'"):
        Documents(mix).loader("train").load_state_dict(json.loads(json.dumps(state)))


def test_auto_is_a_plain_pass_where_the_length_is_known():
    loader = ShardedDataModule(FromDataset(range(10)), batch_size=4, steps_per_epoch="auto").loader("train")
    assert len(loader) == 3 and "estimates" not in loader.state_dict()


def test_what_cannot_be_estimated_is_refused(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [1])
    cases = {
        'numbered records.*sharding="auto"': Odd(path, sharding="files", steps_per_epoch="auto"),
        "numbered records.*length=": Odd(FromIterable(list), steps_per_epoch="auto"),
        "nothing to go by": Odd(path, steps_per_epoch="auto"),
        "cannot weigh the part 'a'": Odd(Mix({"a": path}, {"a": 1}, by="tokens")),
        "mix by length.*`sample_length`": ShardedDataModule(Mix({"a": path}, {"a": 1}, by="tokens")),
    }
    for message, data in cases.items():
        with pytest.raises(ShardsError, match=message):
            data.loader("train")
    with pytest.raises(ShardsError, match="must be one of 'auto', not 'all'"):
        Odd(path, steps_per_epoch="all")


def test_a_subclass_may_have_its_own_stats_and_locate(tmp_path):
    data = Odd(write_documents(tmp_path / "a.jsonl", [2] * 20), batch_size=5, steps_per_epoch="auto")
    data.stats, data.locate = {"mean": 0.5}, None
    assert len(data.loader("train")) == 2
