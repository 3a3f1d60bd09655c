"""Pictures in the forms in which people save them."""

import io

import numpy as np
from PIL import Image


def photo(width=200, height=150, seed=0):
    """With detail at several scales."""
    draw, pixels = np.random.default_rng(seed), np.zeros((height, width, 3))
    for weight, cells in (0.6, 2), (0.3, 6), (0.1, 20):
        layer = Image.fromarray(draw.integers(0, 256, (3 * cells, 4 * cells, 3), np.uint8))
        pixels += weight * np.array(layer.resize((width, height)))
    return Image.fromarray(pixels.astype(np.uint8))


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_orientation(image, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif)


KINDS = {
    "plain.jpg": lambda: saved(photo(), quality=90),
    "tall.jpg": lambda: saved(photo(97, 301), quality=60),
    "tiny.jpg": lambda: saved(photo(300, 200).resize((3, 2)), subsampling=0),
    "large.jpg": lambda: saved(photo(2403, 1801)),
    "full_colour.jpg": lambda: saved(photo(), subsampling=0),
    "progressive.jpg": lambda: saved(photo(), progressive=True),
    "grey.jpg": lambda: saved(photo().convert("L")),
    "cmyk.jpg": lambda: saved(photo().convert("CMYK")),
    "trailer.jpg": lambda: saved(photo()) + b"\0" * 7,
    "upright.jpg": lambda: with_orientation(photo(), 1),
    "turned.jpg": lambda: with_orientation(photo(), 6),
    "large_turned.jpg": lambda: with_orientation(photo(2400, 1600), 8),
    "turned_by_xmp.jpg": lambda: saved(photo(), xmp=b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'),
    "png_in_disguise.jpg": lambda: saved(photo(), "PNG"),
    "alpha.png": lambda: saved(photo().convert("RGBA"), "PNG"),
    "palette.png": lambda: saved(photo().quantize(), "PNG", transparency=bytes(range(256))),
    "one_bit.png": lambda: saved(photo().convert("1"), "PNG"),
    "sixteen_bits.png": lambda: saved(Image.fromarray(np.array(photo().convert("L"), np.uint16) * 257), "PNG"),
    "turned.png": lambda: with_orientation(photo(), 3, "PNG"),
    "turned.tiff": lambda: with_orientation(photo(), 6, "TIFF"),
    "a.webp": lambda: saved(photo(), "WEBP"),
    "a.gif": lambda: saved(photo(), "GIF"),
    "a.bmp": lambda: saved(photo(), "BMP"),
}
