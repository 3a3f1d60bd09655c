"""Parallel files, whose records belong together."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..base.checks import check_choice
from ..base.errors import DataError, OptionError
from ..catalog.detect import as_source
from ..contract import (
    PAIRS_FACT,
    BulkError,
    ChangeOfPart,
    Columns,
    Data,
    Index,
    IndexedSource,
    Layout,
    Records,
    Rows,
    Source,
    concat,
    decode_rows,
    decoder,
    decodes_randomly,
    rows_of,
)
from ..plan import FileShapes, Ints, offsets_of
from .mix import facts_of_parts, index_part
from .pairing import paired_by_name


@dataclass(frozen=True)
class _AlignedLayout(Layout):
    named: Mapping[str, IndexedSource]
    offsets: Ints
    """The id of each block's first record, followed by the number of records."""
    as_listed: dict[str, IndexedSource]
    """The parts before their files were paired."""

    def parts(self) -> Mapping[str, IndexedSource]:
        return self.named

    def place(self, data: IndexedSource, number: int) -> tuple[str | None, str]:
        """In the first part that has files, and among those one whose files have places."""
        return min((part.place(number) for part in self.named.values()), key=lambda place: (not place[1], not place[0]))

    def units(self, data: IndexedSource) -> FileShapes | None:
        """Those of the largest part with files of its own."""
        found = (shapes for part in self.named.values() if not part.layout.parts() and (shapes := part.units()))
        return max(found, key=lambda shapes: (shapes.sizes.sum(), shapes.contents.tolist()), default=None)

    def held_out(self, side: str, val: Any, test: Any) -> None:
        for part in self.named.values():
            if part.layout.held_out(side, val, test) is not None:
                raise OptionError(
                    f"A holdout of Aligned would put rows of {part.label} on two sides. Align the rows, and cut those: "
                    "Windows(Aligned(...), length)."
                )

    def leading_part(self) -> IndexedSource | None:
        parts = (part for _, part in sorted(self.named.items(), key=lambda item: str(item[0])))
        leaders = (part.layout.leading_part() if part.layout.parts() else part for part in parts)
        return next((one for one in leaders if one and (one.layout.file_is_record or one.stored_files())), None)

    def with_parts(self, data: IndexedSource, change: ChangeOfPart) -> IndexedSource:
        if not isinstance(data.source, Aligned):
            return data
        parts = {name: change(name, part) for name, part in self.as_listed.items()}
        return data if parts == self.as_listed else _again(data, _in_their_place=parts)

    def as_saved(self, data: IndexedSource, facts: Mapping[str, Any]) -> IndexedSource:
        if PAIRS_FACT in facts or PAIRS_FACT not in data.index.fingerprint or not isinstance(data.source, Aligned):
            return data
        by_position = _again(data, _in_their_place=self.as_listed, _by="position")
        if not by_position.fingerprint().items() <= facts.items():
            return data
        warnings.warn(
            f"The checkpoint's run paired the files of {data.label} by position, though their names give other "
            "pairs. A resume goes on so. To train on pairs by name, pass restore_position=False.",
            stacklevel=1,
        )
        return by_position


