"""Keeps one rank's workers ahead of training."""

from collections.abc import Callable, Iterator

from ..plan.position import Position
from .feed import Feed
from .maker import Batch, BatchMaker, Delivery, Ticket
from .meter import Meter
from .options import Options
from .workers import make_workers

# Cheap batches are ordered several at a time, since each message has a fixed cost.
_SECONDS_PER_TICKET = 0.008
_BYTES_PER_TICKET = 1 << 20
_MOST_PER_TICKET = 32


class Tickets:
    """Tickets for the workers in turn, from `start` to the end of `last_pass`. Both are read as late as possible.

    An `inline` ticket holds up its rank, and so every rank that waits for it. With several ranks, those end at
    multiples of a power of two, so that the ranks do their work at the same steps and not one after another.
    """

    def __init__(self, feed: Feed, inline: bool) -> None:
        self._feed, self._inline = feed, inline
        self.start: Position | None = None
        self.last_pass: float = 0
        self.batches = 1

    def __iter__(self) -> Iterator[Ticket]:
        position = self.start
        while position is not None and position.pass_number <= self.last_pass:
            steps, workers = self._feed.schedule(position).steps, position.topology.workers
            step, aligned = position.step, self._inline and position.topology.world_size > 1
            while step < steps:
                period = 1 << (self.batches.bit_length() - 1)
                end = min(step + (period - step % period if aligned else self.batches * workers), steps)
                for first in range(step, min(step + workers, end)):
                    yield Ticket(position.at(first), len(range(first, end, workers)))
                step = end
            position = position.next_pass()

    def adapt(self, delivery: Delivery) -> None:
        # Reading comes in bursts, a window at a time, and says nothing of the next ticket.
        seconds = delivery.seconds.total() - delivery.seconds["read"]
        share = max(seconds / _SECONDS_PER_TICKET, delivery.size / _BYTES_PER_TICKET, 0.5)
        self.batches = max(min(int(delivery.ticket.batches / share), _MOST_PER_TICKET), 1)


class Pipeline:
    """Gives the batch at any position. Asked for out of turn, it has the workers start again from there."""

    def __init__(self, feed: Feed, new_maker: Callable[[], BatchMaker], options: Options, meter: Meter) -> None:
        self.tickets = Tickets(feed, inline=not options.num_workers)
        self._feed, self.meter = feed, meter
        self.workers = make_workers(new_maker, options, self.tickets)
        self._deliveries: Iterator[Delivery] = iter(())
        self._ready: dict[tuple[int, int], Batch | Exception] = {}
        self._expected: Position | None = None
        self._steps = 0

    def get(self, position: Position) -> Batch:
        self.meter.waiting_for = position.step % position.topology.workers
        if position != self._expected:
            self._restart(position)
        key = position.pass_number, position.step
        try:
            while key not in self._ready:
                delivery = next(self._deliveries, None)
                if delivery is None:
                    self._restart(position)
                else:
                    self._accept(delivery)
            batch = self._ready.pop(key)
            if isinstance(batch, Exception):
                raise batch
        except BaseException:
            self.close()
            raise
        self.meter.waiting_for = None
        self._expected = position.at(position.step + 1)
        if self._expected.step == self._steps:
            self._expected = position.next_pass()
            self._steps = self._feed.schedule(self._expected).steps
        return batch

    def close(self) -> None:
        self._deliveries, self._expected = iter(()), None
        self._ready.clear()
        self.workers.close()

    def _restart(self, position: Position) -> None:
        self._ready.clear()
        self._steps = self._feed.schedule(position).steps
        self.tickets.start, self.tickets.batches = position, 1
        self.tickets.last_pass = max(self.tickets.last_pass, position.pass_number)
        self._deliveries = self.workers.start()

    def _accept(self, delivery: Delivery) -> None:
        self.tickets.adapt(delivery)
        self.meter.seconds.update(delivery.seconds)
        position = delivery.ticket.position
        results: list[Batch | Exception] = [*delivery.batches, *([delivery.error] if delivery.error else [])]
        for turn, result in enumerate(results):
            self._ready[position.pass_number, position.step + turn * position.topology.workers] = result
