"""The parts of a position as plain values. Long lists of plan indexes become text."""

import base64
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from ..batching.policy import in_batches
from ..plan import BufferState, Group, Item, PastPhase, Piece, Topology

_LONGEST_LIST = 512


def dump_phase(phase: PastPhase) -> list[Any]:
    unused = as_text(phase.unused) if len(phase.unused) > _LONGEST_LIST else list(phase.unused)
    return [list(astuple(phase.topology)), list(phase.steps), unused, *([_lists(phase.begun)] if phase.begun else [])]


def load_phase(values: list[Any]) -> PastPhase:
    topology, steps, unused, *begun = _tuples(values)
    return PastPhase(Topology(*topology), steps, from_text(unused) if isinstance(unused, str) else unused, *begun)


def dump_buffer(held: BufferState, whole_packs: bool) -> list[Any]:
    """Unless `whole_packs` are needed, many samples are given as one set, with the place in it of each pack's first."""
    if held.loose or (held.repacks and not whole_packs and len(held.items()) > _LONGEST_LIST):
        samples = sorted(held.items())
        firsts = [bisect_left(samples, pack[0]) for group in held.queue for pack in group]
        return [held.steps_read, firsts, as_text(samples), held.exhausted]
    is_cut = any(isinstance(item, tuple) for item in held.items())
    queue = _folded(held.queue) if is_cut else [list(map(_lists, group)) for group in held.queue]
    return [held.steps_read, queue, _lists(held.unbatched), held.exhausted]


def load_buffer(values: list[Any], batch_size: int) -> BufferState:
    steps_read, queue, others, exhausted = _tuples(values)
    if not isinstance(others, str):
        return BufferState(steps_read, _unfolded(queue) if isinstance(queue, dict) else queue, others, exhausted)
    samples = from_text(others)
    firsts = [samples[place] for place in queue]
    queue = tuple(in_batches(list(zip(firsts)), batch_size))
    return BufferState(steps_read, queue, (), exhausted, True, tuple(sorted(set(samples).difference(firsts))))


def _folded(queue: tuple[Group, ...]) -> dict[str, Any]:
    """A long document fills row after row, so those are given as the first and their number. So are equal sizes."""
    rows: list[list[Any]] = []
    for row in chain.from_iterable(queue):
        if rows and row == _later(*rows[-1]):
            rows[-1][1] += 1
        else:
            rows.append([row, 1])
    sizes = [[size, len(list(equal))] for size, equal in groupby(map(len, queue))]
    return {"rows": [[_lists(row), count] for row, count in rows], "sizes": sizes}


def _unfolded(folded: dict[str, Any]) -> tuple[Group, ...]:
    rows: Iterator[Any] = (_later(row, n) if n else row for row, count in _tuples(folded["rows"]) for n in range(count))
    return tuple(tuple(islice(rows, size)) for size, count in folded["sizes"] for _ in range(count))


def _later(row: tuple[Item, ...], rows: int) -> tuple[Piece] | None:
    """If the row is one piece: that of the same size which lies so many rows further on in its sample."""
    if len(row) > 1 or not isinstance(row[0], tuple):
        return None
    index, start, stop, length = row[0]
    return ((index, start + rows * (stop - start), stop + rows * (stop - start), length),)


def _lists(items: Iterable[Item]) -> list[Any]:
    return [list(item) if isinstance(item, tuple) else item for item in items]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def as_text(indexes: Iterable[Any]) -> str:
    """Base85 of zlib. Of the words of 64 indexes that have any: their gaps as int64, byte by byte, then their bits."""
    values = np.fromiter(indexes, np.int64)
    words, word = np.unique(values >> 6, return_inverse=True)
    bits = np.zeros((len(words), 64), np.uint8)
    bits[word, values & 63] = 1
    gaps = np.diff(words, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    # The bits are as good as random, so looking for repeats would only make them longer.
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflate.compress(gaps.T.tobytes()) + deflate.flush(zlib.Z_BLOCK)
    data += deflate.compress(np.packbits(bits, bitorder="little").tobytes()) + deflate.flush()
    return base64.b85encode(data).decode()


def from_text(text: str) -> tuple[int, ...]:
    """In ascending order."""
    gaps, bits = np.split(np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8), 2)
    word, bit = np.divmod(np.flatnonzero(np.unpackbits(bits, bitorder="little")), 64)
    words = gaps.reshape(8, -1).T.copy().view("<i8").cumsum()
    return tuple((words[word] * 64 + bit).tolist())
