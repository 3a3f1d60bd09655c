"""The loader that users and Lightning iterate over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..errors import OptionError
from .spec import Spec
from .state import dump_state
from .stream import BatchStream


@dataclass  # Not frozen: Lightning refuses those in what predict_step returns.
class BatchInfo:
    ids: list[int] | None
    """Each record's position in its split, in file order. None under `sharding="files"`."""
    is_padding: bool
    """True if the batch only repeats another rank's record, so that this rank takes the step too."""
    weight: int
    """Pass it as `self.log(..., sync_dist=True, batch_size=info.weight)` for the exact mean over the split.

    It is the number of records times the world size, because Lightning averages the counts over the ranks
    and rounds down. Padding weighs 0.
    """
    _world_size = 1  # Not a field, so that `astuple` and `==` see the three above.

    def weight_for(self, count: Any) -> int:
        """Like `weight`, for a value that is a mean over `count` things other than records, such as tokens.

        A mean over no tokens is NaN, which stays NaN under a weight of 0, so log 0 in its place.

        Example:
            tokens = (batch["labels"][:, 1:] != -100).sum()
            self.log("val_loss", loss if tokens else 0.0, sync_dist=True, batch_size=info.weight_for(tokens))
        """
        if count < 0 or count != int(count):
            raise OptionError(f"weight_for takes a count, such as of the batch's tokens, not {count!r}.")
        return 0 if self.is_padding else int(count) * self._world_size


class Loader:
    """Iterate over it for an epoch. An epoch that ran to its end is followed by the next."""

    def __init__(self, spec: Spec, epoch: int = 0) -> None:
        self.stream = BatchStream(spec, epoch)
        """For this package's own use."""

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
        """Chooses the next epoch. For the epoch that a loaded state is in, the place in it is kept."""
        stream = self.stream
        stream.expects_more = True
        if epoch != stream.start.epoch:
            follows = epoch == stream.reached.epoch + 1 and stream.reached.done
            stream.move_to(stream.next_epoch(stream.reached) if follows else stream.start_of(epoch))

    def __len__(self) -> int:
        steps = self.stream.steps_left(self.stream.start)
        return self.stream.spec.length() if steps is None else steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        stream = self.stream
        stream.move_to(stream.start)
        yield from stream.batches(stream.steps_left(stream.start))
        stream.move_to(stream.next_epoch(stream.reached))
        stream.expects_more = True

    def batch_info(self, batch_idx: int) -> BatchInfo:
        """About a recent batch of the current epoch. After a resume, the count goes on from where it was."""
        recent, spec = self.stream.recent, self.stream.spec
        if batch_idx not in recent:
            known = f"{next(iter(recent))} to {next(reversed(recent))}" if recent else "none"
            raise OptionError(f"batch_info({batch_idx}): that batch is not among the recent ones ({known}).")
        ids, is_padding, _ = recent[batch_idx]
        weight = 0 if is_padding else len(ids) * spec.world_size
        info = BatchInfo(ids.tolist() if spec.data.has_ids else None, is_padding, weight)
        info._world_size = spec.world_size  # noqa: SLF001 - this module's own
        return info

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded. Any one rank's state serves all ranks."""
        return dump_state(self.stream.spec, self.stream.reached)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, which may be of another world size, worker count or batch size."""
        self.stream.move_to(self.stream.load(state))

    def close(self) -> None:
        """Stops the workers. They also stop when the loader is dropped, and start again when it is used."""
        self.stream.close()
