"""How the files beside this one were made, at commit 2facf74: python -m tests.stored.release_1.make"""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import random
import shutil
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd

from tests.ranks import Noisy, on_ranks
from tests.trainer.test_resume import SaveAndStop, run

from . import runs
from .programs import COUNT, HERE, file_sources, programs


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_text(folder):
    records = [{"id": i, "score": i / 8, "flag": i % 3 == 0, "text": "é" + "x" * (i % 40)} for i in range(COUNT)]
    for number, part in enumerate([records[:140], records[140:147], records[147:230], records[230:]]):
        (folder / "parts" / f"{number}.jsonl").write_bytes(lines_of(part))
    (folder / "array.json").write_text(json.dumps(records[:60], indent=1))
    (folder / "nested.jsonl").write_bytes(lines_of({"id": i, f"k{i % 2}": [None, {"a": i}]} for i in range(COUNT)))
    (folder / "bad.jsonl").write_bytes(lines_of(records).replace(b'"id": 7,', b"oops").replace(b": 211,", b": ,"))
    text = "".join(f"{record['id']} {record['text']}\r\n" for record in records)
    for name, encoding in ("lines", "utf-8"), ("latin", "cp1252"), ("wide", "utf-16"):
        (folder / f"{name}.txt").write_bytes(text.encode(encoding))
    (folder / "table.csv").write_text("id,text\n" + "".join(f'{r["id"]},"a,\n{r["text"]}"\n' for r in records))
    (folder / "titled.csv").write_text("Title\nid;text\n" + "".join(f'{r["id"]};"{r["text"]}\n' for r in records))
    # Large enough, packed and unpacked, for a seek table with several points.
    noise = random.Random(0)
    long = lines_of({"id": i, "text": noise.randbytes(440).hex() + "abcdefghij"[i % 10 :] * 560} for i in range(COUNT))
    pieces = [long[at : at + 300_000] for at in range(0, len(long), 300_000)]
    (folder / "long.jsonl.gz").write_bytes(gzip.compress(long, mtime=0))
    (folder / "long.jsonl.bz2").write_bytes(bz2.compress(long, 1))
    (folder / "long.jsonl.zst").write_bytes(b"".join(map(zstd.compress, pieces)))
    (folder / "long.jsonl.xz").write_bytes(b"".join(map(lzma.compress, pieces)))


def write_binary(folder):
    ids = np.arange(COUNT)
    plain = {"id": ids.astype("i4"), "score": (ids / 7).astype("f4"), "flag": ids % 3 == 0}
    plain["text"] = [f"wörd {i}" for i in ids]
    nested = {
        "maybe": [None if i % 5 == 0 else int(i) for i in ids],
        "gap": pa.array([None if i % 4 == 0 else i / 3 for i in ids], pa.float32()),
        "vector": pa.array([[i / 3, -i] for i in ids], pa.list_(pa.float32(), 2)),
        "tokens": [list(range(i % 4)) for i in ids],
        "about": [{"day": datetime.date(2020, 1, 1 + i % 28)} for i in ids],
        "category": pa.array([f"c{i % 4}" for i in ids]).dictionary_encode(),
    }
    pq.write_table(pa.table(plain | nested), folder / "table.parquet", row_group_size=45)
    pq.write_table(pa.table(plain | {"id": ids + COUNT})[:70], folder / "other.parquet", row_group_size=20)
    large = pa.table({"id": ids, "text": [f"{i % 3}" * 22_000 for i in ids]})
    pq.write_table(large, folder / "large.parquet", compression="zstd")
    rows = np.arange(COUNT * 20, dtype=np.uint16).reshape(COUNT, 20)
    np.save(folder / "rows.npy", rows)
    np.savez(folder / "columns.npz", x=rows[:, :9].astype("f4"), y=ids)
    np.savez_compressed(folder / "deflated.npz", x=np.repeat(ids[:, None], 400, 1), y=ids)
    np.savez_compressed(folder / "arrays.npz", *[np.arange(i % 30) + i for i in range(100)])
    (folder / "points.floats").write_bytes(np.arange(2 * COUNT, dtype="<f4").tobytes())
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for i in range(120):
            for extension, content in ("cls", b"%d" % i), ("txt", b"x" * (i % 9)):
                member = tarfile.TarInfo(f"{i:04}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    (folder / "samples.tar.gz").write_bytes(gzip.compress(stream.getvalue(), mtime=0))


def write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_checkpoint(data):
    def module():
        return Noisy(data / "parts", data / "array.json", batch_size=16, seed=5)

    stop = SaveAndStop(HERE / "trainer.ckpt", "step")
    on_ranks(2, lambda: run(module(), stop=stop))
    steps = {size: on_ranks(size, lambda: run(module(), stop.path)["steps"]) for size in (2, 3)}
    return {f"checkpoint on {size} ranks": runs.digest_of_steps(ranks) for size, ranks in steps.items()}


def main():
    data = HERE / "data"
    (data / "parts").mkdir(parents=True)  # Fails where the files exist.
    write_text(data)
    write_binary(data)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        runs.copy_data(Path(folder))
        os.chdir(folder)
        for source in file_sources(runs.FIXED_FOLDER).values():
            source.index(Path("cache"))
        shutil.copytree("cache", HERE / "cache", ignore=shutil.ignore_patterns("drafts"))
        warnings.filterwarnings("ignore", "Skipp")
        entries = {}
        for name, module in programs(data, folder).items():
            states = runs.states_of(module)
            entries[name] = {"results": runs.results_of(module, states), "states": states}
        write_json("programs.json", entries)
        write_json("others.json", {"dataset": runs.dataset_epochs(data), **write_checkpoint(data)})
        for suffix in "jsonl", "parquet":
            on_ranks(2, lambda suffix=suffix: runs.predict(data, HERE / f"predictions.{suffix}"))


if __name__ == "__main__":
    main()
