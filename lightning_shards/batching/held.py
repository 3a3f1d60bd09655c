"""Reads the samples again that a rank held when its state was taken."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

import numpy as np

from ..base.errors import START_AFRESH, ResumeError
from ..contract import Chunk
from ..plan import BufferState, PassPosition, rows_by_step
from .batcher import Workers


def read_held(workers: Workers, position: PassPosition, state: BufferState, longest: int | None) -> list[Chunk]:
    """Each comes from the step that first read it, with that step's random draws."""
    wanted: dict[int, dict[int, int]] = defaultdict(dict)
    for index in state.indexes():
        phase, plan_index = position.origin_of(index)
        wanted[phase][plan_index] = index
    chunks = [chunk for phase, names in wanted.items() for chunk in _read(workers, position.phase_start(phase), names)]
    if sum(map(len, chunks)) < sum(map(len, wanted.values())):
        raise ResumeError(
            "Some records that were kept before the checkpoint are left out now, so the hooks or the data have "
            f"changed. {START_AFRESH}"
        )
    if longest is not None:
        _check_lengths(chunks, state, longest)
    return chunks


def _read(workers: Workers, phase: PassPosition, names: dict[int, int]) -> list[Chunk]:
    """`names` gives the index that each wanted sample has now, by its plan index in that phase."""
    chunks = []
    for rank, held in groupby(rows_by_step(phase.topology, names), key=lambda place: place[0]):
        for step in workers.read_again(phase, rank, [step for _, step in held]):
            for chunk in step.chunks:
                found = {row: names[index] for row, index in enumerate(chunk.plan_index.tolist()) if index in names}
                if found:
                    chunks.append(replace(chunk.take(np.array(list(found))), plan_index=np.array([*found.values()])))
    return chunks


def _check_lengths(chunks: list[Chunk], state: BufferState, longest: int) -> None:
    lengths: dict[int, int] = {}
    for chunk in chunks:
        assert chunk.lengths is not None
        lengths.update(zip(chunk.plan_index.tolist(), chunk.lengths.tolist(), strict=True))
    differs = any(isinstance(item, tuple) and lengths[item[0]] != item[3] for item in state.items())
    packs = (pack for group in state.queue for pack in group)
    sizes = (sum(item[2] - item[1] if isinstance(item, tuple) else lengths[item] for item in pack) for pack in packs)
    if differs or max(sizes, default=0) > longest:
        raise ResumeError(
            "Some samples that were read before the checkpoint have another length now. The hooks or the separator "
            f'have changed, or a hook draws random numbers with worker_type="thread". {START_AFRESH}'
        )
