import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import zlib
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_shards import (
    BadRecord,
    FromDataset,
    FromIterable,
    Holdout,
    Mix,
    Packing,
    PredictionWriter,
    ShardedDataModule,
    ShardsError,
    TokenBudget,
    Weighted,
)
from lightning_shards.callbacks import predictions_kept
from tests.ranks import Failed, make_trainer, on_ranks, run_command, wait_until, write_records

NAMES = ["out.jsonl", "out.csv", "out.parquet"]
COUNT = 150
RECORDS = [{"id": number} for number in range(COUNT)]


class Stop(Exception):
    pass


def note(log, value):
    with log.open("a") as file:
        file.write(json.dumps(value) + "\n")


def take_notes(log):
    notes = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    log.unlink(missing_ok=True)
    return notes


class Data(ShardedDataModule):
    bad = staticmethod(lambda number: False)

    def transform(self, record, split):
        number = record["id"]
        note(self.log, number)
        if self.bad(number):
            raise BadRecord("a bad one")
        return {
            "input_ids": [1] * (1 + number * 7 % 11) if self.batching else 0,
            "id": number,
            "noise": random.random(),
        }


class Filtered(Data):
    wanted = staticmethod(lambda number: number % 5 and number < 120)

    def keep(self, record, split):
        note(self.log, record["id"])
        return self.wanted(record["id"])


class Model(L.LightningModule):
    def __init__(self, log, stop_at=None, scale=2.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([scale]))
        self.log_file, self.stop_at, self.steps = log, stop_at, 0

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        if self.steps == self.stop_at:
            raise Stop
        self.steps += 1
        ids, noise = (
            [x for part in batch[key] for x in torch.as_tensor(part, dtype=torch.float64).reshape(-1).tolist()]
            for key in ("id", "noise")
        )
        ids = list(map(int, ids))
        if not self.trainer.datamodule.batch_info(batch_idx, dataloader_idx).is_padding:
            note(self.log_file, ids)
        # Only the first records show that column's type.
        early = [f"={number}" if number < 3 else None for number in ids]
        return {"y": torch.tensor(ids) * self.weight, "noise": noise, "early": early}


class Job:
    """The same prediction, run after run."""

    def __init__(self, folder, name="out.jsonl", kind="planned"):
        self.folder, self.path, self.kind = folder, folder / "out" / name, kind
        self.kept = self.path.with_name(f".{name}.kept")
        self.rows, self.more = write_records(folder / "a.jsonl", COUNT), write_records(folder / "b.jsonl", 9, COUNT)

    def data(self, **options):
        rows, more = self.rows, self.more
        base, own = {
            "planned": lambda: (Data, {}),
            "keep": lambda: (Filtered, {}),
            "skip": lambda: (Data, {"on_error": "skip"}),
            "shrink": lambda: (Data, {"on_error": "shrink"}),
            "budget": lambda: (Filtered, {"batching": TokenBudget(40)}),
            "packing": lambda: (Data, {"batching": Packing(24)}),
            "sets": lambda: (Data, {"predict": {"z": more, "a": rows}}),
            "holdout": lambda: (Data, {"train": [rows, more], "predict": Holdout(0.5, fold=1)}),
            "mix": lambda: (Data, {"predict": Mix({"b": more, "no": more, "a": rows}, {"b": 5, "no": 0, "a": 1})}),
            "mix holdout": lambda: (Filtered, {"train": Mix({"b": more, "a": rows}), "predict": Holdout(0.5)}),
            "weighted": lambda: (
                Data,
                {"predict": Weighted(FromDataset(RECORDS), [1.0 + n % 3 for n in range(COUNT)])},
            ),
            "stride": lambda: (Data, {"sharding": "stride"}),
        }[self.kind]()
        data = base(**{"predict": rows, "batch_size": 8} | own | options)
        data.log = self.folder / "hooks.log"
        if "on_error" in own:
            data.bad = lambda number: number % 50 == 7 or number >= COUNT - 11
        return data

    def run(self, model=None, data=None, path=None, resume=True, stop_at=None, trainer=None, **options):
        trainer = make_trainer(callbacks=[PredictionWriter(path or self.path, resume=resume)], **trainer or {})
        return trainer.predict(model or self.model(stop_at), data or self.data(**options))

    def model(self, stop_at=None, scale=2.0, kind=Model):
        return kind(self.folder / "steps.log", stop_at, scale)

    def stop(self, at=3, **options):
        with pytest.raises(Stop):
            self.run(stop_at=at, **options)
        return self.work()[0]

    def work(self):
        """The batches that were predicted since the last call, and the records that the hooks saw."""
        return take_notes(self.folder / "steps.log"), set(take_notes(self.folder / "hooks.log"))

    def unbroken(self, **options):
        self.run(path=(path := self.folder / self.path.name), resume=False, **options)
        self.work()
        return path.read_bytes()

    def check_is_done(self, expected):
        assert self.path.read_bytes() == expected
        assert sorted(os.listdir(self.path.parent)) == [self.kept.name, self.path.name]
        assert sorted(os.listdir(self.kept)) == ["finished", "lock"]


