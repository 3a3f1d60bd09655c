"""Equal steps where the number of batches depends on the data.

Before each step the ranks exchange what they hold. From that, each works out the same next move: train, read
on, sort small shares together, hand batches to a rank that has run dry, or form the pass's last batches. Each
move depends only on the holdings, so a run that is resumed from them makes the same moves.
"""

import warnings
from collections.abc import Iterable
from contextlib import closing, nullcontext
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np

from ..errors import DataError, ResumeError
from ..generators import borrowed_generators, seed_generators
from ..plan.hashing import key_of
from ..plan.position import Holding, Position, slots_of
from .batching import ByCount
from .collate import collate
from .feed import Feed
from .maker import Batch, Sample, Slot, SlotMaker, Ticket
from .options import Hooks, Options
from .peers import PeerError, Peers
from .pipeline import Pipeline
from .state import START_AFRESH
from .stock import Formed, Stock, is_exhausted, pick
from .tally import Tally
from .transport import Parcel, pack, pin_memory
from .workers import deliver_here


class Agreement:
    """`rank` is this rank's in the plan, or None if it reads nothing. A peer's place may differ: see `Alone`."""

    def __init__(
        self, feed: Feed, hooks: Hooks, options: Options, rank: int | None, peers: Peers, pipeline: Pipeline
    ) -> None:
        self._feed, self._hooks, self._options = feed, hooks, options
        self._rank, self._peers, self._pipeline = rank, peers, pipeline
        self._grouping = options.batching or ByCount()
        self._expected: Position | None = None
        self._unreported, self._tally = Tally(), Tally()

    def next(self, position: Position) -> tuple[Batch, Position] | None:
        """The batch at this position, and the position after it. None at the end of the pass."""
        restart, self._expected = position is not self._expected, None
        size, turn = self._peers.size, self._turn(position)
        wanted, regrouped, may_team_up = 1, False, not position.step
        while True:
            self._exchange(position, wanted, restart)
            restart = False
            ready = [len(holding.queue) for holding in self._holdings]
            live = sum(not self._is_exhausted(peer, position) for peer in range(size))
            if may_team_up and not live:
                may_team_up = False
                if teams := self._grouping._teams([len(held.codes()) for held in self._holdings], sum(ready)):
                    self._team_up(teams)
                    continue
            # A second step in hand lets the last two be shared out, where the very last has too few for all ranks.
            short = 2 * size - sum(ready)
            if all(ready) or (regrouped and sum(ready) < size and max(ready) <= 1):
                break
            if short <= 0 or regrouped:
                self._take_over(ready, turn)
            elif live:
                wanted = ready[self._peers.rank] + -(-short // live)
            else:
                self._regroup()
                regrouped = True
        if not any(ready):
            self._finish(position)
            return None
        batch = self._take(position, ready, turn)
        self._expected = position.at(position.step + 1, tuple(self._holdings))
        return batch, self._expected

    def report(self) -> None:
        """Tells what was left out since the last time: at the end of a pass, or when one is given up."""
        tally, self._tally = self._tally, Tally()
        if self._peers.rank == 0:
            tally.report(self._hooks.split)

    def _turn(self, position: Position) -> int | None:
        """Data that fits in one pool gives much the same batches in each pass, so their order has to differ."""
        if not self._grouping._by_cost:
            return None
        # Turn 0 takes the costliest batch, so the first step keeps it.
        if not position.step or not self._options.shuffle:
            return position.step
        return position.step + key_of(self._feed.seed, "turn", position.pass_number)

    def _is_exhausted(self, peer: int, position: Position) -> bool:
        holding = self._holdings[peer]
        reads = peer < position.topology.world_size
        return not reads or is_exhausted(holding.pulled, holding.dry, position, self._steps)

    def _exchange(self, position: Position, wanted: int, restart: bool) -> None:
        try:
            if restart:
                self._restart(position)
            if self._rank is not None:
                self._stock.fill(wanted, position, self._steps, self._pull)
        except Exception as error:
            self._peers.exchange(f"{type(error).__name__}: {error}")
            raise
        # Built-in types, which pickle several times faster. A holding is left out if it follows from the last one.
        stock = self._stock
        reports = self._peers.exchange((tuple(stock.holding()) if stock.changed else None, vars(self._unreported)))
        stock.changed, self._unreported = False, Tally()
        for peer, report in enumerate(reports):
            if isinstance(report, str):
                raise PeerError(f"Rank {peer} failed while loading data. {report}")
            holding, tally = report[0], Tally(**report[1])
            if holding:
                self._holdings[peer] = Holding(*holding)
            if tally.bad and not self._tally.bad and self._peers.rank == 0:
                warnings.warn(f"Skipping bad records. The first: {tally.examples[0]}", stacklevel=1)
            self._tally.add(tally)
        self._tally.check(self._options.max_bad_share, self._feed.records, finished=False)

    def _pull(self, position: Position) -> Slot:
        slot: Slot = self._pipeline.get(position).value
        self._unreported.add(slot.tally)
        return slot

    def _restart(self, position: Position) -> None:
        me = self._peers.rank
        self._steps = self._feed.schedule(position).steps
        self._holdings = [*position.holdings, *[Holding()] * self._peers.size][: self._peers.size]
        self.report()
        self._unreported = Tally()
        key = key_of(self._feed.seed, position.pass_number, len(position.past), self._rank)
        self._stock = Stock(self._grouping, self._options.batch_size, key)
        codes = self._holdings[me].codes()
        samples: list[Sample] = []
        for rank, slots in groupby(slots_of(position.topology, codes), key=lambda slot: slot[0]):
            with closing(SlotMaker(self._feed, self._hooks, self._options, rank)) as maker:
                for _, step in slots:
                    delivery = deliver_here(maker, Ticket(position.at(step), 1))
                    if delivery.error is not None:
                        raise delivery.error
                    samples += delivery.batches[0].value.samples
        if not {sample.code for sample in samples}.issuperset(codes):
            raise ResumeError(
                "Some records that were kept before the checkpoint are left out now, so the hooks or the data have "
                f"changed. {START_AFRESH}"
            )
        self._stock.restore(self._holdings[me], samples)

    def _take_over(self, ready: list[int], turn: int | None) -> None:
        """Each rank without a batch gets one from the rank that has the most, while that one can spare it."""
        for dry in [peer for peer, count in enumerate(ready) if not count]:
            donor = max(range(len(ready)), key=ready.__getitem__)
            if ready[donor] > 1:
                ready[donor] -= 1
                if self._peers.rank == donor:
                    self._send([self._stock.give(turn)], dry)
                elif self._peers.rank == dry:
                    self._stock.add(self._receive(donor))

    def _team_up(self, teams: list[list[int]]) -> None:
        for leader, *others in teams:
            if self._peers.rank in others:
                self._send(self._stock.give_all(), leader)
                self._stock.add(self._receive(leader))
            elif self._peers.rank == leader:
                hands = self._stock.deal(self._gather(others), 1 + len(others))
                for peer, hand in zip(others, hands, strict=True):
                    self._send(hand, peer)

    def _regroup(self) -> None:
        if self._peers.rank:
            self._send(self._stock.give_all(), 0)
        else:
            self._stock.regroup(self._gather(range(1, self._peers.size)), self._peers.size, self._options.drop_last)

    def _gather(self, others: Iterable[int]) -> list[Sample]:
        return self._stock.give_all() + [sample for peer in others for sample in self._receive(peer)]

    def _take(self, position: Position, ready: list[int], turn: int | None) -> Batch:
        me = self._peers.rank
        formed = self._stock.queue.pop(pick(ready[me], turn)) if ready[me] else []
        self._holdings = [held.without(pick(len(held.queue), turn)) for held in self._holdings]
        if not all(ready):
            lender = max(peer for peer, count in enumerate(ready) if count)
            for dry in (peer for peer, count in enumerate(ready) if not count):
                if me == lender:
                    self._send([formed[0][:1]], dry)
                elif me == dry:
                    formed = self._receive(lender)
        ids = np.array([sample.id for samples in formed for sample in samples])
        began = perf_counter()
        value = self._collate(formed, position)
        self._pipeline.meter.seconds["collate"] += perf_counter() - began
        return Batch(value, ids, is_padding=not ready[me])

    def _collate(self, formed: Formed, position: Position) -> Any:
        hooks, batching = self._hooks, self._options.batching
        samples = self._grouping._arrange([[sample.value for sample in samples] for samples in formed])
        seeds = hooks.collate is not None and self._options.worker_type != "thread"
        with borrowed_generators() if seeds else nullcontext():
            if seeds:
                place = position.pass_number, len(position.past), position.step, self._rank, self._peers.rank
                seed_generators(key_of(self._feed.seed, "collate", hooks.split, hooks.split.name, *place))
            default = batching._collate if batching else collate
            value = hooks.collate(samples, hooks.split) if hooks.collate else default(samples)
        return pin_memory(value) if self._options.pins else value

    def _finish(self, position: Position) -> None:
        tally, split = self._tally, self._hooks.split
        tally.check(self._options.max_bad_share, self._feed.records, finished=True)
        self.report()
        if not position.step and not position.past and self._peers.size >= position.topology.world_size:
            culprit = "`keep` or drop_last" if self._options.drop_last else "`keep`"
            raise DataError(
                f"The {split} data gives no batch: of {tally.read:,} records, {tally.bad:,} are bad and "
                f"{tally.too_long:,} too long, and {culprit} leaves out the rest."
            )

    def _send(self, value: Any, peer: int) -> None:
        self._peers.send(pack(value, share=False).body, peer)

    def _receive(self, peer: int) -> Any:
        return Parcel(self._peers.receive(peer), []).open()
