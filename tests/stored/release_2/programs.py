"""Programs written against the release, with public names only. Each is a function that makes a new DataModule."""

from functools import partial

import numpy as np

from lightning_shards import (
    Aligned,
    Arrays,
    Arrow,
    BadRecord,
    Csv,
    Files,
    FromDataset,
    Holdout,
    JsonLines,
    Mix,
    Parquet,
    ShardedDataModule,
    Shared,
    Tar,
    TextLines,
    Tokens,
    Weighted,
    read_files,
)

COUNT = 600
IDENTIFYING = "id", "value", "bytes", "cls", "label", "year", "left", "right"


def identity(record):
    """The numbers that tell which record this is, whatever their types. Texts and files start with such a number."""
    if isinstance(record, int | float):
        return [int(record)]
    if isinstance(record, dict):
        return [number for key in IDENTIFYING if key in record for number in identity(record[key])]
    if isinstance(record, str | bytes):
        return [int(record[:12].split()[0])]
    values = np.ravel(record)
    return [int(values[0]), int(values[-1]), len(values)] if len(values) > 1 else [int(values[0])]


class Identifies(ShardedDataModule):
    def collate(self, samples, split):
        return list(map(identity, samples))


class Rejects(Identifies):
    def transform(self, record, split):
        if identity(record)[0] % 23 == 5:
            raise BadRecord("It is damaged.")
        return record


class ReadsFiles(Identifies):
    def __init__(self, root, **options):
        super().__init__(root / "manifest.csv", **options)
        self.root = root

    def transform(self, record, split):
        return {"bytes": read_files(record["file"], root=self.root / "images")}


def items():
    return ({"id": i, "user": i % 41, "row": np.arange(3) * i} for i in range(COUNT))


def module(train=None, buffer="16KB", cls=Identifies, **options):
    return cls(train, **{"batch_size": 25, "seed": 7, "shuffle_buffer": buffer, "worker_type": "thread"} | options)


def tables(at):
    return {
        "arrow file": lambda: module(Arrow(at / "file.arrow")),
        "arrow stream": lambda: module(at / "stream.arrows"),
        "arrow columns": lambda: module(Arrow(at / "file.arrow", ["text", "id"])),
        "arrow of many columns": lambda: module(at / "wide.arrow", "100KB", batch_size=100),
        "arrow in one large batch": lambda: module(at / "large.arrow", "1MB"),
        "feather with lz4": lambda: module(at / "lz4.feather"),
        "feather with zstd": lambda: module(at / "zstd.feather"),
        "save_to_disk": lambda: module(at / "saved" / "train"),
        "hive parquet": lambda: module(Parquet(at / "hive_parquet", partitioning="hive")),
        "hive arrow": lambda: module(Arrow(at / "hive_arrow", ["id", "text", "year"], partitioning="hive")),
        "hive folders as a bare path": lambda: module(at / "hive_parquet"),
        "npz": lambda: module(Arrays(at / "plain.npz")),
        "npz columns": lambda: module(Arrays(at / "plain.npz", columns=["id", "y"])),
        "npy in fortran order": lambda: module(at / "fortran.npy", "40KB"),
    }


def compressed(at):
    """The files in long/ mix below 50%, and are read as they are. Those of the same kinds in short/ are unpacked."""
    kinds = {
        "zstd in one frame": (JsonLines, "rows.jsonl.zst"),
        "xz in one block": (Csv, "rows.csv.xz"),
        "small gzip": (TextLines, "rows.txt.gz"),
        "tar in one frame": (Tar, "rows.tar.zst"),
        "parquet in one row group": (Parquet, "one_group.parquet"),
        "parquet in some row groups": (Parquet, "groups.parquet"),
        "feather in one batch": (Arrow, "one_batch.feather"),
        "compressed npz": (Arrays, "rows.npz"),
        "compressed npy": (Arrays, "rows.npy.gz"),
        "compressed tokens": (partial(Tokens, length=1025, dtype="uint16", overlap=1), "tokens.bin.zst"),
        "deflated zip member": (JsonLines, "rows.zip"),
    }

    def as_it_is(kind, name):
        return module(kind(at / "long" / name), "1MB", batch_size=100)

    def unpacked(kind, name):
        return module(kind(at / "short" / name, unpack=True), "100KB")

    return {
        **{name: partial(as_it_is, *kind) for name, kind in kinds.items()},
        **{f"{name}, unpacked": partial(unpacked, *kind) for name, kind in kinds.items()},
        "zstd in one frame, as a bare path": partial(as_it_is, str, "rows.jsonl.zst"),
        "parquet in one row group, as a bare path": partial(as_it_is, str, "one_group.parquet"),
        "plain and compressed files, unpacked": lambda: module(
            JsonLines([at / "parts", at / "rows.jsonl.zst"], unpack=True)
        ),
    }


