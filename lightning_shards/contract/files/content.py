"""A hash of a raw record that is the same however its file was saved. Holdouts go by it, so it never changes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def content_hash(raw: Any) -> bytes:
    return hashlib.blake2b(_as_bytes(raw), digest_size=8).digest()


def _as_bytes(value: Any) -> bytes:
    """An object of an unknown kind adds nothing, since its text may hold an address in memory."""
    if isinstance(value, np.ndarray | np.generic):
        return value.astype("<f8").tobytes() if value.dtype.kind in "biuf" else _as_bytes(value.tolist())
    if isinstance(value, str | int | float):
        value = str(value).encode(errors="replace")
    if isinstance(value, bytes | bytearray | memoryview):
        # The last record of a file has no line end, nor in a JSON array a comma.
        return bytes(value).replace(b"\r\n", b"\n").replace(b"\r", b"\n").strip(b" \t\n,")
    if isinstance(value, Mapping):
        value = list(value.values())
    return b"\0".join(sorted(map(_as_bytes, value))) if isinstance(value, list | tuple) else b""
