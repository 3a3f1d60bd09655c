import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest

from lightning_shards import ShardsError
from lightning_shards.catalog.detect import as_source
from lightning_shards.formats import arrays
from lightning_shards.formats.arrays import Arrays
from tests.formats.windows import (
    assert_collates_as_its_records,
    assert_same_batch,
    batch_at,
    peak_of_a_pass,
    record_reads,
    records_at,
    scattered,
    window_of,
)
from tests.reading import indexed_of, read_all

TOKENS = np.arange(900 * 6, dtype=np.uint16).reshape(900, 6)
PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)
FORMS = {
    "tokens": TOKENS,
    "scalars": np.linspace(0, 1, 3000, dtype=np.float32),
    "images": TOKENS.reshape(90, 3, 4, 5).astype(np.uint8),
    "big-endian": TOKENS.astype(">i4"),
    "strings": np.array([f"wörd {i}" for i in range(500)]),
    "dates": np.arange(700).astype("datetime64[D]"),
    "structured": np.array([(i % 256, [i, -i]) for i in range(500)], PADDED),
    "unicode fields": np.array([(i,) for i in range(50)], [("名前", "<i4")]),
    "no rows": np.zeros((0, 4)),
}
SAVERS = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format 3.0")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "_DEFLATED_BLOCK", 4 << 10)


def assert_same_rows(records, array):
    assert len(records) == len(array)
    for record, row in zip(records, array, strict=True):
        assert (record.dtype, record.shape) == (row.dtype.newbyteorder("="), row.shape)
        assert np.all(record == row)


def npy_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_a_npy_record_is_a_row(tmp_path, form):
    np.save(tmp_path / "a.npy", FORMS[form])
    assert_same_rows(read_all(Arrays(tmp_path / "a.npy")), FORMS[form])
    window, ids = window_of(source := Arrays(tmp_path / "a.npy"))
    assert_same_rows(records_at(source, window, list(range(len(ids)))), FORMS[form][ids])


def test_a_compressed_npy_is_read(tmp_path):
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(npy_bytes(TOKENS)))
    assert_same_rows(read_all(Arrays(tmp_path)), TOKENS)
    assert_same_rows(read_all(Arrays(tmp_path, records="arrays")), [TOKENS])


@SAVERS
def test_a_npz_record_is_a_dict_of_rows(tmp_path, save):
    columns = {name: array[:50] for name, array in FORMS.items() if len(array)} | {"none": np.zeros((50, 0))}
    save(tmp_path / "a.npz", **columns)
    records = read_all(source := Arrays(tmp_path / "a.npz"))
    assert list(records[0]) == list(columns)
    for name, array in columns.items():
        assert_same_rows([record[name] for record in records], array)
    indexed = pickle.loads(pickle.dumps(indexed_of(source)))
    assert len(indexed.counts) > 1
    assert indexed.locate(42).endswith("a.npz, row 42")
    assert indexed.joined.any() == ("savez" in (indexed.index.advice or "")) == (save is not np.savez)


@SAVERS
def test_each_stored_array_can_be_a_record(tmp_path, save):
    stored = [np.arange(i % 90) for i in range(150)] + [*FORMS.values(), np.asfortranarray(TOKENS), np.array(3.5)]
    save(tmp_path / "a.npz", *stored)
    records = read_all(source := Arrays(tmp_path / "a.npz", records="arrays"))
    assert_same_rows(records, stored)
    assert all(record.flags.writeable for record in records)
    assert not indexed_of(source).joined.any()
    assert indexed_of(source).locate(77).endswith("a.npz, array 'arr_77'")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_streamed_zip_with_other_members_and_a_reordered_directory(tmp_path, method):
    class Pipe(io.BytesIO):
        def seek(self, *args):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w", method) as archive:
        archive.writestr("x.npy", npy_bytes(TOKENS))
        archive.writestr("about.json", "{}")
        archive.writestr("__MACOSX/._x.npy", "junk")
        archive.writestr("y.npy", npy_bytes(TOKENS[:, 0]))
        archive.filelist.reverse()
    (tmp_path / "a.npz").write_bytes(pipe.getvalue())
    assert_same_rows(read_all(Arrays(tmp_path, records="arrays")), [TOKENS[:, 0], TOKENS])
    assert_same_rows([record["x"] for record in read_all(Arrays(tmp_path))], TOKENS)