def paths(at):
    return {
        "stored zip": lambda: module(at / "stored.zip"),
        "deflated zip": lambda: module(at / "deflated.zip"),
        "csv in a zip": lambda: module(at / "table.csv.zip"),
        "parquet in a stored zip": lambda: module(at / "tables.zip" / "stored" / "*.parquet"),
        "parquet in a deflated zip": lambda: module(at / "tables.zip" / "deflated"),
        "braces with a range": lambda: module(f"{at}/parts/part-{{08..11}}.jsonl"),
        "braces with a list": lambda: module(f"{at}/parts/part-{{11,08,10}}.jsonl"),
    }


def texts(at):
    def csv(name, **options):
        return lambda: module(Csv(at / name, **options))

    names = ["id", "score", "text"]
    return {
        "json array, indented": lambda: module(at / "indented.json"),
        "json array on one line": lambda: module(at / "line.json"),
        "json array of nested values": lambda: module(at / "nested.json"),
        "json array of arrays": lambda: module(at / "arrays.json"),
        "json array of scalars": lambda: module(at / "scalars.json"),
        "json array, large": lambda: module(at / "large.json", "1MB"),
        "json objects, indented": lambda: module(at / "objects.json"),
        "json field": lambda: module(JsonLines(at / "document.json", field="data")),
        "json field with a path": lambda: module(JsonLines(at / "document.json", field="more.rows")),
        "json field with a path and a star": lambda: module(JsonLines(at / "document.json", field="more.texts.*")),
        "json field star of an object": lambda: module(JsonLines(at / "keyed.json", field="*")),
        "json field star of an array": lambda: module(JsonLines(at / "line.json", field="*")),
        "json field dot": lambda: module(JsonLines(at / "objects.json", field=".")),
        "paragraphs": lambda: module(TextLines(at / "paragraphs.txt", records="paragraphs")),
        "paragraphs with crlf": lambda: module(TextLines(at / "paragraphs_crlf.txt", records="paragraphs"), "100KB"),
        "csv with one type": csv("numbers.csv", types="float32"),
        "csv with types": csv("table.csv", types={"id": "int32", "score": "float32"}),
        "csv with columns": csv("table.csv", columns=["text", "id"]),
        "csv with names": csv("headless.csv", names=names),
        "csv with names for its header": csv("table.csv", header=True, names=["id", "points", "words"]),
        "csv with skip_lines": csv("titled.csv", skip_lines=2),
        "csv with escapechar": csv("escaped.csv", escapechar="\\"),
        "csv with quotechar": csv("single_quotes.csv", quotechar="'"),
        "csv with a long delimiter": csv("colons.csv", delimiter="::", header=False, names=names),
        "csv with whitespace": csv("spaces.csv", delimiter="whitespace"),
        "csv with fill": csv("short.csv", fill=""),
        "csv with a sep line": csv("sep.csv"),
        "tsv": lambda: module(at / "table.tsv"),
        "shrink, bad lines": lambda: module(at / "bad.jsonl", on_error="shrink"),
        "shrink, bad files": lambda: module(Files(at / "images"), cls=Rejects, on_error="shrink"),
    }


