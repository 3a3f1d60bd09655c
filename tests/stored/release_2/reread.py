"""Data that c628526 read in another way than is right, and how reread.json was made at that commit.

In a tree of it, with this file: python -m tests.stored.release_2.reread
"""

import gzip
import json
import os
import struct
import tempfile
import warnings
import zipfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np

from lightning_shards import Csv, Files, Mix, ShardedDataModule, Tokens

STORED = Path(__file__).with_suffix(".json").absolute()


def lines(numbers, form='{{"id": {}}}\n'):
    return "".join(map(form.format, numbers))


def write_data():
    """In the current folder."""
    header, row = "id,text\n", "{0},text {0}\n"
    files = {
        "header_again.csv": header + lines(range(900), row) + header + lines(range(900, 1500), row),
        "empty_rows.csv": header + lines(range(30), row) + ",\n" + lines(range(30, 60), row) + ",\n",
        "no_quoting.tsv": 'id\ttext\n0\t"Hello"\n1\ta 5" nail\n2\t"two\nlines"\n'
        + lines(range(3, 60), "{0}\ttext {0}\n"),
        "no_header.csv": lines(range(60), "{0},{0}.5\n"),
        "splits/train.jsonl": lines(range(40)),
        "splits/test.jsonl": lines(range(40, 60)),
        "twins/1.jsonl": lines(range(30)),
        "twins/1.jsonl.gz": gzip.compress(lines(range(30)).encode(), mtime=0),
        "underscore/a.jsonl": lines(range(60)),
        "underscore/_b.jsonl": lines(range(60, 70)),
        "lit.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 500) + np.arange(500, dtype="<u2").tobytes(),
    }
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with zipfile.ZipFile("names.zip", "w") as archive:
        for number in range(40):
            # The names in the zip sort the other way round than their Unicode.
            info, name = zipfile.ZipInfo(f"{'ba'[number % 2]}/{number}.jpg"), f"{'いぬ'[number % 2]}/{number}.jpg"
            field = struct.pack("<BI", 1, zlib.crc32(info.filename.encode())) + name.encode()
            info.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(info, str(number))


def with_the_zips_own_names():
    with zipfile.ZipFile("names.zip") as archive:
        for info in archive.infolist():
            (path := Path("names", info.orig_filename)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.read(info))
    return Files("names", label="folder")


# For each: the data as it was given then, and with the upgrade step of the changelog, if it needs one.
DATA = {
    "a repeated header": (lambda: "header_again.csv", None),
    "empty rows": (lambda: "empty_rows.csv", None),
    "no quoting": (lambda: Csv("no_quoting.tsv", fill=""), None),
    "in a mixture": (lambda: Mix({"a": "header_again.csv", "b": "empty_rows.csv"}), None),
    "a token file's header": (lambda: Tokens("lit.bin", 8, dtype="uint16"), None),
    "no header": (lambda: "no_header.csv", lambda: Csv("no_header.csv", header=True)),
    "several splits": (lambda: "splits", lambda: ["splits/test.jsonl", "splits/train.jsonl"]),
    "compressed twins": (lambda: "twins", lambda: ["twins/1.jsonl", "twins/1.jsonl.gz"]),
    "a name with an underscore": (lambda: "underscore", lambda: ["underscore/a.jsonl"]),
    "Unicode names in a zip": (lambda: Files("names.zip", label="folder"), with_the_zips_own_names),
}


class AsText(ShardedDataModule):
    def transform(self, record, split):
        is_dict = isinstance(record, dict)
        return repr([value for name, value in record.items() if name != "path"] if is_dict else record.tolist())


def module(data, val):
    return AsText(data, val, batch_size=4, seed=0, cache_dir="cache")


def what_follows(data, state):
    """The next batches after a resume, and the validation records."""
    loader = data.loader("train")
    loader.load_state_dict(state)
    batches = list(map(list, islice(loader, 12)))
    return {"batches": batches, "val": data.val and [one for batch in data.loader("val") for one in batch]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(tempfile.mkdtemp())
    write_data()
    stored = {}
    for name, (then, _) in DATA.items():
        for val in None, 0.25:
            loader = module(then(), val).loader("train")
            list(islice(loader, 2))
            state = json.loads(json.dumps(loader.state_dict()))
            stored[f"{name}, val={val}"] = {"state": state, **what_follows(module(then(), val), state)}
    STORED.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
