"""How the packs beside this file were made, in version 1 of their format: python -m tests.stored.packs_1.make"""

import contextlib
import gzip
import os
import tempfile
from pathlib import Path

from lightning_shards import JsonLines

HERE = Path(__file__).absolute().parent
# An index belongs to an absolute path, and this one is the same in any working directory.
FIXED_FOLDER = "/proc/self/cwd/data"
FILES = 200


def write_data(folder, changed):
    """Returns the records. The later pack has the entries of the `changed` files, and the earlier one outdated ones."""
    folder.mkdir(exist_ok=True)
    records = []
    for number in range(FILES):
        is_changed = changed and number % 50 == 7
        ids = [1000 * number + row for row in range(900 if number == 100 else 1 + number % 3 + is_changed)]
        data = "".join(f'{{"id": {one}}}\n' for one in ids).encode()
        path = folder / (f"{number}.jsonl.gz" if number == 5 else f"{number}.jsonl")
        # Level 0 gives the same bytes with any zlib.
        path.write_bytes(gzip.compress(data, 0, mtime=1) if number == 5 else data)
        os.utime(path, (1_700_000_000 + is_changed,) * 2)
        records += [{"id": one} for one in ids]
    return records


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        for changed in False, True:
            write_data(Path("data"), changed)
            JsonLines(FIXED_FOLDER).index(HERE / "cache")
