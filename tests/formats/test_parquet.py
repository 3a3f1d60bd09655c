import datetime
import decimal
import gzip
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_shards import ShardedDataModule, ShardsError
from lightning_shards.formats.parquet import file as parquet_file
from lightning_shards.formats.parquet import source as parquet
from lightning_shards.formats.parquet.source import Parquet
from lightning_shards.reading.blocks import BlockReader
from lightning_shards.storage.stored import StoredFile
from tests.formats.windows import (
    assert_collates_as_its_records,
    assert_same_batch,
    batch_at,
    record_reads,
    records_at,
    scattered,
    window_of,
)
from tests.reading import indexed_of, read_all


def simple(count, start=0):
    ids = range(start, start + count)
    return pa.table({"id": pa.array(ids, pa.int64()), "text": pa.array([f"línea {i}" for i in ids], pa.string())})


def varied(count):
    ids = range(count)
    words = [None if i % 7 == 0 else f"word {i}" for i in ids]
    columns = {
        "id": pa.array(ids, pa.int32()),
        "maybe": [None if i % 3 else 2**60 + i for i in ids],
        "huge": pa.array([2**64 - 1 - i for i in ids], pa.uint64()),
        "score": pa.array([i / 3 for i in ids], pa.float32()),
        "flag": [i % 2 == 0 for i in ids],
        "word": words,
        "large": pa.array(words, pa.large_string()),
        "blob": [bytes([i % 256]) * (i % 5) for i in ids],
        "fixed": pa.array([b"%04d" % i for i in ids], pa.binary(4)),
        "category": pa.array([f"c{i % 4}" for i in ids]).dictionary_encode(),
        "tokens": [None if i % 11 == 0 else list(range(i % 4)) for i in ids],
        "vector": pa.array([[i, -i] for i in ids], pa.list_(pa.float32(), 2)),
        "a": [None if i % 5 == 0 else {"b": i, "turns": [{"say": word}]} for i, word in zip(ids, words, strict=True)],
        "a.b": list(ids),
        "pairs": pa.array([[("k", word)] for word in words], pa.map_(pa.string(), pa.string())),
        "when": [datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=i) for i in ids],
        "price": [decimal.Decimal(i) / 4 for i in ids],
        "nothing": pa.nulls(count),
    }
    if int(pa.__version__.partition(".")[0]) >= 21:  # Older ones cannot write all of these.
        columns["view"] = pa.array(words, pa.string_view())
        columns["json"] = pa.array([f"[{i}]" for i in ids], pa.json_())
        columns["uuid"] = pa.array([b"%016d" % i for i in ids], pa.uuid())
    return pa.table(columns)


def save(path, table, **options):
    pq.write_table(table, path, **options)
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(parquet, "_WHOLE_GROUP", 8 << 10)
    monkeypatch.setattr(parquet, "_JOINED_BLOCK", 4 << 10)


@pytest.mark.parametrize(("group", "widest"), [(13, 1), (150, 1), (150, 48)], ids=["small", "streamed", "sliced"])
def test_records_are_what_to_pylist_gives(tmp_path, small_blocks, monkeypatch, group, widest):
    monkeypatch.setattr(parquet, "_WIDEST", widest)
    path = save(tmp_path / "a.parquet", varied(300), row_group_size=group)
    expected = pq.ParquetFile(path).read().to_pylist()
    assert repr(read_all(Parquet(path))) == repr(expected)
    assert indexed_of(Parquet(path)).joined.any() == (group == 150)
    window, ids = window_of(source := Parquet(path))
    rows = scattered(len(ids))
    assert repr(records_at(source, window, rows)) == repr([expected[ids[row]] for row in rows])


def test_uneven_and_empty_row_groups_and_files(tmp_path):
    with pq.ParquetWriter(tmp_path / "1.parquet", simple(0).schema) as writer:
        for start, stop in [(0, 0), (0, 1), (1, 1), (1, 900), (900, 903), (903, 903)]:
            writer.write_table(simple(stop - start, start))
    save(tmp_path / "2.parquet", simple(0))
    pq.ParquetWriter(tmp_path / "3.parquet", simple(0).schema).close()
    (tmp_path / "_SUCCESS").touch()
    assert read_all(Parquet(tmp_path)) == simple(903).to_pylist()
    assert indexed_of(Parquet(tmp_path)).locate(901).endswith("1.parquet, row 901")


@pytest.mark.parametrize("total", [0, 3, 63])
def test_row_groups_are_trusted_over_the_footers_total(tmp_path, total):
    path = save(tmp_path / "a.parquet", simple(50), row_group_size=10)
    # In Thrift's compact form: a 64-bit field that holds 50, then the list of five row groups.
    field = b"\x16%c\x19\x5c"
    path.write_bytes(path.read_bytes().replace(field % (2 * 50), field % (2 * total)))
    assert pq.read_metadata(path).num_rows == total
    assert read_all(Parquet(path)) == simple(50).to_pylist()


