"""Times num_workers="auto" beside explicit settings on a file of 100 records, where no worker can pay for its start."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from lightning_shards import ShardedDataModule

ROUNDS, SECONDS = 7, 1
SETTINGS = {"auto": {}, "0": {"num_workers": 0}, "2 processes": {"num_workers": 2}}
SETTINGS["2 threads"] = {"num_workers": 2, "worker_type": "thread"}


def measure(path, options):
    began, records, first = time.perf_counter(), 0, None
    loader = ShardedDataModule(path, cache_dir=path.parent / "cache", **options).loader("train")
    while time.perf_counter() - began < SECONDS:
        for batch in loader:
            first, records = first or time.perf_counter() - began, records + len(batch["id"])
    rate = records / (time.perf_counter() - began)
    loader.close()
    return rate, first


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "few.jsonl")
        path.write_text("".join(json.dumps({"id": number, "text": "some text"}) + "\n" for number in range(100)))
        rounds = [{name: measure(path, options) for name, options in SETTINGS.items()} for _ in range(ROUNDS)]
    for name in SETTINGS:
        rate, first = map(median, zip(*(one[name] for one in rounds), strict=True))
        print(f"{name:12} {rate:10,.0f} records/s, first batch after {first * 1000:.1f} ms")
