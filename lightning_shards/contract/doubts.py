"""Tells of what the data, as it was given, leaves out."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..base.errors import printable
from ..finding import left_out_of
from ..finding.left_out import CLUTTER, COPY, EVALUATION, METADATA
from ..storage.stored import StoredFile


def warn_of(doubts: Iterable[str]) -> None:
    for text in doubts:
        warnings.warn(printable(text), stacklevel=1)


def why_fewer_files(files: Sequence[StoredFile], saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Sentences for the error of a resume, given both fingerprints. Empty unless what is left out may be the reason."""
    # A source that is made of others puts the part's name before each key.
    counts = [(saved.get(key), count) for key, count in now.items() if key.split()[-1:] == ["files"]]
    left_out = left_out_of(files)
    likely = [one for reason in (EVALUATION, COPY, METADATA, CLUTTER) for one in left_out if one.reason == reason]
    if not likely or not any(type(old) is type(new) is int and old > new for old, new in counts):
        return ""
    return (
        f"{likely[0].names[0]} is left out as {likely[0].reason}, and an earlier release of lightning_shards may have "
        "read it. To resume a checkpoint of that release exactly, give the same files as then, in a list."
    )
