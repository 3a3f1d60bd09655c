"""Files as people have them. Each maker yields (name, data, what must come of it)."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_shards import Aligned, Arrays, Csv, JsonLines, TextLines
from lightning_shards.storage.compression.zstd_frames import zstd


def make_rows(count, noise=30):
    draw = random.Random(0)
    return [{"id": str(i), "text": f"café {draw.randbytes(draw.randrange(noise)).hex()}."} for i in range(count)]


# A prime count, in enough bytes for several blocks.
ROWS = make_rows(307)
TEXTS = [row["text"] for row in ROWS]
# Enough for several seek points in every codec that has them.
LARGE = make_rows(1601, noise=1000)


def save(name, data):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def lines(texts):
    return "".join(text + "\n" for text in texts)


def jsonl(rows):
    return lines(json.dumps(row, ensure_ascii=False) for row in rows)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def with_texts(texts):
    return [row | {"text": texts[i % len(texts)]} for i, row in enumerate(ROWS)]


def with_line(text, number, line):
    before = text.split("\n")
    return "\n".join([*before[: number - 1], line, *before[number - 1 :]])


def tar(members):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = len(data), tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def parquet(*groups):
    schema = pa.schema({"id": pa.string(), "text": pa.string()})
    with pq.ParquetWriter(stream := io.BytesIO(), schema) as writer:
        for rows in groups:
            writer.write_table(pa.Table.from_pylist(rows, schema))
    return stream.getvalue()


def arrays(write, *unnamed, **named):
    write(stream := io.BytesIO(), *unnamed, **named)
    return stream.getvalue()


CLEAN = {
    "txt": (TextLines, lines(TEXTS), TEXTS),
    "jsonl": (JsonLines, jsonl(ROWS), ROWS),
    "json": (JsonLines, json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n", ROWS),
    "csv": (Csv, table(ROWS), ROWS),
    "tsv": (Csv, table(ROWS, "\t"), ROWS),
}
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": zstd.compress,
    "xz": lambda raw: lzma.compress(raw, preset=0),
}


def any_text():
    for suffix, (source, text, records) in CLEAN.items():
        forms = {
            "bom": text.encode("utf-8-sig"),
            "crlf": text.replace("\n", "\r\n"),
            "cr": text.replace("\n", "\r"),
            "unended": text[:-1],
            "utf16": text.replace("\n", "\r\n").encode("utf-16"),
        }
        for form, data in forms.items():
            yield f"{suffix} {form}", save(f"{form}.{suffix}", data), records
        yield f"{suffix} cp1252", source(save(f"cp1252.{suffix}", text.encode("cp1252")), encoding="cp1252"), records
    rows = with_texts([f"one{mark}two" for mark in "\u2028\u2029\x85\f\r"])
    texts = [row["text"] for row in rows]
    yield "txt breaks", save("breaks.txt", lines(texts)), texts
    yield "jsonl breaks", save("breaks.jsonl", jsonl(rows).replace(", ", ",\r")), rows
    yield "csv breaks", save("breaks.csv", lines(["id,text", *(",".join(row.values()) for row in rows)])), rows
    texts = [text if i % 3 else "" for i, text in enumerate(TEXTS)]
    yield "txt blanks", save("blanks.txt", lines(texts)), texts
    parts = {"source": save("pair.en", lines(texts)), "target": save("pair.de", lines(TEXTS).replace("\n", "\r\n"))}
    yield "aligned", Aligned(parts), [{"source": a, "target": b} for a, b in zip(texts, TEXTS, strict=True)]


def json_forms():
    yield "jsonl blanks", save("blanks.jsonl", "\n" + jsonl(ROWS).replace("\n", "\n\n \t\r\n")), ROWS
    values = ["NaN", "Infinity", "-Infinity", "1" * 30, r'"\ud800"', "null", "[1, 2.5]", '{"a": true}']
    texts = [f'{{"id": {i}, "key{i % 3}": {values[i % len(values)]}}}' for i in range(307)]
    yield "jsonl odd values and keys", save("odd.jsonl", lines(texts)), list(map(json.loads, texts))
    for name in ["lines.ndjson", "LINES.JSONL", "lines.json"]:
        yield name, save(name, jsonl(ROWS)), ROWS
    rows = with_texts(['"], [', "\\", "},\n{"])
    yield "json on one line", save("array.json", json.dumps(rows)), rows


def csv_forms():
    rows = with_texts(["a\nb", 'say "hi"', "a,b\tc", "x\r\n\r\n9,y", '"', "null", "NA", "007", ""])
    yield "tsv quoted", save("quoted.tsv", table(rows, "\t")), rows
    rows = [*rows, {"id": "long", "text": 'a "line"\n' * 120_000}, *rows]
    yield "csv quoted", save("quoted.csv", table(rows)), rows
    forms = {
        "semicolons": table(ROWS, ";"),
        "tabs": table(ROWS, "\t"),
        "sep": "sep=;\n" + table(ROWS, ";"),
        "blanks": table(ROWS).replace("\n", "\n\n") + ",\n,\n",
        "title": "Sales report\n\n" + table(ROWS),
    }
    for form, text in forms.items():
        yield f"csv {form}", save(f"{form}.csv", text), ROWS
    yield "csv skip_lines", Csv(save("skip.csv", "Sales report\n" + table(ROWS)), skip_lines=1), ROWS
    rows = with_texts(['a 5" disk', "plain"])
    yield "csv inches", save("inches.csv", lines(["id,text", *(",".join(row.values()) for row in rows)])), rows
    rows = [row | {"id": '"' + row["id"]} if i % 50 == 7 else row for i, row in enumerate(ROWS)]
    yield "tsv lone quote", save("lone.tsv", lines(["id\ttext", *("\t".join(row.values()) for row in rows)])), rows


def compressed():
    large, small = jsonl(LARGE).encode(), jsonl(ROWS).encode()
    for suffix, compress in CODECS.items():
        parts = b"".join(compress(large[at : at + 200_003]) for at in range(0, len(large), 200_003))
        yield f"{suffix} in parts", save(f"parts.jsonl.{suffix}", parts), LARGE
        yield f"{suffix} csv", save(f"whole.csv.{suffix}", compress(table(ROWS).encode())), ROWS
    yield "gz padded", save("padded.jsonl.gz", gzip.compress(large, 1) + bytes(1000)), LARGE
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    frame = compressor.compress(large) + compressor.flush()
    assert zstd.get_frame_size(frame) == len(frame) and frame[5] >> 3 == 31 - 10
    yield "zst long", save("long.jsonl.zst", frame), LARGE
    yield "plain named gz", save("plain.jsonl.gz", small), ROWS
    yield "gz named plain", save("packed.jsonl", gzip.compress(small)), ROWS


def binary():
    yield "parquet uneven", save("uneven.parquet", parquet([], ROWS[:1], ROWS[1:250], [], ROWS[250:])), ROWS
    # In Thrift's compact form: a 64-bit field that holds the total, then the list of two row groups.
    field = b"\x16%c\x19\x2c"
    path = save("total.parquet", parquet(ROWS[:20], ROWS[20:50]).replace(field % (2 * 50), field % (2 * 3)))
    assert pq.read_metadata(path).num_rows == 3
    yield "parquet wrong total", path, ROWS[:50]
    rows = [row | {"text": row["id"] + "x" * 25_000} for row in ROWS]
    yield "parquet one large group", save("large.parquet", parquet(rows)), rows

    records = [{"__key__": f"v1.2/{'long' * (i % 40)}{i}", "seg.png": b"x" * i, "cls": b"%d" % i} for i in range(101)]
    members = [("v1.2/", b"")]
    for i, record in enumerate(records):
        members += [(f"{record['__key__']}.seg.png", record["seg.png"]), (f"v1.2/._{i}.cls", b"macOS")]
        members += [(f"{record['__key__']}.cls", record["cls"])]
    yield "tar", save("a.tar", tar(members)), records
    yield "tgz", save("a.tgz", gzip.compress(tar(members))), records

    x, y = np.arange(307 * 12).reshape(307, 12), np.arange(307)
    yield "npy", save("a.npy", arrays(np.save, x)), list(x)
    for write in (np.savez, np.savez_compressed):
        source = Arrays(save(f"{write.__name__}.npz", arrays(write, x=x, y=y)))
        yield write.__name__, source, [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]


def paths():
    """The working folder must be the home folder too."""
    for name in [".DS_Store", "._2.jsonl", "_SUCCESS", "2.jsonl.crc", "README.md", "README.txt"]:
        save(f"folder/{name}", b"\0clutter")
    for name, rows in {"1.jsonl": [], "2.jsonl": ROWS[:1], "10.jsonl": ROWS[1:99], "sub/1.jsonl": ROWS[99:]}.items():
        save(f"folder/{name}", jsonl(rows))
    yield "folder", Path("folder").absolute(), ROWS
    yield "odd name", str(save("my données/a [1].jsonl", jsonl(ROWS))), ROWS
    yield "home", "~/" + save("home.jsonl", jsonl(ROWS[:2])).name, ROWS[:2]


def faulty_records():
    """Only the rank that owns the record can know."""
    for suffix, (_, text, _) in CLEAN.items():
        data = text.replace("é", "e").encode().replace(b"cafe " + TEXTS[200][5:].encode(), b"caf\xe9")
        # An array's element is named by the line of its opening brace.
        line = data.count(b"\n", 0, data.index(b"\xe9")) + 1 - 2 * (suffix == "json")
        yield f"{suffix} latin", save(f"latin.{suffix}", data), rf"latin\.{suffix}, line {line}\b.*encoding="
    broken = with_line(jsonl(ROWS).replace("\n", "\n\n"), 401, '{"id": ').encode()
    yield "broken line", save("broken.jsonl", broken), r"broken\.jsonl, line 401: .*JSON"
    yield "broken line in gz", save("broken.jsonl.gz", gzip.compress(broken)), r"broken\.jsonl\.gz, line 401: .*JSON"
    deep = with_line(jsonl(ROWS), 200, "[" * 50_000 + "]" * 50_000)
    yield "deep", save("deep.jsonl", deep), r"deep\.jsonl, line 200: .*nest"
    two_lines_each = table(with_texts(["a\nb"]))
    for name, row in {"many": "1,2,3", "few": "1"}.items():
        path = save(f"{name}.csv", with_line(two_lines_each, 400, row))
        yield f"too {name} cells", path, rf"{name}\.csv, line 400: .*cell"


def faulty_files():
    """Every rank refuses these before its first batch."""
    parts = {"a": save("short.en", lines(TEXTS[1:])), "b": save("full.de", lines(TEXTS))}
    yield "unaligned", Aligned(parts), r"306.*short\.en.*307.*full\.de"
    yield "repeated column", save("twice.csv", "id,id\n1,2\n"), r"twice\.csv, line 1\b.*'id'"
    yield "doubtful title", save("titled.csv", "Sales report\n" + table(ROWS)), r"titled\.csv.*skip_lines=1"
    for suffix, compress in CODECS.items():
        data = compress(jsonl(ROWS).encode())
        yield f"{suffix} cut", save(f"cut.jsonl.{suffix}", data[:-20]), rf"cut\.jsonl\.{suffix}.*truncated"
        if suffix == "zst":  # Without its optional checksum, damage may decode.
            data = zstd.compress(jsonl(ROWS).encode(), options={zstd.CompressionParameter.checksum_flag: 1})
        damaged = data[:3000] + bytes([data[3000] ^ 0x55]) + data[3001:]
        yield f"{suffix} damaged", save(f"bad.jsonl.{suffix}", damaged), rf"bad\.jsonl\.{suffix}.*corrupt"
    members = [(f"{i}.{extension}", b"x") for extension in ("jpg", "cls") for i in range(50)]
    yield "scattered tar", save("scattered.tar", tar(members)), r"scattered\.tar.*--sort=name"
    objects = arrays(np.savez, x=np.array([{}, []], object))
    yield "objects", Arrays(save("objects.npz", objects)), r"objects\.npz.*pickle"
    save("mixed/a.jsonl", jsonl(ROWS))
    yield "mixed folder", save("mixed/b.csv", table(ROWS)).parent, r"several formats.*a\.jsonl.*b\.csv"
    yield "no match", Path("nothing-*.jsonl").absolute(), r"nothing-\*\.jsonl.*matches no file"
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    yield "lfs", save("pointer.parquet", pointer), r"pointer\.parquet is a Git LFS pointer"
    for suffix in ("txt", "jsonl", "csv"):
        source, text, _ = CLEAN[suffix]
        data = source(save(f"huge.{suffix}", with_line(text, 200, "1" * 5000)), max_record_bytes=1000)
        yield f"{suffix} too large", data, rf"huge\.{suffix}, line 200: .*max_record_bytes"
