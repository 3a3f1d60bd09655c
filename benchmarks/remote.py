"""Shuffled JSONL over HTTP against the same files on a local disk.

The server is a process on this machine, and waits before each reply. The two loaders take turns, an epoch each, and
must give the same ids in the same order. The first epoch, which starts the workers, is not timed.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from data import MB, print_header, print_row, write

from lightning_shards import ShardedDataModule

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.http_server import HttpServer


class Words(ShardedDataModule):
    """About the least that a real job does with a record."""

    def transform(self, record, split):
        return {"id": record["id"], "words": len(record["text"].split())}


JOBS = {"No hook": ShardedDataModule, "A hook that counts words": Words}


def serve(folder, delay, pipe):
    with HttpServer(Path(folder), delay) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send(len(server.requests))
            server.requests.clear()


@contextmanager
def served(folder, delay):
    """Gives the URL, and a function that counts the requests since its last call."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(folder, delay, theirs), daemon=True)
    process.start()
    yield ours.recv(), lambda: ours.send(True) or ours.recv()
    ours.send(False)
    process.join()


def one_epoch(loader, epoch):
    loader.set_epoch(epoch)
    began = time.perf_counter()
    ids = [batch["id"].tolist() for batch in loader]
    return time.perf_counter() - began, ids


def compare(local, remote, rounds, count_requests):
    rates, requests = [], []
    for epoch in range(rounds + 1):
        (near, ids), (far, far_ids) = one_epoch(local, epoch), one_epoch(remote, epoch)
        assert ids == far_ids
        rates.append(sum(map(len, ids)) / np.array([near, far]))
        requests.append(count_requests())
    return *np.median(rates[1:], axis=0), median(far / near for near, far in rates[1:]), median(requests[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=400, help="default: %(default)s")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds for each request; default: %(default)s")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2], help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, served(folder, options.delay) as (url, count):
        path = write("jsonl", folder, options.megabytes)
        print_header("Job", "Workers", "Local, records/s", "Remote, records/s", "Remote / local", "Requests per GB")
        for job, module in JOBS.items():
            for workers in options.workers:
                local, remote = (
                    module(where, batch_size=64, num_workers=workers, cache_dir=Path(folder, "cache")).loader("train")
                    for where in (path, f"{url}/{path.name}")
                )
                near, far, ratio, requests = compare(local, remote, options.rounds, count)
                per_gigabyte = requests / (path.stat().st_size / 1000 / MB)
                print_row(job, workers, f"{near:,.0f}", f"{far:,.0f}", f"{ratio:.2f}", f"{per_gigabyte:,.0f}")
                local.close()
                remote.close()


if __name__ == "__main__":
    main()
