"""Synthetic data for the benchmarks, and the little else that they share.

A record is about 650 bytes: an id, one of 100 labels, and a text of words with Zipf's frequencies. Files are sorted
by label, which is the hard case for a shuffle. A size is that of the file before compression, so a tar file, with
its headers and padding, holds fewer records.
"""

import argparse
import bz2
import gzip
import io
import itertools
import multiprocessing
import re
import sys
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MB = 1_000_000
LABELS = 100
_RECORD_BYTES, _TAR_RECORD_BYTES, _TEXT_BYTES = 650, 1536, 610
_CHUNK = 5000  # records; as a row group, 3.2 MB
_JSON = '{"id": %d, "label": %d, "text": "%s"}'
_ROW = np.dtype([("id", "<i8"), ("label", "<i8"), ("text", "u1", _RECORD_BYTES - 16)])


def count_of(name, megabytes):
    return int(megabytes * MB) // (_TAR_RECORD_BYTES if name == "tar" else _RECORD_BYTES)


def label_of(ids, count):
    return ids * LABELS // count


def write(name, folder, megabytes, *, repeat=False):
    """Makes one file. With `repeat`, its first records come over and over, which is quicker."""
    file_name, writer = FORMATS[name]
    path = Path(folder, file_name)
    writer(path, count_of(name, megabytes), repeat)
    return path


def _chunks(count, repeat, encode):
    """What `encode` makes of each list of (id, label, text)."""
    draw = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfw"))
    words = np.array(["".join(draw.choice(letters, size)) for size in draw.integers(2, 10, 20_000)], object)
    weights = 1 / np.arange(1, len(words) + 1)
    # Indexing this table is several times quicker than a weighted draw.
    table = draw.choice(words, 1 << 19, p=weights / weights.sum())
    encoded = None
    for start in range(0, count, _CHUNK):
        ids = np.arange(start, min(start + _CHUNK, count))
        if encoded is None or not repeat or len(ids) < _CHUNK:
            ends = np.cumsum(_TEXT_BYTES + draw.integers(-200, 201, len(ids))).tolist()
            prose = ""
            while len(prose) < ends[-1]:
                prose += " ".join(table[draw.integers(len(table), size=50_000)].tolist()) + " "
            texts = [prose[begin:end] for begin, end in itertools.pairwise([0, *ends])]
            encoded = encode(list(zip(ids.tolist(), label_of(ids, count).tolist(), texts, strict=True)))
        yield encoded


def _lines(template, records):
    return "".join([template % record for record in records]).encode()


def _write_lines(path, count, repeat, *, template=_JSON + "\n", header=b"", open_file=open):
    with open_file(path, "wb") as file:
        file.write(header)
        for data in _chunks(count, repeat, partial(_lines, template)):
            file.write(data)


def _write_gzip(path, count, repeat):
    """One member, unless it repeats."""
    if not repeat:
        return _write_lines(path, count, repeat, open_file=partial(gzip.open, compresslevel=6))
    with open(path, "wb") as file:
        file.writelines(_chunks(count, repeat, lambda records: gzip.compress(_lines(_JSON + "\n", records), 6)))


def _write_json_array(path, count, repeat):
    _write_lines(path, count, repeat, template=_JSON + ",\n", header=b"[\n")
    with open(path, "r+b") as file:
        file.seek(-2, io.SEEK_END)
        file.write(b"\n]")


def _write_parquet(path, count, repeat, *, one_group=False):
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": pa.int64(), "label": pa.int64(), "text": pa.string()})
    tables = _chunks(count, repeat, lambda records: pa.table(list(map(list, zip(*records, strict=True))), schema))
    with pq.ParquetWriter(path, schema) as writer:
        for table in [pa.concat_tables(tables)] if one_group else tables:
            writer.write_table(table, row_group_size=len(table))


def _rows(records):
    rows = np.zeros(len(records), _ROW)
    rows["id"], rows["label"], texts = zip(*records, strict=True)
    rows["text"] = np.array(texts, f"S{rows['text'].shape[1]}").view("u1").reshape(len(rows), -1)
    return rows


def _stream_array(file, count, repeat, field=None):
    """One field of the rows, or else each whole row as bytes."""
    dtype = _ROW[field] if field else np.dtype(("u1", _ROW.itemsize))
    header = {"descr": dtype.base.str, "fortran_order": False, "shape": (count, *dtype.shape)}
    np.lib.format.write_array_header_1_0(file, header)
    for rows in _chunks(count, repeat, _rows):
        file.write((rows[field] if field else rows).tobytes())


def _write_npy(path, count, repeat):
    with open(path, "wb") as file:
        _stream_array(file, count, repeat)


def _write_npz(path, count, repeat):
    with zipfile.ZipFile(path, "w") as archive:
        for field in _ROW.names:
            with archive.open(f"{field}.npy", "w", force_zip64=True) as file:
                _stream_array(file, count, repeat, field)


def _write_tar(path, count, repeat):
    """A record is one member, named by its id. Keys cannot repeat, so each header is made anew."""
    chunks = _chunks(count, repeat, lambda records: [(_JSON % record).encode() for record in records])
    with open(path, "wb") as file:
        for number, data in enumerate(itertools.chain.from_iterable(chunks)):
            info = tarfile.TarInfo(f"{number:09}.json")
            info.size = len(data)
            file.write(info.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


FORMATS = {
    "jsonl": ("data.jsonl", _write_lines),
    "jsonl-gzip": ("data.jsonl.gz", _write_gzip),
    "jsonl-bz2": ("data.jsonl.bz2", partial(_write_lines, open_file=bz2.open)),
    "jsonl-zstd-one-frame": ("data.jsonl.zst", partial(_write_lines, open_file=zstd.open)),
    "json-array": ("data.json", _write_json_array),
    # Padding the numbers gives these two the record size of the others.
    "text": ("data.txt", partial(_write_lines, template="%19d %19d %s\n")),
    "csv": ("data.csv", partial(_write_lines, template="%019d,%019d,%s\n", header=b"id,label,text\n")),
    "parquet": ("data.parquet", _write_parquet),
    "parquet-one-group": ("data.parquet", partial(_write_parquet, one_group=True)),
    "npy": ("data.npy", _write_npy),
    "npz": ("data.npz", _write_npz),
    "tar": ("data.tar", _write_tar),
}


def parser_of(description, megabytes, formats, choices=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=megabytes, help="default: %(default)s")
    parser.add_argument("--formats", nargs="+", default=formats, choices=choices or formats)
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    return parser


def in_new_process(function, *arguments, method="fork"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


def memory(field):
    """Of this process, in bytes: "VmRSS" is what it holds, and "VmHWM" its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print_row(*names)
    print("|---" * len(names) + "|", flush=True)
