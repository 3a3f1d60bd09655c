"""Measures how long training waits for data, and why."""

import logging
import pickle
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from heapq import nlargest
from itertools import repeat
from time import perf_counter, process_time
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..base.checks import check_count
from ..base.errors import OptionError
from ..base.machine import usable_cores
from ..reading.stats import Stats
from ..sources.mix import mixture_of
from ..stream.device import IdleClock
from ..stream.loader import Loader
from ..trainer.internals.fetching import loaders_in_use
from ..trainer.internals.loops import logged_step
from ..workers.prefetcher import PREFETCH_FACTOR
from .verdict import RankReport, Setup, slowest_rank, verdict

_LOG = logging.getLogger("lightning_shards")
_MESSAGE = 4096
_RECORDS_NAMED, _LONGEST_NAME = 3, 250


class DataMonitor(Callback):
    """A callback that measures how long training waits for data, and at the end of `fit` prints what to change.

    It logs `data/share_of_ceiling`, `data/wait_share`, `data/records_per_second`, `data/slowest_rank` and each rank's
    memory to the Trainer's loggers. The ceiling is the speed that training would have if it never waited for a batch.
    For a `Mix`, `data/share/<part>` is each part's share since the last log: of the tokens with `by="tokens"` and
    `batching`, and else of the records.
    The printed text is also in its attribute `verdict`. The training data must come from a `ShardedDataModule`.

    Single slow records are found only in `keep` and `transform`. A stage's CPU time tells whether it computes or waits,
    so waiting for a core that another program holds looks like I/O.

    Args:
        every_n_steps: How often to log. Each time, the ranks exchange their figures in one small collective call.
        stuck_after: After this many seconds without a batch, a rank logs a warning that says which of its workers is
            stuck, and on which file. The run is not stopped.

    Example:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> np.save("x.npy", np.zeros((256, 32), np.float32))
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        >>> trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[DataMonitor()], **quiet)
        >>> trainer.fit(BoringModel(), ShardedDataModule("x.npy", val=0.25))
        DataMonitor: ... of the time goes to waiting for data...
    """

    def __init__(self, every_n_steps: int = 50, stuck_after: float = 120.0) -> None:
        check_count("every_n_steps", every_n_steps, 1)
        if not stuck_after > 0:
            raise OptionError(f"stuck_after is a number of seconds above 0, not {stuck_after!r}.")
        self.every_n_steps, self.stuck_after = every_n_steps, stuck_after
        self.verdict: str | None = None
        """What was printed at the end of the last `fit`. A process that only spawned the ranks has None."""
        self._watchdog: Watchdog | None = None
        self._waited = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def loaders() -> list[Loader]:
            return [each for stage in loaders_in_use(trainer).values() for each in stage if isinstance(each, Loader)]

        self._stop()
        self._watchdog = Watchdog(loaders, self.stuck_after)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report, self._logged, self._earlier = RankReport(), RankReport(), Stats(is_timed=True)
        self._follow(_train_loader(trainer))
        self._by_part: Counter[str] = Counter()
        # Each worker's first batch pays for its start.
        self._cold = max(self._loader.stream.spec.options.workers, 1)
        self._idle = IdleClock(trainer.strategy.root_device)
        self._since = perf_counter(), process_time()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and (loader := _train_loader(trainer)) is not self._loader:
            self._take_times()
            self._follow(loader)
        stats = self._loader.stream.stats
        self._idle.step_begins(0.0 if self._cold else stats.waited - stats.waited_for_ranks - self._waited)
        self._forward: float | None = None
        self._began = perf_counter()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._forward = self._forward or perf_counter() - self._began

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        computing, stats, report = perf_counter() - self._began, self._loader.stream.stats, self._report
        waited = stats.waited - stats.waited_for_ranks
        waiting, self._waited = waited - self._waited, waited
        self._idle.step_ends()
        known, mix = self._loader.stream.recent[batch_idx], mixture_of(self._loader.stream.spec.opened)
        if mix and not known.is_padding:
            sizes = known.lengths.tolist() if mix.by_tokens and known.lengths is not None else repeat(1)
            for name, size in zip(mix.names_of(known.ids), sizes, strict=False):
                self._by_part[name] += size
        if self._cold:
            self._cold -= 1
            self._take_times()
            self._earlier, self._since = Stats(is_timed=True), (perf_counter(), process_time())
            return
        report.steps += 1
        report.records += 0 if known.is_padding else len(known.ids)
        report.waiting += waiting
        report.idle += self._idle.take()
        report.longest_wait = max(report.longest_wait, waiting)
        report.computing += computing
        report.forward += self._forward or computing
        if batch_idx == 0:
            report.boundaries += 1
            report.boundary_waiting += waiting
        if report.steps % self.every_n_steps == 0 and trainer.loggers:
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._report.steps > self._logged.steps and trainer.loggers:
            self._log(trainer)
        spec = self._loader.stream.spec
        options = spec.options
        setup = Setup(
            workers=options.workers,
            chooses_workers=options.chooses_workers,
            ranks_on_node=trainer.num_devices,
            cores=usable_cores(),
            prefetched=options.workers * (options.prefetch_factor or PREFETCH_FACTOR),
            epoch_steps=self._loader.stream.epoch_steps,
            persistent=options.persistent_workers,
            threads=options.uses_threads,
            collates_in_the_loop=spec.synced and not spec.collates_in_workers,
        )
        self._take_times()
        stats, (began, busy) = self._earlier, self._since
        busy = process_time() - busy
        if self._loader.stream.worker_pids() or (options.workers and not options.uses_threads):
            busy += stats.busy.total() - stats.busy["collate"] * setup.collates_in_the_loop
        slowest = nlargest(_RECORDS_NAMED, stats.slowest.items(), lambda record: sum(record[1]))
        whole = replace(
            self._report,
            stages=dict(stats.seconds),
            busy=dict(stats.busy),
            cores_used=busy / (perf_counter() - began),
            slowest=[(place[-_LONGEST_NAME:], max(times), sum(times)) for place, times in slowest],
        )
        self.verdict = verdict(_from_all_ranks(trainer, whole), setup)
        pl_module.print("DataMonitor: " + self.verdict.replace("\n", "\n  "))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watchdog": None, "_loader": None, "_idle": None}

    def _follow(self, loader: Loader) -> None:
        self._loader, loader.stream.stats.is_timed = loader, True
        self._waited = 0.0

    def _take_times(self) -> None:
        """Moves the stages' times from the loader to `_earlier`."""
        stats = self._loader.stream.stats
        slowest = [(place, took) for place, times in stats.slowest.items() for took in times]
        self._earlier.add(stats.seconds, stats.busy, slowest)
        stats.seconds, stats.busy, stats.slowest = Counter(), Counter(), {}

    def _stop(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
            self._watchdog = None

    def _log(self, trainer: Trainer) -> None:
        now, last = self._report, self._logged
        self._logged = replace(now)
        sums = {
            name: getattr(now, name) - getattr(last, name)
            for name in ("records", "waiting", "idle", "computing", "forward")
        }
        ranks = _from_all_ranks(trainer, RankReport(**sums))
        metrics = {
            "data/wait_share": max(rank.waiting / rank.seconds for rank in ranks),
            "data/share_of_ceiling": min(1 - rank.idle / rank.seconds for rank in ranks),
            "data/records_per_second": sum(rank.records for rank in ranks) / max(rank.seconds for rank in ranks),
            "data/slowest_rank": slowest_rank(ranks),
        }
        for number, rank in enumerate(ranks):
            metrics[f"data/memory_mb/rank_{number}"] = rank.memory / 2**20
            if rank.gpu_memory:
                metrics[f"data/gpu_memory_mb/rank_{number}"] = rank.gpu_memory / 2**20
        spec, by_part, self._by_part = self._loader.stream.spec, self._by_part, Counter()
        if not spec.dispatches and (mix := mixture_of(spec.opened)):
            mine = torch.tensor([float(by_part[name]) for name in mix.named], device=trainer.strategy.root_device)
            shares = (sizes := trainer.strategy.reduce(mine, reduce_op="sum")) / sizes.sum()
            metrics |= {f"data/share/{name}": share for name, share in zip(mix.named, shares.tolist(), strict=True)}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, logged_step(trainer))


