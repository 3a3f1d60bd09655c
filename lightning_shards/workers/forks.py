"""Sets aside what a forked process inherits and can neither use nor free."""

import os
import sys
import threading
from multiprocessing import resource_sharer
from multiprocessing.connection import Connection

# These keep an object for each thread, which has native threads of its own. A fork has the object and not the threads.
_KEEP_THREADS = ("av",)
_SET_ASIDE: list[object] = []


def keep_from_children(*pipes: Connection) -> None:
    """The rank learns of a worker's death when its connections close, so no child of a hook may hold them open."""

    def close() -> None:
        for pipe in pipes:
            pipe.close()
        # The socket that shared tensors are fetched from. `multiprocessing` does this for its own children only.
        resource_sharer._resource_sharer._afterfork()  # type: ignore[attr-defined]  # noqa: SLF001

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close)
        for pipe in pipes:
            os.set_inheritable(pipe.fileno(), False)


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
