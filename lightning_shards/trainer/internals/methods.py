"""The methods of Lightning's own objects that are wrapped."""

from lightning.pytorch import Trainer

from .wrappers import Method


def all_loops(trainer: Trainer) -> Method:
    return Method(trainer, "_run_stage")


def teardown(trainer: Trainer) -> Method:
    """It runs at the end of every run, however that ends."""
    return Method(trainer, "_teardown")


def training_step(trainer: Trainer) -> Method:
    """From fetching the batch to `on_train_batch_end`."""
    return Method(trainer.fit_loop.epoch_loop, "advance")


def end_of_step(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "on_advance_end")


def validation_step(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop.val_loop, "_evaluation_step")


def evaluation_steps(trainer: Trainer) -> list[Method]:
    """Each takes the batch, its index and that of its loader, and includes the hooks around the step."""
    evaluations = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    return [*(Method(loop, "_evaluation_step") for loop in evaluations), Method(trainer.predict_loop, "_predict_step")]


def training_epoch(trainer: Trainer) -> Method:
    """All its batches, after `on_train_epoch_start`."""
    return Method(trainer.fit_loop, "advance")


def optimization(trainer: Trainer) -> Method:
    """From the forward pass to the optimizer's step."""
    return Method(trainer.fit_loop.epoch_loop.automatic_optimization, "run")


def validation_choice(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "_should_check_val_fx")


def end_of_batches(trainer: Trainer) -> Method:
    """All ranks come here after a loader's last batch, and before anything asks for the epoch's metrics."""
    return Method(trainer._logger_connector, "epoch_end_reached")


def optimizer_restore(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "restore_optimizers_and_schedulers")


def after_backward(trainer: Trainer) -> Method:
    """The last hooks, and the clipping, before the optimizer changes the weights."""
    return Method(trainer.precision_plugin, "_after_closure")


def zero_grad_choice(trainer: Trainer) -> Method:
    """It returns what clears the gradients before this batch's backward pass, or None."""
    return Method(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_zero_grad_fn")


def scheduler_steps(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "update_lr_schedulers")


def datamodule_restore(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "restore_datamodule")


def checkpoint_dump(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "dump_checkpoint")


def signal_setup(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "register_signal_handlers")


def sigterm_handler(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "_sigterm_notifier_fn")


def requeue_handler(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "_slurm_sigusr_handler_fn")


def sigterm_broadcast(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def steps_outside_fit(trainer: Trainer) -> list[Method]:
    evaluations = [Method(loop, "_evaluation_step") for loop in (trainer.validate_loop, trainer.test_loop)]
    return [*evaluations, Method(trainer.predict_loop, "_predict_step")]


def timed_validation_choice(trainer: Trainer) -> Method | None:
    """None unless `val_check_interval` is a time."""
    is_timed = vars(trainer).get("_val_check_time_interval") is not None
    return Method(trainer.fit_loop.epoch_loop, "_should_check_val_fx") if is_timed else None
