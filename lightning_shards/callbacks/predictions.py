"""The callback that writes every rank's predictions to one file."""

import heapq
import math
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from ..api.datamodule import ShardedDataModule
from ..api.splits import split_with_file
from ..api.wiring import Wiring
from ..base.errors import OptionError, ShardsError
from ..batching.packing import Packing
from ..ranks.group import RankError, RankGroup
from ..stream.loader import Loader
from ..trainer.internals.fetching import loaders_in_use, narrow_predictions
from ..trainer.run import Run
from .predictions_formats import FORMATS, Format
from .predictions_kept import Kept, KeptBatch
from .predictions_rest import Flags, check_can_resume, header_of, no_flags, rest_of
from .predictions_rows import RECORD_ID, SET, columns_of
from .predictions_spill import Row, Spill, chunks_of, rows_of


class PredictionWriter(Callback):
    """A callback that writes the predictions of all ranks to one file, with a row for each record, in input order.

    `predict_step` must return a tensor, array or list with one entry for each record, or a dict of those, whose keys
    become the columns. Entries are numbers, text, None, tensors, arrays, lists and dicts, and for Parquet also bytes.
    Dates, times and durations are written as ISO text, and decimals and UUIDs as text. The data must come from a
    `ShardedDataModule`, and not with `sharding="files"`. Pass `return_predictions=False` to `trainer.predict`, or
    Lightning also keeps every result in memory.

    Args:
        path: A local .csv, .jsonl or .parquet file, which rank 0 writes. It appears, or replaces an older file, only
            when it is complete. In a CSV, text that a spreadsheet would run as a formula gets a ' before it. Without
            `resume`, a kill while it is written leaves a `.predictions-*.partial` file beside it. A file of any split's
            data is refused.
        record_id: Whether the file has the column `record_id`, each record's position in the input.
        resume: Keeps each batch's rows in a hidden folder beside the file. A run that follows a failure or a kill then
            predicts only the rest, on any number of ranks, and a finished job predicts nothing. Other data or other
            weights are an error. Of a `FromDataset` that is no list, tuple or array, only a few items are compared.
            `trainer.predict` returns None.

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

    def __init__(self, path: str | Path, *, record_id: bool = True, resume: bool = False) -> None:
        self.path, self.record_id, self.resume = Path(path), record_id, resume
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
        if stage == "predict" and self.resume:
            check_can_resume(trainer, _data_of(trainer).sharding)
            # The list would lack what earlier runs have predicted.
            trainer.predict_loop.return_predictions = False
            narrow_predictions(trainer, Wiring(_data_of(trainer)).guard().wrappers, partial(self._narrow, trainer))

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
        data, cache_dir = _data_of(trainer), loaders[0].stream.spec.options.cache_path
        problem = _why_not_writable(path, data, cache_dir) if trainer.is_global_zero else None
        if problem := trainer.strategy.broadcast(problem):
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

    def _narrow(self, trainer: Trainer) -> list[float]:
        """A collective. Leaves each loader the records that no earlier run has finished, and counts its batches."""
        loaders, wiring = loaders_in_use(trainer)["predict"], Wiring(_data_of(trainer))
        specs = [loader.stream.spec for loader in loaders]
        done = list(map(no_flags, specs))
        header = trainer.strategy.broadcast(header_of(specs, trainer.lightning_module, self.record_id))
        found: Any = self._job and self._job.resume(header, done)
        seed, bits = trainer.strategy.broadcast(found)
        counts: list[float] = []
        for loader, spec, flags, its in zip(loaders, specs, done, bits, strict=True):
            rest = rest_of(spec.opened, np.unpackbits(its, count=len(flags)).view(bool)) if its.any() else spec.opened
            if rest is not None:
                loader.close()
                wiring.guard().wrappers.set(loader.stream, "spec", replace(spec, given=rest, seed=seed, unbroken=spec))
            counts.append(0 if rest is None else loader.stream.spec.steps or math.inf)
        return counts

    def _close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.close()


class _Job:
    """One `predict`. Rows reach the writing rank over the network, so that nodes need no shared folder."""

    def __init__(
        self, path: Path, file_format: Format, run: Run, loaders: list[Loader], writer: int, has_ids: bool
    ) -> None:
        self._path, self._format, self._loaders = path, file_format, loaders
        self._group, self._writer, self._has_ids = run.ranks.group(), writer, has_ids
        self._spill = Spill(path.parent)
        self._kept: Kept | None = None
        self._is_finished, self._adopted, self._kept_schema = False, list[str](), b""

    def resume(self, header: dict[str, Any], done: list[Flags]) -> tuple[int, list[Any]]:
        """Takes in the rows of earlier runs. Gives their seed, and for each set a bit for each id that is done."""
        group, schemas = self._group, set[bytes]()
        self._kept = kept = Kept(self._path, header)
        seen_by: dict[str, list[int]] = {}
        for rank, (is_finished, names) in enumerate(group.exchange(kept.enter(group.rank == self._writer))):
            self._is_finished |= is_finished
            for name in names:
                seen_by.setdefault(name, []).append(rank)
        # One of the ranks that see a file reads it. The records of a file that none sees are predicted again.
        self._adopted = [name for n, (name, ranks) in enumerate(seen_by.items()) if ranks[n % len(ranks)] == group.rank]
        for name in () if self._is_finished else self._adopted:
            for number, ids, rows, left_out, schema in kept.batches(name):
                done[number][ids + left_out] = True
                schemas.add(schema)
                self._hold(number, ids, rows)
        bits = [group.reduce(np.packbits(flags | self._is_finished), np.bitwise_or.reduce) for flags in done]
        for schema in sorted(group.reduce(schemas - {b""}, lambda sets: set().union(*sets))):
            self._format.load_schema(schema)
        kept.header["seed"] = min(set().union(*group.exchange(kept.seeds)), default=header["seed"])
        return kept.header["seed"], bits

    def add(self, outputs: Any, batch_idx: int, dataloader_idx: int) -> None:
        loader = self._loaders[dataloader_idx]
        info, name = loader.batch_info(batch_idx), loader.stream.spec.hooks.split.name
        if info.is_padding or not info.ids:
            return
        ours: dict[str, Any] = {} if name is None else {SET: [name] * len(info.ids)}
        if self._has_ids:
            ours[RECORD_ID] = info.ids
        columns = columns_of(outputs, ours, len(info.ids), isinstance(loader.stream.spec.options.batching, Packing))
        rows = self._format.encode(columns, info.ids)
        if self._kept:
            schema, left_out = self._format.dump_schema(), loader.stream.left_out()
            self._kept.add(KeptBatch(dataloader_idx, info.ids, rows, left_out, schema * (schema != self._kept_schema)))
            self._kept_schema, left_out[:] = schema, ()
        self._hold(dataloader_idx, info.ids, rows)

    def finish(self) -> None:
        if not self._is_finished:
            self._merge()
        if self._kept:
            self._kept.remove(self._adopted)

    def close(self) -> None:
        self._spill.close()
        if self._kept:
            self._kept.close()

    def _hold(self, set_number: int, ids: list[int], rows: list[bytes]) -> None:
        for record_id, data in zip(ids, rows, strict=True):
            self._spill.add((set_number, record_id, data))

    def _merge(self) -> None:
        group, mine = self._group, self._spill.sorted()
        schemas = group.exchange(self._format.schema)
        if group.rank == self._writer:
            ranks = [mine if rank == group.rank else _received(group, rank) for rank in range(group.size)]
            rows: Iterator[Row] = heapq.merge(*ranks)
            if self._kept:
                # A record is kept twice if a run could not see the first row, as when a node was away.
                rows = (next(alike) for _, alike in groupby(rows, itemgetter(0, 1)))
            self._write(map(itemgetter(2), rows), schemas)
            if self._kept:
                self._kept.mark_finished()
        else:
            for chunk in chunks_of(mine):
                group.send(chunk, self._writer)
            group.send(_END, self._writer)
        group.exchange(None)

    def _write(self, rows: Iterator[bytes], schemas: list[Any]) -> None:
        draft = (self._kept.folder if self._kept else self._path.parent) / f".predictions-{uuid.uuid4().hex}.partial"
        try:
            with draft.open("wb") as file:
                self._format.write(rows, schemas, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise ShardsError(f"{self._path} was not written: {error}. Make room, or choose another path.") from error
        finally:
            draft.unlink(missing_ok=True)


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


def _why_not_writable(path: Path, data: ShardedDataModule, cache_dir: Path) -> str | None:
    try:
        if path.is_file() and (split := split_with_file(data, path, cache_dir)):
            return f"it is a file of the {split} data, which would be lost"
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        return "it is a folder" if path.is_dir() else None
    except OSError as error:
        return str(error)
