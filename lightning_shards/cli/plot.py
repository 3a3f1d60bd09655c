"""Draws who reads what, from the record ids that the plan gives each reader."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ..contract import IndexedSource
from ..plan import Ints, PassPosition, Topology
from ..spec.spec import Spec
from .data import files_of
from .output import counted, progress

_COLUMNS = 900
_MOST_DOTS = 12_000
_MOST_LABELS = 32
_MOST_FILES = 40


@dataclass(frozen=True)
class _Lane:
    """What is drawn of one reader. Its size does not grow with the data."""

    counts: Ints
    """Its records in each column of the picture."""
    ids: Ints
    steps: Ints


def reads(spec: Spec, rank: int, worker: int) -> Iterator[tuple[Ints, Ints]]:
    """One reader's record ids in the first pass, a window at a time, with the step of each."""
    topology = spec.topology
    phase = spec.data.plan.phase(PassPosition(0, topology))
    steps = np.arange(worker, phase.schedule.steps, topology.workers)
    ends, done = np.cumsum(phase.schedule.sizes(steps * topology.world_size + rank)), 0
    for ids in phase.windows(rank, worker) if len(steps) else ():
        yield ids, steps[ends.searchsorted(np.arange(done, done + len(ids)), "right")]
        done += len(ids)


def draw(spec: Spec) -> Figure:
    """Above, each reader's records; below, when they are used. It leaves pyplot, and so a notebook's state, alone."""
    indexed, options = spec.opened, spec.options
    assert isinstance(indexed, IndexedSource)
    topology, records = spec.topology, indexed.records
    with progress("Drawing", records) as bar:
        lanes = [_lane(spec, records, *divmod(row, topology.workers), bar) for row in range(topology.readers)]
    colours = colormaps["tab10"](np.arange(topology.readers) // topology.workers % 10)
    height = min(0.8 + 0.28 * topology.readers, 7)
    figure = Figure((10, height + 4), dpi=110, layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[height, 3])
    readers = counted(spec.world_size, "rank")
    if options.workers:
        readers += f" x {counted(options.workers, 'worker')}"
    figure.suptitle(f"{counted(records, 'record')} on {readers}, batch size {options.batch_size}")
    _draw_lanes(above, lanes, colours, topology, records)
    _draw_steps(below, lanes, colours, "batch that rank 0 reads" if spec.dispatches else "step")
    _draw_files(above, below, indexed)
    return figure


def _lane(spec: Spec, records: int, rank: int, worker: int, bar: Any) -> _Lane:
    columns, chance = min(records, _COLUMNS), np.random.default_rng([rank, worker])
    counts, dots = np.zeros(columns, np.int64), [np.zeros((2, 0), np.int64)]
    for ids, steps in reads(spec, rank, worker):
        counts += np.bincount(ids * columns // records, minlength=columns)
        shown = chance.random(len(ids)) < _MOST_DOTS / records
        dots.append(np.stack([ids[shown], steps[shown]]))
        bar.update(len(ids))
    return _Lane(counts, *np.concatenate(dots, axis=1))


def _draw_lanes(axes: Axes, lanes: list[_Lane], colours: Any, topology: Topology, records: int) -> None:
    counts = np.stack([lane.counts for lane in lanes])
    image = np.repeat(colours[:, None, :], counts.shape[1], axis=1)
    # The root keeps a small share visible, where many readers take turns within a column.
    image[..., 3] = np.sqrt(counts / np.maximum(counts.sum(axis=0), 1))
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=(-0.5, records - 0.5, len(lanes), 0))
    if len(lanes) <= _MOST_LABELS:
        rows = range(len(lanes))
        axes.hlines(rows[1:], -0.5, records - 0.5, color="white", linewidth=2)
    else:
        rows = range(0, len(lanes), topology.workers * -(-topology.world_size // _MOST_LABELS))
    worker = ", worker {}" if topology.workers > 1 and rows.step == 1 else ""
    labels = [("rank {}" + worker).format(*divmod(row, topology.workers)) for row in rows]
    axes.set_yticks([row + min(rows.step, topology.workers) / 2 for row in rows], labels, fontsize=9)
    axes.set_title("Who reads each record", loc="left", fontsize=10)


def _draw_steps(axes: Axes, lanes: list[_Lane], colours: Any, label: str) -> None:
    ids, steps = np.concatenate([lane.ids for lane in lanes]), np.concatenate([lane.steps for lane in lanes])
    tints = np.repeat(colours, [len(lane.ids) for lane in lanes], axis=0)
    # In random order, or the last rank would cover the others.
    order = np.random.default_rng(0).permutation(len(ids))
    size = float(np.clip(10_000 / max(len(ids), 1), 3, 40))
    axes.scatter(ids[order], steps[order], s=size, c=tints[order], linewidths=0)
    axes.set(xlabel="record, in file order", ylabel=label)
    axes.set_title("When it is used", loc="left", fontsize=10)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _draw_files(above: Axes, below: Axes, indexed: IndexedSource) -> None:
    files = [(name, int(indexed.offsets[start]), int(indexed.offsets[stop])) for name, start, stop in files_of(indexed)]
    if len(files) > _MOST_FILES:
        return
    for _, first, _ in files[1:]:
        for axes in above, below:
            axes.axvline(first - 0.5, color="0.25", linewidth=0.7)
    # About a hundred letters fit across the picture.
    named = [
        ((first + end - 1) / 2, base.replace("$", r"\$"))
        for name, first, end in files
        if len(base := os.path.basename(name)) <= 100 * (end - first) / indexed.records
    ]
    top = above.secondary_xaxis("top")
    top.set_xticks([middle for middle, _ in named], [base for _, base in named], fontsize=8)
    top.tick_params(length=0)
