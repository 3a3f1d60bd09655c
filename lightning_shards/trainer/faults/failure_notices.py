"""How the processes of a job tell each other of a failure: through the job's key-value store.

A collective cannot do it, since the other ranks are in the middle of another one.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ...base.torch_internals import default_store

MEET_WITHIN = 5.0
"""Ranks that fail within so many seconds of each other can still save a checkpoint together."""
END_AFTER = 15.0
"""A rank that has not failed by itself so many seconds after another did is ended."""
_LOOK_EVERY = 1.0

_FINISHED = "finished"
_LOG = logging.getLogger("lightning_shards")


class FailureNotices:
    """The store lives in rank 0 or in its launcher. When it is gone, every question here has the answer no."""

    def __init__(self, run_name: str) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        store = default_store()
        # A connection of its own, since a rank that waits in the store holds the shared one.
        self._store = dist.PrefixStore(f"lightning_shards/{run_name}", getattr(store, "clone", lambda: store)())
        self._has_failed, self._stopped = False, threading.Event()
        self.outcome: str | None = None
        """The first error, or that the run has finished. Kept, since the store may go."""
        self._thread = threading.Thread(target=self._watch, name="lightning-shards-failures", daemon=True)
        self._thread.start()

    def post(self, error: str) -> str | None:
        """Says that this rank has failed. Returns the error of a rank that failed earlier."""
        self._has_failed, mine = True, f"Rank {self._rank} failed first: {error}"
        with suppress(RuntimeError):
            self.set_status("failed")
            self.outcome = self._store.compare_set("outcome", "", mine).decode()
        return None if self.outcome in (mine, _FINISHED) else self.outcome

    def all_failed_at(self, place: Mapping[str, str]) -> bool:
        """Whether every rank has failed, and none with another value for one of these. All that ask get one answer."""
        with suppress(RuntimeError):
            if all(self._store.compare_set(key, "", value).decode() == value for key, value in place.items()):
                if self._store.add("at that place", 1) == self._size:
                    self._store.compare_set("together", "", "yes")
                _wait_until(lambda: self._read("together"), MEET_WITHIN)
            return self._store.compare_set("together", "", "no") == b"yes"
        return False

    def set_status(self, status: str) -> None:
        """Rank 0 tells how far it is with its failure: "failed", "writing" or "done"."""
        if self._rank == 0:
            with suppress(RuntimeError):
                self._store.set("status", status)

    def wait_for_rank_zero(self) -> None:
        """While it deals with a failure. If another rank exits first, the launcher kills it in mid-write."""
        if self._rank:
            with suppress(RuntimeError):
                _wait_until(lambda: self._read("status") in (None, "done"), END_AFTER)
                _wait_until(lambda: self._read("status") != "writing", float("inf"))

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(_LOOK_EVERY)
        self.set_status("done")
        if self._rank == 0:
            # The store may go with this process, so the others must have read how the run has ended.
            with suppress(RuntimeError):
                self._store.compare_set("outcome", "", _FINISHED)
                _wait_until(lambda: self._store.add("not watching", 0) == self._size, 3 * _LOOK_EVERY)

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _watch(self) -> None:
        """Ends a rank that waits for a failed one. NCCL's collectives would wait until their time-out."""
        with suppress(RuntimeError):
            while not self.outcome and not self._stopped.wait(_LOOK_EVERY):
                self.outcome = self._read("outcome") or self.outcome
            self._store.add("not watching", 1)
        outcome = self.outcome or "Rank 0 or its launcher has gone. Its output has the cause, unless it was killed."
        if outcome == _FINISHED or self._stopped.wait(END_AFTER):
            return
        with suppress(RuntimeError):
            _wait_until(lambda: self._stopped.is_set() or self._read("status") != "writing", float("inf"))
        if not (self._has_failed or self._stopped.is_set()):
            _LOG.error("Rank %d ends, because the job cannot go on, and saves no checkpoint. %s", self._rank, outcome)
            os._exit(1)


def _wait_until(condition: Callable[[], Any], seconds: float) -> None:
    began = time.monotonic()
    while not condition() and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.002 + waited / 4, 0.25))
