"""`on_change="continue"`: other weights, parts and files, with no record repeated early or lost."""

import copy
import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, Mix, Packing, ShardedDataModule
from lightning_shards.base.errors import OptionError, ResumeError
from lightning_shards.testing._job import play
from tests.ranks import write_records

pytestmark = pytest.mark.filterwarnings("ignore:The training data has changed")

SIZES = {"large": 600, "medium": 170, "tiny": 3, "dataset": 40}


class Named(ShardedDataModule):
    def transform(self, record, split):
        return split.name, record["id"]

    def sample_length(self, sample):
        return 1 + sample[1] % 7

    def collate(self, samples, split):
        return [sample for pack in samples for sample in pack] if self.batching else samples


class Keeps(Named):
    def keep(self, record, split):
        return record["id"] % 3 > 0


class Folders:
    """Parts that can grow. A record's id is its number in its part."""

    def __init__(self, root):
        self.root, self.sizes = Path(root), dict.fromkeys(SIZES, 0) | {"dataset": SIZES["dataset"]}
        for name in SIZES.keys() - {"dataset"}:
            (self.root / name).mkdir()
            self.add(name, SIZES[name] - 1, "c")
            self.add(name, 1, "m")

    def add(self, name, count, letter):
        write_records(self.root / name / f"{letter}{self.sizes[name]}.jsonl", count, self.sizes[name])
        self.sizes[name] += count

    def mix(self, weights, **options):
        dataset = FromDataset([{"id": i} for i in range(SIZES["dataset"])])
        return Mix({name: dataset if name == "dataset" else self.root / name for name in weights}, weights, **options)


def by_step(played):
    return [[pair for step in steps if step.ids for pair in step.value] for steps in zip(*played.ranks, strict=True)]


def seen_in(*plays):
    return Counter(pair for played in plays for step in by_step(played) for pair in step)


def ids_in(*plays):
    return sorted(i for _, i in seen_in(*plays).elements())


class Rounds:
    """Checks that a part's record comes again only when all of the part has been seen."""

    def __init__(self):
        self.known, self.seen = {name: set() for name in SIZES}, {name: set() for name in SIZES}

    def note(self, step):
        for name in SIZES:
            ids = Counter(i for part, i in step if part == name)
            while ids:
                fresh = ids.keys() - self.seen[name]
                self.seen[name] |= fresh
                if ids := ids - Counter(fresh):
                    assert self.seen[name] == self.known[name], name
                    self.seen[name] = set()


WEIGHTS = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(0, 9), min_size=1).filter(lambda w: any(w.values()))
LINK = st.tuples(
    WEIGHTS,
    st.lists(
        st.tuples(st.sampled_from(["large", "medium", "tiny"]), st.integers(1, 200), st.sampled_from("ahz")), max_size=2
    ),
    st.tuples(st.integers(1, 3), st.sampled_from([0, 2])),
    st.integers(0, 70),
)
OPTIONS = {"shuffle_buffer": "16KB", "worker_type": "thread", "on_change": "continue"}


@settings(max_examples=40)
@given(
    chain=st.lists(LINK, min_size=2, max_size=5),
    options=st.fixed_dictionaries(
        {"batch_size": st.integers(1, 9), "shuffle": st.booleans(), "sharding": st.sampled_from(["auto", "stride"])}
    ),
)
def test_no_record_comes_again_before_all_of_its_part_and_the_shares_follow_the_weights(chain, options):
    with tempfile.TemporaryDirectory() as root:
        folders, rounds, state = Folders(root), Rounds(), None
        for number, (weights, added, topology, steps) in enumerate(chain, 1):
            for new in added:
                folders.add(*new)
            rounds.known |= {name: set(range(folders.sizes[name])) for name in weights}
            steps = steps if number < len(chain) else 200
            data = Named(folders.mix(weights, length=700), steps_per_epoch=10**6, cache_dir=root, **OPTIONS, **options)
            played = play(data, topology, state=state, steps=steps)
            state = json.loads(json.dumps(played.state))
            for step in by_step(played):
                rounds.note(step)
        drawn = Counter(name for name, _ in seen_in(played).elements())
        for name, weight in weights.items():
            assert abs(drawn[name] / drawn.total() - weight / sum(weights.values())) <= 0.01


