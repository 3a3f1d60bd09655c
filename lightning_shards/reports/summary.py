"""What a run will do, worked out before it is launched."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..base.errors import printable
from ..base.sizes import format_bytes
from ..contract import IndexedSource
from ..finding import left_out_of
from ..spec.estimates import with_estimates
from ..spec.planned.mix import PlannedMix
from ..spec.spec import Spec
from ..storage.stored import LeftOut
from ..storage.unpacked import UnpackedFile
from .doubts import warn_on_rank_zero
from .mixing import mixing_in
from .tables import Table, as_html, as_text


@dataclass(frozen=True)
class Summary:
    """What `ShardedDataModule.plan` returns. Print it for a table, or read its fields."""

    split: str
    """The split, followed by the name of the set if it has one."""
    records: int | None
    """The records in one pass, before `keep` leaves any out. None if that is unknown until the data is read."""
    steps: int | None
    """The batches that each rank gets in one pass. None if that depends on the data, as with `keep` or `Packing`."""
    world_size: int
    """The number of ranks that the plan is for."""
    batch_size: int
    """The most records in one rank's batch. With `Packing`, the most rows."""
    global_batch_size: int
    """`batch_size` times `world_size`."""
    dropped: int | None
    """The records that `drop_last` leaves out of a pass. None if `steps` is None."""
    padded: int | None
    """The batches that only repeat a record, so that all ranks take equal steps. None if `steps` is None."""
    sharding: str
    """How the data is divided: "blocks", "stride", "files" or "dispatch"."""
    reason: str
    """A sentence on how the data is read, with advice if that is costly."""
    read_cost: float
    """About how many times the job as a whole reads each byte in a pass."""
    _notes: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    mixing: float | None = None
    """How well the shuffle would mix data that is sorted by label. 1 is as good as a full shuffle.

    It is the number of labels in a batch, as a share of what a full shuffle gives. None with no shuffle or no index.
    """
    files: tuple[str, ...] = field(default=(), repr=False)
    """The paths or URLs of the data files."""
    unpacked_bytes: int = 0
    """The disk space that the copies made by `unpack` take in the cache folder."""
    tokens_left_over: int | None = None
    """For `Tokens`: the tokens at the ends of files that are too few to fill a record. Otherwise None."""
    left_out: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Why each of the folders' other files is not read, by its path. It has the first few of each kind."""
    short_series: int | None = None
    """For `Windows`: the series that have fewer rows than a window, and so give none. Otherwise None."""
    untrained_series: int | None = None
    """For training on `Windows` whose ends are held out: the series that have windows, but none left to train on."""
    boundary_windows: int | None = None
    """Likewise: the windows that lie across a boundary of the holdouts, and so are in no split."""
    _parts: Table = field(default=(), repr=False)
    _reasons: tuple[str, ...] = field(default=(), repr=False)
    """For a `Mix`, what is shown in place of `reason`."""

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("split", self.split),
            *([("files", _some_of(self.files))] if self.files else []),
            ("records", _count(self.records)),
            (
                "steps",
                _count(self.steps)
                + (f" on each of {self.world_size} ranks" if self.steps and self.world_size > 1 else ""),
            ),
            ("global batch size", f"{self.global_batch_size:,} ({self.world_size} x {self.batch_size})"),
            ("dropped records", _count(self.dropped)),
            ("padded batches", _count(self.padded)),
            ("sharding", self.sharding if self._reasons else f"{self.sharding}: {self.reason}"),
            *((f"reading ({number})", reason) for number, reason in enumerate(self._reasons, 1)),
            ("read cost", f"each byte about {self.read_cost:.1f} times"),
            *self._notes,
        ]

    def __str__(self) -> str:
        return as_text(self._rows(), self._parts)

    def _repr_html_(self) -> str:
        return as_html(self._rows(), self._parts)


