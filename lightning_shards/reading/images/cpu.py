"""Decodes and resizes one picture on a core. Needs simplejpeg and Pillow."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from ...base.errors import BadRecord, cause_of
from .options import Crop

Pixels = NDArray[np.uint8]

_TURNS, _START_OF_PIXELS, _END_OF_JPEG = (b"Exif\0\0", b"tiff:Orientation"), b"\xff\xda", b"\xff\xd9"
# A JPEG may be decoded at a half, a quarter or an eighth of its size, if the crop keeps this many pixels for each one
# of the result. With fewer, it would differ visibly from the resized original.
_LEAST_DETAIL = 2
# Pillow may give these formats the mode of 32 bits, which they never have.
_OF_16_BITS = "PNG", "PPM"


def plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The width and height of a JPEG that any decoder reads alike: it is whole, upright, and in colour or grey."""
    with suppress(Exception):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        is_plain = colours in ("YCbCr", "Gray") and data.endswith(_END_OF_JPEG)
        if is_plain and 0 < width * height <= (Image.MAX_IMAGE_PIXELS or width * height) and _is_upright(data):
            return width, height
    return None


def decoded(data: bytes, plain_size: tuple[int, int] | None, crop_for: Callable[[int, int], Crop], size: int) -> Pixels:
    """Of the shape [3, size, size]."""
    crop = plain_size and crop_for(*plain_size)
    if crop and min(crop.width, crop.height) < 2 * _LEAST_DETAIL * size:
        with suppress(ValueError):  # Pillow is more lenient, and has the last word.
            whole = simplejpeg.decode_jpeg(data)
            return _resized(whole[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width], crop, size)
    try:
        return _with_pillow(data, crop_for, size)
    except (MemoryError, BadRecord):
        raise
    except Image.UnidentifiedImageError:
        raise BadRecord(
            f"it is no picture that Pillow knows. It has {len(data):,} bytes, and starts with {data[:16]!r}"
        ) from None
    except Exception as error:
        raise BadRecord(f"the picture cannot be decoded. {cause_of(error)}") from error


def _is_upright(data: bytes) -> bool:
    end = data.find(_START_OF_PIXELS)
    return all(data.find(mark, 0, end) < 0 for mark in _TURNS) or _orientation(Image.open(io.BytesIO(data))) == 1


def _orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # Broken notes do not spoil the pixels.
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _with_pillow(data: bytes, crop_for: Callable[[int, int], Crop], size: int) -> Pixels:
    image: Image.Image = Image.open(io.BytesIO(data))
    factor = 1.0
    if image.format in ("JPEG", "MPO"):
        width = image.width
        crop = crop_for(*(image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size))
        most = max(min(crop.width, crop.height) // (_LEAST_DETAIL * size), 1)
        if drafted := image.draft("RGB", (max(image.width // most, 1), max(image.height // most, 1))):
            factor = width / drafted[1][2]
    if image.mode == "F" or (image.mode == "I" and image.format not in _OF_16_BITS):
        raise BadRecord("the picture has 32-bit or signed values, whose range is unknown. Decode it in `transform`")
    image.load()
    if _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if factor == 1:
        crop = crop_for(*image.size)
    box = [edge / factor for edge in (crop.left, crop.top, crop.left + crop.width, crop.top + crop.height)]
    if factor == 1:
        return _resized(np.array(_as_rgb(image.crop(box))), crop, size)  # type: ignore[arg-type]
    return _finished(np.asarray(_as_rgb(image).resize((size, size), Image.Resampling.BILINEAR, box)), crop)  # type: ignore[arg-type]


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion would make all but the darkest 256 of 65,536 levels white.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")


def _resized(pixels: Any, crop: Crop, size: int) -> Pixels:
    """torch has a quick way for whole uint8 pictures with the channels last, whose results are Pillow's."""
    picture = torch.from_numpy(np.ascontiguousarray(pixels[None])).permute(0, 3, 1, 2)
    small = torch.nn.functional.interpolate(picture, (size, size), mode="bilinear", antialias=True)
    return _finished(small.numpy()[0].transpose(1, 2, 0), crop)


def _finished(pixels: Any, crop: Crop) -> Pixels:
    return (pixels[:, ::-1] if crop.is_flipped else pixels).transpose(2, 0, 1).copy()