def _train_loader(trainer: Trainer) -> Loader:
    loaders = loaders_in_use(trainer)["train"]
    if len(loaders) != 1 or not isinstance(loaders[0], Loader):
        raise OptionError("DataMonitor measures the training loader of a ShardedDataModule, and this run has another.")
    return loaders[0]


def _from_all_ranks(trainer: Trainer, report: RankReport) -> list[RankReport]:
    """Adds this rank's memory to its report. Tensor-parallel partners hold the same records, which count once."""
    device, loader = trainer.strategy.root_device, _train_loader(trainer)
    report = replace(
        report,
        records=report.records * loader.stream.spec.world_size // trainer.world_size,
        memory=_memory(loader),
        gpu_memory=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0,
    )
    if trainer.world_size == 1:
        return [report]
    mine = torch.frombuffer(bytearray(pickle.dumps(report).ljust(_MESSAGE, b"\0")), dtype=torch.uint8)
    return [pickle.loads(row.tobytes()) for row in trainer.strategy.all_gather(mine.to(device)).cpu().numpy()]


def _memory(loader: Loader) -> int:
    """Resident bytes of the rank and its workers. Pages that they share count for each: PSS is too slow to read."""
    total = psutil.Process().memory_info().rss
    for pid in loader.stream.worker_pids():
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return int(total)


class Watchdog:
    def __init__(self, loaders: Callable[[], list[Loader]], patience: float) -> None:
        self._loaders, self._patience = loaders, patience
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="DataMonitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        told = None
        while not self._stopped.wait(min(self._patience / 4, 1)):
            for loader in self._loaders():
                since = loader.stream.stats.waiting_since
                if since is not None and since != told and perf_counter() - since > self._patience:
                    told = since
                    _LOG.warning(_describe(loader, perf_counter() - since))


def _describe(loader: Loader, seconds: float) -> str:
    worker, status, spec = loader.stream.stats.waiting_for, loader.stream.stats.status, loader.stream.spec
    cause = "It waits for the other ranks, or is in the collate hook"
    if worker is not None and status is not None:
        cause = f"Its reader {worker} is {status.read(worker) or 'starting'}"
    return f"Rank {spec.rank} has had no {spec.hooks.split} batch for {seconds:.0f} s. {cause}."
