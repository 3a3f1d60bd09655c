"""Whatever the ranks must have one answer to goes through an `Agreement`."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ..base.torch_internals import default_store
from .group import RankError, RankGroup, default_group

T = TypeVar("T")

_PATIENCE = timedelta(seconds=30)


class Agreement:
    """Of the data-parallel ranks. This one needs no Trainer, and with no arguments it is that of a lone process."""

    def __init__(self, rank: int = 0, size: int = 1, name: str | None = None) -> None:
        self.rank, self.size = rank, size
        self.name = name
        """The same on all ranks, and new for each run. None if they have no key-value store."""
        self._settled: dict[int, Any] = {}

    def group(self) -> RankGroup | None:
        """For what is agreed at each step. The first call may be a collective. None if the others are out of reach."""
        return default_group(self.rank, self.size)

    def made_by_first(self, make: Callable[[], tuple[T, T]], task: str) -> T:
        """A collective. Only rank 0 calls `make`, which gives its own result and the others'. All get its error."""
        group = self.group()
        if group is None:
            return make()[0]
        if group.rank:
            error, told = group.exchange(None)[0]
            if error:
                raise RankError(f"Rank 0 failed to {task}. {error}")
            return told
        try:
            own, told = make()
        except Exception as error:
            group.exchange((f"{type(error).__name__}: {error}", None))
            raise
        group.exchange((None, told))
        return own

    def first_answer(self, question: int | str, answer: Any) -> Any:
        """That of the rank that came first, as a JSON value. It is no collective, so a rank may ask on its own."""
        if self.name is None:
            return answer
        return json.loads(default_store().compare_set(self._key(question), "", json.dumps(answer)))

    def answer_of_rank_zero(self, question: str, answer: Any) -> Any:
        """As `first_answer`, but it gives rank 0 some time to come first."""
        if self.rank and self.name is not None:
            with suppress(RuntimeError):
                default_store().wait([self._key(question)], _PATIENCE)
        return self.first_answer(question, answer)

    def settled(self, question: int, work_out: Callable[[], Any], task: str, only_first_can: bool) -> Any:
        """One JSON value for all ranks, even if `work_out` gives another on each. It is worked out once."""
        if question not in self._settled:
            self._settled[question] = (
                self.made_by_first(lambda: (answer := work_out(), answer), task)
                if only_first_can
                else self.first_answer(question, work_out())
            )
        return self._settled[question]

    def _key(self, question: int | str) -> str:
        return f"lightning_shards/{self.name}/answers/{question}"


def processes() -> int:
    """In the default process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
