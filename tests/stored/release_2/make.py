"""How the files beside this one were made, at commit c628526: python -m tests.stored.release_2.make

The data is in an archive, since some orders show only in files of several MB. That keeps every byte as it was written.
"""

import contextlib
import gzip
import io
import json
import lzma
import os
import random
import shutil
import struct
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
from backports import zstd

from tests.ranks import on_ranks
from tests.trainer.test_resume import SaveAndStop, run

from . import runs
from .programs import COUNT, changing, programs, with_sides
from .runs import HERE

CLASSES = "cat", "dog", "cat", "bird", "dog", "cat"
# What follows the last batch does not depend on the format, so only these have a state from there.
WITH_LAST_BATCH = "arrow file", "zstd in one frame", "files with labels", "mix", "holdout", "holdouts of a mix"
# The files of the folders that grow: the run that first has each, and its records. New names lie between old ones.
ARRIVALS = {"b": (0, 0, 200), "e": (0, 200, 330), "a": (1, 330, 400), "d": (1, 400, 520), "c": (2, 520, COUNT)}


def records(start=0, stop=COUNT, length=0):
    """Their sizes vary, so that the blocks' counts do."""
    return [
        {"id": i, "user": i * 7 % 41, "label": i * i % 5, "text": f"{i} é " + "word " * (i * i % 13 + length // 5)}
        for i in range(start, stop)
    ]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def lines_of(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def write_zip(path, members, method):
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)


def files_in(folder):
    return {str(path.relative_to(folder.parent)): path.read_bytes() for path in sorted(folder.rglob("*.*"))}


def write_arrow(path, table, rows, new=pa.ipc.new_file):
    path.parent.mkdir(parents=True, exist_ok=True)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, rows)


def write_json_files(at):
    rows = records()
    for number, (start, stop) in enumerate([(0, 250), (250, 290), (290, 480), (480, COUNT)], 8):
        write(at / "parts" / f"part-{number:02}.jsonl", lines_of(rows[start:stop]))
    for number in range(30):
        write(at / "tiny" / f"{number}.jsonl", lines_of(rows[7 * number : 7 * number + 4 + number % 4]))
    for name, (first, start, stop) in ARRIVALS.items():
        for number in range(first, 3):
            write(path := at / f"grown_{number}" / f"{name}.jsonl", lines_of(rows[start:stop]))
            os.utime(path, (1_600_000_000 + first,) * 2)
    write(at / "rows.jsonl.zst", zstd.compress(lines_of(records(COUNT, 900))))
    write(at / "bad.jsonl", b"".join(lines_of([row]) if row["id"] % 37 else b'{"id": \n' for row in rows))
    write(at / "large.jsonl", lines_of(records(length=9000)))
    write(at / "large.json", json.dumps(records(length=15_000)))
    write(at / "indented.json", json.dumps(rows, indent=2))
    write(at / "line.json", json.dumps(rows))
    write(at / "nested.json", json.dumps([row | {"more": [{"a": ["],", '"{']}, [[]]]} for row in rows], indent=1))
    write(at / "arrays.json", json.dumps([list(range(i, i + 2 + i % 29)) for i in range(COUNT)]))
    write(at / "scalars.json", json.dumps([row["text"] if row["id"] % 4 else row["id"] for row in rows]))
    write(at / "objects.json", "".join(json.dumps(row, indent=2) + "\n" for row in rows))
    write(at / "keyed.json", json.dumps({f"key{row['id']}": row for row in rows}))
    more = {"rows": rows[::-1], "texts": {f"key{row['id']}": row["text"] for row in rows}}
    write(at / "document.json", json.dumps({"info": {"version": 2}, "data": rows, "more": more}, indent=1))


def write_texts(at):
    def table(name, head, row):
        write(at / name, head + "".join(row.format(score=one["id"] / 8, **one) + "\n" for one in records()))

    table("table.csv", "id,score,text\n", '{id},{score},"a,\n{text}"')
    table("table.tsv", "id\tscore\ttext\n", "{id}\t{score}\t{text}")
    table("numbers.csv", "id,a,b,c,d\n", "{id},{score:.6f},{user:.6f},{score:.9f},{score}")
    table("headless.csv", "", "{id},{score},{text}")
    table("titled.csv", "A survey\nSecond edition\nid,score,text\n", "{id},{score},{text}")
    table("escaped.csv", "id,score,text\n", '{id},{score},"say \\",\n{text}"')
    table("single_quotes.csv", "id,score,text\n", "{id},{score},'a,\n{text}'")
    table("colons.csv", "", "{id}::{score}::{text}")
    table("spaces.csv", "id  score  user\n", "{id:<12} {score:>20}\t{user:>9}")
    table("sep.csv", "sep=;\nid;score;text\n", "{id};{score};{text}")
    write(
        at / "short.csv",
        "id,text,note\n" + "".join(f"{r['id']},{r['text']}{',x' * (r['id'] % 2)}\n" for r in records()),
    )
    for name, length, end in ("paragraphs.txt", 0, "\n"), ("paragraphs_crlf.txt", 900, "\r\n"):
        texts = (f"{row['text']}\nand more\n" + "\n" * (1 + row["id"] % 3) for row in records(length=length))
        write(at / name, "".join(texts).replace("\n", end))


def write_tables(at):
    table = pa.Table.from_pylist([row | {"name": f"user {row['user']}"} for row in records()])
    write_arrow(at / "file.arrow", table, 70)
    write_arrow(at / "stream.arrows", table, 17, pa.ipc.new_stream)
    wide = pa.table({"id": range(1800)} | {f"x{i}": np.full(1800, i, "f8") for i in range(15)})
    write_arrow(at / "wide.arrow", wide, 1800)
    feather.write_feather(table, at / "lz4.feather", "lz4", chunksize=45)
    feather.write_feather(table, at / "zstd.feather", "zstd", chunksize=20)
    pq.write_table(table, at / "table.parquet", row_group_size=45)
    write(at / "saved" / "dataset_dict.json", json.dumps({"splits": ["train", "test"]}))
    for split, shards in {"train": [table[:260], table[260:520]], "test": [table[520:]]}.items():
        names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
        for name, shard in zip(names, shards, strict=True):
            write_arrow(at / "saved" / split / name, shard, 50, pa.ipc.new_stream)
        state = {"_data_files": [{"filename": name} for name in names], "_fingerprint": "0123456789abcdef"}
        write(at / "saved" / split / "state.json", json.dumps(state | {"_split": split}, indent=2))
        write(at / "saved" / split / "dataset_info.json", json.dumps({"description": "", "features": {}}, indent=2))
    write_arrow(at / "saved" / "train" / "cache-0123456789abcdef.arrow", table[:30], 50, pa.ipc.new_stream)
    for number, below in enumerate(["lang=en/year=2021", "lang=de/year=2020", "lang=en/year=2020"]):
        part = table[200 * number : 200 * number + 200]
        write_arrow(at / "hive_arrow" / below / "part-0.arrow", part, 40)
        (at / "hive_parquet" / below).mkdir(parents=True)
        pq.write_table(part, at / "hive_parquet" / below / "part-0.parquet", row_group_size=40)
    (at / "hub").mkdir()
    shards = {"train-00000-of-00002": table[:240], "train-00001-of-00002": table[240:480]}
    for name, shard in (
        shards | {"validation-00000-of-00001": table[480:550], "test-00000-of-00001": table[550:]}
    ).items():
        pq.write_table(shard, at / "hub" / f"{name}.parquet", row_group_size=40)
    large = pa.Table.from_pylist(records(length=12_000))
    write_arrow(at / "large.arrow", large, COUNT)
    pq.write_table(large, at / "large.parquet", row_group_size=10, compression="none", use_dictionary=False)
    ids = np.arange(COUNT)
    np.savez(at / "plain.npz", x=np.repeat(ids[:, None], 20, 1).astype("f4"), y=np.ones((COUNT, 7)), id=ids)
    np.save(at / "fortran.npy", np.asfortranarray(np.repeat(ids[:, None], 70, 1).astype("f4")))


def write_compressed(at, count, length):
    """Files in which a reader cannot seek, or only to a few places."""
    rows, ids = records(0, count, length), np.arange(count)
    write(at / "rows.jsonl.zst", zstd.compress(lines_of(rows)))
    write(at / "rows.csv.xz", lzma.compress(("id,text\n" + "".join(f"{r['id']},{r['text']}\n" for r in rows)).encode()))
    write(at / "rows.txt.gz", gzip.compress("".join(row["text"] + "\n" for row in rows).encode(), mtime=0))
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for row in rows:
            member = tarfile.TarInfo(f"{row['id']:04}.cls")
            member.size = len(content := row["text"].encode())
            archive.addfile(member, io.BytesIO(content))
    write(at / "rows.tar.zst", zstd.compress(stream.getvalue()))
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, at / "one_group.parquet", compression="zstd")
    pq.write_table(table, at / "groups.parquet", row_group_size=count // 6, compression="zstd")
    feather.write_feather(table, at / "one_batch.feather", "zstd")
    array = np.repeat(ids[:, None], length // 4, 1).astype("f4")
    np.savez_compressed(at / "rows.npz", x=array, id=ids)
    np.save(stream := io.BytesIO(), array)
    write(at / "rows.npy.gz", gzip.compress(stream.getvalue(), mtime=0))
    write(at / "tokens.bin.zst", zstd.compress((np.arange(count * length // 2) // 500).astype("<u2").tobytes()))
    # The long one is large enough, packed and unpacked, for a seek table with several points.
    noise = random.Random(0)
    noisy = lines_of(row | {"noise": noise.randbytes(90).hex()} for row in rows)
    write_zip(at / "rows.zip", {"rows.jsonl": noisy}, zipfile.ZIP_DEFLATED)


def write_tokens(at):
    tokens = np.arange(20_000)
    for number, part in enumerate([tokens[:12_345], tokens[12_345:]]):
        write(at / "raw" / f"shard_{number}.bin", part.astype("<u2").tobytes())
    np.save(at / "tokens.npy", tokens.astype("<i4"))
    for name, magic, version, dtype in ("gpt2", 20240520, 1, "<u2"), ("llama3", 20240801, 7, "<u4"):
        header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
        write(at / f"{name}.bin", header + tokens.astype(dtype).tobytes())
    starts = np.arange(141) ** 2
    lengths = np.diff(starts, append=len(tokens))
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(starts), len(starts) + 1)
    columns = lengths.astype("<i4"), (2 * starts).astype("<i8"), np.arange(len(starts) + 1, dtype="<i8")
    write(at / "megatron" / "documents.idx", index + b"".join(column.tobytes() for column in columns))
    write(at / "megatron" / "documents.bin", tokens.astype("<u2").tobytes())
    write(at / "large.bin", (np.arange(3_300_000) // 500 + 100).astype("<u2").tobytes())


def write_pictures(at):
    """A picture's bytes are its number."""
    for i in range(180):
        name, content = f"{CLASSES[i % 6]}/{i}.jpg", b"%d" % i
        write(at / "images" / name, content)
        if i < 120:
            write(at / "pictures" / ("val" if i >= 100 else "train") / name, content)
            write(at / "photos" / f"{i:04}.jpg", content)
            write(at / "masks" / f"{i:04}.png", b"%d" % (1000 + i))
        for number in range(3):
            if i < 48 + 18 * number:
                write(at / f"pictures_{number}" / name, content)
    caption = "word " * 40
    write(at / "manifest.csv", "file,caption\n" + "".join(f"{CLASSES[i % 6]}/{i}.jpg,{caption}\n" for i in range(180)))
    write(at / "photos.csv", "id,label,caption\n" + "".join(f"{i},{i % 3},{caption}\n" for i in range(120)))


def write_zips(at):
    for name, method in ("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED):
        # The last member is too large to be read whole.
        members = files_in(at / "parts") | {"parts/part-12.jsonl": lines_of(records(COUNT, 750, 400))}
        write_zip(at / f"{name}.zip", members, method)
        write_zip(at / "tables.zip", {f"{name}/table.parquet": (at / "table.parquet").read_bytes()}, method)
    write_zip(at / "table.csv.zip", {"table.csv": (at / "table.csv").read_bytes()}, zipfile.ZIP_DEFLATED)
    write_zip(at / "images.zip", files_in(at / "images"), zipfile.ZIP_DEFLATED)
    write_zip(at / "hub.zip", files_in(at / "hub"), zipfile.ZIP_STORED)


def write_archive(at):
    with tarfile.open(HERE / "data.tar.xz", "x:xz") as archive:  # Fails where it exists.
        for path in sorted(filter(Path.is_file, at.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(at).as_posix())
            arrival = ARRIVALS[path.stem][0] if path.parent.name.startswith("grown") else 0
            member.size, member.mtime = path.stat().st_size, 1_700_000_000 + 3600 * arrival
            archive.addfile(member, io.BytesIO(path.read_bytes()))


def write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def states_of(program, cache_dir, state=None):
    """From a third of the way through the epoch, after its last batch, and after its loop."""
    for loader in runs.loaders_of(program, cache_dir, runs.SAVED_ON, state):
        steps, found = len(loader), {}
        assert steps >= 3
        for step, _ in enumerate(loader, 1):
            if name := {steps // 3: "middle", steps: "last batch"}.get(step):
                found[name] = loader.state_dict()
        return json.loads(json.dumps(found | {"end": loader.state_dict()}))


def splits_of(program):
    data = program()
    if data.splits_from is None:
        return ["train", *(split for split in ("val", "test") if getattr(data, split))]
    return ["train", "val", *["test"] * ("pictures" not in repr(data.splits_from))]


def entry_of(program, cache_dir, state):
    entry = {"state": state, "following": runs.following_on_both(program, cache_dir, state)}
    if len(splits := splits_of(program)) > 1:
        entry["sides"] = runs.sides_of(program, cache_dir, splits, state)
    return entry


def write_results(at, cache_dir):
    stored, fresh = {}, {}
    for name, program in programs(at).items():
        states = states_of(program, cache_dir)
        if name not in WITH_LAST_BATCH:
            del states["last batch"]
        stored[name] = {place: entry_of(program, cache_dir, state) for place, state in states.items()}
        fresh[name] = {"first pass": runs.first_pass(program, cache_dir)}
        if name in with_sides(at):
            fresh[name]["sides"] = runs.sides_of(program, cache_dir, splits_of(program))
    write_json("states.json", stored)
    write_json("fresh.json", fresh)


def write_changes(at, cache_dir):
    stored = {}
    for name, (first, second, third) in changing(at).items():
        before = states_of(first, cache_dir)
        after = states_of(second, cache_dir, before["middle"])
        cases = {
            "middle, before the change": (1, before["middle"]),
            "end, before the change": (1, before["end"]),
            "middle, after the change": (1, after["middle"]),
            "end, after the change": (1, after["end"]),
            "middle, between two changes": (2, after["middle"]),
        }
        stored[name] = {
            place: {"run": number, **entry_of([first, second, third][number], cache_dir, state)}
            for place, (number, state) in cases.items()
        }
    write_json("changes.json", stored)


def write_checkpoint(at):
    stop = SaveAndStop(HERE / "trainer.ckpt", "step")
    on_ranks(2, lambda: run(runs.trained_data(at), stop=stop))
    results = {f"fit on {size}": on_ranks(size, lambda: runs.resumed_fit(at)) for size in (1, 2)}
    write_json("trainer.json", results | {"validate": runs.validated(at)})


def write_cache(folder):
    with contextlib.chdir(runs.extract_data(folder)):
        for name in runs.CACHED:
            runs.first_pass(programs(runs.FIXED_FOLDER)[name], Path("cache"))
        shutil.copytree("cache", HERE / "cache", ignore=shutil.ignore_patterns("drafts", "*.lock"))


def main():
    with tempfile.TemporaryDirectory() as name:
        at, os.environ["XDG_CACHE_HOME"] = Path(name, "data"), name
        for writer in write_json_files, write_texts, write_tables, write_tokens, write_pictures, write_zips:
            writer(at)
        write_compressed(at / "long", 2000, 4800)
        write_compressed(at / "short", 400, 700)
        write_archive(at)
        warnings.filterwarnings("ignore", "A bad train record|.* is shuffled poorly|The training data has changed")
        write_checkpoint(at)
        write_results(at, Path(name, "cache"))
        write_changes(at, Path(name, "cache"))
        write_cache(Path(name, "copy"))


if __name__ == "__main__":
    main()
