"""Opens a split's data, and picks the plan for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...base.errors import DataError, OptionError
from ...catalog.detect import as_source
from ...contract import Data, FileList, IndexedSource
from ...finding import listing_once
from ...plan import Course, PassPosition, Plan, Topology
from ...ranks.agreement import Agreement
from ...reading.hooks import Split
from ...reading.reader import Reader
from ...sources.forms import as_saved, for_shuffle, have_other_forms
from ...sources.holdout import Side
from ...sources.mix import mixture_of
from ...storage.stored import StoredFile
from ..options import Options
from .columns import order_columns
from .data import PlannedData
from .files import PlannedFiles
from .mix import PlannedMix
from .source import PlannedSource
from .stream import PlannedStream


@dataclass
class OnRankZero(PlannedData):
    """With `sharding="dispatch"`, what the other ranks know of the data: enough for lengths and states."""

    records: int | None
    plan: Plan
    sharding: str
    _order_options: dict[str, Any]
    _fingerprint: dict[str, Any]
    weighs_tokens: bool = False
    weighs_records: bool = False
    decodes_randomly = False

    @classmethod
    def of(cls, data: PlannedData) -> "OnRankZero":
        plan = Plan(data.plan.records, None, None, True, data.plan.shuffle, False, 0)
        weighs = data.weighs_tokens, data.weighs_records
        return cls(data.records, plan, data.sharding, data.order_options(), data.fingerprint(), *weighs)

    def stored_files(self) -> list[StoredFile]:
        return []

    def order_options(self) -> dict[str, Any]:
        return self._order_options

    def fingerprint(self) -> dict[str, Any]:
        return self._fingerprint

    def reader(self, position: PassPosition, rank: int) -> Reader:
        raise OptionError('With sharding="dispatch", only rank 0 reads.')

    def explain(self, topology: Topology) -> tuple[str, float]:
        return "rank 0 reads", 1.0


Opened = IndexedSource | FileList | OnRankZero


def open_data(data: Data | Side, options: Options) -> Opened:
    with listing_once():
        if isinstance(data, Side):
            if options.sharding == "files":
                raise OptionError('A holdout needs numbered records, and sharding="files" has none. Use "auto".')
            opened: IndexedSource | FileList = data.open(options.cache_path)
        else:
            kind = FileList if options.sharding == "files" else IndexedSource
            opened = kind(as_source(data, options.cache_path), options.cache_path)
        if options.shuffle and isinstance(opened, IndexedSource):
            opened = for_shuffle(opened, options.buffer_bytes)
        order_columns(opened, options.columns_from, options.cache_path)
        return opened


def in_saved_form(opened: Opened, facts: Mapping[str, Any], may_have_grown: bool) -> Opened:
    """Unpacked and paired as in the run that had this fingerprint."""
    if isinstance(opened, OnRankZero) and have_other_forms(facts, opened.fingerprint()):
        # Only rank 0 can tell whether it is the same data, and stops the job if not.
        return replace(opened, _fingerprint=dict(facts))
    return as_saved(opened, facts, may_have_grown) if isinstance(opened, IndexedSource) else opened


def prepare(data: Data | Side, options: Options) -> None:
    """Fills the cache."""
    if not isinstance(data, Side) or data.data is not None:
        open_data(data, options)


def open_on_rank_zero(data: Data | Side, options: Options, split: Split, ranks: Agreement) -> Opened:
    """A collective, for `sharding="dispatch"`."""

    def open_it() -> tuple[Opened, Opened]:
        opened = open_data(data, options)
        return opened, OnRankZero.of(plan_data(opened, options, split, 0))

    return ranks.made_by_first(open_it, f"open the {split} data")


def knows_its_length(opened: Opened) -> bool:
    if isinstance(opened, OnRankZero):
        return opened.records is not None
    return isinstance(opened, IndexedSource) and not opened.index.open_ended


def plan_data(
    opened: Opened,
    options: Options,
    split: Split,
    seed: int,
    lengths: Mapping[str, float] | None = None,
    plain_weights: bool = False,
    course: Course | None = None,
) -> PlannedData:
    if isinstance(opened, OnRankZero):
        return replace(opened, plan=replace(opened.plan, seed=seed))
    if not (opened.sizes if isinstance(opened, FileList) else opened.records or opened.index.open_ended):
        label = f"{split} set {split.name!r}" if split.name else f"{split} data"
        raise DataError(f"The {label} holds no records: {opened.source!r} is empty.")
    if isinstance(opened, FileList):
        return PlannedFiles(opened, options, seed)
    if opened.index.open_ended:
        return PlannedStream(opened, options, seed)
    repeats = split == "train" or plain_weights
    if mix := mixture_of(opened):
        return PlannedMix(opened, mix, options, seed, split == "train", repeats, lengths, course)
    return PlannedSource(opened if repeats else opened.without_weights(), options, seed)
