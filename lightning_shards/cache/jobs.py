"""Names that the ranks of one job have in common, and that no other job has, now or later.

Ports, run ids and scheduler variables are reused and inherited, so none of them is trusted alone.
"""

import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_IMPORTED_BY = os.getpid()


class Job(NamedTuple):
    names: list[str]
    """The widest first. There may be none."""
    parent: str | None
    """The name of the rank that launched this one. Its stores may be read, but none added."""


def current_job(group_store: Callable[[], Any]) -> Job:
    """`group_store` gives the key-value store of the default process group."""
    launcher = parent = None
    # A forked process has its parent's variables, which say nothing about how it was started.
    if os.getpid() == _IMPORTED_BY and "LOCAL_RANK" in os.environ:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            launcher = _torchrun()
        elif os.environ["LOCAL_RANK"] != "0":
            parent = _script(os.getppid())
    return Job([name for name in (_process_group(group_store), launcher, _script(os.getpid())) if name], parent)


def _process_group(group_store: Callable[[], Any]) -> str | None:
    """A random name that the first rank to ask leaves in the group's key-value store. It is no collective."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        # The store goes with rank 0, which may have finished.
        with suppress(RuntimeError):
            return group_store().compare_set("lightning_shards/job", "", uuid.uuid4().hex).decode()
    return None


def _torchrun() -> str | None:
    """For the time before there is a process group."""
    with suppress(OSError):
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
        if any(os.path.basename(word) in (b"torchrun", b"torch.distributed.run") for word in words):
            return f"torchrun {_process(os.getppid())} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return None


def _script(pid: int) -> str | None:
    """Lightning's own launcher makes rank 0 the parent of the others, and gives them its arguments."""
    with suppress(OSError):
        return f"script {_process(pid)} {sys.argv[1:]}"
    return None


def _process(pid: int) -> str:
    """A pid is reused, also by other containers, but not with the same start time and namespace."""
    started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return f"{pid} {int(started)} {os.readlink('/proc/self/ns/pid')}"
