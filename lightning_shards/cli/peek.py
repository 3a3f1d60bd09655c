"""`peek`: the first records, as `transform` would get them. Only the files that it shows are indexed."""

import base64
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DataError, printable
from ..contract import FileList, FileSource, IndexedSource
from ..contract.source import Source
from .arguments import flag_hint
from .data import Bad, cache_of, decode, location_of, source_of
from .output import Report

_LONGEST = 200


def run(args: Namespace) -> Report:
    found = list(_first(source := source_of(args), cache_of(args), args.count))
    if not found:
        raise DataError(f"{source!r} holds no records.")
    failed = any(type(record) is Bad for _, record in found)
    text = "\n".join("\n  ".join(map(printable, [location, *_lines(record)])) for location, record in found)
    listed = [
        {"location": location} | ({"error": record.cause} if type(record) is Bad else {"record": _for_json(record)})
        for location, record in (found if args.json else [])
    ]
    return Report({"records": listed}, text, failed)


def _first(source: Source, cache_dir: Path, count: int) -> Iterator[tuple[str, Any]]:
    files = FileList(source, cache_dir) if isinstance(source, FileSource) else None
    for indexed in (
        (files.indexed([n]) for n in range(len(files.sizes))) if files else [IndexedSource(source, cache_dir)]
    ):
        for first, raws in indexed.raw_rows():
            for number, record in enumerate(decode(indexed, first, raws.slice(0, min(count, len(raws)))), first):
                yield location_of(indexed, number), record
            if (count := count - len(raws)) <= 0:
                return


def _lines(record: Any) -> list[str]:
    if type(record) is Bad:
        return list(filter(None, [f"bad record: {record.cause}", flag_hint(record.cause)]))
    if isinstance(record, dict) and record:
        return [f"{key if str(key).isprintable() else repr(key)}: {_short(value)}" for key, value in record.items()]
    return [_short(record)]


def _short(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = f"{value.dtype} array of shape {value.shape}: {' '.join(np.array2string(value, threshold=20).split())}"
    else:
        text = repr(value)
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}..." + (f" (length {len(value):,})" if isinstance(value, str | bytes | list) else "")


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else str(value)
