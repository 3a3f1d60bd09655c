"""From what the ranks measured to a cause and one cure. Pure, so that it can be tested without timing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from ..base.sizes import format_bytes

# Below this share of a rank's time, a cause is not worth acting on.
_NOTABLE = 0.1
# With so large a share of the cores at work, more workers would only take turns.
_FULL = 0.8

_STAGES = {
    "read": "Reading",
    "decode": "Decoding",
    "transform": "The transform",
    "collate": "Collation",
    "transfer": "Sending batches from the workers",
}
_CHEAPER = {
    "read": "use a quicker codec, or unpack=True",
    "decode": "read fewer columns",
    "transform": "make it cheaper, as by decoding at a smaller size or with transform_batch, or do it beforehand",
    "collate": "make the collate hook cheaper",
}


@dataclass
class RankReport:
    """One rank's training steps, but for the first few, which pay for starting up."""

    steps: int = 0
    records: int = 0
    waiting: float = 0.0
    """Seconds, like the next five. It holds no wait for other ranks."""
    computing: float = 0.0
    forward: float = 0.0
    """The part of `computing` before the backward pass. It holds no wait for the other ranks' gradients."""
    idle: float = 0.0
    """The part of `waiting` in which the device had nothing to do."""
    boundary_waiting: float = 0.0
    """The part of `waiting` that fell on the first step of an epoch."""
    boundaries: int = 0
    longest_wait: float = 0.0
    stages: Mapping[str, float] = field(default_factory=dict)
    busy: Mapping[str, float] = field(default_factory=dict)
    """The CPU's part of each stage's seconds."""
    cores_used: float = 0.0
    """By the rank and its workers, on average."""
    slowest: Sequence[tuple[str, float, float]] = ()
    """Of some records: the place, the longest that the hooks took over it, and the sum of those times."""
    memory: int = 0
    gpu_memory: int = 0

    @property
    def seconds(self) -> float:
        return max(self.waiting + self.computing, 1e-9)

    @property
    def own_time(self) -> float:
        return self.waiting + self.forward

    def computes(self, stage: str) -> float:
        """The share of a stage's time. The rest is spent waiting."""
        return min(self.busy.get(stage, 0) / max(self.stages.get(stage, 0), 1e-9), 1)


@dataclass(frozen=True)
class Setup:
    workers: int
    ranks_on_node: int
    cores: float
    prefetched: int
    """Batches that a rank's workers keep ready, at least."""
    epoch_steps: int | None
    persistent: bool
    threads: bool = False
    collates_in_the_loop: bool = False
    chooses_workers: bool = False


class _Advice(NamedTuple):
    cause: str
    cure: str


def slowest_rank(ranks: Sequence[RankReport]) -> int:
    return max(range(len(ranks)), key=lambda rank: ranks[rank].own_time)


def verdict(ranks: Sequence[RankReport], setup: Setup) -> str:
    if not ranks[0].steps:
        return "Too few training steps to judge the data loading."
    worst = max(ranks, key=lambda rank: rank.waiting)
    share, rate = worst.waiting / worst.seconds, sum(rank.records for rank in ranks) / worst.seconds
    limit = "Loading is the limit" if share >= _NOTABLE else "Loading is not the limit, the model is"
    lines = [f"{limit}: {share:.0%} of the time goes to waiting for data, at {rate:,.0f} records per second."]
    if total := sum(worst.stages.values()):
        lines.append(f"Loading time goes to: {', '.join(_share_of(stage, worst, total) for stage in _STAGES)}.")
    if share >= _NOTABLE and worst.slowest and worst.stages.get("transform", 0) >= _NOTABLE * total:
        least = _NOTABLE * max(took for _, took, _ in worst.slowest)
        records = [f"{at} ({took * 1000:,.0f} ms)" for at, took, _ in worst.slowest if took >= least]
        lines.append(f"The slowest records: {'; '.join(records)}.")
    if advice := next(_all_advice(ranks, worst, setup), None):
        lines += [f"Cause: {advice.cause}.", f"Cure: {advice.cure}."]
    return "\n".join([*lines, *_memory(ranks)])


def _share_of(stage: str, rank: RankReport, total: float) -> str:
    share = rank.stages.get(stage, 0) / total
    return f"{stage} {share:.0%}" + f" ({rank.computes(stage):.0%} of it computing)" * (
        share >= _NOTABLE and stage != "transfer"
    )