@pytest.mark.parametrize(("form", "records"), [("tokens", "rows"), ("structured", "rows"), ("tokens", "arrays")])
def test_a_record_is_writable_and_holds_nothing_else(tmp_path, form, records):
    np.save(tmp_path / "a.npy", FORMS[form])
    window, _ = window_of(source := Arrays(tmp_path, records))
    (record,) = records_at(source, window, [0])
    before = repr(record)
    assert record.base is None or record.base.nbytes == record.nbytes
    record[0] = 99
    assert repr(records_at(source, window, [0])[0]) == before != repr(record)


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "u4", "u8", "i1", ">i4", "i8", "f2", "f4", "f8", "c8"])
def test_batches_are_what_default_collate_gives(tmp_path, dtype):
    from torch.utils.data import default_collate

    np.save(tmp_path / "a.npy", TOKENS.astype(dtype))
    np.savez(tmp_path / "a.npz", x=TOKENS.astype(dtype), y=TOKENS[:, 0].astype("i8" if dtype == "u8" else dtype))
    for source in Arrays(tmp_path / "a.npy"), Arrays(tmp_path / "a.npz"):
        window, ids = window_of(source)
        rows = scattered(len(ids))
        assert_same_batch(batch_at(source, window, rows), default_collate(records_at(source, window, rows)))


def test_files_of_different_shapes_and_types_keep_their_own(tmp_path):
    stored = [TOKENS, TOKENS.astype("f4"), TOKENS[:, :2], TOKENS + 1, FORMS["strings"]]
    for number, array in enumerate(stored):
        np.save(tmp_path / f"{number}.npy", array)
    expected = [row for array in stored for row in array]
    window, ids = window_of(source := Arrays(tmp_path))
    rows = scattered(len(ids))
    assert_same_rows(records_at(source, window, rows), [expected[ids[row]] for row in rows])
    assert_collates_as_its_records(source, window, rows)
    assert_collates_as_its_records(source, window, [len(ids) - 1])


@pytest.mark.parametrize(("records", "expected"), [("rows", [1, 5]), ("arrays", [6])])
def test_a_subclass_decodes_the_array(tmp_path, records, expected):
    class Sums(Arrays):
        def decode(self, raw):
            return int(raw.sum())

    np.save(tmp_path / "a.npy", np.arange(4).reshape(2, 2))
    assert read_all(source := Sums(tmp_path, records)) == expected
    assert batch_at(source, window_of(source)[0], [0]).tolist() == expected[:1]


@pytest.mark.parametrize("records", ["rows", "arrays"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [object, [("a", "i4"), ("b", object)]])
def test_object_arrays_are_refused(tmp_path, save, records, dtype):
    save(tmp_path / "a", np.zeros(3, dtype))
    with pytest.raises(ShardsError, match=r"a\.np[yz].*object array"):
        indexed_of(Arrays(tmp_path, records))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (npy_bytes(TOKENS)[:-1], "truncated"),
        (npy_bytes(TOKENS)[:40], "truncated"),
        (gzip.compress(npy_bytes(TOKENS)[:-12]), "truncated"),
        (npy_bytes(TOKENS) * 2, "more data after"),
        (npy_bytes(TOKENS).replace(b"(900", b"(-90"), "header is corrupt"),
        (b"\x93NUMPY\1\0\x20\x4e" + b"[" * 20000, "header is corrupt"),
        (pickle.dumps([1, 2]), "not in the format"),
        (npy_bytes(np.array(1)), "no rows"),
        (npy_bytes(np.zeros((10**12, 0))), "rows are empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_npy_that_has_no_sound_rows_is_refused(tmp_path, data, cause):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(ShardsError, match=rf"a\.npy: .*{cause}"):
        indexed_of(Arrays(tmp_path))


@SAVERS
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data[:900] + b"\1\2\3" + data[903:], gzip.compress]
)
def test_a_damaged_npz_is_refused_before_training(tmp_path, save, damage):
    save(path := tmp_path / "a.npz", x=TOKENS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ShardsError, match=r"a\.npz.*(again|Decompress)"):
        indexed_of(Arrays(path))


