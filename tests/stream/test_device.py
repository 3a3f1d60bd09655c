"""The way to the device, and `transform_on_device`. CUDA's streams are stand-ins here; test_gpu.py has the real."""

import dataclasses
import threading
from collections import UserDict, namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torchdata import nodes

from lightning_shards import DataMonitor, FromDataset, ShardedDataModule, ShardsError
from lightning_shards.stream import device as device_module
from lightning_shards.stream.target import CPU
from tests.ranks import Evaluates, Noisy, Trains, ids_of, make_trainer, on_ranks, write_records
from tests.trainer.test_resume import SaveAndStop, run

CUDA = torch.device("cuda", 3)


class Jitters(ShardedDataModule):
    def transform_on_device(self, batch, split):
        assert threading.current_thread() is not threading.main_thread() and split.device == CPU
        assert split.ids == batch["id"].tolist()
        batch["id"].add_(0)  # Also under inference_mode.
        return {"id": batch["id"], "noise": torch.tensor(split.rng.random(len(batch["id"]))) + split.epoch}


class JittersSome(Jitters):
    def keep(self, record, split):
        return record["id"] % 7


@pytest.mark.parametrize("kind", [Jitters, JittersSome])
def test_its_draws_repeat_on_a_resume_on_other_ranks(kind, tmp_path):
    records, path = write_records(tmp_path / "a.jsonl", 90), tmp_path / "a.ckpt"
    data = kind(records, write_records(tmp_path / "b.jsonl", 8), batch_size=4, canonical_ranks=2)
    whole = on_ranks(2, lambda: run(data, max_epochs=2)["steps"])
    before = on_ranks(2, lambda: run(data, stop=SaveAndStop(path, "step", 0, 2), max_epochs=2)["steps"])
    after = on_ranks(1, lambda: run(data, path, max_epochs=2, accumulate_grad_batches=2)["steps"])

    def noise(ranks):
        steps = (step for steps in ranks for step in steps if not step["info"].is_padding)
        return sorted((step["epoch"], *pair) for step in steps for pair in zip(step["ids"], step["noise"], strict=True))

    assert noise(whole) == noise(before + after) and len({value for *_, value in noise(whole)}) == len(noise(whole))
    assert all(epoch <= value < epoch + 1 for epoch, _, value in noise(whole))
    assert ids_of(before + after) == [i for i in range(90) if i % 7 or kind is Jitters]