def _all_advice(ranks: Sequence[RankReport], worst: RankReport, setup: Setup) -> Iterator[_Advice]:
    """The most particular first."""
    is_short = worst.waiting >= _NOTABLE * worst.seconds
    are_busy = sum(rank.cores_used for rank in ranks) / len(ranks) * setup.ranks_on_node >= _FULL * setup.cores
    if is_short and sum(total for _, _, total in worst.slowest) >= worst.waiting / 2:
        yield _Advice(
            f"A few records take most of the time, above all {worst.slowest[0][0]}",
            "Shrink or split those beforehand, or leave them out by their size in `keep`",
        )
    yield from _slow_rank(ranks)
    yield from _boundary(worst, setup)
    if is_short and worst.longest_wait > 0.8 * worst.waiting:
        yield _Advice(
            f"Most of the waiting was one stall of {worst.longest_wait:.1f} s, and not a steady shortfall",
            "If such stalls recur, raise prefetch_factor",
        )
    if are_busy and not setup.threads and (fitting := max(int(setup.cores // setup.ranks_on_node), 1)) < setup.workers:
        yield _Advice(
            f"There are more workers than cores ({setup.ranks_on_node} ranks x {setup.workers} workers on "
            f"{setup.cores:g} cores), and they take turns with training",
            f"Lower num_workers to {fitting}. For more speed, it takes more cores or cheaper hooks",
        )
    if is_short and worst.stages:
        yield _slow_stage(worst, setup, are_busy)
    if setup.epoch_steps is not None and setup.prefetched > setup.epoch_steps:
        yield _Advice(
            f"The prefetch ({setup.prefetched} batches) is larger than the epoch ({setup.epoch_steps} steps)",
            "Lower num_workers or prefetch_factor",
        )


def _slow_stage(rank: RankReport, setup: Setup, are_busy: bool) -> _Advice:
    stage = max(_STAGES, key=lambda stage: rank.stages.get(stage, 0))
    if setup.collates_in_the_loop and rank.stages.get("collate", 0) >= rank.waiting / 2:
        cure = "Pass collate_in_workers=True" + ", and num_workers above 0" * (
            not setup.workers and not setup.chooses_workers
        )
        return _Advice("Collation is slow, and runs in the training loop", cure)
    slow = f"{_STAGES[stage]} is slow"
    if stage == "transfer":
        return _Advice(slow, "Return a few tensors in place of many Python objects, and images as uint8")
    share = rank.computes(stage)
    if setup.threads and share < 0.6 and not are_busy and sum(rank.busy.values()) >= 0.6 * rank.seconds:
        return _Advice(f"{slow}, and its threads wait for the interpreter lock", 'Pass worker_type="process"')
    if share >= 0.5 or are_busy:
        cure = (
            f"The cores are all busy, so more workers cannot help: {_CHEAPER[stage]}"
            if are_busy
            else f"If a warning says why no workers are used, mend that. Otherwise {_CHEAPER[stage]}"
            if setup.chooses_workers
            else 'Leave num_workers at "auto", or raise it'
        )
        return _Advice(f"{slow}, and computes", cure)
    if stage == "read":
        return _Advice(
            "Storage is slow: reading waits for it", "Copy the data to a local disk, or set remote_cache for URLs"
        )
    return _Advice(
        f"{slow}, and waits, as for a disk or the network",
        "Fetch a batch's files side by side with read_files in transform_batch, or raise num_workers past the cores",
    )


def _slow_rank(ranks: Sequence[RankReport]) -> Iterator[_Advice]:
    number = slowest_rank(ranks)
    slow, others = ranks[number], [rank for other, rank in enumerate(ranks) if other != number]
    usual = median(rank.own_time for rank in others or [slow])
    if slow.own_time - usual >= max(2 * _NOTABLE * slow.seconds, usual / 2):
        in_data = slow.waiting - median(rank.waiting for rank in others) > (slow.own_time - usual) / 2
        # Where all ranks are short of data, one does the waiting, and the others wait for its gradients.
        if in_data and sum(slow.stages.values()) <= 1.5 * median(sum(rank.stages.values()) for rank in others):
            return
        yield _Advice(
            f"Rank {number} is slow, and holds the others up by {(slow.own_time - usual) / slow.steps * 1000:.0f} ms a "
            f"step. It loses the time in {'loading' if in_data else 'the model'}",
            "Check its node's storage and cores" if in_data else "Check its device, and the sizes of its batches",
        )


def _boundary(rank: RankReport, setup: Setup) -> Iterator[_Advice]:
    if 0 < rank.boundaries < rank.steps:
        first = rank.boundary_waiting / rank.boundaries
        usual = (rank.waiting - rank.boundary_waiting) / (rank.steps - rank.boundaries)
        if first >= 5 * usual and rank.boundary_waiting >= max(_NOTABLE / 2 * rank.seconds, rank.waiting / 3):
            cure = "Use steps_per_epoch for longer epochs, and do not reload the loaders"
            if not (setup.workers or setup.chooses_workers) or not setup.persistent:
                cure = "Use num_workers above 0 with persistent_workers=True, so that the next epoch is read ahead"
            yield _Advice(f"Training stalls for {first * 1000:,.0f} ms at each epoch boundary", cure)


def _memory(ranks: Sequence[RankReport]) -> list[str]:
    lines = []
    for kind, sizes in ("Memory", [r.memory for r in ranks]), ("GPU memory", [r.gpu_memory for r in ranks]):
        most, least = max(sizes), min(sizes)
        if most > 1.25 * least and most - least > 256 << 20:
            lines.append(
                f"{kind} is uneven between ranks: rank {sizes.index(most)} has {format_bytes(most)}, and rank "
                f"{sizes.index(least)} has {format_bytes(least)}. Look for what only one rank loads or keeps, "
                "and even out long samples with TokenBudget."
            )
    return lines
