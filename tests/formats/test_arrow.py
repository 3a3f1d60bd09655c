import gzip
import json
import mmap
import pickle
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from lightning_shards import Arrow, Parquet, ShardedDataModule, ShardsError
from lightning_shards.formats.arrow import buffers, slices
from lightning_shards.formats.arrow import source as arrow
from tests.formats.test_on_ranks import Verbatim, assert_right
from tests.formats.test_parquet import save as save_parquet
from tests.formats.test_parquet import simple, varied
from tests.formats.windows import assert_same_batch, batch_at, peak_of_a_pass, record_reads, scattered, window_of
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

WRITERS = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream}
FORMS = pytest.mark.parametrize("form", WRITERS)
CODECS = pytest.mark.parametrize("codec", [None, "lz4", "zstd"])


def save(path, table, rows=None, form="file", codec=None, **options):
    """`table` may be a list of batches."""
    batches = table if isinstance(table, list) else table.to_batches(rows)
    schema = table[0].schema if isinstance(table, list) else table.schema
    path.parent.mkdir(parents=True, exist_ok=True)
    with WRITERS[form](path, schema, options=pa.ipc.IpcWriteOptions(compression=codec, **options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


def every_type(count):
    ids = range(count)
    texts = pa.array([None if i % 9 == 0 else f"a text that is not inline {i}" * (i % 3) for i in ids])
    views = texts.cast(pa.string_view())
    pairs = pa.array(range(0, count + 1), pa.int32())
    columns = {
        "views": views,
        "views out of order": pa.concat_arrays([views[count // 2 :], views[: count // 2]]),
        "listed views": pa.LargeListArray.from_arrays(pairs, views.cast(pa.binary_view())),
        "listed words": pa.ListArray.from_arrays(pairs, texts.dictionary_encode()),
        "flags": [[None if j == 2 else j % 2 == 0 for j in range(i % 5)] for i in ids],
        "grid": [[list(range(j)) for j in range(i % 4)] for i in ids],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(count * 6.0).reshape(count, 2, 3)),
        "no fields": pa.array([{}] * count, pa.struct([])),
        "interval": pa.array([(i, 2, 3) for i in ids], pa.month_day_nano_interval()),
    }
    table = varied(count)
    for name, column in columns.items():
        table = table.append_column(name, [column])
    return table


def assert_right_on_ranks(source, records, **options):
    data = Verbatim(source, batch_size=16, shuffle_buffer="16KB", **options)
    for world_size in (1, 3):
        loaders = [data.loader("train", rank=rank, world_size=world_size) for rank in range(world_size)]
        ranks = [[(loader.batch_info(at), batch) for at, batch in enumerate(loader)] for loader in loaders]
        assert_right(world_size, ranks, records)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrow, "_WHOLE_BATCH", 8 << 10)
    monkeypatch.setattr(arrow, "_JOINED_BLOCK", 4 << 10)
    monkeypatch.setattr(arrow, "_WIDEST", 1)
    monkeypatch.setattr(buffers, "_WHOLE", 200)
    monkeypatch.setattr(buffers, "_STEP", 300)


@CODECS
@pytest.mark.parametrize(("form", "rows"), [("file", 3), ("stream", 13), ("stream", 70), ("file", None)])
def test_records_are_what_to_pylist_gives(tmp_path, small_blocks, form, rows, codec):
    table = every_type(100)
    source = Arrow(save(tmp_path / "a.arrow", table, rows, form, codec))
    assert repr(read_all(source)) == repr(table.to_pylist())
    assert codec or not indexed_of(source).joined.any()


@pytest.mark.parametrize(("form", "rows", "codec"), [("stream", 5, None), ("file", None, None), ("file", 150, "lz4")])
def test_each_record_comes_once_on_any_ranks(tmp_path, small_blocks, form, rows, codec):
    table = every_type(200)
    assert_right_on_ranks(Arrow(save(tmp_path / "a.feather", table, rows, form, codec)), table.to_pylist())


def test_batches_are_those_of_parquet(tmp_path):
    table = varied(200).select(["id", "score", "flag", "blob", "category"])
    sources = Arrow(save(tmp_path / "a.arrow", table)), Parquet(save_parquet(tmp_path / "a.parquet", table))
    assert_same_batch(*(next(iter(ShardedDataModule(val=one, batch_size=64).loader("val"))) for one in sources))
    window, ids = window_of(sources[0])
    assert batch_at(sources[0], window, scattered(len(ids)))["id"].tolist() == [ids[at] for at in scattered(len(ids))]


@FORMS
def test_uneven_and_empty_batches_and_files(tmp_path, form):
    (batch,) = simple(903).to_batches()
    cuts = [(0, 0), (0, 1), (1, 1), (1, 900), (900, 902), (902, 903), (903, 903)]
    save(tmp_path / "1.arrow", [batch[start:stop] for start, stop in cuts], form=form)
    save(tmp_path / "2.arrow", simple(0), form=form)
    assert read_all(Arrow(tmp_path)) == batch.to_pylist()
    assert pickle.loads(pickle.dumps(indexed_of(Arrow(tmp_path)))).locate(901).endswith("1.arrow, row 901")


def test_the_stream_format_from_before_arrow_0_15(tmp_path):
    options = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    assert read_all(Arrow(save(tmp_path / "a.arrow", simple(50), 7, "stream", **options))) == simple(50).to_pylist()


@pytest.mark.parametrize(("form", "deltas"), [("stream", False), ("stream", True), ("file", True)])
def test_dictionaries_that_grow_or_are_replaced(tmp_path, form, deltas):
    def batch(number):
        words = [f"word {i}" for i in range(0 if deltas else 9 * number, 9 * number + 9)]
        column = pa.DictionaryArray.from_arrays(pa.array([len(words) - 1, None, 0], pa.int8()), words)
        return pa.record_batch({"same": pa.array(["a", "b", "a"]).dictionary_encode(), "word": column})

    batches = list(map(batch, range(12)))
    path = save(tmp_path / "a.arrow", batches, form=form, emit_dictionary_deltas=deltas)
    assert read_all(Arrow(path)) == pa.Table.from_batches(batches).to_pylist()


@pytest.mark.parametrize("codec", [None, "lz4"])
def test_only_the_named_columns_are_read_in_their_order(tmp_path, monkeypatch, codec):
    noise = np.random.default_rng(0).bytes
    table = every_type(100).add_column(1, "image", [[noise(20_000) for _ in range(100)]])
    path, names = save(tmp_path / "a.arrow", table, codec=codec), ["grid", "views", "id"]
    monkeypatch.setattr(mmap, "mmap", lambda *args, **options: open("/"))  # noqa: SIM115 - an OSError
    indexed, opens = indexed_of(Arrow(path, names)), record_reads(monkeypatch)
    assert [row for block in indexed.read(0, len(indexed.counts)) for row in block] == table.select(names).to_pylist()
    assert sum(read for _, _, read in opens) < path.stat().st_size / 10
    assert list(read_all(Arrow(path, names))[0]) == names


def test_missing_repeated_and_unsupported_columns_are_named(tmp_path):
    union = pa.UnionArray.from_dense(pa.array([0], pa.int8()), pa.array([0], pa.int32()), [pa.array(["a"])])
    runs = pa.RunEndEncodedArray.from_arrays([1], [5])
    columns = [[1], [2], union, runs, pa.array([[1]], pa.list_view(pa.int8())), ["last"]]
    path = save(tmp_path / "a.arrow", pa.table(columns, names=["x", "x", "union", "runs", "view", "y"]))
    for names, message in [
        (["z"], r"has no column 'z'.*\['x', "),
        (None, "has two columns named 'x'"),
        *(([name], f"column '{name}' holds the type .*columns=") for name in ("union", "runs", "view")),
    ]:
        with pytest.raises(ShardsError, match=rf"a\.arrow.*{message}"):
            indexed_of(Arrow(path, names))
    assert read_all(Arrow(path, ["y"])) == [{"y": "last"}]


@CODECS
def test_a_huge_batch_is_read_in_bounded_memory(tmp_path, codec):
    count = 400_000
    texts = pa.array(np.arange(count)).cast(pa.string())
    table = pa.table({"x": np.arange(count), "text": pa.compute.utf8_lpad(texts, 100)})
    source = Arrow(save(tmp_path / "a.arrow", table, codec=codec))
    peak, records = peak_of_a_pass(source)
    assert records == count and peak < table.nbytes / 3
    indexed, before = indexed_of(source), pa.total_allocated_bytes()
    for block in indexed.read(len(indexed.counts) - 3, len(indexed.counts)):
        assert pa.total_allocated_bytes() - before < table.nbytes / 5
        last = block[-1]
    assert last == table[-1:].to_pylist()[0]
    assert ("chunksize" in ShardedDataModule(source, shuffle=False).plan(world_size=8).reason) == bool(codec)


def test_repeated_strings_count_at_their_size_in_memory(tmp_path):
    texts = pa.array([f"{i % 3}".rjust(5000) for i in range(2000)]).dictionary_encode()
    indexed = indexed_of(Arrow(save(tmp_path / "a.arrow", pa.table({"text": texts}))))
    assert indexed.sizes.sum() == pytest.approx(2000 * 5000, rel=0.05) and indexed.sizes.max() < 2 << 20


@CODECS
@pytest.mark.parametrize(("form", "rows"), [("stream", 10), ("stream", 300), ("file", None)])
def test_a_url_gives_the_records_and_fingerprint_of_the_local_file(tmp_path, small_blocks, form, rows, codec):
    local = Arrow(save(tmp_path / "a.arrow", simple(900), rows, form, codec))
    with HttpServer(tmp_path) as server:
        assert read_all(remote := Arrow(f"{server.url}/a.arrow")) == simple(900).to_pylist()
        assert indexed_of(remote).fingerprint() == indexed_of(local).fingerprint()


def test_small_batches_do_not_cost_a_request_each(tmp_path):
    save(tmp_path / "a.arrow", simple(40_000), 100, "stream")
    with HttpServer(tmp_path) as server:
        indexed = indexed_of(Arrow(f"{server.url}/a.arrow"))
        assert len(server.requests) < 20
        next(indexed.read(0, 1))
        before = len(server.requests)
        assert len(next(indexed.read(7, 8))) > 300
        assert len(server.requests) - before <= 2


@pytest.mark.parametrize(
    ("form", "damage", "cause"),
    [
        ("file", lambda data: data[:-100], "does not end in an Arrow footer"),
        ("file", lambda data: data[:6], "does not end in an Arrow footer"),
        ("file", lambda data: data[:-100] + b"\xff" * 90 + data[-10:], "schema cannot be read"),
        ("file", lambda data: data[:8] + data[5000:], "cannot be read"),
        ("file", lambda data: b"FEA1" + data[4:], "Feather version 1.*write_feather"),
        ("file", lambda data: b"id,text\n", "another format"),
        ("file", gzip.compress, "Decompress"),
        ("stream", lambda data: data[:-100], "truncated"),
        ("stream", lambda data: data[:-8], "truncated, or its writer was not closed"),
        ("stream", lambda data: data[:50], "truncated"),
        ("stream", lambda data: data * 2, "more data after"),
        ("stream", lambda data: data.replace(struct.pack("<2i", 8, 16), struct.pack("<2i", 8, 1 << 30)), "order"),
        ("stream", lambda data: data.replace(struct.pack("<q", 500), struct.pack("<q", 1 << 50)), "bytes cannot"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, form, damage, cause):
    path = save(tmp_path / "a.arrow", simple(1000), 500, form)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ShardsError, match=rf"a\.arrow.*{cause}"):
        read_all(Arrow(path))


@pytest.mark.parametrize(("form", "codec"), [("file", None), ("stream", "lz4")])
def test_no_damage_gives_another_kind_of_error(tmp_path, form, codec):
    data, draw = save(tmp_path / "a.arrow", every_type(9), 5, form, codec).read_bytes(), np.random.default_rng(0)
    refused = 0
    for number in range(60):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[draw.integers(len(data), size=3)] = draw.integers(256, size=3)
        (path := tmp_path / f"{number}.arrow").write_bytes(damaged)
        try:
            list(Verbatim(Arrow(path)).loader("train"))
        except ShardsError as error:
            refused += path.name in str(error)
    assert refused > 10


def test_a_bad_value_fails_only_its_own_record(tmp_path):
    texts = pa.array([b"good", b"\xff", b"fine"]).view(pa.string())
    (block,) = indexed_of(Arrow(save(tmp_path / "a.arrow", pa.table({"text": texts})))).read(0, 1)
    with pytest.raises(ValueError, match="column 'text'"):
        block[1]
    assert block[2] == {"text": "fine"}


@pytest.mark.parametrize(("before", "place"), [(0, "the batch from row 0"), (777, "row 777")])
def test_a_record_above_the_limit_is_refused(tmp_path, before, place):
    path = save(tmp_path / "a.arrow", pa.table({"parts": [["short"]] * before + [["x" * 100_000, "y" * 100_000]]}))
    with pytest.raises(ShardsError, match=rf"a\.arrow, {place}.*max_record_bytes"):
        read_all(Arrow(path, max_record_bytes="100KB"))
    assert len(read_all(Arrow(path, max_record_bytes="201KB"))) == before + 1


def test_rows_that_are_too_large_together_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_ROOM", 100_000)
    path = save(tmp_path / "a.arrow", pa.table({"text": [""] * 90 + ["x" * 90_000] * 10}), codec="zstd")
    with pytest.raises(ShardsError, match=r"a\.arrow, rows 0 to 99.*fewer rows in a batch"):
        read_all(Arrow(path, max_record_bytes="100KB"))


def test_a_changed_file_fails_a_run_and_is_indexed_again_by_the_next(tmp_path):
    indexed = indexed_of(Arrow(path := save(tmp_path / "a.arrow", simple(50_000))))
    running = indexed.read(0, len(indexed.counts))
    first = next(running)
    save(path, simple(10, 1000))
    # What was read is a copy, and no map is left that the shorter file would turn into a SIGBUS.
    assert first[0] == {"id": 0, "text": "línea 0"}
    with pytest.raises(ShardsError, match="has changed"):
        list(running)
    assert read_all(Arrow(path)) == simple(10, 1000).to_pylist()


def test_without_pyarrow_the_error_gives_the_install_command(tmp_path):
    code = "import sys; sys.modules['pyarrow'] = None; from lightning_shards import Arrow; Arrow('a').index('.')"
    assert "pip install pyarrow" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def saved_dataset(folder, **state):
    """As `save_to_disk` leaves it after an earlier save in one shard, and a `map`."""
    names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
    for number, name in enumerate([*names, "data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"]):
        save(folder / name, simple(20, 20 * number), 7, "stream")
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names], **state}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def test_of_a_saved_data_set_only_the_listed_files_are_read(tmp_path):
    folder, records = saved_dataset(tmp_path / "train"), simple(80).to_pylist()
    assert_right_on_ranks(Arrow(folder), records[:40])
    assert read_all(Arrow(tmp_path)) == read_all(Arrow(folder / "*.arrow")) == records[:40]
    assert sum(map(len, Verbatim(Arrow(folder), sharding="files").loader("train"))) == 40
    with HttpServer(tmp_path) as server:
        assert read_all(Arrow(f"{server.url}/train/")) == records[:40]
    assert read_all(Arrow(folder / "cache-*")) == records[60:]
    assert read_all(Arrow([folder / "*2.arrow", folder / "data-00000-of-00001.arrow"])) == records[:60]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "data-00001-of-00002.arrow").unlink(), "lacks data-00001-of-00002.arrow"),
        (lambda folder: (folder / "state.json").unlink(), "holds cache-0123456789abcdef.arrow.*glob"),
        (lambda folder: (folder / "state.json").write_text("{"), r"state\.json should list"),
        (lambda folder: saved_dataset(folder, _indices_data_files=[{"filename": "i"}]), "flatten_indices"),
    ],
)
def test_a_saved_data_set_that_is_in_doubt_is_refused(tmp_path, damage, cause):
    damage(saved_dataset(tmp_path / "train"))
    with HttpServer(tmp_path) as server:
        for folder in tmp_path / "train", f"{server.url}/train/":
            with pytest.raises(ShardsError, match=cause):
                indexed_of(Arrow(folder))
