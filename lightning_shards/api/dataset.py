"""The iterable dataset, for a DataLoader of the user's own."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..base.errors import OptionError, ResumeError
from ..batching.planned import finished
from ..catalog.detect import check_data
from ..contract import Data
from ..plan import PassPosition
from ..ranks.agreement import processes
from ..reading.hooks import Hooks, Split
from ..reports.doubts import warn_on_rank_zero
from ..sources.split_data import SplitData
from ..spec.estimates import with_estimates
from ..spec.options import Options, default_seed
from ..spec.spec import Spec
from ..stream.resume import in_this_data
from ..stream.state import EpochPosition, dump_state, saved_position
from ..workers.worker import Worker
from .habits import with_source
from .loop_count import LoopCount


class ShardedDataset(IterableDataset[Any]):
    """An `IterableDataset` of one rank's batches, for a `DataLoader` or a torchdata pipeline of your own.

    It yields whole batches, so give the `DataLoader` `batch_size=None`. It divides the work among the workers by
    itself. Each loop over it is the next epoch, unless you call `set_epoch`. The data must have a known length.

    Args:
        source: A path, glob, folder or URL, a list of those, or a source such as `Csv(...)`.
        batch_size: The records in a batch, on each rank.
        rank: The data-parallel rank of this process. None means its rank in the job.
        world_size: The number of data-parallel ranks. None means the job's processes, or 1 without a job.
        shuffle: Whether to shuffle the records.
        seed: The seed for the shuffle and for random draws in the functions below. It must be the same on all ranks.
            None means 0 on several ranks, and else follows `seed_everything` or `torch.manual_seed`.
        shuffle_buffer: How many bytes of undecoded records each worker shuffles together, such as "64MB".
        drop_last: Whether to leave out the records that do not fill a last batch on every rank.
        sharding: How the data is divided among ranks and workers, as in `ShardedDataModule`.
        cache_dir: The folder for cached indexes. None means the user's cache folder.
        transform: A function that turns one record into a sample. Unlike the DataModule's hooks, these three functions
            get no `split`.
        collate: A function that turns a list of samples into a batch.
        transform_batch: A function that converts the columns of many records at once, before `transform`.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> np.save("x.npy", np.arange(8))
        >>> dataset = ShardedDataset("x.npy", batch_size=2, rank=1, world_size=2, shuffle=False)
        >>> dataset.set_epoch(0)
        >>> list(DataLoader(dataset, batch_size=None))
        [tensor([4, 5]), tensor([6, 7])]
    """

    def __init__(
        self,
        source: Data,
        *,
        batch_size: int,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        shuffle_buffer: int | str = "64MB",
        drop_last: bool = False,
        sharding: Literal["auto", "blocks", "stride"] = "auto",
        cache_dir: str | Path | None = None,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        transform_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        check_data(source := with_source(source, {}), "source")
        options = Options(batch_size, shuffle, seed, shuffle_buffer, drop_last, sharding, cache_dir=cache_dir)
        given = {"transform": transform, "collate": collate, "transform_batch": transform_batch}
        hooks: dict[str, Any] = {name: _WithoutSplit(hook) for name, hook in given.items() if hook}
        self.rank, self.world_size = rank, world_size
        # Several ranks may each have their own global seed, and cannot agree on one from within their workers.
        self._job, self._default_seeds = _job_here(), (0, default_seed(can_agree=True))
        self._spec = self._for_this_rank(
            Spec(SplitData(source, "train"), options, Hooks(Split("train"), **hooks), seed=seed or 0)
        )
        # In shared memory, because a persistent worker never sees a changed attribute.
        self._epochs = LoopCount()
        self._has_warned = torch.zeros((), dtype=torch.bool).share_memory_()
        self._restored: PassPosition | None = None
        self._reached: PassPosition | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, and so the shuffled order, of all later loops. Persistent workers see the change too."""
        self._epochs.choose(epoch)

    def __len__(self) -> int:
        return self._current_spec().length()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if (worker is None or worker.id == 0) and not self._has_warned:
            self._has_warned.fill_(True)
            warn_on_rank_zero([self._current_spec()])
        if self._current_spec().synced:
            raise OptionError(
                "Data without a length needs the ranks to agree on each step, which a dataset in a DataLoader cannot "
                "do. Give the length, or use ShardedDataModule(...).loader(...)."
            )
        restored, self._restored = self._restored, None
        rank, _ = _job_here() or self._job or (self._spec.rank, 1)
        epoch = self._epochs.begin(rank, restored.pass_number if restored else None)
        start = self._reached = restored or self._first_position(epoch)
        return self._batches(start)

    def state_dict(self) -> dict[str, Any]:
        """Returns this worker's position in the data. torchdata's `StatefulDataLoader` calls it in each worker.

        With a plain `DataLoader` that has workers, the dataset in the main process does not know their positions.
        """
        position = self._restored or self._reached or self._first_position(self._epochs.chosen() or 0)
        return dump_state(self._current_spec(), EpochPosition(position.pass_number, position.step, position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a `state_dict()`.

        The world size, the number of workers and the batch size must be the same as before. To change them on a resume,
        use `ShardedDataModule.loader`.
        """
        self._default_seeds = (state["seed"],) * 2
        self._spec, position = in_this_data(self._current_spec(), state, saved_position(state).position)
        if position.played or position.topology != (now := self._first_position(0).topology):
            raise ResumeError(
                f"The state is of {position.topology}, and this is {now}. A ShardedDataset resumes on the same "
                "topology only; ShardedDataModule.loader() resumes on any."
            )
        self._restored = position

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask."""
        return {**vars(self), "_job": _job_here() or self._job}

    def _current_spec(self) -> Spec:
        self._spec = with_estimates(self._for_this_rank(self._spec))
        return self._spec

    def _for_this_rank(self, spec: Spec) -> Spec:
        """The attributes may be assigned, and a Trainer starts its job only after the dataset is made."""
        rank, size = _job_here() or self._job or (0, 1)
        size = size if self.world_size is None else self.world_size
        rank = (rank if size > 1 else 0) if self.rank is None else self.rank
        seed = self._default_seeds[size == 1] if spec.options.seed is None else spec.seed
        is_same = (spec.rank, spec.world_size, spec.seed) == (rank, size, seed)
        return spec if is_same else replace(spec, rank=rank, world_size=size, seed=seed)

    def _first_position(self, epoch: int) -> PassPosition:
        worker = get_worker_info()
        topology = replace(self._current_spec().topology, workers=worker.num_workers if worker else 1)
        return PassPosition(epoch, topology, worker.id if worker else 0)

    def _batches(self, start: PassPosition) -> Iterator[Any]:
        spec, stride = self._current_spec(), start.topology.workers
        with closing(Worker(spec)) as worker:
            for made, step in enumerate(range(start.step, spec.data.schedule(start).steps, stride)):
                batch = finished(worker.output_at(start.at(step), spec.rank, start.pass_number))
                self._reached = start.at(step + stride)
                self._epochs.note(made + 1)
                yield batch.value
        self._epochs.note(None)


def _job_here() -> tuple[int, int] | None:
    """This process's rank, and the number of all."""
    if processes() > 1:
        return torch.distributed.get_rank(), processes()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


@dataclass(frozen=True)
class _WithoutSplit:
    function: Callable[[Any], Any]

    def __call__(self, value: Any, split: Split) -> Any:
        return self.function(value)
