"""A checkpoint taken at any moment of the training loop resumes exactly, or is refused with the reason."""

import itertools
import os
import sys

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_shards import ShardedDataModule
from lightning_shards.base.errors import ResumeError
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, write_records

STEPS, BATCH = 5, 4

# In the order in which Lightning calls them. All are the model's, and "after" means after the model's own code.
BATCH_HOOKS = [
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_train_batch_start",
    "optimizer_step",
    "training_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "after backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "after optimizer_step",
    "lr_scheduler_step",
    "after lr_scheduler_step",
    "on_train_batch_end",
    "on_validation_model_zero_grad",
    "on_validation_model_eval",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_batch_start",
    "validation_step",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_validation_model_train",
]
EPOCH_HOOKS = ["on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"]


class Boom(Exception):
    pass


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


def raising(model, hook, batch):
    """Makes a hook raise at its first call from this batch of the run on."""
    after, _, name = hook.rpartition(" ")
    original, original_transfer, fetched = getattr(model, name), model.on_before_batch_transfer, [0]

    def count(*args, **kwargs):
        fetched[0] += model.trainer.training
        return (fail if name == "on_before_batch_transfer" else original_transfer)(*args, **kwargs)

    def fail(*args, **kwargs):
        is_time = fetched[0] > batch
        if after or not is_time:
            result = original(*args, **kwargs)
        if is_time:
            raise Boom
        return result

    setattr(model, name, fail)
    model.on_before_batch_transfer = count
    return model


class Job:
    def __init__(self, folder, kind, accumulate, ranks=1, **options):
        self.folder, self.records = folder, STEPS * BATCH * ranks - (ranks > 1)
        train, val = write_records(folder / "train.jsonl", self.records), write_records(folder / "val.jsonl", 5)
        self.data = lambda: kind(train, val, batch_size=BATCH)
        self.options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "num_sanity_val_steps": 0} | options
        updates = 2 * -(-STEPS // accumulate)
        self.right = {"counts other than 1": {}, "global_step": updates, "scheduler steps": [updates, 2]}

    def resume(self, path):
        model = Counting(self.records)
        make_trainer(**self.options).fit(model, self.data(), ckpt_path=path, weights_only=True)
        return model.outcome()

    def fail_and_resume(self, hook, batch):
        saver = OnExceptionCheckpoint(self.folder, f"{hook} {batch}")
        trainer = make_trainer(callbacks=[saver], **self.options)
        with pytest.raises(Boom):
            trainer.fit(raising(Counting(self.records), hook, batch), self.data())
        return self.resume(self.folder / f"{hook} {batch}.ckpt")

    def sweep(self, batches):
        """The moments whose resume is not exact."""
        moments = [*itertools.product(BATCH_HOOKS, batches), *itertools.product(EPOCH_HOOKS, [-1])]
        moments += [("on_train_epoch_start", 0), ("on_train_epoch_end", STEPS)]
        outcomes = {moment: self.fail_and_resume(*moment) for moment in moments}
        return {moment: outcome for moment, outcome in outcomes.items() if outcome != self.right}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", [ShardedDataModule, pytest.param(Keeps, marks=pytest.mark.long)])
def test_an_exception_in_any_hook_on_the_first_a_middle_and_the_last_batch(tmp_path, kind, accumulate):
    assert Job(tmp_path, kind, accumulate).sweep([0, 2, STEPS - 1]) == {}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
def test_an_exception_in_any_hook_of_the_last_epoch(tmp_path, kind, accumulate):
    # While it accumulates, Lightning calls some hooks only on the first batch of an update.
    assert Job(tmp_path, kind, accumulate).sweep(range(STEPS, 2 * STEPS - (accumulate > 1))) == {}


@pytest.mark.long
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
def test_an_exception_in_any_hook_on_two_ranks(tmp_path, kind, accumulate):
    job = Job(tmp_path, kind, accumulate, ranks=2)
    assert on_ranks(2, lambda: job.sweep([0, 2, STEPS - 1])) == [{}, {}]


def distinct(checkpoint):
    """All that a resume depends on."""
    return repr({key: value for key, value in checkpoint.items() if key != "callbacks"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "accumulate", "interval"),
    [
        (ShardedDataModule, 2, 1.0),
        pytest.param(ShardedDataModule, 1, 2, marks=pytest.mark.long),
        pytest.param(Keeps, 1, 1.0, marks=pytest.mark.long),
        pytest.param(Keeps, 2, 3, marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_from_every_line_of_the_loops(tmp_path, kind, accumulate, interval):
    """As a signal handler would take it."""
    job, places = Job(tmp_path, kind, accumulate, val_check_interval=interval), {}
    trainer = make_trainer(**job.options)
    folders = [os.path.join(*parts, "") for parts in [("pytorch", "loops"), ("lightning_shards", "trainer")]]
    folders += [os.path.join("optim", "sgd.py")]

    def save(frame, event, argument):
        if not any(folder in frame.f_code.co_filename for folder in folders):
            return None
        if event == "line" and trainer.optimizers:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint()
            if (key := distinct(checkpoint)) not in places:
                places[key] = f"{frame.f_code.co_filename}:{frame.f_lineno}", tmp_path / f"{len(places)}.ckpt"
                torch.save(checkpoint, places[key][1])
        return save

    sys.settrace(save)
    try:
        trainer.fit(Counting(job.records), job.data())
    finally:
        sys.settrace(None)
    wrong, refused = {}, 0
    for place, path in places.values():
        try:
            outcome, is_over = job.resume(path), torch.load(path)["state_dict"]["counts"].all()
            # Lightning's counters are made up for when an epoch begins, so not if nothing is left to train.
            if outcome["counts other than 1"] or (outcome != job.right and not is_over):
                wrong[path.stem, place] = outcome
        except ResumeError as error:
            assert "in the middle of an update" in str(error)
            refused += 1
    assert wrong == {}
    assert len(places) > 100 and 0 < refused < len(places) / 5
