"""benchmarks/monitor.py plants real delays. Here, verdicts come from given figures, so that nothing is timed."""

import csv
import logging
import multiprocessing
import time

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_shards import DataMonitor, JsonLines, ShardedDataModule
from lightning_shards.callbacks.verdict import RankReport, Setup, verdict
from tests.ranks import Trains, make_trainer, on_ranks, without_warnings, write_records

CALM = {"steps": 100, "records": 3200, "waiting": 0.01, "computing": 1.0, "forward": 0.4, "memory": 1 << 30}
SETUP = {"workers": 2, "ranks_on_node": 2, "cores": 8, "prefetched": 4, "epoch_steps": 50, "persistent": True}


def slow(stage, busy, **more):
    return {"waiting": 0.2, "stages": {"decode": 0.1, stage: 2}, "busy": {stage: busy}, **more}


@pytest.mark.parametrize(
    ("second_rank", "setup", "cause", "cure"),
    [
        (slow("transform", 1.9), {}, "The transform is slow, and computes", 'Leave num_workers at "auto"'),
        (slow("transform", 1.9), {"chooses_workers": True}, "The transform is slow, and computes", "If a warning says"),
        (slow("transform", 1.9, cores_used=4), {"cores": 4}, "slow, and computes", "more workers cannot help"),
        (slow("transform", 0.1), {}, "The transform is slow, and waits", "read_files"),
        (slow("transform", 1), {"threads": True}, "wait for the interpreter lock", '"process"'),
        (slow("read", 0.1), {}, "Storage is slow", "local disk"),
        (slow("collate", 1.9), {"collates_in_the_loop": True}, "runs in the training loop", "collate_in_workers"),
        (slow("transform", 0.5, cores_used=2), {"cores": 2}, "more workers than cores", "Lower num_workers to 1"),
        (slow("transform", 1.9, slowest=[("a.jsonl, line 7", 0.1, 0.15)]), {}, "above all a.jsonl, line 7", "Shrink"),
        (slow("read", 0, longest_wait=0.19), {}, "one stall of 0.2 s", "prefetch_factor"),
        (slow("read", 0, waiting=1.0), {}, "Rank 1 is slow, and holds the others up by 10 ms a step", "node's storage"),
        ({"forward": 0.9}, {}, "It loses the time in the model", "its device"),
        ({"waiting": 0.1, "boundaries": 1, "boundary_waiting": 0.09}, {"persistent": False}, "for 90 ms", "persistent"),
        ({}, {"epoch_steps": 3}, "larger than the epoch", "Lower"),
    ],
)
def test_each_cause_is_named_with_one_cure(second_rank, setup, cause, cure):
    *_, named, advised = verdict([RankReport(**CALM), RankReport(**CALM | second_rank)], Setup(**SETUP | setup)).split(
        "\n"
    )
    assert named.startswith("Cause: ") and cause in named
    assert advised.startswith("Cure: ") and cure in advised


def test_the_rank_that_does_the_waiting_is_not_slow_if_the_others_load_as_slowly():
    ranks = [RankReport(**CALM | slow("read", 0, waiting=waiting)) for waiting in (0.01, 1.0)]
    assert "Cause: Storage is slow" in verdict(ranks, Setup(**SETUP))


def test_a_calm_run_gets_no_advice_but_on_uneven_memory():
    calm = verdict([RankReport(**CALM)] * 2, Setup(**SETUP | {"cores": 3}))
    assert calm.startswith("Loading is not the limit") and "\n" not in calm
    for memory, text in ("memory", "Memory is uneven between ranks: rank 1 has 2 GB"), ("gpu_memory", "GPU memory is"):
        assert text in verdict([RankReport(**CALM), RankReport(**CALM | {memory: 2 << 30})], Setup(**SETUP))


def test_records_that_are_far_quicker_than_the_slowest_are_not_named():
    slowest = [("line 1", 0.5, 0.5), ("line 2", 0.2, 0.2), ("line 3", 0.001, 0.001)]
    rank = RankReport(**CALM | slow("transform", 1) | {"slowest": slowest})
    assert "The slowest records: line 1 (500 ms); line 2 (200 ms).\n" in verdict([rank], Setup(**SETUP))


def test_the_slowest_record_is_named_from_a_worker(tmp_path):
    class Stumbles(ShardedDataModule):
        def transform(self, record, split):
            time.sleep(1.0 * (record["id"] == 150))
            return record

    def rank():
        data = Stumbles(write_records(tmp_path / "a.jsonl", 200), batch_size=4, num_workers=1, shuffle=False)
        make_trainer(callbacks=[monitor := DataMonitor()]).fit(Trains(), data)
        return monitor.verdict

    assert f"The slowest records: {tmp_path}/a.jsonl, line 151 (" in on_ranks(1, rank)[0]


def test_it_logs_from_all_ranks_and_prints_a_verdict(tmp_path):
    data = ShardedDataModule(write_records(tmp_path / "a.jsonl", 100), batch_size=4, num_workers=1)

    def rank():
        monitor, logger = DataMonitor(every_n_steps=10), CSVLogger(tmp_path, version=0)
        options = {"max_epochs": 2, "log_every_n_steps": 1, "reload_dataloaders_every_n_epochs": 1}
        make_trainer(callbacks=[monitor], logger=logger, **options).fit(Trains(), data)
        return monitor.verdict

    verdicts = on_ranks(2, without_warnings(rank))
    assert verdicts[0] == verdicts[1] and "Loading time goes to: read" in verdicts[0]
    with open(tmp_path / "lightning_logs" / "version_0" / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3 and all(0 <= float(row["data/wait_share"]) <= 1 for row in rows)
    assert float(rows[0]["data/memory_mb/rank_1"]) > 50 and float(rows[0]["data/records_per_second"]) > 0
    assert rows[0]["data/slowest_rank"] in ("0", "1")


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_type": "thread"}], ids=str)
def test_a_stuck_reader_is_named_with_its_file(tmp_path, options):
    def rank():
        named = multiprocessing.Event()

        class Hangs(JsonLines):
            def read_blocks(self, file, blocks):
                assert named.wait(30)
                return super().read_blocks(file, blocks)

        class Listens(logging.Handler):
            def emit(self, record):
                messages.append(record.getMessage())
                named.set()

        messages = []
        logging.getLogger("lightning_shards").addHandler(Listens())
        data = ShardedDataModule(Hangs(write_records(tmp_path / "a.jsonl", 10)), **options)
        make_trainer(callbacks=[DataMonitor(stuck_after=1.5)]).fit(Trains(), data)
        return messages

    ((message, *_),) = on_ranks(1, rank)
    assert message.startswith("Rank 0 has had no train batch") and f"reader 0 is reading {tmp_path}/a.jsonl" in message
