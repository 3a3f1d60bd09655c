import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards.plan.hashing import permute, scramble
from lightning_shards.plan.position import PassPosition, PastPhase, plan_index_of
from lightning_shards.plan.runs import Runs
from lightning_shards.plan.schedule import Schedule, Topology
from lightning_shards.plan.shards import draw_order, drawn_below
from lightning_shards.plan.source import Plan

near_powers_of_two = st.builds(lambda bits, off: max(2**bits + off, 1), st.integers(0, 6), st.integers(-1, 1))
sizes = st.integers(1, 40) | near_powers_of_two
topologies = st.builds(Topology, st.integers(1, 5), st.integers(1, 3), st.integers(1, 9) | near_powers_of_two)


def planner_of(counts, record_bytes=100, joined=None, buffer=4096, **options):
    counts = np.array(counts)
    joined = np.zeros(len(counts), bool) if joined is None else np.array([False, *joined[1:]])
    runs = Runs.of(counts, counts * record_bytes, joined, buffer)
    options = {"stride": False, "shuffle": True, "drop_last": False, "seed": 0, **options}
    return Plan(runs.records, runs, buffer, **options)


@st.composite
def planners(draw):
    counts = draw(st.lists(sizes, min_size=1, max_size=8))
    options = {
        "shuffle": draw(st.booleans()),
        "drop_last": draw(st.booleans()),
        "seed": draw(st.integers(0, 9)),
    }
    if draw(st.integers(0, 4)) == 0:
        return Plan(sum(counts), None, draw(st.none() | sizes), stride=True, **options)
    each = {"min_size": len(counts), "max_size": len(counts)}
    return planner_of(
        counts,
        np.array(draw(st.lists(st.integers(1, 2000), **each))),
        draw(st.none() | st.lists(st.booleans(), **each)),
        draw(st.sampled_from([1, 2000, 20_000, 1 << 26])),
        stride=draw(st.integers(0, 3)) == 0,
        **options,
    )


def steps_from(plan, position):
    """steps[step][rank] is a list of ids, for the steps from this position on."""
    phase, topology = plan.phase(position), position.topology
    count = phase.schedule.steps
    steps = {step: [] for step in range(position.step, count)}
    for rank in range(topology.world_size):
        for first in range(position.step, min(position.step + topology.workers, count)):
            ids = [i for window in phase.windows(rank, first) for i in window.tolist()]
            for step in range(first, count, topology.workers):
                size = phase.schedule.size(step, rank)
                steps[step].append(ids[:size])
                ids = ids[size:]
            assert not ids
    return list(steps.values())


def flat(steps):
    return [i for step in steps for batch in step for i in batch]