@settings(max_examples=15)
@given(chain=st.lists(LINK, min_size=2, max_size=4), kind=st.sampled_from(["keep", "packing", "both"]))
def test_with_keep_and_packing_nothing_that_the_ranks_held_is_lost_or_repeated(chain, kind):
    """Ranks read ahead here, so a part's order holds at the end of a pass and not at every step."""
    options = OPTIONS | {"batch_size": 2, "batching": None if kind == "keep" else Packing(12)}
    with tempfile.TemporaryDirectory() as root:
        folders, state, seen, arrivals = Folders(root), None, Counter(), {name: [] for name in SIZES}

        def go_on(weights, topology, steps, length=900):
            for name in weights:
                arrivals[name].append(folders.sizes[name])
            data = (Named if kind == "packing" else Keeps)(
                folders.mix(weights, length=length), cache_dir=root, **options
            )
            played = play(data, topology, state=state, steps=steps)
            seen.update(seen_in(played))
            return played.state

        for weights, added, topology, steps in chain:
            for new in added:
                folders.add(*new)
            state = go_on(weights, topology, steps)
        # The rest of this pass, and one that is long enough for every part to give what the ranks had held.
        counts = {name: max(size, 900) for name, size in folders.sizes.items()}
        for _ in range(2):
            state = go_on(counts, (2, 0), None, sum(counts.values()))
        for name, sizes in arrivals.items():
            for begin, end in zip([0, *sizes], sizes, strict=False):
                counts = [seen[name, i] for i in range(begin, end) if kind == "packing" or i % 3]
                assert not counts or 1 <= min(counts) >= max(counts) - 1, (name, begin, end)


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path)


@pytest.mark.parametrize("kind", [Named, Keeps])
def test_a_state_of_a_run_without_the_option_goes_on_with_one_message(folders, kind):
    first = play(kind(folders.mix({"large": 3, "medium": 1, "tiny": 0}), batch_size=4), (2, 0), steps=20)
    folders.add("large", 50, "h")
    data = kind(
        folders.mix({"large": 1, "medium": 1, "dataset": 0.01}), batch_size=4, **OPTIONS | {"shuffle_buffer": "64MB"}
    )
    with pytest.warns(UserWarning, match="has changed") as told:
        second = play(data, (3, 0), state=first.state, steps=10)
    assert [str(one.message) for one in told] == [
        "The training data has changed: 'tiny' is gone; 'large' goes from 75.1% to 49.8% of the records; 'large' has "
        "50 more records, in 1 new file(s); 'medium' goes from 24.9% to 49.8% of the records; 'dataset' is new, with "
        "0.5% of the records. "
        + "The weights are shares of what is kept, and a part's share of records need not follow its weight. "
        * (kind is Keeps)
        + "Each part goes on from its place. An epoch had 770 records and has 860."
    ]
    assert set(seen_in(first, second).values()) == {1}


def test_after_a_change_a_resume_gives_the_batches_of_the_unbroken_run_also_without_the_option(folders):
    first = play(Keeps(folders.mix({"large": 3, "medium": 1}), batch_size=4, **OPTIONS), (2, 0), steps=20)
    folders.add("medium", 90, "a")
    data = Keeps(folders.mix({"large": 1, "medium": 2}), batch_size=4, steps_per_epoch=999, **OPTIONS)
    whole, some = (play(data, (2, 0), state=first.state, steps=steps) for steps in (150, 9))
    data.on_change = "raise"
    assert by_step(play(data, (2, 0), state=some.state, steps=141)) == by_step(whole)[9:]
    loader = data.loader("train", world_size=2)
    loader.load_state_dict(some.state)
    with pytest.raises(OptionError, match="where epoch 5 starts cannot be worked out"):
        loader.set_epoch(5)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"sharding": "stride"}, {"batching": Packing(12)}, {"canonical_ranks": 6}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The state is from within a step")
