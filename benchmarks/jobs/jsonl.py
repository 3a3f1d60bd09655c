"""JSONL records of 650 bytes with no hook, in batches of 64: the files and the recipe of `make bench`."""

import zlib

import numpy as np

from benchmarks.peers import loaders, timing, workloads

UNIT = "records"


def _data(folder):
    return workloads.Data(workloads.WORKLOADS["jsonl"], folder, "")


def make(folder, megabytes):
    workloads.make(_data(folder), megabytes)


def summarize(batch):
    return batch["id"].tolist(), zlib.crc32(batch["text"][0].encode())


def count(folder, summaries):
    expected, ids = np.load(_data(folder).checksums), [i for some, _ in summaries for i in some]
    timing.check(np.array(ids), {some[0]: checksum for some, checksum in summaries}, expected, shuffles=False)
    return len(ids)


def recipe(folder, cache, num_workers=0):
    return loaders.LOADERS["recipe"].open(_data(folder), cache, num_workers)


def ours(folder, cache, num_workers=0):
    return loaders.LOADERS["ours"].open(_data(folder), cache, num_workers)
