"""Makes the jobs' files, once, on all cores."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

FEATURES, EMBEDDING = [f"f{number}" for number in range(40)], 32
CLASSES, PICTURES_AT_ONCE, GROUP_ROWS = 100, 128, 62_500
_SIZES = (500, 375), (375, 500), (500, 333), (640, 480)


def made(folder, write, parts):
    """`write(folder, part)` has run for each part."""
    folder = folder / f"{write.__name__}-{parts}"
    if not (done := folder.with_suffix(".done")).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(write, folder), range(parts)))
        done.touch()
    return folder


def pictures(folder, part):
    """JPEGs of about 115 KB, as ImageNet's are, with detail at several scales."""
    draw, size = np.random.default_rng(part), _SIZES[part % len(_SIZES)]
    pixels = np.zeros((*size[::-1], 3))
    for weight, cells in (0.45, 2), (0.2, 10), (0.15, 50), (0.2, 125):
        pixels += weight * np.array(
            Image.fromarray(draw.integers(0, 256, (3 * cells, 4 * cells, 3), np.uint8)).resize(size)
        )
    pixels = pixels.astype(np.uint8)
    for shift in range(PICTURES_AT_ONCE):
        number = part * PICTURES_AT_ONCE + shift
        (home := folder / f"{number % CLASSES:02}").mkdir(exist_ok=True)
        Image.fromarray(np.roll(pixels, shift, 1)).save(home / f"{number}.jpg", quality=93)


def table(folder, part):
    import pyarrow as pa
    import pyarrow.parquet as pq

    draw, rows = np.random.default_rng(part), 4 * GROUP_ROWS
    columns = dict(zip(FEATURES, draw.standard_normal((len(FEATURES), rows), np.float32), strict=True))
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(
        draw.standard_normal(rows * EMBEDDING, np.float32), EMBEDDING
    )
    columns["label"] = draw.integers(0, 2, rows)
    pq.write_table(pa.table(columns), folder / f"{part:02}.parquet", row_group_size=GROUP_ROWS)


def text(folder, part):
    """Documents of very different lengths, of made-up words with the frequencies of real ones."""
    letters = np.array(list("eeettaaooiinnsshhrdlcumwfgyp"))
    spelling, draw = np.random.default_rng(0), np.random.default_rng(part)
    words = np.array(["".join(spelling.choice(letters, 2 + rank.bit_length() // 3)) for rank in range(20_000)], object)
    with open(folder / f"{part:02}.jsonl", "w") as file:
        for length in np.minimum(draw.lognormal(5.8, 1, 3000), 16_000).astype(int) + 1:
            print(json.dumps({"text": " ".join(words[draw.zipf(1.2, length) % len(words)])}), file=file)
