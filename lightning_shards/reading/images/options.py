"""The options of `Images`, and the crops that follow from them."""

import math
from importlib.util import find_spec
from numbers import Real
from typing import Literal, NamedTuple

from ...base.checks import check_choice, check_count
from ...base.errors import OptionError
from ...contract import KeepsArguments

_CENTRE, _LOG_RATIO, _TRIES = 0.875, math.log(4 / 3), 10
DRAWS = 2 * _TRIES + 3
"""The random numbers that a crop takes."""


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    is_flipped: bool = False


class Images(KeepsArguments):
    """Decodes, crops and resizes pictures for you. Pass it to the DataModule as `images`.

    It replaces each sample's encoded picture with the batch's "image": uint8 RGB, of the shape [N, 3, size, size].
    Training gets a random resized crop and a flip, and the other splits get the centre, 0.875 of the shorter side. It
    runs after `transform`, and takes whatever Pillow opens. A broken picture is a bad record, as `on_error` says. It
    needs the `images` extra.

    A training crop has sides from 3:4 to 4:3. The resize is antialiased, and within 2 of 255 of Pillow's on average. A
    picture is turned by its EXIF orientation, 16 bits are scaled to 8, and transparency is dropped.

    Args:
        size: The side of the square, in pixels.
        field: Where a sample has the encoded picture: "bytes" for `Files`, "jpg" for most tar shards, and "image.bytes"
            for Parquet from a hub.
        scale: The least and the greatest share of a picture's area that a training crop covers. None resizes the whole
            picture, in every split.
        flip: Whether training mirrors half of the pictures.
        device: "cpu" decodes in the workers, and "cuda" on the GPU, with torchcodec. "auto" leaves to the GPU as many
            as the cores cannot do in time. The crops are the same everywhere, but the decoders round differently.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (40, 30), "red").save("red.png")
        >>> (batch,) = ShardedDataModule(Files("red.png"), images=Images(16)).loader("train")
        >>> batch["image"].shape, batch["image"][0, :, 0, 0]
        (torch.Size([1, 3, 16, 16]), tensor([255,   0,   0], dtype=torch.uint8))
    """

    def __init__(
        self,
        size: int,
        *,
        field: str = "bytes",
        scale: tuple[float, float] | None = (0.08, 1.0),
        flip: bool = True,
        device: Literal["auto", "cpu", "cuda"] = "auto",
    ) -> None:
        check_count("Images' size", size, 1)
        check_choice("Images' device", device, "auto", "cpu", "cuda")
        is_pair = isinstance(scale, tuple | list) and len(scale) == 2 and all(isinstance(one, Real) for one in scale)
        if scale is not None and not (is_pair and 0 < scale[0] <= scale[1] <= 1):
            raise OptionError(f"Images' scale is two shares of the area, such as (0.08, 1), or None, not {scale!r}.")
        if not isinstance(field, str):
            raise OptionError(f'Images\' field is the name of a field, such as "jpg", not {field!r}.')
        if not (find_spec("PIL") and find_spec("simplejpeg")):
            raise OptionError("Images needs Pillow and simplejpeg: pip install 'lightning-shards[images]'.")
        self.size, self.field, self.scale, self.flip, self.device = int(size), field, scale, flip, device

    def __repr__(self) -> str:
        return (
            f"Images({self.size}, field={self.field!r}, scale={self.scale}, flip={self.flip}, device={self.device!r})"
        )


def crop_of(images: Images, width: int, height: int, draws: list[float] | None) -> Crop:
    """`draws` lie between 0 and 1. Evaluation has none."""
    is_flipped = bool(draws and images.flip and draws[0] < 0.5)
    if images.scale is None:
        return Crop(0, 0, width, height, is_flipped)
    if draws is None:
        side = max(round(_CENTRE * min(width, height)), 1)
        return Crop((width - side) // 2, (height - side) // 2, side, side)
    least, most = images.scale
    for at in range(3, DRAWS, 2):
        area, ratio = (
            width * height * (least + (most - least) * draws[at]),
            math.exp((2 * draws[at + 1] - 1) * _LOG_RATIO),
        )
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            break
    else:
        # No such crop fits, as in a panorama. It gets the largest one of an allowed shape.
        wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return Crop(int(draws[1] * (width - wide + 1)), int(draws[2] * (height - high + 1)), wide, high, is_flipped)