def test_a_huge_row_group_is_read_in_bounded_memory(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 2**62, 3_000_000)
    path = save(tmp_path / "a.parquet", pa.table({"x": values}), row_group_size=len(values), compression="none")
    indexed = indexed_of(source := Parquet(path))
    assert indexed.joined[1:].all()
    assert "row_group_size" in ShardedDataModule(source, shuffle=False).plan(world_size=8).reason
    opens, before, peak = record_reads(monkeypatch), pa.total_allocated_bytes(), 0
    for number, block in enumerate(BlockReader(indexed).read(list(range(len(indexed.counts))))):
        peak = max(peak, pa.total_allocated_bytes() - before)
        assert block[-1] == {"x": values[indexed.offsets[number + 1] - 1]}
    assert peak < values.nbytes / 3
    assert max(read for _, _, read in opens) < 3 << 20
    assert sum(read for _, _, read in opens) < 1.05 * path.stat().st_size


@pytest.mark.parametrize("form", ["plain", "nested", "categorical", "prefixes"])
def test_repeated_strings_count_at_their_size_in_memory(tmp_path, form):
    texts = pa.array([f"{i % 3}".rjust(5000) for i in range(2000)])
    column = {
        "nested": pa.ListArray.from_arrays(range(0, 2001, 2), texts),
        "categorical": texts.dictionary_encode(),
    }.get(form, texts)
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if form == "prefixes" else {}
    indexed = indexed_of(Parquet(save(tmp_path / "a.parquet", pa.table({"text": column}), **options)))
    assert indexed.sizes.sum() == pytest.approx(2000 * 5000, rel=0.05)
    assert indexed.sizes.max() < 2 << 20


def test_a_small_row_group_takes_one_request_and_no_new_footer(tmp_path, monkeypatch):
    indexed = indexed_of(source := Parquet(save(tmp_path / "a.parquet", simple(1000), row_group_size=100)))
    assert "row_group_size" not in ShardedDataModule(source).plan(world_size=64).reason
    indexed = pickle.loads(pickle.dumps(indexed))
    list(indexed.read(0, 1))
    opens = record_reads(monkeypatch)
    assert [next(indexed.read(block, block + 1))[0]["id"] for block in (7, 2, 5)] == [700, 200, 500]
    assert [hint == read for _, hint, read in opens] == [True] * 3


def test_the_footer_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file._footers, "limit", 16 << 10)
    for number in range(8):
        save(tmp_path / f"{number}.parquet", simple(2, 2 * number))
    assert read_all(Parquet(tmp_path)) == simple(16).to_pylist()
    assert len(parquet_file._footers) == 3


def test_only_the_named_columns_are_read_in_their_order(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).bytes
    table = varied(100).add_column(1, "image", [[noise(10_000) for _ in range(100)]])
    path = save(tmp_path / "a.parquet", table)
    opens = record_reads(monkeypatch)
    assert repr(read_all(Parquet(path, ["a.b", "id"]))) == repr(table.select(["a.b", "id"]).to_pylist())
    assert sum(read for _, _, read in opens) < path.stat().st_size / 4


def test_a_missing_column_names_the_file_and_its_columns(tmp_path):
    save(tmp_path / "1.parquet", simple(3))
    save(tmp_path / "2.parquet", simple(3).rename_columns(["id", "body"]))
    with pytest.raises(ShardsError, match=r"2\.parquet has no column 'text'.*\['id', 'body'\]"):
        indexed_of(Parquet(tmp_path, columns=["text"]))


def test_a_repeated_column_name_is_refused_unless_left_out(tmp_path):
    path = save(tmp_path / "a.parquet", pa.table([[1], [2], [3]], names=["x", "x", "y"]))
    with pytest.raises(ShardsError, match="two columns named 'x'"):
        indexed_of(Parquet(path))
    assert read_all(Parquet(path, ["y"])) == [{"y": 3}]


@pytest.mark.parametrize("columns", ["text", [], ["a", "a"], [1], {"a"}])
def test_columns_must_be_a_list_of_names(columns):
    with pytest.raises(ShardsError, match="list of different names"):
        Parquet("a.parquet", columns)


def test_files_of_different_schemas_keep_their_own_values(tmp_path):
    tables = [simple(40), pa.table({"id": ["a"] * 30}), simple(20, 40), simple(9).select(["text", "id"])]
    for number, table in enumerate(tables):
        save(tmp_path / f"{number}.parquet", table, row_group_size=7)
    expected = [dict(sorted(record.items())) for table in tables for record in table.to_pylist()]
    window, ids = window_of(source := Parquet(tmp_path))
    rows = scattered(len(ids))
    assert repr(records_at(source, window, rows)) == repr([expected[ids[row]] for row in rows])
    assert_collates_as_its_records(source, window, rows)


