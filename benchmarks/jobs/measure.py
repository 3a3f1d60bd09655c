"""The clock, the memory, and the process that each measurement runs in."""

import multiprocessing
import os
import signal
import time
import traceback
from array import array
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

SAMPLE_EVERY = 0.25  # seconds
WAITS, LONGEST = 8, 3  # A stretch is at least 8 of its longest wait, and at most 3 times the seconds asked for.


class Failed(Exception):
    """Its message is the cause."""


def isolated(log, limit, function, *arguments, meanwhile=None):
    """Calls the function in a forked process whose output goes to `log`, and ends the workers that it leaves."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        os.setpgid(0, 0)
        with open(log, "a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            sender.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            sender.send((None, f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"))

    process, deadline = multiprocessing.get_context("fork").Process(target=run), time.monotonic() + limit
    process.start()
    sender.close()
    try:
        while not receiver.poll(SAMPLE_EVERY):
            if time.monotonic() > deadline:
                raise Failed(f"no result in {limit:.0f} s")
            if meanwhile:
                meanwhile()
        value, cause = receiver.recv()
    except EOFError:
        value, cause = None, "its process died"
    finally:
        # Resource trackers ignore SIGTERM, and so live to remove their semaphores.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.kill()
        process.join()
    if cause:
        raise Failed(cause)
    return value


class Memory:
    """The most that this process and those below it have held above the start, and the mapped files' part of that."""

    def __init__(self):
        self.start, self.peak = self._megabytes(), [0.0, 0.0]

    def sample(self):
        self.peak = max(self.peak, (self._megabytes() - self.start).tolist())

    @staticmethod
    def _megabytes():
        total, own = np.zeros(2), psutil.Process()
        for process in [own, *own.children(recursive=True)]:
            with suppress(OSError, KeyError):  # It has just ended.
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
                sizes = {line.split(":")[0]: int(line.split()[1]) for line in lines}
                total += sizes["Pss"], sizes["Pss_File"]
        return total * 1024 / 1e6


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


@dataclass
class Delivery:
    """What a loader delivered, and when."""

    times: array = field(default_factory=lambda: array("d"))
    """For each batch, the seconds from the call of the loader."""
    rows: array = field(default_factory=lambda: array("i"))
    epochs: list = field(default_factory=list)
    """For each epoch, the number of its first batch, and the bytes of keys that were written before it."""
    samples: list = field(default_factory=list)
    """The last row of batches 1, 2, 4, 8 and so on."""

    def rows_per_second(self):
        """The clock starts and stops at like moments, so what was read ahead at one end is also at the other."""
        times = np.array(self.times)
        if len(self.epochs) > 1:
            start, stop = 0, self.epochs[-1][0]
        else:
            waits, fifth = np.diff(times, prepend=times[0]), (times[-1] - times[0]) / 5
            start = np.argmax(waits * (times <= times[0] + fifth))
            stop = np.argmax(waits * (times >= times[-1] - fifth))
        return sum(self.rows[start:stop]) / float(times[stop] - times[start])


def consume(job, loader, folder, cache, workers, seconds, keys):
    """Takes batches for `seconds` after the first. Their keys go to the file `keys`, so that they take no memory."""
    delivery, began = Delivery(), time.perf_counter()
    times, rows, sampled, stretch = delivery.times, delivery.rows, 1, seconds
    with open(keys, "wb") as file, closing(loader.epochs(folder, cache, workers)) as epochs:
        for batches in epochs:
            delivery.epochs.append((len(times), file.tell()))
            for batch in batches:
                times.append(time.perf_counter() - began)
                count, its_keys = job.keys_of(batch)
                rows.append(count)
                file.write(its_keys.astype(np.int32, order="C"))
                if len(times) == sampled:
                    delivery.samples.append(job.last_row(batch))
                    sampled *= 2
                if times[-1] - times[0] >= stretch:
                    # Batches that come in bursts need a longer stretch, unless whole epochs can be timed.
                    stretch = min(LONGEST * seconds, WAITS * np.diff(times).max())
                    if len(delivery.epochs) > 1 or times[-1] - times[0] >= stretch:
                        return delivery