def others(at):
    def images():
        return Files(at / "images", label="folder")

    def raw_tokens(**options):
        return Tokens(at / "raw", 32, dtype="uint16", **options)

    def parts():
        found = {"arrow": at / "file.arrow", "zip": at / "deflated.zip", "images": images(), "tokens": raw_tokens()}
        return found | {"json": JsonLines(at / "keyed.json", field="*"), "shared": Shared(items)}

    weights = {"arrow": 3, "zip": 1, "images": 2, "tokens": 2, "json": 1, "shared": 1}
    return {
        "files": lambda: module(at / "images"),
        "files with labels": lambda: module(images()),
        "files with classes": lambda: module(Files(at / "images", label="folder", classes=["dog", "cat", "bird"])),
        "files that match": lambda: module(Files(at / "images", match="cat/*"), batch_size=8),
        "files in a zip": lambda: module(Files(at / "images.zip", label="folder")),
        "files of a manifest": lambda: module(at, cls=ReadsFiles),
        "weighted files": lambda: module(Weighted(images(), "balanced")),
        "weighted dataset": lambda: module(Weighted(FromDataset(range(COUNT)), [i % 5 / 2 for i in range(COUNT)])),
        "raw tokens": lambda: module(raw_tokens()),
        "raw tokens with overlap": lambda: module(raw_tokens(overlap=5)),
        "npy tokens": lambda: module(Tokens(at / "tokens.npy", 33, overlap=1)),
        "llm.c tokens of 16 bits": lambda: module(Tokens(at / "gpt2.bin", 33, overlap=1)),
        "llm.c tokens of 32 bits": lambda: module(Tokens(at / "llama3.bin", 32)),
        "megatron tokens": lambda: module(Tokens(at / "megatron" / "documents.bin", 33, overlap=1)),
        "many tokens": lambda: module(Tokens(at / "large.bin", 1024, dtype="uint16"), "1MB", batch_size=200),
        "aligned files of records": lambda: module(Aligned({"left": at / "parts", "right": at / "file.arrow"})),
        "aligned folders": lambda: module(Aligned({"left": Files(at / "photos"), "right": Files(at / "masks")})),
        "aligned files and rows": lambda: module(Aligned({"left": Files(at / "photos"), "right": at / "photos.csv"})),
        "shared": lambda: module(Shared(items)),
        "mix": lambda: module(Mix(parts(), weights, length=900), "64KB"),
        "mix without weights": lambda: module(Mix(parts()), "64KB", batch_size=100),
        "mix of compressed files": lambda: module(
            Mix({"packed": at / "long" / "rows.jsonl.zst", "unpacked": Arrays(at / "short" / "rows.npz", unpack=True)}),
            "2MB",
            batch_size=100,
        ),
    }


