"""The measurements, and the process that each one runs in."""

import atexit
import itertools
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

from .workloads import ids_and_checksum

CACHED_FILES = 10_000
LONG_EPOCH = 1.5  # seconds
_TIME_LIMIT = 90


class NotRun(Exception):
    """Its message is the cause."""


def isolated(log, function, *arguments):
    """Calls the function in a forked process whose output goes to `log`, and ends the workers that it leaves."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        os.setpgid(0, 0)
        atexit._clear()
        with open(log, "a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            outcome = function(*arguments), None
        except Exception as error:
            traceback.print_exc()
            outcome = None, f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
        # A forked process skips these, and Mosaic frees its shared memory in one.
        atexit._run_exitfuncs()
        sender.send(outcome)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()
    try:
        value, cause = receiver.recv() if receiver.poll(_TIME_LIMIT) else (None, f"no result in {_TIME_LIMIT} s")
    except EOFError:
        value, cause = None, "its process died"
    finally:
        # Resource trackers ignore SIGTERM, and so live to remove their semaphores.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.kill()
        process.join()
    if cause:
        raise NotRun(cause)
    return value


def preparation_seconds(loader, data, folder):
    """None if the loader reads these files as they are."""
    folder.mkdir()
    start = time.perf_counter()
    if loader.preparation is None or loader.prepare(data, folder) is False:
        return None
    return time.perf_counter() - start


def records_per_second(loader, data, folder, workers, seconds):
    """Times whole epochs back to back, from the first batch of one to the first batch of a later one.

    The clock thus starts and stops at the same phase, and what a loader has read ahead at the start it has also
    read ahead at the end. The first epoch is a warm-up, unless it is so long that warming up is a small part of it.
    With spawned workers it is always one, since it includes the wait for the last worker's imports.
    """
    batches_of, kind = loader.open(data, folder, workers), data.workload.kind
    starts, epochs = [], []
    for epoch in itertools.count():
        batches = iter(batches_of(epoch))
        first = next(batches)
        starts.append(time.perf_counter())
        skipped = int(epoch > 0 and (loader.spawns or starts[1] - starts[0] < LONG_EPOCH))
        if epoch > skipped and starts[-1] - starts[skipped] >= seconds:
            break
        ids, checksums = [], {}
        for batch in itertools.chain([first], batches):
            batch_ids, checksum = ids_and_checksum(kind, batch)
            ids += batch_ids
            checksums[batch_ids[0]] = checksum
        epochs.append((ids, checksums))
    expected = np.load(data.checksums)
    for ids, checksums in epochs:
        check(np.array(ids), checksums, expected, loader.shuffles)
    return len(expected) * (epoch - skipped) / (starts[-1] - starts[skipped])


def check(ids, checksums, expected, shuffles):
    if not np.array_equal(np.sort(ids), np.arange(len(expected))):
        raise ValueError(f"an epoch of {len(expected)} records had {len(ids)}, {len(np.unique(ids))} of them distinct")
    if expected[list(checksums)].tolist() != list(checksums.values()):
        raise ValueError("a record had the wrong content")
    if shuffles and np.mean(np.diff(ids) == 1) > 0.5:
        raise ValueError("an epoch was not shuffled")


def _index_seconds(paths, cache):
    from lightning_shards import JsonLines

    start = time.perf_counter()
    JsonLines(paths).index(Path(cache))
    return time.perf_counter() - start


def index_and_wc_seconds(data):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as cache:
        _index_seconds(data.files[:1], Path(cache, "warm-up"))
        ours = _index_seconds(data.files, cache)
    # The shell's clock leaves out the time that it takes to start a program from this large process.
    command = ["bash", "-c", 'TIMEFORMAT=%R; time wc -l "$@"', "bash", *data.files]
    timed = subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    return ours, max(float(timed.stderr), 0.001)


def make_many_files(folder):
    (folder / "raw").mkdir(parents=True)
    for number in range(CACHED_FILES):
        (folder / "raw" / f"{number}.jsonl").write_text(f'{{"id": {number}}}\n' * 10)
    many_files_seconds(folder)


def many_files_seconds(folder):
    return _index_seconds(folder / "raw", folder / "cache")