def test_new_files_join_the_pass_of_data_that_is_no_mix(folders, options):
    data = Named(folders.root / "large", batch_size=4, **OPTIONS, **options)
    plays = [play(data, (2, 2), steps=7)]
    for count, letter, topology, steps in (300, "a", (3, 0), 5), (1, "z", (1, 0), 0), (99, "h", (2, 0), None):
        folders.add("large", count, letter)
        plays.append(play(data, topology, state=plays[-1].state, steps=steps))
    assert ids_in(*plays) == list(range(1000))
    assert "history" not in plays[-1].state
    assert play(data, (2, 0), state=plays[-1].state).ranks == play_epoch(data, 1).ranks


def play_epoch(data, epoch):
    return play(data, (2, 0), state=data.loader("train", world_size=2, epoch=epoch).state_dict())


def test_new_files_are_mixed_into_the_rest_and_keep_the_ids_of_their_place(folders):
    data = Named(folders.root / "large", batch_size=10, **OPTIONS)
    state = play(data, (1, 0), steps=30).state
    folders.add("large", 300, "a")
    rest = play(data, (1, 0), state=state)
    assert rest.lengths == [60]
    assert 100 < sum(i >= 600 for step in by_step(rest)[:30] for _, i in step) < 200
    assert all(step.ids == [(i + 300) % 900 for _, i in step.value] for step in rest.ranks[0])