def test_dictionaries_too_large_to_unite_still_share_a_window(tmp_path):
    expected = []
    for number in range(4):
        words = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), [f"{number} {i}" for i in range(100)])
        table = pa.table({"word": words, "nested": pa.StructArray.from_arrays([words], ["word"])})
        save(tmp_path / f"{number}.parquet", table)
        expected += table.to_pylist()
    window, ids = window_of(source := Parquet(tmp_path))
    assert records_at(source, window, list(range(len(ids)))) == [expected[number] for number in ids]


def test_batches_are_what_default_collate_gives(tmp_path):
    from torch.utils.data import default_collate

    path = save(tmp_path / "a.parquet", varied(200).append_column("text", simple(200)["text"]), row_group_size=30)
    window, ids = window_of(source := Parquet(path, ["text", "id", "flag", "blob", "category", "a.b"]))
    rows = scattered(len(ids))
    assert_same_batch(batch_at(source, window, rows), default_collate(records_at(source, window, rows)))
    for column in ["huge", "word", "tokens", "a", "when"]:
        window, _ = window_of(source := Parquet(path, ["id", column]))
        assert_collates_as_its_records(source, window, rows)


def test_a_subclass_decodes_the_dict(tmp_path):
    class Doubled(Parquet):
        def decode(self, raw):
            return 2 * raw["id"]

    class Paired(Parquet):
        def read_blocks(self, file, blocks):
            return ([(raw["id"], raw["text"]) for raw in block] for block in super().read_blocks(file, blocks))

    path = save(tmp_path / "a.parquet", simple(20), row_group_size=6)
    assert read_all(source := Doubled(path)) == list(range(0, 40, 2))
    assert batch_at(source, window_of(source)[0], [0, 1]).tolist() == [0, 2]
    assert read_all(Paired(path))[7] == (7, "línea 7")


def test_a_bad_value_fails_only_its_own_record(tmp_path):
    texts = pa.array([b"good", b"\xff", b"fine"]).view(pa.string())
    window, _ = window_of(source := Parquet(save(tmp_path / "a.parquet", pa.table({"text": texts}))))
    with pytest.raises(ValueError, match="column 'text'"):
        records_at(source, window, [0, 1])
    with pytest.raises(ValueError, match="column 'text'"):
        batch_at(source, window, [0, 1])
    assert records_at(source, window, [2, 0]) == [{"text": "fine"}, {"text": "good"}]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"id,text\n", "another format"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "footer cannot be read"),
        (lambda data: data[:4] + data[5000:], "outside the file"),
        (lambda data: data[:100] + b"\xff\xff" + data[102:], "row group 0 cannot be read"),
        (gzip.compress, "Decompress"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, cause):
    path = save(tmp_path / "a.parquet", simple(1000), write_page_checksum=True, compression="none", store_schema=False)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ShardsError, match=rf"a\.parquet.*{cause}"):
        read_all(Parquet(path))


def test_a_storage_error_passes_through_pyarrow(tmp_path, small_blocks, monkeypatch):
    indexed = indexed_of(Parquet(save(tmp_path / "a.parquet", simple(2000))))
    next(indexed.read(0, 1))

    def refuse(stored, offset=0, size=None):
        raise ShardsError("a.parquet: the server keeps failing")

    monkeypatch.setattr(StoredFile, "open", refuse)
    with pytest.raises(ShardsError, match="the server keeps failing"):
        next(indexed.read(0, 1))


@pytest.mark.parametrize(("before", "place"), [(0, "row group 0"), (777, "row 777")])
def test_a_record_above_the_limit_is_refused(tmp_path, before, place):
    path = save(tmp_path / "a.parquet", pa.table({"parts": [["short"]] * before + [["x" * 100_000, "y" * 100_000]]}))
    with pytest.raises(ShardsError, match=rf"a\.parquet, {place}.*max_record_bytes"):
        read_all(Parquet(path, max_record_bytes="100KB"))
    assert len(read_all(Parquet(path, max_record_bytes="200KB"))) == before + 1


def test_deep_nesting_is_refused(tmp_path):
    column = pa.array([1])
    for _ in range(300):
        column = pa.StructArray.from_arrays([column], ["x"])
    path = save(tmp_path / "a.parquet", pa.table({"x": column}), store_schema=False)
    with pytest.raises(ShardsError, match=r"a\.parquet.*(deep|depth)"):
        read_all(Parquet(path))


def test_a_changed_file_fails_a_run_and_is_indexed_again_by_the_next(tmp_path):
    indexed = indexed_of(Parquet(path := save(tmp_path / "a.parquet", simple(10))))
    next(indexed.read(0, 1))
    save(path, simple(10, 1000))
    with pytest.raises(ShardsError, match="has changed"):
        next(indexed.read(0, 1))
    assert read_all(Parquet(path)) == simple(10, 1000).to_pylist()
    assert indexed_of(Parquet(path)).fingerprint() != indexed.fingerprint()


def test_without_pyarrow_the_error_gives_the_install_command(tmp_path, monkeypatch):
    indexed_of(Parquet(path := save(tmp_path / "a.parquet", simple(3))))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ShardsError, match="pip install pyarrow"):
        indexed_of(Parquet(path))
