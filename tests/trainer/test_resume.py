import os
import shutil
import signal
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shards import ShardedDataModule, ShardsError
from tests.ranks import Evaluates, Failed, Noisy, ids_of, make_trainer, on_ranks, without_warnings, write_records

RECORDS, STEPS = 61, 8  # on 2 ranks, in batches of 4


class Stop(Exception):
    pass


class SaveAndStop(L.Callback):
    """Saves at one point of one epoch, as ModelCheckpoint would there, and ends the run."""

    def __init__(self, path, kind, epoch=1, batch_idx=4):
        self.path, self.kind, self.epoch, self.batch_idx = path, kind, epoch, batch_idx

    def reach(self, trainer, kind, there=True):
        if kind == self.kind and there and trainer.current_epoch == self.epoch and not trainer.sanity_checking:
            if kind == "sigterm":
                return os.kill(os.getpid(), signal.SIGTERM)
            raise Stop

    def on_train_epoch_start(self, trainer, module):
        self.reach(trainer, "epoch start")

    def on_before_backward(self, trainer, module, loss):
        self.reach(trainer, "exception", trainer.fit_loop.batch_idx == self.batch_idx + 1)
        self.reach(trainer, "exception on the last batch", trainer.is_last_batch)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.reach(trainer, "step", batch_idx == self.batch_idx)
        self.reach(trainer, "step before validation", batch_idx == 3)
        self.reach(trainer, "sigterm", batch_idx == self.batch_idx)
        self.reach(trainer, "last batch", trainer.is_last_batch)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.reach(trainer, "inside validation", batch_idx == 1)

    def on_validation_end(self, trainer, module):
        self.reach(trainer, "mid-epoch validation")
        self.reach(trainer, "last validation", trainer.is_last_batch)

    def on_train_epoch_end(self, trainer, module):
        self.reach(trainer, "epoch end")

    def on_exception(self, trainer, module, exception):
        trainer.save_checkpoint(self.path)


def run(data, ckpt_path=None, estimates=False, stop=None, **options):
    model = Evaluates(estimates)
    trainer = make_trainer(**{"max_epochs": 3, "callbacks": [stop] if stop else []} | options)
    try:
        trainer.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
    except (Stop, SystemExit):
        pass
    else:
        if stop:
            assert stop.kind == "max_steps"
            trainer.save_checkpoint(stop.path)
    return {"steps": model.steps, "validations": model.validations, "weight": model.weight.tolist()}


@pytest.fixture
def data(tmp_path):
    train, val = write_records(tmp_path / "train.jsonl", RECORDS), write_records(tmp_path / "val.jsonl", 19)
    return Noisy(train, val, batch_size=4)


def assert_continues(whole, before, after):
    """The two runs together are the unbroken one, but for steps whose gradients the checkpoint lacks."""
    kept = len(whole["steps"]) - len(after["steps"])
    assert after["steps"] == whole["steps"][kept:]
    assert before["steps"][:kept] == whole["steps"][:kept]
    assert after["weight"] == whole["weight"]
    return len(before["steps"]) - kept


KINDS = [
    "step",
    "step before validation",
    "last batch",
    "last validation",
    "epoch end",
    "epoch start",
    "mid-epoch validation",
    "inside validation",
    "exception",
    "exception on the last batch",
    "sigterm",
    "max_steps",
]


@pytest.mark.parametrize("every_pair", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_one(data, tmp_path, kind, every_pair):
    def rank():
        for accumulate in 1, 2:
            options = {"accumulate_grad_batches": accumulate, "val_check_interval": 4}
            whole = run(data, **options)
            for estimates in False, True:
                stop = SaveAndStop(tmp_path / "stop.ckpt", kind)
                max_steps = 14 // accumulate if kind == "max_steps" else -1
                before = run(data, None, estimates, stop, max_steps=max_steps, **options)
                assert 0 < len(before["steps"]) <= 2 * STEPS
                for max_steps in (-1, 1000) if every_pair else [-1 if estimates == (accumulate == 1) else 1000]:
                    after = run(data, stop.path, estimates, max_steps=max_steps, **options)
                    repeated = assert_continues(whole, before, after)
                    assert repeated <= accumulate - 1 + kind.startswith("exception")
                    assert before["validations"] + after["validations"] == whole["validations"]
        return whole["steps"]

    ranks = on_ranks(2, without_warnings(rank))
    assert all(ids_of(ranks, epoch) == list(range(RECORDS)) for epoch in range(3))


@pytest.mark.parametrize("first", ["last batch", "exception", "epoch end", "max_steps"])
def test_a_checkpoint_of_a_resumed_run_resumes_too(data, tmp_path, first):
    def rank():
        data.val = None
        one, two = SaveAndStop(tmp_path / "1.ckpt", first, 0), SaveAndStop(tmp_path / "2.ckpt", "step", 1)
        run(data, stop=one, max_steps=5 if first == "max_steps" else -1)
        run(data, one.path, stop=two)
        whole, after = run(data), run(data, two.path)
        assert after["steps"] == whole["steps"][STEPS + 5 :] and after["weight"] == whole["weight"]

    on_ranks(2, rank)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"sharding": "stride"}], ids=str)
