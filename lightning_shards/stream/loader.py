"""The loader that users and Lightning iterate over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..base.errors import OptionError
from ..sources.mix import mixture_of
from ..spec.spec import Spec
from .counting import loss_scale_of
from .state import EpochPosition, dump_state
from .stream import BatchStream


@dataclass  # Not frozen: Lightning refuses those in what predict_step returns.
class BatchInfo:
    """What `batch_info` returns: which records a batch holds, and its weight in a mean over the split.

    Example:
        >>> np.save("x.npy", np.arange(4))
        >>> loader = ShardedDataModule(val="x.npy").loader("val", rank=1, world_size=2)
        >>> batch = next(iter(loader))
        >>> info = loader.batch_info(0)
        >>> info.ids, info.is_padding, info.weight, info.weight_for(100)
        ([2, 3], False, 4, 200)
    """

    ids: list[int] | None
    """Each record's position in its source, from 0, in file order. None with `sharding="files"`."""
    is_padding: bool
    """True if the batch only repeats a record, so that this rank takes as many steps as the others."""
    weight: int
    """The batch's weight in a mean over the split: the number of its records times the world size, or 0 for padding.

    `self.log` needs it only where the first axis of the batch does not count records, as with `Packing`.
    """

    def __post_init__(self) -> None:
        # These are no fields, so that `astuple` and `==` see the three above.
        self.parts: list[str] | None = None
        """In a `Mix`, the name of each record's part."""
        self._world_size = 1
        self._loss_scale: float | None = float(not self.is_padding)

    @property
    def loss_scale(self) -> float:
        """Multiply the batch's mean loss by it, and the gradient is that of one big batch.

        That batch has all ranks' targets, as `count_targets` counts them, of the whole accumulation. It is 0 for
        padding. It is 1 in evaluation, and where the batch has `num_items_in_batch`, which does the same.
        """
        if self._loss_scale is None:
            raise OptionError(
                "loss_scale needs the other ranks' targets, and this loader does not talk to them. That takes a "
                "torch.distributed group, and without a Trainer, loader(..., accumulate=...)."
            )
        return self._loss_scale

    def weight_for(self, count: Any) -> int:
        """Returns the weight for a value that is a mean over tokens, or over anything else but records.

        Use it in place of `weight`: `self.log(..., batch_size=info.weight_for(tokens))`.

        Args:
            count: How many things the value is a mean over, in this batch. An int, or a tensor with one element.
        """
        if count < 0 or count != int(count):
            raise OptionError(f"weight_for takes a count, such as of the batch's tokens, not {count!r}.")
        return 0 if self.is_padding else int(count) * self._world_size


class Loader:
    """One rank's batches, as `ShardedDataModule.loader` returns them. Each loop over it is one epoch.

    The next loop gives the next epoch, also after a `break`. A look at only the first batch changes nothing.
    `len` raises `TypeError` if the number of batches depends on the data, as it does with `keep` or `Packing`.

    Example:
        >>> np.save("x.npy", np.arange(6))
        >>> data = ShardedDataModule("x.npy", batch_size=2, shuffle=False)
        >>> loader, resumed = data.loader("train"), data.loader("train")
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def __init__(self, spec: Spec, epoch: int = 0) -> None:
        self.stream = BatchStream(spec, epoch)
        """For this package's own use."""
        self._is_spent = self._is_in_loop = False
        """Whether a loop has taken more than a look at the epoch, and whether it may still take more."""

    @property
    def batch_sampler(self) -> Any:
        """Lightning announces the epoch through this. With a `sampler`, `overfit_batches` would rebuild us."""
        return SimpleNamespace(sampler=self, batch_size=self.stream.spec.options.batch_size)

    @property
    def dataset(self) -> Any:
        """Only its length is of use: the records in a pass, if that is known. The Tuner and XLA ask for it."""
        records = self.stream.spec.data.records
        return SimpleNamespace() if records is None else range(records)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next loop. If a loaded state is in that epoch, the loop still continues from it."""
        stream = self.stream
        stream.expects_more, self._is_spent = True, False
        if epoch != stream.start.epoch:
            follows = epoch == stream.reached.epoch + 1 and stream.reached.done
            stream.move_to(stream.next_epoch(stream.reached) if follows else stream.start_of(epoch))

    def __len__(self) -> int:
        steps = self.stream.steps_left(self.stream.start if self._is_in_loop else self._next_start())
        return self.stream.spec.length() if steps is None else steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        stream = self.stream
        stream.move_to(self._next_start())
        self._is_spent, count = False, stream.steps_left(stream.start)
        try:
            for taken, batch in enumerate(stream.batches(count), 1):
                self._is_spent, self._is_in_loop = taken > 1, taken != count
                yield batch
        finally:
            self._is_in_loop = False
        stream.move_to(stream.next_epoch(stream.reached))
        stream.expects_more, self._is_spent = True, False

    def batch_info(self, batch_idx: int) -> BatchInfo:
        """Returns the `BatchInfo` of a recent batch of the current epoch.

        Args:
            batch_idx: The batch's number in the epoch. After a resume, the numbers do not start at 0, so count with
                `enumerate(loader, loader.state_dict()["done"])`.
        """
        recent, spec = self.stream.recent, self.stream.spec
        if batch_idx not in recent:
            known = f"{next(iter(recent))} to {next(reversed(recent))}" if recent else "none"
            raise OptionError(f"batch_info({batch_idx}): that batch is not among the recent ones ({known}).")
        ids, is_padding = recent[batch_idx].ids, recent[batch_idx].is_padding
        weight = 0 if is_padding else len(ids) * spec.world_size
        info = BatchInfo(ids.tolist() if spec.data.has_ids else None, is_padding, weight)
        info._world_size, info._loss_scale = spec.world_size, loss_scale_of(spec, recent[batch_idx])  # noqa: SLF001
        info.parts = mix.names_of(ids) if (mix := mixture_of(spec.opened)) else None
        return info

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was yielded, as plain values for a checkpoint.

        In a distributed job, save it on one rank and load it on all. A state that you take after a loop has ended
        belongs to the next epoch.
        """
        return dump_state(self.stream.spec, self.stream.reached)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a `state_dict()`, with the records that had not been yielded.

        The world size, the number of workers and the batch size may differ from before. Other data, or other shuffle
        options, are an error.
        """
        stream = self.stream
        stream.move_to(stream.keep_in_step(stream.load(state), stream.spec.options.accumulate or 1))
        self._is_spent = False

    def close(self) -> None:
        """Stops the workers now, and not when the loader is garbage collected. The next loop starts them again."""
        self.stream.close()

    def _next_start(self) -> EpochPosition:
        return self.stream.next_epoch(self.stream.reached) if self._is_spent else self.stream.start
