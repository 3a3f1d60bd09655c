"""The iterable dataset, for a DataLoader of the user's own."""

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
from ..reading.hooks import Hooks, Split
from ..reports.doubts import warn_on_rank_zero
from ..spec.estimates import with_estimates
from ..spec.options import Options
from ..spec.spec import Spec
from ..stream.resume import in_this_data
from ..stream.state import EpochPosition, dump_state, saved_position
from ..workers.worker import Worker


class ShardedDataset(IterableDataset[Any]):
    """An `IterableDataset` of one rank's batches, for a `DataLoader` or a torchdata pipeline of your own.

    It yields whole batches, so give the `DataLoader` `batch_size=None`. It divides the work among the workers by
    itself. Call `set_epoch` before each epoch, or every epoch has the same order. The data must have a known length.

    Args:
        source: A path, glob, folder or URL, a list of those, or a source such as `Csv(...)`.
        batch_size: The records in a batch, on each rank.
        rank: The data-parallel rank of this process. It is not detected.
        world_size: The number of data-parallel ranks. If you leave it at 1, every process gets every record.
        shuffle: Whether to shuffle the records.
        seed: The seed for the shuffle and for random draws in the functions below. It must be the same on all ranks.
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
        rank: int = 0,
        world_size: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        shuffle_buffer: int | str = "64MB",
        drop_last: bool = False,
        sharding: Literal["auto", "blocks", "stride"] = "auto",
        cache_dir: str | Path | None = None,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        transform_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        check_data(source, "source")
        options = Options(batch_size, shuffle, seed, shuffle_buffer, drop_last, sharding, cache_dir=cache_dir)
        given = {"transform": transform, "collate": collate, "transform_batch": transform_batch}
        hooks: dict[str, Any] = {name: _WithoutSplit(hook) for name, hook in given.items() if hook}
        self.__spec = Spec(source, options, Hooks(Split("train"), **hooks), rank, world_size, seed)
        self.rank, self.world_size = int(rank), int(world_size)
        # In shared memory, because a persistent worker never sees a changed attribute.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._has_warned = torch.zeros((), dtype=torch.bool).share_memory_()
        self._restored: PassPosition | None = None
        self._reached: PassPosition | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, and so the shuffled order, of the next loop. Persistent workers see the change too."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self.__current_spec().length()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if (worker is None or worker.id == 0) and not self._has_warned:
            self._has_warned.fill_(True)
            warn_on_rank_zero([self.__current_spec()])
        if self.__current_spec().synced:
            raise OptionError(
                "Data without a length needs the ranks to agree on each step, which a dataset in a DataLoader cannot "
                "do. Give the length, or use ShardedDataModule(...).loader(...)."
            )
        restored, self._restored = self._restored, None
        start = self._reached = restored or self._first_position()
        return self._batches(start)

    def state_dict(self) -> dict[str, Any]:
        """Returns this worker's position in the data. torchdata's `StatefulDataLoader` calls it in each worker.

        With a plain `DataLoader` that has workers, the dataset in the main process does not know their positions.
        """
        position = self._restored or self._reached or self._first_position()
        return dump_state(self.__current_spec(), EpochPosition(position.pass_number, position.step, position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a `state_dict()`.

        The world size, the number of workers and the batch size must be the same as before. To change them on a resume,
        use `ShardedDataModule.loader`.
        """
        self.__spec, position = in_this_data(self.__current_spec(), state, saved_position(state).position)
        if position.played or position.topology != (now := self._first_position().topology):
            raise ResumeError(
                f"The state is of {position.topology}, and this is {now}. A ShardedDataset resumes on the same "
                "topology only; ShardedDataModule.loader() resumes on any."
            )
        self._restored = position

    def __current_spec(self) -> Spec:
        """`rank` and `world_size` are attributes that may be assigned."""
        if (self.__spec.rank, self.__spec.world_size) != (self.rank, self.world_size):
            self.__spec = replace(self.__spec, rank=self.rank, world_size=self.world_size)
        self.__spec = with_estimates(self.__spec)
        return self.__spec

    def _first_position(self) -> PassPosition:
        worker = get_worker_info()
        topology = replace(self.__current_spec().topology, workers=worker.num_workers if worker else 1)
        return PassPosition(int(self._epoch), topology, worker.id if worker else 0)

    def _batches(self, start: PassPosition) -> Iterator[Any]:
        spec, stride = self.__current_spec(), start.topology.workers
        with closing(Worker(spec)) as worker:
            for step in range(start.step, spec.data.schedule(start).steps, stride):
                batch = finished(worker.output_at(start.at(step), spec.rank))
                self._reached = start.at(step + stride)
                yield batch.value


@dataclass(frozen=True)
class _WithoutSplit:
    function: Callable[[Any], Any]

    def __call__(self, value: Any, split: Split) -> Any:
        return self.function(value)
