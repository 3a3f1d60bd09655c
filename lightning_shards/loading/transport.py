"""Carries results from workers to their rank."""

import pickle
import traceback
import warnings
from time import perf_counter

from ..batching.messages import Message, pack
from ..errors import ShardsError
from .worker import Result


class WorkerError(ShardsError):
    """A worker has died, or has raised an error that cannot be pickled."""


def pack_result(result: Result) -> Message:
    if result.error is not None:
        result.error = _portable(result.error)
    try:
        return pack(result, share=True)
    except Exception as error:
        text = f"A batch cannot be sent from its worker ({error}). Have the hooks return what can be pickled."
        return pack(Result(error=WorkerError(text)), share=False)


def open_result(message: Message) -> Result:
    if message.shared_memory_full:
        warnings.warn(
            "/dev/shm is too small for the batches in flight, so they travel through pipes, which is slower. "
            "In a container, raise --shm-size.",
            stacklevel=1,
        )
    began = perf_counter()
    result: Result = message.open()
    result.seconds["transfer"] += message.seconds + perf_counter() - began
    result.size = len(message.body) + sum(tensor.nbytes for tensor in message.shared)
    return result


def _portable(error: Exception) -> Exception:
    """The error in a form that survives pickling, with the worker's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = WorkerError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the worker process:\n{trace}")
    return copy
