"""Sets aside what a forked process inherits and can neither use nor free."""

import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

# These keep an object for each thread, which has native threads of its own. A fork has the object and not the threads.
_KEEP_THREADS = ("av",)
_PARALLEL_TOKENIZERS = "TOKENIZERS_PARALLELISM"
_SET_ASIDE: list[object] = []


def keep_from_children(*pipes: Connection) -> None:
    """The rank learns of a worker's death when its connections close, so no child of a hook may hold them open."""

    def close() -> None:
        for pipe in pipes:
            pipe.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close)
        for pipe in pipes:
            os.set_inheritable(pipe.fileno(), False)


def open_descriptors() -> dict[int, os.stat_result]:
    """Those of this process, but for its terminal or log."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            found[descriptor] = os.fstat(descriptor)
    standard = [found.pop(descriptor) for descriptor in (0, 1, 2) if descriptor in found]
    return {key: one for key, one in found.items() if not any(os.path.samestat(one, other) for other in standard)}


def stop_sharing(descriptors: dict[int, os.stat_result]) -> None:
    """In a fork. Processes that share a file's offset, or a connection, would get each other's bytes with no error.

    So a file gets an offset of its own and can only be read, and any use of a socket or a pipe fails. A file that is
    open only for writing, as a log is, stays as it is.
    """
    import fcntl

    dead = os.open("/", os.O_PATH)
    for descriptor, status in descriptors.items():
        with suppress(OSError):
            if not os.path.samestat(status, os.fstat(descriptor)):
                continue
            if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                os.dup2(dead, descriptor, inheritable=False)
            elif stat.S_ISREG(status.st_mode) and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
                offset, own = os.lseek(descriptor, 0, os.SEEK_CUR), dead
                with suppress(OSError):
                    os.lseek(own := os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY), offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                if own != dead:
                    os.close(own)


def _renew_thread_locals() -> None:
    """The old ones are kept for ever, since freeing them would wait for those threads too."""
    if not any(package in sys.modules for package in _KEEP_THREADS):
        return
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] in _KEEP_THREADS]:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if type(value) is threading.local:
                _SET_ASIDE.append(value)
                setattr(module, name, threading.local())


# For every fork, since the ranks of `ddp_fork` and `ddp_notebook` run hooks too.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_thread_locals)


@contextmanager
def tokenizers_told() -> Iterator[None]:
    """A fast tokenizer's threads are gone in a fork. It would print five lines about that, or wait for them."""
    before, os.environ[_PARALLEL_TOKENIZERS] = os.environ.get(_PARALLEL_TOKENIZERS), "false"
    try:
        yield
    finally:
        del os.environ[_PARALLEL_TOKENIZERS]
        os.environ.update({} if before is None else {_PARALLEL_TOKENIZERS: before})