@settings(max_examples=300)
@given(planners(), topologies)
def test_once_equal_non_empty_and_true_length(plan, topology):
    steps = steps_from(plan, PassPosition(0, topology))
    records, ranks, batch_size = plan.records, topology.world_size, topology.batch_size
    ids, lengths = flat(steps), [len(batch) for step in steps for batch in step]
    assert len(set(ids)) == len(ids) and set(ids) <= set(range(records))
    if plan.drop_last:
        assert lengths == [batch_size] * (records // (ranks * batch_size) * ranks)
    else:
        assert len(ids) == records and len(steps) == -(-records // (ranks * batch_size))
        assert max(lengths) <= batch_size
        assert min(lengths) > 0 or records < ranks or batch_size == 1
    schedule = plan.schedule(PassPosition(0, topology))
    assert (schedule.steps, schedule.padded) == (len(steps), lengths.count(0))
    assert schedule.dropped == records - len(ids)
    if not plan.shuffle:
        for rank in range(ranks):
            mine = [i for step in steps for i in step[rank]]
            assert mine == sorted(mine)


@settings(max_examples=120)
@given(planners(), st.lists(topologies, min_size=2, max_size=4), st.data())
def test_resume_at_every_step_across_chains_of_topologies(plan, chain, data):
    position, seen = PassPosition(1, chain[0]), []
    for topology in chain[1:]:
        steps = steps_from(plan, position)
        for done in range(0, len(steps) + 1, len(steps) // 24 + 1):
            stopped = position.at(position.step + done)
            moved = stopped.new_phase(topology)
            rest = steps_from(plan, moved)
            assert len(rest) == plan.schedule(moved).steps - moved.step
            ids = seen + flat(steps[:done]) + flat(rest)
            assert len(set(ids)) == len(ids) == plan.records - plan.schedule(moved).dropped
        done = data.draw(st.integers(0, len(steps)))
        stopped = position.at(position.step + done)
        assert steps_from(plan, stopped) == steps[done:]
        seen += flat(steps[:done])
        position = stopped.new_phase(topology)


@given(planners(), topologies, topologies, st.data())
def test_ranks_may_stop_at_different_steps_and_hand_records_back(plan, old, new, data):
    steps = steps_from(plan, PassPosition(0, old))
    done = [data.draw(st.integers(0, len(steps))) for _ in range(old.world_size)]
    seen = {i for rank, count in enumerate(done) for step in steps[:count] for i in step[rank]}
    unused = tuple(plan_index_of(old, rank, 0, 0) for rank, count in enumerate(done) if count and steps[0][rank])
    seen -= {steps[0][code // old.batch_size][0] for code in unused}
    moved = PassPosition(0, new, 0, (PastPhase(old, tuple(done), unused),))
    ids = [*seen, *flat(steps_from(plan, moved))]
    assert len(set(ids)) == len(ids) == plan.records - plan.schedule(moved).dropped


@given(st.integers(1, 300), st.integers(0, 2**40), st.data())
def test_the_closed_form_counts_what_the_order_draws(size, mask, data):
    draws = data.draw(st.integers(0, size - 1))
    slots = np.arange(size + 1)
    counted = drawn_below(np.array([size]), np.array([mask]), np.array([draws]), slots * 0, slots)
    assert counted.tolist() == [(draw_order(size, mask)[:draws] < slot).sum() for slot in slots]


@pytest.mark.parametrize("size", [3, 4, 7])
def test_small_permutations_favour_no_place(size):
    keys = np.repeat(scramble(np.arange(4000), 1), size)
    values = np.tile(np.arange(size), 4000)
    sent = permute(values, np.full(len(values), size), keys)
    assert (np.sort(sent.reshape(-1, size)) == np.arange(size)).all()
    assert np.abs(np.bincount(values * size + sent) / 4000 - 1 / size).max() < 0.035


def test_the_last_two_steps_shrink_so_that_every_rank_has_a_batch():
    schedule = Schedule(13, Topology(3, 1, 4), drop_last=False)
    assert schedule.sizes(np.arange(6)).tolist() == [3, 2, 2, 2, 2, 2]


def test_neighbouring_seeds_and_epochs_do_not_collide():
    orders = {
        tuple(flat(steps_from(planner_of([20] * 5, seed=seed), PassPosition(epoch, Topology(1, 1, 8)))))
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


def test_stride_keeps_a_step_the_same_for_the_same_global_batch_size():
    plan = planner_of([50] * 9, stride=True)
    one, other = (steps_from(plan, PassPosition(0, t)) for t in (Topology(1, 1, 12), Topology(3, 2, 4)))
    assert [flat([step]) for step in one[:-2]] == [flat([step]) for step in other[:-2]]


@pytest.mark.parametrize("counts", [[6400], [1] * 10_000])
def test_one_block_or_ten_thousand_feed_64_readers(counts):
    steps = steps_from(planner_of(counts), PassPosition(0, Topology(16, 4, 10)))
    assert sorted(flat(steps)) == list(range(sum(counts)))
    assert all(batch for step in steps for batch in step)


def test_files_that_cannot_seek_are_read_forward_and_still_mixed():
    plan = planner_of([10] * 400, joined=[block % 50 > 0 for block in range(400)], buffer=40_000)
    reached = {}
    for window in plan.phase(PassPosition(0, Topology(1, 1, 32))).windows(0, 0):
        assert len(set(window[:32] // 500)) >= 6
        for file in set(window // 500):
            blocks = window[window // 500 == file] // 10
            assert blocks.min() >= reached.get(file, 0)
            reached[file] = blocks.max()


def test_a_window_stays_within_the_buffer_when_record_sizes_differ():
    record_bytes = np.array([10] * 50 + [10_000] * 50)
    plan = planner_of([100] * 100, record_bytes, [True] * 100, buffer=1 << 20)
    for window in plan.phase(PassPosition(0, Topology(1, 1, 8))).windows(0, 0):
        assert record_bytes[window // 100].sum() <= (1 << 20) + 10_000
