"""The pictures that the workers leave to the GPU. All but the decoder is plain torch, and so also runs on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...base.errors import BadRecord, BadValuesError
from ...base.torch_internals import end_to_end
from ...batching.collate import Unfinished, UnfinishedBatch
from .options import Crop

MOST_PIXELS = 1 << 24
# A pixel takes about 20 bytes on its way, so each thread uses under 1% of the GPU's memory.
_BYTES_FOR_A_PIXEL, _PIXELS_ON_A_CPU = 2500, 1 << 22


def why_no_decoder() -> str | None:
    try:
        _decoder()
    except Exception as error:  # It raises all kinds where its libraries do not fit torch's.
        return f"torchcodec cannot be imported ({type(error).__name__}: {str(error).strip():.200})"
    return None


def _decoder() -> Callable[..., list[torch.Tensor]]:
    from torchcodec.decoders import decode_jpeg

    return decode_jpeg


@dataclass(slots=True)
class Encoded(Unfinished):
    data: bytes
    width: int
    height: int
    crop: Crop
    size: int
    record_id: int

    @staticmethod
    def collated(samples: Sequence[Any]) -> "Pictures":
        rows = [row for row, sample in enumerate(samples) if isinstance(sample, Encoded)]
        # Pictures of a similar size then share a canvas.
        rows.sort(key=lambda row: max(samples[row].crop.width, samples[row].crop.height))
        left: list[Encoded] = [samples[row] for row in rows]
        done = [row for row, sample in enumerate(samples) if not isinstance(sample, Encoded)]
        return Pictures(
            torch.from_numpy(np.concatenate([np.frombuffer(one.data, np.uint8) for one in left])),
            np.array([(len(one.data), one.width, one.height, *one.crop, one.record_id) for one in left]),
            torch.from_numpy(np.stack([samples[row] for row in done])) if done else None,
            torch.from_numpy(np.argsort(rows + done)),
            left[0].size,
        )


@dataclass
class Pictures(UnfinishedBatch):
    """A few large arrays, which pass between processes much faster than a list of bytes."""

    data: torch.Tensor
    facts: Any
    """For each encoded one: its bytes, width and height, the five numbers of its `Crop`, and its record's id."""
    decoded: torch.Tensor | None
    order: torch.Tensor
    """Of the batch's rows, among the encoded ones followed by the decoded ones."""
    size: int

    def finished(self, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        files, parts = self.data.split(self.facts[:, 0].tolist()), []
        is_cuda = device.type == "cuda"
        budget = (
            torch.cuda.get_device_properties(device).total_memory // _BYTES_FOR_A_PIXEL if is_cuda else _PIXELS_ON_A_CPU
        )
        for some in _groups(self.facts, budget):
            try:
                parts.append(_resized(_decoder()(list(files[some]), device=device), self.facts[some], self.size, move))
            except RuntimeError:  # A kind of JPEG that it does not take, or no memory for it.
                pixels = np.stack(list(map(self._on_the_cpu, files[some], self.facts[some].tolist())))
                parts.append(move(torch.from_numpy(pixels)))
        return torch.cat(parts if self.decoded is None else [*parts, move(self.decoded)])[move(self.order)]

    def _on_the_cpu(self, file: torch.Tensor, facts: list[int]) -> Any:
        from .cpu import decoded

        _, width, height, left, top, wide, high, is_flipped, record_id = facts
        try:
            crop = Crop(left, top, wide, high, bool(is_flipped))
            return decoded(file.numpy().tobytes(), (width, height), lambda *_: crop, self.size)
        except BadRecord as error:
            raise BadValuesError({record_id: error}) from None


def _groups(facts: Any, budget: int) -> Iterator[slice]:
    """Neighbours whose pictures, and whose canvas, have at most so many pixels."""
    start = 0
    while start < len(facts):
        _, widths, heights, _, _, wide, high, *_ = facts[start:].T
        canvas = np.maximum.accumulate(wide) * np.maximum.accumulate(high) * np.arange(1, len(wide) + 1)
        count = max(int(np.maximum(canvas, np.cumsum(widths * heights)).searchsorted(budget, "right")), 1)
        yield slice(start, start := start + count)


def _resized(
    pictures: list[torch.Tensor], facts: Any, size: int, move: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Pillow's antialiased resize of each picture's crop, as two matrix products. No call is made for each picture."""
    _, widths, heights, left, top, wide, high, is_flipped, _ = facts.T
    canvas_width, canvas_height, planes = int(wide.max()), int(high.max()), widths * heights
    flat = end_to_end([*pictures, pictures[0].new_zeros(canvas_width)])
    if len(flat) != 3 * planes.sum() + canvas_width:
        raise RuntimeError("The decoder gave other sizes than the headers have.")
    firsts = 3 * (np.cumsum(planes) - planes) + top * widths + left
    numbers = move(torch.from_numpy(np.stack([firsts, planes, widths, wide, high, is_flipped])))[..., None, None]
    first, plane, stride, crop_width, crop_height, flips = numbers
    counting = torch.arange(max(canvas_width, canvas_height, size, 3), device=flat.device)
    # Each row of the canvas is a stretch of `flat`. What it has beyond its crop gets no weight.
    starts = first + plane * counting[:3, None] + stride * counting[:canvas_height].minimum(crop_height - 1)
    kind = torch.half if flat.is_cuda else torch.float
    canvas = flat.unfold(0, canvas_width, 1)[starts].to(kind)
    places = counting[:size, None]
    down = _weights(places, crop_height, counting[:canvas_height], size).to(kind)
    across = _weights(torch.where(flips > 0, size - 1 - places, places), crop_width, counting[:canvas_width], size).to(
        kind
    )
    narrow = (canvas.flatten(1, 2) @ across.mT).unflatten(1, (3, -1))
    return (down[:, None] @ narrow).round_().clamp_(0, 255).to(torch.uint8)


def _weights(places: torch.Tensor, lengths: torch.Tensor, pixels: torch.Tensor, size: int) -> torch.Tensor:
    """For each crop, of each of its pixels in each place of the result: a tent as wide as two of those places."""
    step = lengths.float() / size
    reach = step.clamp(min=1)
    positions = torch.where(pixels < lengths, (pixels.float() + 0.5) / reach, torch.inf)
    tent = (1 - (positions - (places.float() + 0.5) * step / reach).abs_()).clamp_(min=0)
    return tent.div_(tent.sum(-1, keepdim=True))