def summarize(spec: Spec, in_no_split: Iterable[LeftOut] = ()) -> Summary:
    spec = with_estimates(spec)
    data, split, options = spec.data, spec.hooks.split, spec.options
    warn_on_rank_zero([spec])
    schedule = spec.schedule(data.records) if data.records and spec.has_length else None
    reason, cost = data.explain(spec.topology)
    if spec.dispatches:
        reason = f"rank 0 reads, and sends the others their batches. On rank 0, {reason}"
    files = spec.opened.stored_files()
    unpacked = sum({file.path: file.size for file in files if isinstance(file, UnpackedFile)}.values())
    mixing, notes = mixing_in(spec), []
    if mixing:
        notes.append(
            ("mixing", f"{mixing.share:.0%} of a full shuffle's" + (f". {mixing.cure}" if mixing.cure else ""))
        )
    if unpacked:
        notes.append(("unpacked copies", f"{format_bytes(unpacked)} in {options.cache_path}"))
    leaves = spec.opened.leaves() if isinstance(spec.opened, IndexedSource) else []
    counts = [count for leaf in leaves if (count := leaf.layout.left_over())]
    left_over = sum(left for left, _ in counts) if counts else None
    if counts:
        notes.append(
            ("tokens left over", f"{left_over:,} of {sum(all_ for _, all_ in counts):,}, at the ends of files")
        )
    series = spec.opened.layout.short_series() if isinstance(spec.opened, IndexedSource) else []
    short = sum(count for count, _ in series) if series else None
    if series:
        notes.append(("series", f"{sum(all_ for _, all_ in series):,}, of which {short:,} are shorter than a window"))
    side, untrained, across = spec.side, None, None
    divided = spec.opened.layout if split == "train" and isinstance(spec.opened, IndexedSource) else None
    if side and divided and (lost := divided.lost_to_boundaries(side.val, side.test)):
        untrained, across = map(sum, zip(*lost, strict=True))
        notes.append(("boundaries", f"{across:,} windows are in no split, and {untrained:,} series lose all training"))
    for classes in dict.fromkeys(leaf.layout.classes for leaf in leaves if leaf.layout.classes):
        notes.append(
            ("classes", printable(f"{len(classes):,}: {', '.join(classes[:5])}{', ...' * (len(classes) > 5)}"))
        )
    if options.batching:
        notes.append(
            ("batching", repr(options.batching) + ", so the batch size is a limit" * options.batches_by_length)
        )
    if options.canonical_ranks:
        each = f"{spec.batch_ranks}, of which each rank plays {spec.turns}"
        notes.append(("canonical ranks", f"{each}. Set accumulate_grad_batches={spec.turns}"))
    if spec.estimates_steps:
        notes.append(("epoch", f"{spec.steps_per_epoch:,} steps, which is the estimate for a pass"))
    elif spec.steps_per_epoch:
        notes.append(("epoch", f"{spec.steps_per_epoch:,} steps. The counts above are for a pass over the data"))
    of_records = [one for leaf in leaves for one in leaf.layout.left_out()]
    left_out = list(dict.fromkeys([*left_out_of(files), *of_records, *in_no_split]))
    notes += [("left out", printable(f"{one.reason}: {_first_of(one)}")) for one in left_out]
    parts, reasons = _parts_of(spec)
    return Summary(
        split=f"{split} ({split.name})" if split.name else str(split),
        records=data.records,
        steps=spec.steps if schedule else None,
        world_size=spec.world_size,
        batch_size=options.batch_size,
        global_batch_size=spec.world_size * options.batch_size,
        dropped=schedule.dropped if schedule else None,
        padded=schedule.padded if schedule else None,
        sharding="dispatch" if options.sharding == "dispatch" else data.sharding,
        reason=reason,
        read_cost=round(cost, 2),
        _notes=tuple(notes),
        mixing=round(mixing.share, 3) if mixing else None,
        files=tuple(file.name for file in files),
        unpacked_bytes=unpacked,
        tokens_left_over=left_over,
        left_out={name: one.reason for one in left_out for name in one.names},
        short_series=short,
        untrained_series=untrained,
        boundary_windows=across,
        _parts=parts,
        _reasons=reasons,
    )


def _parts_of(spec: Spec) -> tuple[Table, tuple[str, ...]]:
    """A row for each part of a mixture, and the ways of reading that the rows refer to."""
    data, opened, lengths = spec.data, spec.opened, spec.estimates.lengths
    if not (isinstance(data, PlannedMix) and isinstance(opened, IndexedSource)):
        return (), ()
    explained, drawn = data.explain_parts(spec.topology), data.drawn_per_pass()
    reasons = tuple(dict.fromkeys(reason for reason, _ in explained.values()))
    tokens = {name: drawn[name] * length for name, length in (lengths or {}).items() if data.weighs_tokens}
    rows: list[tuple[str, ...]] = [
        ("part", "records", "in a pass", "share", *["share of tokens"] * bool(tokens), "times seen", "reading")
    ]
    for (name, (reason, _)), part in zip(explained.items(), opened.layout.parts().values(), strict=True):
        counts = f"{part.records:,}", f"{drawn[name]:,}", f"{drawn[name] / data.plan.records:.1%}"
        of_tokens = [f"about {tokens.get(name, 0) / sum(tokens.values()):.1%}"] if tokens else []
        seen = f"{drawn[name] / max(part.records, 1):,.2f}"
        rows.append((name, *counts, *of_tokens, seen, f"({reasons.index(reason) + 1})"))
    return tuple(rows), reasons


def _some_of(names: tuple[str, ...]) -> str:
    """Below the folder that they share."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix([min(names), max(names)])  # noqa: RUF071 - cut at a slash
    start = start[: max(start.rfind("/"), start.rfind(os.sep)) + 1]
    shown = [name.removeprefix(start) for name in (names if len(names) <= 6 else (*names[:3], "...", *names[-2:]))]
    return f"{len(names):,}{f' in {start}' if start else ''}: {', '.join(shown)}"


def _first_of(some: LeftOut) -> str:
    return ", ".join(some.names) + f" and {some.files - len(some.names):,} more" * (some.files > len(some.names))


def _count(count: int | None) -> str:
    return "unknown until the data is read" if count is None else f"{count:,}"