def test_one_epoch_over_three_topologies(tmp_path, options):
    train, val = write_records(tmp_path / "train.jsonl", 993), write_records(tmp_path / "val.jsonl", 19)
    phases, ckpt_path = [], None
    for number, (world_size, workers, batch_size, stop_at) in enumerate(
        [(2, 2, 8, 20), (3, 1, 8, 25), (1, 0, 5, None)]
    ):
        data = Noisy(train, val, batch_size=batch_size, num_workers=workers, shuffle_buffer="8KB", **options)
        stop = stop_at and SaveAndStop(tmp_path / f"{number}.ckpt", "step", 0, stop_at)
        job = partial(run, data, ckpt_path, True, stop, max_epochs=2)
        phase = on_ranks(world_size, without_warnings(job, but=".* is shuffled poorly"))
        assert len({len(rank["steps"]) for rank in phase}) == 1 and phase[0]["steps"][0]["epoch"] == 0
        phases, ckpt_path = phases + phase, stop and stop.path
    steps = [rank["steps"] for rank in phases]
    assert ids_of(steps, 0) == ids_of(steps, 1) == list(range(993))
    assert [(v["epoch"], len(v["seen"])) for v in phases[-1]["validations"]] == [(0, 19), (1, 19)]


@pytest.mark.parametrize("kind", ["last batch", "epoch end"])
def test_a_finished_epoch_stays_finished_on_another_topology(data, tmp_path, kind):
    stop = SaveAndStop(tmp_path / "stop.ckpt", kind, 0)
    on_ranks(2, lambda: run(data, stop=stop))
    steps = [rank["steps"] for rank in on_ranks(3, lambda: run(data, stop.path, max_epochs=2))]
    assert ids_of(steps, 0) == [] and ids_of(steps, 1) == list(range(RECORDS))


class Kill(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 13:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_ends_with_the_same_weights(data, tmp_path):
    data.num_workers = 2

    def job(ckpt_path=None, *callbacks):
        saver = ModelCheckpoint(tmp_path, "last", every_n_train_steps=3, enable_version_counter=False)
        return run(data, ckpt_path, callbacks=[saver, *callbacks])

    assert all(isinstance(outcome, Failed) for outcome in on_ranks(2, lambda: job(None, Kill()), may_fail=True))
    after, whole = on_ranks(2, lambda: job(tmp_path / "last.ckpt")), on_ranks(2, lambda: run(data))
    assert len(after[0]["steps"]) == 3 * STEPS - 12 and after[0]["weight"] == whole[0]["weight"]


@pytest.mark.parametrize("kind", ["step", "epoch end"])
def test_steps_per_epoch_carries_the_stream_across_epochs_and_resumes(data, tmp_path, kind):
    data.steps_per_epoch, data.num_workers = 5, 2
    stop = SaveAndStop(tmp_path / "stop.ckpt", kind, 0, batch_idx=2)
    whole, before, after = zip(
        *on_ranks(2, lambda: [run(data, max_epochs=4), run(data, stop=stop), run(data, stop.path, max_epochs=4)]),
        strict=True,
    )
    assert [step["batch_idx"] for step in whole[0]["steps"]] == list(range(5)) * 4
    for first in 0, STEPS:
        ids = [i for rank in whole for step in rank["steps"][first : first + STEPS] for i in step["ids"]]
        assert sorted(ids) == list(range(RECORDS))
    assert assert_continues(whole[0], before[0], after[0]) == 0
    (moved,) = on_ranks(1, lambda: run(data, stop.path, max_epochs=4))
    ids = [i for rank in [*before, moved] for step in rank["steps"] for i in step["ids"]]
    assert sorted(ids[:RECORDS]) == list(range(RECORDS)) and len(moved["steps"]) == 20 - len(before[0]["steps"])


class Renamed(Noisy):
    pass


@pytest.fixture
def stopped(data, tmp_path):
    stop = SaveAndStop(tmp_path / "stop.ckpt", "step", 0)
    data.seed = 5
    ((whole, _),) = on_ranks(1, lambda: (run(data), run(data, stop=stop)))
    return stop.path, whole


@pytest.mark.parametrize("estimates", [False, True])
def test_a_renamed_class_and_a_copy_of_the_data_resume_with_the_saved_seed(data, tmp_path, stopped, estimates):
    copy = Renamed(shutil.copy(data.train, tmp_path / "copy.jsonl"), data.val, batch_size=4)
    (after,) = on_ranks(1, without_warnings(lambda: run(copy, stopped[0], estimates)))
    assert after["steps"] == stopped[1]["steps"][5:]


def test_a_renamed_class_finishes_a_last_epoch_that_max_steps_cut_short(data, tmp_path):
    stop = SaveAndStop(tmp_path / "stop.ckpt", "max_steps")
    before = run(data, stop=stop, max_steps=5)
    after = run(Renamed(data.train, data.val, batch_size=4), stop.path, max_epochs=1)
    assert ids_of([before["steps"], after["steps"]]) == list(range(RECORDS))


def test_changed_data_is_refused_unless_the_position_is_ignored(data, stopped):
    write_records(data.train, RECORDS + 1)

    def rank():
        with pytest.raises(ShardsError, match=r"records was 61 and is 62.*restore_position=False"):
            run(data, stopped[0])
        data.restore_position = False
        return run(data, stopped[0])["steps"]

    assert ids_of(on_ranks(1, without_warnings(rank, but="restore_position=False goes"))) == list(range(RECORDS + 1))


def test_a_checkpoint_without_our_state_warns_and_starts_a_whole_pass(data, stopped):
    saved = torch.load(stopped[0], weights_only=True)
    del saved["Noisy"], saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(saved, stopped[0])

    def rank():
        with pytest.warns(UserWarning, match="holds no place in the data"):
            return run(data, stopped[0])["steps"]

    assert ids_of(on_ranks(1, rank)) == list(range(RECORDS))


def test_validating_from_a_checkpoint_leaves_the_next_fit_alone(data, stopped):
    def rank():
        other = ShardedDataModule(data.val, data.val)
        make_trainer().validate(Evaluates(), data, ckpt_path=stopped[0], verbose=False)
        make_trainer().validate(Evaluates(), other, ckpt_path=stopped[0], verbose=False)
        return run(data)

    assert on_ranks(1, rank) == [stopped[1]]
