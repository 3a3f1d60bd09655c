"""What named dimensions and times say about the files of one source."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...base.errors import DataError
from ...storage.datafile import DataFile
from .array import ArrayFile, NamedArray


def findings_of(file: ArrayFile, arrays: Mapping[str, NamedArray]) -> dict[str, Any]:
    """The arrays' dimensions, and the times of the first and last rows, or the name of a time that all rows share."""
    found: dict[str, Any] = {"axes": {name: list(one.axes) for name, one in arrays.items() if len(one.axes) > 1}}
    name, array = max(arrays.items(), key=lambda pair: len(pair[1].shape))
    # A coordinate that was not asked for must not stop the reading.
    with suppress(Exception):
        for other in filter(None, [array.axis, *array.described_by()]):
            time = file.array(posixpath.join(posixpath.dirname(name), other))
            if time and time.is_time and time.axes == (array.axis,):
                ends = [str(time.rows(row, row + 1)[0])[:19] for row in (0, time.shape[0] - 1)]
                return {"axes": found["axes"], "times": ends if "NaT" not in ends else None}
            if time and time.is_time and not time.shape and len(array.shape) > 1:
                found["step"] = [other, array.axis]
    return found


def check_axes(files: Sequence[DataFile]) -> None:
    """Files that the user has named one by one may be steps, as they may be unlike tables."""
    first: dict[str, tuple[list[str], str]] = {}
    for file in files:
        for name, axes in file.findings.get("axes", {}).items():
            usual, where = first.setdefault(name, (axes, file.name))
            if axes != usual and sorted(axes) == sorted(usual):
                raise DataError(
                    f"{name!r} has the dimensions {usual} in {where}, but {axes} in {file.name}, so its records would "
                    f"be transposed. Save that file again after xarray's transpose{tuple(usual)}."
                )
    steps = [file for file in files if "step" in file.findings and file.stored.origin]
    if len(steps) > 1:
        time, axis = steps[0].findings["step"]
        raise DataError(
            f"{steps[0].name} and {len(steps) - 1:,} more each hold a single {time!r}, which is no axis, so a record "
            f"would be one {axis!r} of a step. For a record of each step, save the files again after xarray's "
            f"expand_dims({time!r}). To read them as they are, give a list of the files."
        )
