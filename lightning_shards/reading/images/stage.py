"""The stage that replaces each sample's encoded picture."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from ...base.errors import BadRecord, OptionError
from ...base.generators import hook_context, own_generator
from ...contract import Chunk, Records
from ..stages.runner import Skips, Stage
from .gpu import MOST_PIXELS, Encoded
from .options import DRAWS, Images, crop_of

_IMAGE = "image"


@dataclass(frozen=True)
class DecodeImages(Stage):
    images: Images
    split: str
    gives_tensors: bool
    """For a `collate` hook. Otherwise arrays are stacked, for which torch would wake its threads at each picture."""

    timed_as = "decode"

    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        from .cpu import decoded, plain_jpeg_size

        images, share, count = self.images, hook_context().gpu_share, len(chunk)
        draws = own_generator().random((count, DRAWS)).tolist() if self.split == "train" else [None] * count
        good, samples, left = [], [], 0
        for row, (sample, record_id) in enumerate(zip(chunk.rows.records(), chunk.ids.tolist(), strict=True)):
            if not isinstance(sample, Mapping):
                raise OptionError(
                    f"Images takes the picture from each sample's field {images.field!r}, and {chunk.locate(row)} "
                    f"gives a {type(sample).__name__}. Have `transform` return a dict that still has that field."
                )
            try:
                data, rest = _taken_out(sample, images.field)
                size, crop_for = plain_jpeg_size(data), partial(crop_of, images, draws=draws[row])
                if size and left < share * count and size[0] * size[1] <= MOST_PIXELS:
                    rest[_IMAGE], left = Encoded(data, *size, crop_for(*size), images.size, record_id), left + 1
                else:
                    pixels = decoded(data, size, crop_for, images.size)
                    rest[_IMAGE] = torch.from_numpy(pixels) if self.gives_tensors else pixels
            except BadRecord as error:
                skips.bad(chunk, row, error)
                continue
            good.append(row)
            samples.append(rest)
        return chunk.take(np.array(good, np.int64), Records(samples))


def _taken_out(sample: Mapping[Any, Any], field: str) -> tuple[bytes, dict[Any, Any]]:
    """The picture's bytes, and a copy of the sample without them. A tar's fields may have dots in their own names."""
    rest = holder = dict(sample)
    *path, name = [field] if field in sample else field.split(".")
    for key in path:
        holder[key] = dict(holder[key]) if isinstance(holder.get(key), Mapping) else {}
        holder = holder[key]
    if not isinstance(data := holder.pop(name, None), bytes | bytearray | memoryview):
        others = " or ".join(f"field={one!r}" for one in _fields_with_bytes(sample))
        is_path = isinstance(data, str | PathLike) and not others
        cure = ". If it has a path, have `transform` set it to read_files(path, root=...)" * is_path
        cure += f". Try Images(..., {others:.200})" * bool(others)
        raise BadRecord(f"it has no bytes in the field {field!r}{cure}")
    if _IMAGE in rest and path[:1] != [_IMAGE]:
        raise OptionError(f"Images would overwrite the samples' own field {_IMAGE!r}. Rename that in `transform`.")
    return bytes(data), rest


def _fields_with_bytes(sample: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in sample.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _fields_with_bytes(value))
        elif isinstance(value, bytes):
            yield str(name)