def flat(batches):
    return sorted(number for batch in batches for number in batch)


KINDS = ["planned", "keep", "skip", "shrink", "budget", "packing", "sets", "holdout", "mix", "mix holdout"]
KINDS += ["weighted", "stride"]
pytestmark = pytest.mark.filterwarnings("ignore:.*bad")


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_rest_is_predicted_and_a_finished_job_does_nothing(tmp_path, kind):
    job = Job(tmp_path, NAMES[KINDS.index(kind) % 3], kind)
    expected = job.unbroken()
    first, second = job.stop(2, batch_size=5), job.stop(1, batch_size=3)
    assert not job.path.exists() and job.run() is None
    rest, hooked = job.work()
    assert len(every := flat(first + second + rest)) == len(set(every))
    # Batches by length look at a fixed sample, and a batch of bad records needs a stand-in.
    assert kind in ("budget", "packing", "shrink") or not hooked & set(flat(first + second))
    job.check_is_done(expected)
    written = job.path.stat()
    job.run()
    assert job.work() == ([], set()) and job.path.stat().st_ino == written.st_ino


def test_records_that_keep_has_left_out_are_finished_too(tmp_path):
    job = Job(tmp_path, kind="keep")
    job.stop()
    job.run()
    assert not job.work()[1] & set(range(30))


@pytest.mark.parametrize("kind", ["skip", "shrink", "keep"])
def test_the_rest_may_have_only_records_that_give_no_row(tmp_path, kind, monkeypatch):
    job = Job(tmp_path, kind=kind)
    expected = job.unbroken()
    with monkeypatch.context() as patch:
        patch.setattr("lightning_shards.stream.stream.BatchStream.left_out", lambda self: [])
        patch.setattr("heapq.merge", lambda *runs: (_ for _ in ()).throw(Stop()))
        job.stop(None)
    job.run()
    assert job.work()[0] == []
    job.check_is_done(expected)


def test_a_restart_does_not_get_past_too_many_bad_records(tmp_path):
    job = Job(tmp_path, kind="skip")
    for _ in range(3):
        data = job.data()
        data.bad = lambda number: number % 9 == 0
        with pytest.raises(ShardsError, match="max_bad_share"):
            job.run(data=data)


# Real kills.