def with_sides(at):
    """Those that have evaluation data."""

    def images():
        return Files(at / "images", label="folder")

    def both(**options):
        return {"val": Holdout(0.1, **options), "test": Holdout(0.2, **options)}

    def mix():
        return Mix({"text": at / "parts", "table": at / "table.parquet"}, {"text": 3, "table": 1}, length=500)

    return {
        "holdout": lambda: module(at / "parts", val=0.1),
        "holdout with a seed": lambda: module(at / "table.csv", val=Holdout(0.25, seed=3)),
        "holdout for test": lambda: module(at / "indented.json", test=0.1),
        "holdouts for val and test": lambda: module(at / "parts", **both()),
        "holdouts with two seeds": lambda: module(at / "parts", val=Holdout(0.1, seed=1), test=Holdout(0.1, seed=2)),
        "holdouts by group": lambda: module(at / "parts", **both(group="user")),
        "holdout by a group of texts": lambda: module(at / "table.parquet", val=Holdout(0.2, group="name")),
        "holdouts by stratum": lambda: module(at / "parts", **both(stratify="label")),
        "holdouts by group and stratum": lambda: module(at / "table.parquet", **both(group="user", stratify="label")),
        "holdout of tiny files": lambda: module(at / "tiny", "4KB", val=0.1, batch_size=8),
        "holdout of a zip": lambda: module(at / "deflated.zip", val=0.1),
        "holdout of parquet": lambda: module(at / "table.parquet", val=0.1),
        "holdout of arrow": lambda: module(at / "saved" / "train", val=0.1),
        "holdout of npz": lambda: module(Arrays(at / "plain.npz"), val=0.1),
        "holdouts of files": lambda: module(images(), **both()),
        "holdout of files by stratum": lambda: module(images(), val=Holdout(0.1, stratify="label")),
        "holdout of files in a zip": lambda: module(Files(at / "images.zip", label="folder"), val=0.1),
        "holdout of weighted files": lambda: module(Weighted(images(), "balanced"), val=0.1),
        "holdouts of tokens": lambda: module(Tokens(at / "raw", 33, dtype="uint16", overlap=1), **both()),
        "holdouts of a mix": lambda: module(mix(), **both()),
        "holdout of a mix by group": lambda: module(mix(), val=Holdout(0.1, group="user")),
        "holdout of aligned": lambda: module(Aligned({"left": at / "parts", "right": at / "file.arrow"}), val=0.1),
        "holdout of a dataset": lambda: module(FromDataset(range(COUNT)), val=0.1),
        "holdout of shared": lambda: module(Shared(items), val=0.1),
        "holdouts of large json lines": lambda: module(at / "large.jsonl", "1MB", val=0.03, test=0.06),
        "holdout of large parquet": lambda: module(at / "large.parquet", "1MB", val=0.05),
        "holdout of large arrow": lambda: module(at / "large.arrow", "1MB", val=0.01),
        "holdout of many tokens": lambda: module(Tokens(at / "large.bin", 4096, dtype="uint16"), "1MB", val=0.01),
        "holdout of one frame": lambda: module(at / "long" / "rows.jsonl.zst", "1MB", val=0.1, batch_size=100),
        "holdout of one frame, unpacked": lambda: module(
            JsonLines(at / "short" / "rows.jsonl.zst", unpack=True), "100KB", val=0.1
        ),
        "splits_from": lambda: module(splits_from=at / "hub"),
        "splits_from save_to_disk, with a holdout": lambda: module(splits_from=at / "saved", val=0.05),
        "splits_from files": lambda: module(splits_from=Files(at / "pictures", label="folder"), batch_size=8),
        "splits_from a zip": lambda: module(splits_from=at / "hub.zip"),
    }


def programs(at):
    return tables(at) | compressed(at) | paths(at) | texts(at) | others(at) | with_sides(at)


def changing(at):
    """Three runs in a row, each with more data than the one before."""

    def runs(data, first="continue", **options):
        return [
            lambda run=run: module(data(run), on_change="continue" if run else first, **options) for run in range(3)
        ]

    def grown(run):
        return at / f"grown_{run}"

    def appended(run):
        return sorted((at / "parts").iterdir())[: 2 + run]

    def mix(run):
        parts = {"text": grown(run), "table": at / "file.arrow", "zip": at / "stored.zip"}
        weights = [{"text": 3, "table": 1}, {"text": 1, "table": 1, "zip": 2}, {"text": 2, "zip": 1}][run]
        return Mix({name: parts[name] for name in weights}, weights)

    def pictures(run):
        return Files(at / f"pictures_{run}", label="folder")

    return {
        "a folder that grows": runs(grown),
        "a folder that grows, unshuffled": runs(grown, shuffle=False),
        "a folder that grows, with holdouts": runs(grown, val=0.1, test=0.1),
        "a folder that grows, with a holdout by group": runs(grown, val=Holdout(0.2, group="user")),
        "more files, first without the option": runs(appended, first="raise"),
        "newer files, first without the option": runs(grown, first="raise"),
        "more pictures, with a holdout": runs(pictures, val=0.2, batch_size=4),
        "another mix": runs(mix, batch_size=50),
        "another mix, with a holdout": runs(mix, val=0.1, batch_size=50),
    }