def test_it_runs_ahead_but_not_into_the_next_epoch():
    started = []

    class Notes(ShardedDataModule):
        def transform_on_device(self, batch, split):
            started.append((split.epoch, int(batch)))
            return batch

    loader = Notes(FromDataset(range(99)), batch_size=1, shuffle=False, steps_per_epoch=6).loader("train")
    ahead = [
        loader.stream._chain._links[-1]._mover._threads.submit(len, started).result() - int(batch) - 1
        for batch in loader
    ]
    assert ahead == [0, 2, 2, 2, 1, 0] and len(list(loader)) == 6
    assert started == [(step // 6, step) for step in range(12)]


@pytest.mark.parametrize(
    ("hook", "error"), [(lambda n: 1 // (n - 4), ZeroDivisionError), (lambda n: n - 4 or None, ShardsError)]
)
def test_an_error_comes_at_its_own_step(hook, error):
    class Fails(ShardedDataModule):
        def transform_on_device(self, batch, split):
            return hook(int(batch))

    loader, taken = Fails(FromDataset(range(9)), batch_size=1, shuffle=False).loader("train"), []
    with pytest.raises(error):
        taken.extend(loader)
    assert len(taken) == loader.state_dict()["done"] == 4


def test_its_global_draws_leave_those_of_the_other_hooks_alone(tmp_path):
    class Draws(Noisy):
        def transform_on_device(self, batch, split):
            for _ in range(200):
                torch.rand(100)
            return batch

    path = write_records(tmp_path / "a.jsonl", 2000)
    plain, drawn = ([batch["noise"].tolist() for batch in kind(path).loader("train")] for kind in (Noisy, Draws))
    assert plain == drawn


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins that note what each thread does. A tensor that was "copied" says that it is on CUDA."""
    log, own = [], threading.local()

    def note(*what):
        log.append(("trainer" if threading.current_thread() is threading.main_thread() else "thread", *what))

    class Stream:
        def __init__(self, device=CUDA, name="side"):
            self.name, self.device = name, device

        def record_event(self):
            note("record", self.name)
            return SimpleNamespace(device=self.device, of=self.name)

        def wait_event(self, event):
            note("wait", self.name, event.of)

        def wait_stream(self, other):
            note("wait", self.name, other.name)

    class OnCuda(torch.Tensor):
        device = CUDA

    main, to = Stream(name="main"), torch.Tensor.to

    def copy(tensor, *args, **kwargs):
        if args != (CUDA,) or isinstance(tensor, OnCuda):
            return tensor if args == (CUDA,) else to(tensor, *args, **kwargs)
        note("copy", getattr(own, "stream", main).name, kwargs.get("non_blocking"))
        return tensor.as_subclass(OnCuda)

    for name, value in {
        "Stream": Stream,
        "current_stream": lambda device=None: getattr(own, "stream", main),
        "set_stream": lambda stream: setattr(own, "stream", stream),
        "set_device": lambda device: note("device", device.index),
        "stream": lambda stream: note("within", stream.name) or nullcontext(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: note("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: note("keep for", stream.name))
    monkeypatch.setattr(device_module, "_LEAST_BYTES_FOR_A_THREAD", 0)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    return log


@pytest.mark.parametrize("pin_memory", [None, False])
def test_a_copy_follows_the_rules_of_streams(cuda, pin_memory):
    (batch,) = ShardedDataModule(FromDataset([1]), pin_memory=pin_memory).loader("train", device=CUDA)
    assert batch.device == CUDA and cuda == [
        ("thread", "device", 3),
        *[("thread", "pin")] * (pin_memory is None),
        ("thread", "copy", "side", True),
        ("thread", "record", "side"),
        ("trainer", "wait", "main", "side"),
        ("trainer", "keep for", "main"),
    ]


def test_a_small_batch_is_copied_on_the_steps_own_stream(cuda, monkeypatch):
    monkeypatch.setattr(device_module, "_LEAST_BYTES_FOR_A_THREAD", 9)
    batches = ShardedDataModule(FromDataset([1]), batch_size=1).loader("train", device=CUDA)
    assert [batch.device for batch in batches] == [CUDA]
    assert cuda == [("trainer", "pin"), ("trainer", "copy", "main", True)]


def test_every_tensor_is_moved_and_kept_for_the_step(cuda):
    @dataclasses.dataclass(frozen=True)
    class Box:
        inside: object

    class Graph:
        def to(self, device):
            return "moved"

    Pair, one = namedtuple("Pair", "a b"), torch.ones(1)

    class Nested(ShardedDataModule):
        def collate(self, samples, split):
            return [Pair(one, "text"), UserDict(x=(one, ["a"])), Box(one), Graph()]

    class Hides(Nested):
        def transform_on_device(self, batch, split):
            return SimpleNamespace(made=[batch[0].a, torch.ones(1), batch[2].inside + 1])

    ((pair, mapping, box, graph),) = Nested(FromDataset([1])).loader("train", device=CUDA)
    assert {pair.a.device, mapping["x"][0].device, box.inside.device} == {CUDA} and (pair.b, graph) == ("text", "moved")
    assert cuda.count(("trainer", "keep for", "main")) == 3 and ("thread", "within", "main") in cuda
    cuda.clear()
    assert len(list(Hides(FromDataset([1])).loader("train", device=CUDA))) == 1
    assert cuda.count(("trainer", "keep for", "main")) == 2


def targets(data, model=None, wrap=None):
    """Of the loader in use, under a Trainer whose device is said to be a GPU."""
    trainer, found = make_trainer(), []

    def look(*_):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(trainer.strategy), "root_device", CUDA)
            found.extend(
                loader.stream.find_target(loader.stream)
                for loader in (trainer.train_dataloader, data.train_dataloader())
            )
        raise KeyError

    model = model or Trains()
    model.on_train_start = look
    with pytest.raises(KeyError):
        trainer.fit(model, data)
    return found


def test_code_that_gets_a_batch_before_lightning_moves_it_gets_it_on_the_cpu():
    class Before(ShardedDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    class Transfers(Trains):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    class Iterates(Trains):
        def training_step(self, dataloader_iter):
            return next(dataloader_iter)

    source, pinned = FromDataset(range(4)), (CPU, True)
    assert targets(ShardedDataModule(source)) == [(CUDA, True), pinned]
    for data, model in (
        (Before(source), None),
        (ShardedDataModule(source), Transfers()),
        (ShardedDataModule(source), Iterates()),
    ):
        assert targets(data, model) == [pinned] * 2


def test_a_batch_with_no_label_is_noticed_before_it_leaves_the_cpu(cuda):
    labels = [{"labels": torch.tensor([1, 2])}, {"labels": torch.tensor([-100, -100])}]
    loader = ShardedDataModule(FromDataset(labels), batch_size=1, shuffle=False).loader("train", device=CUDA)
    assert [loader.stream.recent[step].has_no_label for step, _ in enumerate(loader)] == [False, True]


def test_evaluation_and_the_monitor(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    model, records = Evaluates(), write_records(tmp_path / "a.jsonl", 40)
    trainer = make_trainer(callbacks=[DataMonitor(4)], logger=CSVLogger(tmp_path, version=0), log_every_n_steps=1)
    trainer.fit(model, Jitters(records, records, batch_size=4))
    trainer.validate(model, Jitters(val=records, batch_size=4), verbose=False)
    assert [len(one["seen"]) for one in model.validations] == [40, 40]
    assert "data/share_of_ceiling" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_a_wait_that_the_gpus_queue_hides_is_not_idle_time(monkeypatch):
    clock, marks = device_module.IdleClock(CUDA), iter([0, 1, 10, 17, 20, 90])

    def mark():
        at = next(marks)
        return SimpleNamespace(at=at, query=lambda: True, elapsed_time=lambda later: 1000 * (later.at - at))

    monkeypatch.setattr(clock, "_mark", mark)
    for _ in range(3):
        clock.step_ends()
        clock.step_begins(8)
    assert clock.take() == 1 + 7 + 8


@pytest.mark.parametrize("stop", [0, 1, 5, 13])
def test_torchdata_nodes_resume_exactly(stop, tmp_path):
    path = write_records(tmp_path / "a.jsonl", 50)

    def pipeline():
        loader = Noisy(path, batch_size=4).loader("train")
        node = nodes.Mapper(nodes.IterableWrapper(loader), lambda batch: (batch["id"] + batch["noise"]).tolist())
        return nodes.Loader(nodes.Prefetcher(node, prefetch_factor=3))

    unbroken, stopped, resumed = pipeline(), pipeline(), pipeline()
    wanted, batches = [*unbroken, *unbroken], iter(stopped)
    got = [next(batches) for _ in range(stop)]
    resumed.load_state_dict(stopped.state_dict())
    while len(got) < len(wanted):
        got += resumed
    assert got == wanted and wanted[0] != wanted[13]
