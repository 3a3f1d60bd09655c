"""The callback that writes every rank's predictions to one file."""

import heapq
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..api.datamodule import ShardedDataModule
from ..api.wiring import Wiring
from ..base.errors import OptionError, ShardsError
from ..batching.packing import Packing
from ..ranks.group import RankError, RankGroup
from ..stream.loader import Loader
from ..trainer.internals.fetching import loaders_in_use
from ..trainer.run import Run
from .predictions_formats import FORMATS, Format
from .predictions_rows import RECORD_ID, SET, columns_of
from .predictions_spill import Row, Spill, chunks_of, rows_of


class PredictionWriter(Callback):
    """A callback that writes the predictions of all ranks to one file, with a row for each record, in input order.

    `predict_step` must return a tensor, array or list with one entry for each record, or a dict of those, whose keys
    become the columns. The data must come from a `ShardedDataModule`, and not with `sharding="files"`. Pass
    `return_predictions=False` to `trainer.predict`, or Lightning also keeps every result in memory.

    Args:
        path: A local .csv, .jsonl or .parquet file, which rank 0 writes. It appears, or replaces an older file, only
            when it is complete. In a CSV, text that a spreadsheet would run as a formula gets a ' before it.
        record_id: Whether the file has the column `record_id`, each record's position in the input.

    Example:
        >>> np.save("x.npy", np.array([3, 4]))
        >>> class Model(L.LightningModule):
        ...     def predict_step(self, batch):
        ...         return {"square": batch**2}
        >>> writer = PredictionWriter("out.jsonl")
        >>> trainer = L.Trainer(accelerator="cpu", callbacks=[writer], logger=False, enable_progress_bar=False)
        >>> trainer.predict(Model(), ShardedDataModule(predict="x.npy"), return_predictions=False)
        >>> print(Path("out.jsonl").read_text(), end="")
        {"record_id":0,"square":9}
        {"record_id":1,"square":16}
    """

    # So `batching` may sort the records, if nothing else sees the results.
    restores_input_order = True

    def __init__(self, path: str | Path, *, record_id: bool = True) -> None:
        self.path, self.record_id = Path(path), record_id
        if "://" in str(path):
            raise OptionError("PredictionWriter takes a local path, not a URL. Upload the file once it is written.")
        if self.path.suffix.lower() not in FORMATS:
            raise OptionError(
                f"PredictionWriter cannot tell a format from {str(path)!r}. End it in .csv, .jsonl or .parquet."
            )
        self._job: _Job | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict" and _data_of(trainer).sharding == "files":
            raise OptionError(
                'PredictionWriter orders rows by record id, and sharding="files" has no ids. Use sharding="auto".'
            )

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, loaders = Wiring(_data_of(trainer)).ties.run, loaders_in_use(trainer)["predict"]
        if run is None or not all(isinstance(loader, Loader) for loader in loaders):
            raise OptionError("PredictionWriter needs the loaders that ShardedDataModule.predict_dataloader returns.")
        if any(loader.stream.spec.collator.policy.splits for loader in loaders):
            raise OptionError(
                'PredictionWriter writes one row for each record, and too_long="split" cuts records across batches. '
                'Give predict a policy of its own: batching={"train": Packing(...), "predict": TokenBudget(...)}.'
            )
        path = self.path.expanduser().absolute()
        file_format = FORMATS[path.suffix.lower()](self.record_id)
        if problem := trainer.strategy.broadcast(_why_not_writable(path) if trainer.is_global_zero else None):
            raise OptionError(f"PredictionWriter cannot write {path}: {problem}. Choose another path.")
        # Tensor-parallel partners predict the same records. Only the first process's group keeps them.
        is_first = run.ranks.group().exchange(trainer.is_global_zero)
        if any(is_first):
            self._job = _Job(path, file_format, run, loaders, is_first.index(True), self.record_id)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._job is not None:
            self._job.add(outputs, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            if self._job is not None:
                self._job.finish()
        except RankError as error:
            raise RankError(
                f"Another rank failed or stopped answering while {self.path} was written. Its own output has the cause."
            ) from error
        finally:
            self._close()
        trainer.strategy.barrier("PredictionWriter")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_job": None}

    def _close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.spill.close()


class _Job:
    """One `predict`. Rows reach the writing rank over the network, so that nodes need no shared folder."""

    def __init__(
        self, path: Path, file_format: Format, run: Run, loaders: list[Loader], writer: int, has_ids: bool
    ) -> None:
        self._path, self._format, self._loaders = path, file_format, loaders
        self._group, self._writer, self._has_ids = run.ranks.group(), writer, has_ids
        self.spill = Spill(path.parent)

    def add(self, outputs: Any, batch_idx: int, dataloader_idx: int) -> None:
        loader = self._loaders[dataloader_idx]
        info, name = loader.batch_info(batch_idx), loader.stream.spec.hooks.split.name
        if info.is_padding or not info.ids:
            return
        ours: dict[str, Any] = {} if name is None else {SET: [name] * len(info.ids)}
        if self._has_ids:
            ours[RECORD_ID] = info.ids
        columns = columns_of(outputs, ours, len(info.ids), isinstance(loader.stream.spec.options.batching, Packing))
        for record_id, data in zip(info.ids, self._format.encode(columns, info.ids), strict=True):
            self.spill.add((dataloader_idx, record_id, data))

    def finish(self) -> None:
        group, mine = self._group, self.spill.sorted()
        schemas = group.exchange(self._format.schema)
        if group.rank == self._writer:
            ranks = [mine if rank == group.rank else _received(group, rank) for rank in range(group.size)]
            self._write((data for _, _, data in heapq.merge(*ranks)), schemas)
        else:
            for chunk in chunks_of(mine):
                group.send(chunk, self._writer)
            group.send(_END, self._writer)
        group.exchange(None)

    def _write(self, rows: Iterator[bytes], schemas: list[Any]) -> None:
        partial = self._path.with_name(f".predictions-{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                self._format.write(rows, schemas, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError as error:
            raise ShardsError(f"{self._path} was not written: {error}. Make room, or choose another path.") from error
        finally:
            partial.unlink(missing_ok=True)


# No chunk is this short.
_END = b"\0"


def _received(group: RankGroup, rank: int) -> Iterator[Row]:
    while (chunk := group.receive(rank)) != _END:
        yield from rows_of(chunk)


def _data_of(trainer: Trainer) -> ShardedDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, ShardedDataModule):
        raise OptionError("PredictionWriter takes its ids from a ShardedDataModule: trainer.predict(datamodule=...).")
    return data


def _why_not_writable(path: Path) -> str | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        return "it is a folder" if path.is_dir() else None
    except OSError as error:
        return str(error)