def killed_at(job, line, ranks, alone, **options):
    """Sends SIGKILL when a rank has run so many lines of the writer. Gives the lines that each ran, if it did not."""
    pids, (victim, line) = multiprocessing.Array("i", ranks), line

    def run():
        rank, lines = int(os.environ["LOCAL_RANK"]), [0]
        pids[rank] = os.getpid()

        def trace(frame, event, value):
            if not Path(frame.f_code.co_filename).name.startswith("predictions"):
                return None
            lines[0] += event == "line"
            if rank == victim and (line(frame, event) if callable(line) else lines[0] == line):
                for pid in [] if alone else set(pids) - {0, os.getpid()}:
                    os.kill(pid, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        job.run(**options)
        return lines[0]

    return on_ranks(ranks, run, may_fail=True)


def tear(job, rng):
    """As a crash of the machine may leave the end of a file."""
    for path in sorted(job.kept.glob("*.rows"))[:1]:
        content = path.read_bytes()
        path.write_bytes(content[: -rng.randrange(1, 20)] + rng.choice([b"", bytes(40), b"\xff" * 40]))


def kill_and_restart(folder, seed, kills):
    rng = random.Random(seed)
    job = Job(folder, NAMES[seed % 3], KINDS[seed // 3 % len(KINDS)])
    expected, seen, may_repeat, was_killed = job.unbroken(), [], 0, False
    for is_last in [False] * kills + [True]:
        ranks, options = rng.randint(1, 3), {"batch_size": rng.randint(2, 9), "num_workers": rng.choice([0, 2, "auto"])}
        line = -1 if is_last else int(rng.uniform(12, 75 / ranks**0.5) ** 2)
        results = killed_at(job, (rng.randrange(ranks), line), ranks, rng.random() < 0.3, **options)
        failures = [result.text for result in results if isinstance(result, Failed)]
        assert not failures or "died" in failures, failures
        batches, was_killed = job.work()[0], was_killed or bool(failures)
        seen += flat(batches)
        assert len(seen) - len(set(seen)) <= may_repeat
        assert not job.path.exists() or job.path.read_bytes() == expected
        may_repeat += ranks * max(map(len, batches), default=0)
        if not is_last and rng.random() < 0.5:
            tear(job, rng)
            may_repeat += 40
    job.check_is_done(expected)
    return was_killed


@pytest.mark.parametrize("seed", [1, 14, 18])
def test_kills_at_random_moments_on_changing_ranks(tmp_path, seed):
    assert kill_and_restart(tmp_path, seed, kills=2)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(36, 72))
def test_a_sweep_of_kills(tmp_path, seed):
    kill_and_restart(tmp_path, seed, kills=3)


@pytest.mark.parametrize(
    ("function", "event"),
    [
        ("write", "return"),
        *(
            pytest.param(*at, marks=pytest.mark.long)
            for at in [("write", "call"), ("_outline", "call"), ("remove", "call")]
        ),
    ],
)
def test_a_kill_in_the_final_merge_costs_no_prediction(tmp_path, function, event):
    job = Job(tmp_path, "out.parquet", "sets")
    expected = job.unbroken()
    results = killed_at(job, (0, lambda frame, now: (frame.f_code.co_name, now) == (function, event)), 2, False)
    assert results[0].text == "died" and len(flat(job.work()[0])) == COUNT + 9
    job.run()
    assert job.work() == ([], set())
    job.check_is_done(expected)


@pytest.mark.parametrize("kind", ["planned", pytest.param("packing", marks=pytest.mark.long)])
def test_a_rest_that_is_smaller_than_the_number_of_ranks(tmp_path, kind):
    job = Job(tmp_path, "out.parquet", kind)
    expected = job.unbroken()
    job.stop(COUNT - 1, batching=None, batch_size=1)
    on_ranks(3, job.run)
    assert job.work()[0] == [[COUNT - 1]]
    job.check_is_done(expected)


def test_nodes_without_a_shared_disk_may_leave_and_come_back(tmp_path):
    job = Job(tmp_path)
    expected, other = job.unbroken(), tmp_path / "node1" / job.path.name

    def on_two_nodes(stop_at=None):
        model = job.model(stop_at)
        model.on_predict_batch_end = lambda *args: model.trainer.strategy.barrier()
        job.run(model, path=other if os.environ["LOCAL_RANK"] == "1" else None)

    on_ranks(2, lambda: on_two_nodes(2), may_fail=True)
    first, second = flat(job.work()[0]), flat(job.stop(10))
    assert len(first) == 32 and second == list(range(16, 96))
    on_ranks(2, on_two_nodes)
    assert flat(job.work()[0]) == sorted(set(range(COUNT)) - {*first, *second})
    job.check_is_done(expected)
    assert not other.exists() and not os.listdir(other.with_name(job.kept.name))


@pytest.mark.long
def test_tensor_parallel_partners_with_sharded_weights(tmp_path):
    class Pairs(DDPStrategy):
        distributed_sampler_kwargs = property(lambda self: {"num_replicas": 2, "rank": self.global_rank // 2})

    class Sharded(Model):
        def on_predict_start(self):
            mesh = init_device_mesh("cpu", (self.trainer.world_size,))
            self.register_buffer("table", distribute_tensor(torch.arange(8.0) // 7 * self.last, mesh, [Shard(0)]))

    def run(last, stop_at=None, **trainer):
        model = job.model(stop_at, kind=Sharded)
        model.last, model.on_predict_batch_end = last, lambda *args: model.trainer.strategy.barrier()
        job.run(model, trainer=trainer)

    job = Job(tmp_path)
    expected = job.unbroken()
    on_ranks(2, lambda: run(1, 2), may_fail=True)
    first = flat(job.work()[0])
    assert any("other weights" in result.text for result in on_ranks(2, lambda: run(2), may_fail=True))
    on_ranks(4, lambda: run(1, strategy=Pairs()))
    assert flat(job.work()[0]) == sorted([*set(range(COUNT)) - set(first)] * 2) and len(first) == 32
    job.check_is_done(expected)


SPAWNS = """
import sys
from pathlib import Path
from tests.callbacks.test_predictions_resume import Job

if __name__ == "__main__":
    job = Job(Path(sys.argv[1]), kind="holdout")
    job.run(trainer=dict(strategy="ddp_spawn", devices=2), num_workers=1, multiprocessing_context="spawn")
"""


@pytest.mark.long
def test_spawned_ranks_and_workers(tmp_path, monkeypatch):
    job, root = Job(tmp_path, kind="holdout"), str(Path(__file__).parents[2])
    expected, first = job.unbroken(), flat(job.stop())
    (tmp_path / "job.py").write_text(SPAWNS)
    monkeypatch.setenv("PYTHONPATH", root)
    run_command(sys.executable, tmp_path / "job.py", tmp_path)
    batches, hooked = job.work()
    assert batches and not hooked & set(first)
    job.check_is_done(expected)


# What must stay the same.


class Fits(Data):
    def fit_data(self, batches):
        return {"words": {"a", "b"}, "mean": torch.tensor(self.mean)}


@pytest.mark.parametrize("is_finished", [False, True])
def test_other_data_or_weights_are_an_error_with_a_cure(tmp_path, is_finished):
    class LoadsLate(Model):
        def on_predict_start(self):
            self.weight.data += 1

    job = Job(tmp_path)
    job.run() if is_finished else job.stop()
    for cause, options in [
        ("other weights", {"model": job.model(scale=3.0)}),
        ("other weights", {"model": job.model(kind=LoadsLate)}),
        ("other data", {"predict": write_records(tmp_path / "c.jsonl", COUNT, 1)}),
        ("other data", {"predict": {"named": job.rows}}),
        ("another seed", {"seed": 4}),
    ]:
        with pytest.raises(ShardsError, match=rf"begun with {cause}\..* delete {job.kept} on every node"):
            job.run(**options)
    job.run(predict=shutil.copy(job.rows, tmp_path / "moved.jsonl"))
    shutil.rmtree(job.kept)
    job.run(job.model(scale=3.0))
    assert json.loads(job.path.read_text().splitlines()[1])["y"] == 3


def test_a_dataset_in_another_order_and_another_fit_are_noticed(tmp_path):
    job, records = Job(tmp_path), RECORDS

    def data(records, mean):
        data = Fits(job.rows, predict=FromDataset(records))
        data.log, data.mean = tmp_path / "hooks.log", mean
        assert data.fitted["mean"] == mean
        return data

    job.stop(data=data(records, 1.0))
    with pytest.raises(ShardsError, match="begun with other data"):
        job.run(data=data(records[::-1], 1.0))
    with pytest.raises(ShardsError, match="begun with another result of fit_data"):
        job.run(data=data(records, 2.0))
    job.run(data=data(records, 1.0))
    assert flat(job.work()[0]) == list(range(96, COUNT))


def test_weights_of_every_kind_are_compared(tmp_path):
    def model(number):
        model = job.model()
        values = [torch.tensor([float(place == number), 2]) for place in range(4)]
        kinds = (
            values[0].bfloat16(),
            values[1].to_sparse(),
            values[2].bool()[0],
            values[3].expand(2, 2),
            torch.zeros(0, 2),
        )
        for place, value in enumerate(kinds):
            model.register_buffer(f"b{place}", value)
        return model

    job = Job(tmp_path)
    job.run(model(None))
    job.run(model(None))
    for number in range(4):
        with pytest.raises(ShardsError, match="other weights"):
            job.run(model(number))


def test_without_a_seed_the_first_run_s_holds(tmp_path, monkeypatch):
    job = Job(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    expected = job.unbroken()
    job.stop()
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    assert job.unbroken() != expected
    job.run()
    job.check_is_done(expected)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("{}\n")])
def test_a_finished_file_that_is_gone_is_made_again(tmp_path, change):
    job = Job(tmp_path)
    job.run(job.model(scale=3.0))
    change(job.path)
    job.run()
    job.check_is_done(job.unbroken())


# The disk.


def test_a_second_job_on_the_path_is_refused_and_does_no_harm(tmp_path):
    job, began, go = Job(tmp_path), tmp_path / "began", tmp_path / "go"
    expected = job.unbroken()

    def first():
        model = job.model()
        model.on_predict_batch_end = lambda *args: (began.touch(), wait_until(go.exists))
        job.run(model)

    thread = threading.Thread(target=on_ranks, args=(1, first))
    thread.start()
    try:
        wait_until(began.exists)
        with pytest.raises(ShardsError, match=r"Another job is writing .*out\.jsonl"):
            job.run()
    finally:
        go.touch()
        thread.join()
    assert flat(job.work()[0]) == list(range(COUNT))
    job.check_is_done(expected)


@pytest.mark.parametrize(("room", "message"), [(3000, "cannot be kept in .*Make room"), (None, "was not written")])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, room, message):
    import resource

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def run():
        data = job.data()
        data.log = Path(os.devnull)
        if room:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        else:
            monkeypatch.setattr(predictions_kept, "_SYNC_EVERY", float("inf"))
            monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(ShardsError, match=message):
            job.run(data=data)

    job = Job(tmp_path)
    expected = job.unbroken()
    on_ranks(1, run)
    first = flat(job.work()[0])
    job.run()
    assert len(first) > 8 and len(first + flat(job.work()[0])) == COUNT + 8 * bool(room)
    job.check_is_done(expected)


def test_damage_in_the_middle_costs_only_what_follows_it(tmp_path):
    job = Job(tmp_path)
    expected = job.unbroken()
    job.stop(10)
    (path,) = job.kept.glob("*.rows")
    path.write_bytes(path.read_bytes().replace(b'"y":84.0', b'"y":85.0'))
    job.run()
    assert flat(job.work()[0]) == list(range(40, COUNT))
    job.check_is_done(expected)


def test_what_is_kept_is_as_private_as_the_output(tmp_path):
    job, before = Job(tmp_path), os.umask(0o027)
    try:
        job.stop()
        modes = {path.stat().st_mode & 0o666 for path in (job.kept, *job.kept.iterdir())}
        job.run()
    finally:
        os.umask(before)
    assert modes == {job.path.stat().st_mode & 0o666} == {0o640}


def test_the_bytes_of_version_1_and_a_later_version(tmp_path):
    job = Job(tmp_path)
    job.stop(1, batch_size=1)
    (path,) = job.kept.glob("*.rows")
    header, batch = predictions_kept._frames(path)
    assert json.loads(header)["facts"] == {
        "other data": "a524db15cd842a94",
        "other weights": "301d6b676a286e28",
        "another result of fit_data": "e4a6a0577479b2b4",
        "another seed": "e4a6a0577479b2b4",
        "another record_id": "2dec20237ee10e83",
    }
    row = job.unbroken().splitlines(keepends=True)[0]
    assert batch == b"\x95\x00\x91\x00\x91\xc4" + bytes([len(row)]) + row + b"\x90\xc4\x00"
    assert path.read_bytes()[:12] == len(header).to_bytes(8, "little") + zlib.crc32(header).to_bytes(4, "little")
    path.write_bytes(predictions_kept._framed(b'{"version": 2}'))
    with pytest.raises(ShardsError, match="a later release"):
        job.run()


def test_what_cannot_resume_is_refused_before_the_first_step(tmp_path):
    job = Job(tmp_path)
    for message, options in [
        ("limit_predict_batches", {"trainer": {"limit_predict_batches": 1}}),
        ("limit_predict_batches", {"trainer": {"limit_predict_batches": 0.5}}),
        ('Use sharding="auto"', {"sharding": "dispatch"}),
        ('Use sharding="auto"', {"sharding": "files"}),
        ("length=", {"predict": FromIterable(lambda: ({"id": number} for number in range(9)))}),
        ("Leave its length out", {"predict": Mix({"a": job.rows, "b": job.more}, length=20)}),
        (
            "not loaded",
            {
                "model": job.model(
                    kind=type("Lazy", (Model,), {"get_extra_state": lambda self: torch.zeros(1, device="meta")})
                )
            },
        ),
    ]:
        with pytest.raises(ShardsError, match=message):
            job.run(**options)
    for other in PredictionWriter(tmp_path / "other.csv"), BasePredictionWriter():
        with pytest.raises(ShardsError, match="Use one writer"):
            make_trainer(callbacks=[PredictionWriter(job.path, resume=True), other]).predict(job.model(), job.data())
    assert not job.work()[0] and not job.path.exists()


@pytest.mark.parametrize(
    "form",
    [
        lambda values: FromDataset([f"prompt {value}" for value in values]),
        lambda values: FromDataset(tuple({"ids": np.array([value]), "tags": {"a", "b"}} for value in values)),
        lambda values: FromDataset([[f"\ud83d{value}", lambda: 0] for value in values]),
        lambda values: FromDataset(np.array(values)),
        lambda values: Mix({"a": FromDataset([1]), "b": FromDataset(torch.tensor(values))}),
    ],
)
def test_one_edited_item_in_memory_is_other_data(tmp_path, form):
    class Lists(ShardedDataModule):
        def collate(self, samples, split):
            return [0] * len(samples)

    class Echo(L.LightningModule):
        def predict_step(self, batch):
            steps.append(batch)
            return batch

    def run(values):
        trainer = make_trainer(callbacks=[PredictionWriter(tmp_path / "out.jsonl", resume=True)])
        trainer.predict(Echo(), Lists(predict=form(values), batch_size=2000))

    steps = []
    run(list(range(1000)))
    run(list(range(1000)))
    assert len(steps) == 1
    with pytest.raises(ShardsError, match="begun with other data"):
        run([-1 if value == 437 else value for value in range(1000)])
