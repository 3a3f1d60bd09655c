"""More data as in `reread`, and how reread_more.json was made at c628526.

In a tree of it, with both files: python -m tests.stored.release_2.reread_more
"""

import io
import json
import os
import tarfile
import tempfile
import warnings
from pathlib import Path

from lightning_shards import Csv, JsonLines, Tar
from tests.stored.release_2.reread import lines, module, what_follows

STORED = Path(__file__).with_suffix(".json").absolute()


def write_data():
    """In the current folder."""
    cells = "".join("\n" if number % 7 == 0 else f"{number}.5\n" for number in range(1500))
    Path("nulls.csv").write_text(f"x\n{cells}\n\n")
    Path("bare_nulls.csv").write_text(cells)
    Path("blank_end.csv").write_text("x\n" + lines(range(60), "{}\n") + "\n\n")
    Path("keyed").mkdir()
    with tarfile.open("tables.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(16):
            Path(f"keyed/{number}.json").write_text(json.dumps({f"a{number}.jpg": number, f"b{number}.jpg": 0}))
            info, content = tarfile.TarInfo(f"{number}.csv"), f"x\n{number}\n".encode()
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


DATA = {
    "nulls in one column": (lambda: "nulls.csv", None),
    "typed nulls with no header": (lambda: Csv("bare_nulls.csv", names=["x"], types="float32"), None),
    "blank lines after one column": (lambda: "blank_end.csv", None),
    "tables in a tar": (lambda: "tables.tar", lambda: Tar("tables.tar")),
    "keys that are data": (lambda: "keyed", lambda: JsonLines("keyed", field=".")),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(tempfile.mkdtemp())
    write_data()
    stored = {}
    for name, (then, _) in DATA.items():
        for val in None, 0.25:
            loader = module(then(), val).loader("train")
            next(iter(loader))
            state = json.loads(json.dumps(loader.state_dict()))
            stored[f"{name}, val={val}"] = {"state": state, **what_follows(module(then(), val), state)}
    STORED.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