class Aligned(Source):
    r"""Reads parallel files, such as texts and their translations. A record is a dict with one record of each part.

    Files are paired by name, less the extension, a number's leading zeros, and what all of a part's names start or end
    with. So "07.jpg" goes with "7_mask.png". That holds for two or more `Files`, and for formats with as many files
    each, which go by their order if no names match. Ids follow the first of those parts. The records within files, and
    those of other sources, are paired by position. A file or a record without a partner is an error.

    Args:
        parts: A dict of paths or sources, by name. A path with an unknown extension is read as lines of text.
        by: "position" says that names and the ends of files do not matter: record i goes with record i of each part.

    Example:
        >>> _ = Path("train.en").write_text("one\ntwo\n"), Path("train.de").write_text("eins\nzwei\n")
        >>> pairs = Aligned({"en": "train.en", "de": "train.de"})
        >>> list(ShardedDataModule(pairs, shuffle=False).loader("train"))
        [{'en': ['one', 'two'], 'de': ['eins', 'zwei']}]
    """

    _by = "name"
    _in_their_place: dict[str, IndexedSource] | None = None
    """For a copy that has the parts in another form."""

    def __init__(self, parts: Mapping[str, Data], *, by: Literal["name", "position"] = "name") -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise OptionError('Aligned takes a dict of parts, such as {"source": "train.en", "target": "train.de"}.')
        check_choice("Aligned's by", by, "name", "position")
        self.parts, self._by = dict(parts), by
        self._sources: dict[str, Source] = {}

    def index(self, cache_dir: Path) -> Index:
        listed = self._in_their_place or {
            name: index_part(as_source(part, cache_dir, text_by_default=True), cache_dir, "Aligned")
            for name, part in self.parts.items()
        }
        if any(part.weights for part in listed.values()):
            raise OptionError("Aligned pairs each part's i-th record, so a part cannot be Weighted.")
        parts = paired_by_name(listed) if self._by == "name" else listed
        self._sources = {name: part.source for name, part in parts.items()}
        if len({part.records for part in parts.values()}) > 1:
            counts = "; ".join(f"{name!r} has {part.records:,} ({part.source!r})" for name, part in parts.items())
            raise DataError(f"The parts of Aligned must have as many records each, but {counts}.")
        streamed = [part for part in parts.values() if not part.index.random_access] or list(parts.values())
        lead = min(streamed, key=lambda part: len(part.counts))
        # A block's two ends cut through blocks of the other parts, so longer blocks waste less reading.
        offsets = np.append(lead.offsets[: -1 : min(len(lead.counts) // 64 + 1, 4)], lead.records)
        sized = [_bytes_before(part, offsets) for part in streamed if part.sizes is not None]
        return Index(
            counts=np.diff(offsets),
            sizes=np.diff(sum(sized)) if sized else None,
            joined=np.any([part.joined[part.blocks_of(offsets[:-1])] for part in streamed], axis=0),
            fingerprint=facts_of_parts(parts) | ({} if parts == listed else {PAIRS_FACT: "by name"}),
            buffer_records=min(part.index.buffer_records for part in streamed),
            concurrency=max(part.index.concurrency for part in streamed),
            details=_AlignedLayout(parts, offsets, listed),
        )

    def read(self, index: Index, start: int, stop: int) -> Iterator[Sequence[Any]]:
        offsets, parts = index.details.offsets, index.details.named
        bounds = offsets[start : stop + 1].tolist()
        for pieces in zip(*(_cut_at(part, bounds) for part in parts.values()), strict=True):
            yield Columns(dict(zip(parts, pieces, strict=True)), len(pieces[0]))

    def _decode_all(self, raws: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(raws, Columns):
            return [self.decode(raw) for raw in raws]
        # Parts that may draw random numbers take turns, record by record, as they do in `decode`.
        in_turns: dict[str, list[Rows]] = {name: [] for name, one in self._sources.items() if decodes_randomly(one)}
        for row in np.arange(len(raws) if in_turns else 0)[:, None]:
            for name, decoded in in_turns.items():
                decoded.append(self._decode_part(name, raws.fields[name].take(row)))
        fields = {
            name: concat(in_turns[name]) if name in in_turns else self._decode_part(name, rows)
            for name, rows in raws.fields.items()
        }
        return Columns(fields, len(raws))

    @decoder(bulk=_decode_all)
    def decode(self, raw: Any) -> dict[str, Any]:
        return {name: self._decode_part(name, Records([raw[name]]))[0] for name in self._sources}

    def locate(self, index: Index, block: int, row: int) -> str:
        offsets, parts = index.details.offsets, index.details.named
        return " and ".join(part.locate(int(offsets[block]) + row) for part in parts.values())

    def __repr__(self) -> str:
        return f"Aligned({', '.join(self.parts)})"

    def _made_of(self) -> Iterable[Data]:
        return self.parts.values()

    def _decode_part(self, name: str, raws: Rows) -> Rows:
        try:
            return decode_rows(self._sources[name], raws).parsed()
        except BulkError:
            raise
        except Exception as error:
            raise ValueError(f"in part {name!r}, {error}") from error


def _again(data: IndexedSource, **attributes: Any) -> IndexedSource:
    """By a copy of the source with these attributes."""
    source = copy.copy(data.source)
    vars(source).update(attributes)
    return IndexedSource(source, data.cache_dir)


def _bytes_before(part: IndexedSource, ids: Ints) -> Ints:
    assert part.sizes is not None
    block = part.blocks_of(ids)
    per_record = np.append(part.sizes // part.counts, 0)
    return offsets_of(part.sizes)[block] + (ids - part.offsets[block]) * per_record[block]


def _cut_at(part: IndexedSource, bounds: list[int]) -> Iterator[Rows]:
    """The part's raw records between each two of these ids."""
    if part.index.random_access:
        yield from (Records(part.layout.raw_records(range(first, end))) for first, end in pairwise(bounds))
        return
    start, last = part.blocks_of(np.array([bounds[0], bounds[-1] - 1])).tolist()
    blocks, block, base = part.read(start, last + 1), (), int(part.offsets[start])
    for first, end in pairwise(bounds):
        pieces = []
        while first < end:
            if first >= base + len(block):
                base, block = base + len(block), next(blocks)
            stop = min(end, base + len(block))
            pieces.append(rows_of(block, None if stop - first == len(block) else np.arange(first, stop) - base))
            first = stop
        yield concat(pieces)
