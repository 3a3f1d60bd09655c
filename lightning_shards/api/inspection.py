"""The DataModule's methods that users call, to see what a run gets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ..base.errors import OptionError
from ..contract import IndexedSource
from ..ranks.agreement import Agreement
from ..reports.data_stats import DataStats, stats_of
from ..reports.doubts import warn_on_rank_zero
from ..reports.locations import Location, locations_in
from ..reports.summary import Summary, summarize
from ..spec.estimates import with_estimates
from ..spec.planned.opening import open_on_rank_zero
from ..stream.loader import BatchInfo, Loader
from ..stream.target import Target
from ..trainer.by_hand import LoaderByHand
from .splits import left_out_by_splits_from
from .wiring import Wiring


class Inspection:
    """A base of the DataModule."""

    def loader(
        self,
        split: str,
        *,
        name: str | None = None,
        rank: int = 0,
        world_size: int | None = None,
        epoch: int = 0,
        device: torch.device | str | None = None,
        accumulate: int | None = None,
    ) -> Loader:
        """Returns the loader of one rank, to look at batches or to train with Fabric or plain torch.

        Each loop over the loader is one epoch. It has `set_epoch`, `batch_info`, `state_dict`, `load_state_dict` and
        `close`. Do not pass it to Fabric's `setup_dataloaders`. If you pass it to a Trainer, it gets its rank from
        that. In a job with no `seed`, rank 0's holds, and different seeds are an error.

        Args:
            split: "train", "val", "test" or "predict".
            name: The key of the set, if that split was given as a dict.
            rank: The data-parallel rank of this process. It is not detected.
            world_size: The number of data-parallel ranks. None means 1, but is an error for training in a job
                of several processes, where each would get every record.
            epoch: The epoch to start with. Each epoch has its own shuffled order.
            device: Where to give the batches, such as "cuda". They are copied there ahead of time. None means the CPU.
            accumulate: The batches in an optimizer step, whose losses your loop divides by this number. `loss_scale`,
                `num_items_in_batch` and a `Mix`'s schedule go by it. None means 1, but then ranks whose batches are
                planned do not talk, and `loss_scale` is known only where it counts records.

        Example:
            >>> np.save("x.npy", np.arange(8))
            >>> data = ShardedDataModule("x.npy", batch_size=2, shuffle=False)
            >>> list(data.loader("train", rank=0, world_size=2))
            [tensor([0, 1]), tensor([2, 3])]
            >>> list(data.loader("train", rank=1, world_size=2))
            [tensor([4, 5]), tensor([6, 7])]
        """
        is_ranked, world_size = world_size is not None, 1 if world_size is None else world_size
        spec = Wiring(self).spec_by_hand(split, name, rank, world_size)
        spec = replace(spec, options=replace(spec.options, accumulate=accumulate))
        if spec.dispatches and (ranks := Agreement(rank, world_size)).group():
            data: Any = spec.given
            spec = replace(spec, given=open_on_rank_zero(data, spec.options, spec.hooks.split, ranks))
            spec.fit_first()
            spec = with_estimates(spec, ranks)
        Wiring(self).check_keep_divides(spec)
        warn_on_rank_zero([spec])
        loader = LoaderByHand(spec, epoch, is_ranked=is_ranked, may_have_all=split != "train")
        loader.stream.target = Target.on(device)
        return loader

    def plan(self, split: str = "train", *, name: str | None = None, world_size: int = 1) -> Summary:
        """Says what a run would do with a split: its records, its steps, and how it is read. Print the result.

        It indexes the files, if that has not been done. A count that depends on the content of the records, as the
        steps do with `keep` or `Packing`, is None. `stats` estimates the steps in that case.

        Args:
            split: "train", "val", "test" or "predict".
            name: The key of the set, if that split was given as a dict.
            world_size: The number of data-parallel ranks to plan for. They need not exist.

        Example:
            >>> np.save("x.npy", np.arange(100))
            >>> plan = ShardedDataModule("x.npy", batch_size=8, drop_last=True).plan("train", world_size=4)
            >>> plan.records, plan.global_batch_size, plan.steps, plan.dropped
            (100, 32, 3, 4)
        """
        spec = Wiring(self).spec_by_hand(split, name, 0, world_size)
        Wiring(self).check_keep_divides(spec)
        return summarize(spec, left_out_by_splits_from(self, split))

    def stats(
        self, split: str = "train", *, records: int | None = 10_000, name: str | None = None, world_size: int = 1
    ) -> DataStats:
        r"""Measures the share of records that your hooks keep, their lengths, and the steps in a pass.

        Print the result for a table. It runs the hooks in this process, on records from all over the split, and on the
        same ones each time. It does not work with `sharding="files"`, or on a stream without a length.

        Args:
            split: "train", "val", "test" or "predict".
            records: About how many records to measure. Fewer are taken if they are large. None means all of them.
            name: The key of the set, if that split was given as a dict.
            world_size: The number of data-parallel ranks to count the steps for.

        Example:
            >>> _ = Path("tokens.jsonl").write_text("[1, 2]\n[1, 2, 3, 4, 5, 6]\n")
            >>> stats = ShardedDataModule("tokens.jsonl", batching=Packing(4, too_long="truncate")).stats("train")
            >>> stats.total_length, stats.too_long_share, stats.cut_share
            (8, 0.5, 0.25)
        """
        return stats_of(Wiring(self).spec_by_hand(split, name, 0, world_size), records)

    def locate(self, split: str, ids: Iterable[Any], *, name: str | None = None) -> list[Location]:
        r"""Finds where records are stored, for example those of a batch with a high loss.

        It does not work with `sharding="files"`, which has no ids. With `sharding="dispatch"`, call it on rank 0.

        Args:
            split: "train", "val", "test" or "predict".
            ids: The records' ids, such as `batch_info(batch_idx).ids`.
            name: The key of the set, if that split was given as a dict.

        Returns:
            A string for each id, which also has the attributes `file`, `line`, `row` and `part`. For tar, the
            string has the key.

        Example:
            >>> _ = Path("words.txt").write_text("a\nb\nc\n")
            >>> (location,) = ShardedDataModule("words.txt").locate("train", [2])
            >>> print(location)
            /.../words.txt, line 3
            >>> location.line
            3
        """
        spec = Wiring(self).spec_by_hand(split, name)
        run = Wiring(self).ties.run
        opened = (run and run.open_already(spec)) or spec.opened
        if not isinstance(opened, IndexedSource):
            raise OptionError('locate needs ids, which sharding="files" lacks. With "dispatch", call it on rank 0.')
        return locations_in(opened, ids)

    def batch_info(self, batch_idx: int, dataloader_idx: int | None = None) -> BatchInfo:
        """Tells a step which records its batch holds, and what weight it has in a mean and in the gradient.

        Metrics are exact without it. If too few records are left for all ranks, a rank gets a batch that only repeats a
        record, which is kept out of gradients, logs, torchmetrics and predictions. Check `info.is_padding` where you
        collect results yourself. This method works only while a Trainer runs. Without one, call the loader's.

        Args:
            batch_idx: The `batch_idx` that the step was given.
            dataloader_idx: The `dataloader_idx` that the step was given. Leave it out if there is only one loader.

        Example:
            >>> np.save("x.npy", np.arange(4))
            >>> class Model(L.LightningModule):
            ...     def validation_step(self, batch, batch_idx):
            ...         print(self.trainer.datamodule.batch_info(batch_idx))
            >>> trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
            >>> _ = trainer.validate(Model(), ShardedDataModule(val="x.npy", batch_size=2), verbose=False)
            BatchInfo(ids=[0, 1], is_padding=False, weight=2)
            BatchInfo(ids=[2, 3], is_padding=False, weight=2)
        """
        if (run := Wiring(self).ties.run) is None:
            raise OptionError("batch_info works while a Trainer runs. Without one, use loader(...).batch_info.")
        return run.batch_info(batch_idx, dataloader_idx)