@pytest.mark.parametrize(
    ("added", "options"),
    [(170, {"shuffle_buffer": "1MB"}), (900, {"shuffle_buffer": "80KB"}), (170, {"sharding": "stride"})],
)
def test_new_files_are_mixed_into_a_part_that_is_held_whole_or_strided_over(folders, added, options):
    data = Named(Mix({"medium": folders.root / "medium"}), batch_size=10, **OPTIONS | options)
    first = play(data, (1, 0), steps=2)
    folders.add("medium", added, "a")
    steps = by_step(rest := play(data, (2, 0), state=first.state))
    early = [i >= 170 for step in steps[: len(steps) // 2] for _, i in step]
    assert sum(early) / len(early) == pytest.approx(added / (added + 150), abs=0.15)
    assert ids_in(first, rest) == list(range(170 + added))


def test_without_weights_the_pass_still_has_each_record_once(folders):
    parts = {name: folders.root / name for name in ("large", "tiny")}
    first = play(Named(Mix(parts), batch_size=4, **OPTIONS), (2, 0), steps=3)
    folders.add("tiny", 20, "a")
    data = Named(Mix(parts | {"medium": folders.root / "medium"}), batch_size=4, **OPTIONS)
    rest = play(data, (3, 0), state=first.state)
    everything = Counter((name, i) for name in (*parts, "medium") for i in range(folders.sizes[name]))
    assert seen_in(first, rest) == seen_in(play(data, (1, 0), state=rest.state)) == everything


def test_data_that_was_no_mix_goes_on_as_a_part(folders):
    first = play(Named(folders.root / "large", batch_size=4), (2, 0), steps=30)
    options = {"batch_size": 4, "on_change": "continue", "steps_per_epoch": 99}
    data = Named(folders.mix({"medium": 1, "large": 1}), **options)
    second = play(data, (2, 0), state=first.state | {"done": 0})
    ids = [i for step in by_step(first) + by_step(second) for name, i in step if name != "medium"]
    assert len(set(ids[:596])) == 596
    assert set(ids) == set(range(600))
    with pytest.raises(ResumeError, match="keep it in a Mix"):
        play(Named(folders.root / "large", **options), (1, 0), state=second.state)
    with pytest.raises(ResumeError, match="none of the parts"):
        play(Named(folders.mix({"medium": 1}), **options), (1, 0), state=first.state)


class Documents(ShardedDataModule):
    def transform(self, record, split):
        return [(split.name, record["id"], at) for at in range(25)]

    def sample_length(self, sample):
        return len(sample)

    def collate(self, samples, split):
        return [token for pack in samples for sample in pack for token in sample]


@pytest.mark.parametrize("weights", [{"large": 1, "medium": 0}, {"large": 1}])
def test_documents_that_are_begun_go_on_unless_their_part_is_gone(folders, weights):
    options = {"batch_size": 1, "batching": Packing(10, "split"), **OPTIONS}
    first = play(Documents(folders.mix({"large": 1, "medium": 3}, length=200), **options), (6, 0), steps=4)
    with pytest.warns(UserWarning, match="has changed") as told:
        rest = play(Documents(folders.mix(weights, length=200), **options), (2, 0), state=first.state)
    seen = seen_in(first, rest)
    lacking = Counter(name for name, i, _ in seen if (name, i, 24) not in seen)
    assert set(seen.values()) == {1}
    assert lacking.keys() == {"medium"} - weights.keys()
    assert (f"{lacking['medium'] // 15 * 10} tokens of begun documents" in str(told[0].message)) == bool(lacking)


def test_a_mix_by_tokens_goes_on_from_the_counts_that_it_had(folders):
    first = play(Named(folders.mix({"large": 1, "tiny": 1}, by="tokens"), batch_size=4), (2, 0), steps=40)
    data = Named(folders.mix({"large": 1}), batch_size=4, on_change="continue", steps_per_epoch=999)
    left = 600 - sum(name == "large" for name, _ in seen_in(first).elements())
    rest = [pair for step in by_step(play(data, (1, 0), state=first.state, steps=200)) for pair in step]
    assert len({pair for pair in [*seen_in(first), *rest[: left + 3]] if pair[0] == "large"}) == 600


def test_a_change_of_weights_by_tokens_says_that_its_shares_are_of_records(folders):
    first = play(Named(folders.mix({"large": 1, "tiny": 1}, by="tokens")), (1, 0), steps=2)
    data = Named(folders.mix({"large": 3, "tiny": 1}, by="tokens"), on_change="continue")
    with pytest.warns(UserWarning, match="of the records. The weights are shares of tokens"):
        play(data, (1, 0), state=first.state, steps=1)


class Longer(Named):
    def sample_length(self, sample):
        return 3 if sample[1] < 700 else 30


def test_new_files_in_a_mix_by_tokens_are_refused_if_their_lengths_would_move_the_shares(folders):
    data = Longer(folders.mix({"large": 1, "medium": 1}, by="tokens"), on_change="continue")
    first = play(data, (1, 0), steps=2)
    folders.add("large", 100, "y")
    second = play(data, (1, 0), state=first.state, steps=1)
    folders.add("large", 100, "z")
    with pytest.raises(ResumeError, match=r"the part 'large'.*as a part of their own"):
        play(data, (1, 0), state=second.state, steps=1)


def test_the_option_is_named_and_checked(folders):
    data = Named(folders.root / "large")
    state = play(data, (1, 0), steps=1).state
    folders.add("large", 1, "z")
    with pytest.raises(ResumeError, match='on_change="continue" takes'):
        play(data, (1, 0), state=state)
    other = copy.copy(data)
    other.on_change, other.shuffle_buffer = "continue", "1MB"
    with pytest.raises(ResumeError, match="shuffle_buffer was"):
        play(other, (1, 0), state=state)
    with pytest.raises(OptionError, match="on_change"):
        Named("a.txt", on_change="go on")
    with pytest.raises(OptionError, match="needs an index"):
        Named("a.txt", on_change="continue", sharding="files")
