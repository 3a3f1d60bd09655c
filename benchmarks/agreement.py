"""What agreeing on a step costs in a job of 1,024 ranks with `Packing`, and the size of its state.

One rank is real at a time, with its real place in the tree of ranks. What its connections receive is made from the
recorded reports of 8 real ranks, each shifted by some steps, as in a job that has run for a while. So the figures hold
the work and the bytes of a rank, and no network. The median rank is a leaf of the tree.
"""

import argparse
import io
import pickle
import time
from collections import deque
from itertools import islice
from statistics import median

import numpy as np
import torch
from data import MB, print_header, print_row

from lightning_shards import FromDataset, Packing, ShardedDataModule
from lightning_shards.batching.reports import StepReport
from lightning_shards.batching.synced import SyncedBatcher
from lightning_shards.ranks.group import _FAN_OUT, GlooGroup, SingleRank

STEPS, RECORDED = 120, 8
LENGTHS = np.random.default_rng(0).lognormal(3.4, 0.8, 100_003).clip(1, 4096).astype(int).tolist()


class Short(ShardedDataModule):
    def transform(self, record, split):
        return [1] * LENGTHS[record % len(LENGTHS)]


def loader_of(rank, ranks):
    data = Short(FromDataset(range(10**9)), batch_size=4, batching=Packing(4096))
    return data.loader("train", rank=rank, world_size=ranks)


def recorded(rank, ranks, after):
    """Each step's report of a rank that runs alone."""
    reports, reduce = [], SingleRank.reduce
    SingleRank.reduce = lambda self, value, *_: reports.append(value) or value
    deque(islice(loader_of(rank, ranks), after + 2 * STEPS), maxlen=0)
    SingleRank.reduce = reduce
    return reports[after:]


def report_of(recordings, rank, step):
    reports, shift = recordings[rank % RECORDED], rank // RECORDED % STEPS
    report = reports[step + shift]
    # At the first step every rank tells what it holds.
    changed = report.changed if step else next(one.changed for one in reports[shift:] if one.changed)
    return report._replace(ready={rank: report.ready[0]}, changed={rank: changed[0]} if changed else {})


def below(rank, ranks):
    return [rank, *(one for child in range(ranks)[rank * _FAN_OUT + 1 :][:_FAN_OUT] for one in below(child, ranks))]


class Played:
    """A connection whose other end has its messages ready."""

    def __init__(self, messages, sizes):
        self._messages, self._sizes = iter(messages), sizes

    def receive(self):
        self.send(message := next(self._messages))
        return message

    def send(self, message):
        self._sizes[-1] += len(message)

    def expect(self):
        pass


class Simulated(GlooGroup):
    def __init__(self, rank, ranks, recordings, only_first_saves):
        self.rank, self.size, self.only_first_saves, self._group, self.sizes = rank, ranks, only_first_saves, self, []

        def messages(top, goes_down):
            for step in range(STEPS):
                report = StepReport.merged([report_of(recordings, one, step) for one in below(top, ranks)])
                yield pickle.dumps(report.without_states() if goes_down and only_first_saves else report)

        ends = {child: list(messages(child, False)) for child in range(ranks)[rank * _FAN_OUT + 1 :][:_FAN_OUT]}
        ends |= {(rank - 1) // _FAN_OUT: list(messages(0, True))} if rank else {}
        self._ends = {other: Played(its, self.sizes) for other, its in ends.items()}

    def _connection(self, rank, tag):
        return self._ends[rank]


def measure(group):
    """The median step's bytes and seconds, and the loader."""
    loader, seconds, agree = loader_of(group.rank, group.size), [], SyncedBatcher._agree

    def timed(*arguments):
        group.sizes.append(0)
        began, ready = time.perf_counter(), agree(*arguments)
        seconds.append(time.perf_counter() - began)
        return ready

    loader.stream.find_group, SyncedBatcher._agree = lambda stream: group, timed
    list(islice(loader, STEPS))
    SyncedBatcher._agree = agree
    return median(group.sizes), median(seconds), loader


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--after", type=int, default=1000, help="steps that the job has run; default: %(default)s")
    options = parser.parse_args()
    ranks = options.ranks
    recordings = [recorded(rank * ranks // RECORDED, ranks, options.after) for rank in range(RECORDED)]
    print_header("Rank", "Sent and received, KB", "ms")
    for name, rank, under_trainer in [
        ("The median rank, without a Trainer", ranks // 2, False),
        ("The median rank", ranks // 2, True),
        ("Rank 0", 0, True),
    ]:
        size, seconds, loader = measure(Simulated(rank, ranks, recordings, under_trainer))
        print_row(name, f"{size / 1000:,.0f}", f"{seconds * 1000:.2f}")
    began, file = time.perf_counter(), io.BytesIO()
    torch.save(loader.state_dict(), file)
    seconds = time.perf_counter() - began
    held = sum(len(buffer.items()) for buffer in loader.stream.reached.position.buffers)
    print(f"\nThe state names {held:,} samples in {file.tell() / MB:.2f} MB, and takes {seconds:.1f} s.")


if __name__ == "__main__":
    main()