def test_a_damaged_array_is_named_when_it_is_unpacked(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=TOKENS)
    path.write_bytes(path.read_bytes()[:900] + b"\1\2\3" + path.read_bytes()[903:])
    with pytest.raises(ShardsError, match=r"a\.npz, array 'x': .*corrupt.*again"):
        indexed_of(Arrays(path, unpack=True))


def test_a_method_other_than_deflate_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", npy_bytes(TOKENS))
    with pytest.raises(ShardsError, match=r"a\.npz: 'x\.npy' is packed with bzip2.*numpy\.savez"):
        indexed_of(Arrays(tmp_path))


def test_names_that_look_like_paths_stay_as_numpy_gives_them(tmp_path):
    names = ["/a/b", "a//b", "./a", "a\\b"]
    np.savez(tmp_path / "a.npz", **dict.fromkeys(names, TOKENS))
    assert list(read_all(Arrays(tmp_path))[0]) == names


def test_members_of_unequal_length_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(5), y=np.zeros((4, 2)))
    with pytest.raises(ShardsError, match=r"""a\.npz.*'x' has 5, 'y' has 4.*records="arrays\""""):
        indexed_of(Arrays(tmp_path))


def test_a_bare_npz_path_says_how_to_choose(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    assert len(read_all(as_source([tmp_path]))) == len(TOKENS)
    np.savez(tmp_path / "b.npz", x=TOKENS)
    with pytest.raises(ShardsError, match=r'b\.npz.*records="rows".*records="arrays"'):
        as_source([tmp_path])
    with pytest.raises(ShardsError, match="records='row'"):
        Arrays(tmp_path, "row")


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
@pytest.mark.parametrize(("records", "limit"), [("rows", 7999), ("arrays", 15999)])
def test_a_record_above_the_limit_is_refused(tmp_path, save, records, limit):
    save(tmp_path / "a", np.zeros((2, 1000)))
    with pytest.raises(ShardsError, match=r"a\.np[yz].*max_record_bytes"):
        indexed_of(Arrays(tmp_path, records, max_record_bytes=limit))
    assert read_all(Arrays(tmp_path, records, max_record_bytes=limit + 1))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_large_array_is_never_held_whole(tmp_path, save):
    save(tmp_path / "a", np.zeros((400, 100_000), np.uint8))
    peak, records = peak_of_a_pass(Arrays(tmp_path))
    assert records == 400
    assert peak < 16 << 20


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_block_reads_only_its_own_bytes(tmp_path, monkeypatch, save):
    save(tmp_path / "a", TOKENS)
    indexed, opens = indexed_of(Arrays(tmp_path)), record_reads(monkeypatch)
    next(indexed.read(1, 2))
    assert [entry[1:] for entry in opens] == [[indexed.sizes[1]] * 2]


def test_a_changed_file_fails_a_run_and_is_indexed_again_by_the_next(tmp_path):
    np.savez(tmp_path / "a.npz", x=TOKENS)
    indexed = indexed_of(Arrays(tmp_path))
    np.savez(tmp_path / "a.npz", x=TOKENS[:5])
    with pytest.raises(ShardsError, match="has changed"):
        next(indexed.read(1, 2))
    assert len(read_all(Arrays(tmp_path))) == 5
