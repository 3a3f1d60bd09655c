import bz2
import gzip
import io
import lzma
import sys
import tarfile
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import ShardsError
from lightning_shards.formats.tar import source as tar
from lightning_shards.formats.tar.headers import members, padded
from lightning_shards.formats.tar.source import Tar
from tests.formats.windows import (
    peak_of_a_pass,
    record_reads,
    records_at,
    window_of,
)
from tests.reading import indexed_of, read_all

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
RECORDS = [{"__key__": f"{'long' * (i % 40)}/{i}", "jpg": b"x" * (i * 7), "cls": b"%d" % i} for i in range(120)]


def member(name, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def packed(entries, form=tarfile.PAX_FORMAT, **options):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=form, encoding="utf-8", **options) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def members_of(records):
    return [member(f"{one['__key__']}.{name}", one[name]) for one in records for name in one if name != "__key__"]


def source_of(folder, data, name="a.tar", **options):
    (folder / name).write_bytes(data)
    return Tar(folder, **options)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.tar", bytes),
        ("a.tgz", gzip.compress),
        ("a.tar.bz2", bz2.compress),
        ("a.tar.xz", lambda data: lzma.compress(data, preset=0)),
        ("a.tar.zst", zstd.compress),
        ("a.tar.gz", bytes),
    ],
)
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_with_one_key_make_a_record(tmp_path, name, compress, form):
    source = source_of(tmp_path, compress(packed(members_of(RECORDS), form)), name)
    assert read_all(source) == RECORDS
    assert indexed_of(source).locate(80).endswith(f"{name}, key '/80'")


def test_the_key_ends_at_the_base_names_first_dot_and_the_rest_is_ignored(tmp_path):
    entries = [
        member("v1.2", type=tarfile.DIRTYPE),
        member("v1.2/._a.seg.png", b"resource fork"),
        member("v1.2/a.seg.png", b"1"),
        member("v1.2/.DS_Store", b"x" * 70_000),
        member("v1.2/._a.JPEG", b"resource fork"),
        member("v1.2/a.JPEG", b"2"),
        member("v1.2/LICENSE", b"text"),
        member("latest", type=tarfile.SYMTYPE, linkname="v1.2"),
        member("pipe.x", type=tarfile.FIFOTYPE),
        member("__meta__/stats.json", b"{}"),
        member("old.dir/", type=tarfile.AREGTYPE),
        member("caf\udce9.txt"),
    ]
    assert read_all(source_of(tmp_path, packed(entries, pax_headers={"comment": "made by git"}))) == [
        {"__key__": "v1.2/a", "seg.png": b"1", "jpeg": b"2"},
        {"__key__": "caf\udce9", "txt": b""},
    ]


def test_archives_joined_with_cat_or_empty_are_read(tmp_path):
    (tmp_path / "empty.tar").write_bytes(packed([]))
    data = packed(members_of(RECORDS[:3])) + packed(members_of(RECORDS[3:9]))
    assert read_all(source_of(tmp_path, gzip.compress(data))) == read_all(source_of(tmp_path, data)) == RECORDS[:9]


def test_members_that_are_not_adjacent_are_refused(tmp_path):
    entries = members_of(RECORDS[:1] + RECORDS[40:41])
    with pytest.raises(ShardsError, match=r"a\.tar.*'/0' are not adjacent.*--sort=name"):
        indexed_of(source_of(tmp_path, packed(entries[::2] + entries[1::2])))


def test_equal_hashes_alone_are_no_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(tar, "hash", len, raising=False)
    assert read_all(source_of(tmp_path, packed(members_of(RECORDS)))) == RECORDS


def test_a_record_split_between_archives_is_refused_but_a_key_may_recur(tmp_path):
    entries = members_of(RECORDS[:3])
    source_of(tmp_path, packed(entries[:4]), "1.tar")
    assert len(read_all(source_of(tmp_path, packed(entries[2:]), "2.tar"))) == 4
    source_of(tmp_path, gzip.compress(packed(entries[:3])), "1.tar")
    with pytest.raises(ShardsError, match=r"'long/1' are split between .*1\.tar and .*2\.tar"):
        indexed_of(source_of(tmp_path, gzip.compress(packed(entries[3:])), "2.tar"))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (member("b.jpg", type=tarfile.SYMTYPE, linkname="a.jpg"), "'b.jpg'.*link.*--dereference"),
        (member("b.jpg", type=tarfile.LNKTYPE, linkname="a" * 200), "'b.jpg'.*link"),
        (member("b.bin", type=tarfile.GNUTYPE_SPARSE), "'b.bin'.*sparse"),
        (member("x", pax_headers={"GNU.sparse.major": "1", "GNU.sparse.name": "b.bin"}), "'b.bin'.*sparse"),
        (member("b.bin", type=b"M"), "'b.bin'.*another volume"),
        (member("a.JPG"), "already has an entry 'jpg'"),
        (member("a.__key__"), "already has an entry"),
        (member("b.jpg", pax_headers={"size": "-5"}), "pax header is corrupt"),
    ],
)
def test_a_member_that_cannot_be_read_right_is_refused(tmp_path, entry, cause):
    with pytest.raises(ShardsError, match=rf"a\.tar.*{cause}"):
        indexed_of(source_of(tmp_path, packed([member("a.jpg", b"1"), entry])))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"short", "not a tar archive"),
        (b"a,b\n" * 500, "not a tar archive"),
        (packed([member("README", b"x")]), "'README'.*no record"),
        (packed([member("a.x")], pax_headers={"path": "b.x"}), "global header"),
        (packed([member("a.x"), member("b.x")]).replace(b"b.x", b"c.x"), "byte 512.*corrupt"),
        (packed([member("a.x")]) + b"junk", "byte 10240: other bytes follow the archive's end marker"),
        (packed([member("a.x")]) + b"junk" * 200, "byte 10240: other bytes follow the archive's end marker"),
        (
            packed([member(f"{kind}.{n}.jpg") for kind in ("cat", "dog") for n in range(3)]),
            r"cat\.1\.jpg.*one record.*Files",
        ),
        (bytes(512) + packed([member("a.x")]), "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_archive_is_refused(tmp_path, data, cause):
    with pytest.raises(ShardsError, match=rf"a\.tar.*{cause}"):
        indexed_of(source_of(tmp_path, data))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_archive_cut_anywhere_is_refused(tmp_path, compress):
    data = packed([member("a.x", bytes(1500)), member("b" * 200 + ".x", b"1"), member("c.x", b"1" * 70_000)])
    end = padded(len(data.rstrip(b"\0")))
    for cut in [*range(512, 5200, 256), 40_000, end - 1, end, end + 511]:
        with pytest.raises(ShardsError, match=r"a\.tar.*truncated"):
            indexed_of(source_of(tmp_path, compress(data[:cut])))
    assert len(read_all(source_of(tmp_path, compress(data[: end + 512])))) == 3


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_record_above_the_limit_is_refused_from_its_header(tmp_path, form):
    header = member("a.bin", size=10 << 30)[0].tobuf(form)
    assert next(members(io.BytesIO(header).read))[:3] == ("a.bin", "file", 10 << 30)
    with pytest.raises(ShardsError, match=r"a\.tar, member 'a\.bin'.*max_record_bytes"):
        indexed_of(source_of(tmp_path, gzip.compress(header)))
    with pytest.raises(ShardsError, match=r"member 'a\.y'.*max_record_bytes"):
        entries = [member("a.x", bytes(3000)), member("a.y", bytes(3000))]
        indexed_of(source_of(tmp_path, packed(entries, form), max_record_bytes="4KB"))


def test_a_checksum_of_signed_bytes_is_accepted(tmp_path):
    data = bytearray(packed([member("é.x", b"1")], tarfile.USTAR_FORMAT))
    data[148:156] = b"%06o\0 " % tarfile.calc_chksums(data)[1]
    assert read_all(source_of(tmp_path, data)) == [{"__key__": "é", "x": b"1"}]


def test_a_large_ignored_member_is_never_held(tmp_path):
    data = packed([member("a.x"), member("blob", bytes(32 << 20)), member("a.y"), member("b.x", bytes(100_000))])
    peak, records = peak_of_a_pass(source_of(tmp_path, data))
    assert records == 2
    assert peak < 8 << 20


def test_indexing_seeks_past_large_members_and_a_block_is_one_request(tmp_path, monkeypatch):
    source = source_of(tmp_path, packed([member(f"{i}.jpg", bytes(200_000)) for i in range(10)]))
    opens = record_reads(monkeypatch)
    indexed = indexed_of(source)
    assert sum(read for _, _, read in opens) < 100_000
    opens.clear()
    next(indexed.read(4, 5))
    assert [entry[1:] for entry in opens] == [[indexed.sizes[4]] * 2]


def test_changing_a_record_leaves_the_window_alone(tmp_path):
    window, _ = window_of(source := source_of(tmp_path, packed(members_of(RECORDS[:2]))))
    records_at(source, window, [0])[0].clear()
    assert records_at(source, window, [0]) == RECORDS[:1]


def test_a_changed_file_fails_a_run_and_is_indexed_again_by_the_next(tmp_path):
    indexed = indexed_of(source_of(tmp_path, packed(members_of(RECORDS))))
    source = source_of(tmp_path, packed(members_of(RECORDS[5:9])))
    with pytest.raises(ShardsError, match="has changed"):
        next(indexed.read(9, 10))
    assert read_all(source) == RECORDS[5:9]


FOLDERS = st.lists(st.sampled_from(["a", "v1.0", ".", "é 表", "d" * 70, "\udcff", " path=x\n"]), max_size=3)
CONTENTS = st.sampled_from([b"", b"1", bytes(511), bytes(512), bytes(1025), packed([member("in.side", b"1")])[:1024]])
EXTENSIONS = st.dictionaries(st.sampled_from(["jpg", "seg.png", "", "e" * 60]), CONTENTS, min_size=1)
SAMPLES = st.tuples(
    FOLDERS, st.sampled_from([1, 35, 90, 96, 200]), EXTENSIONS, st.sampled_from([0, 1.5]), st.booleans()
)


@settings(max_examples=60)
@pytest.mark.parametrize("form", FORMATS)
@given(st.lists(SAMPLES, max_size=6), st.integers(1, 6000), st.booleans())
def test_records_match_tarfile_wherever_the_archive_is_cut(tmp_path_factory, form, samples, block, buffered):
    entries = []
    for number, (folders, width, files, time, noisy) in enumerate(samples):
        for extension, data in files.items():
            path = "/".join([*folders, str(number).zfill(width)])
            if noisy:
                entries += [member(f"{path}.d", type=tarfile.DIRTYPE), member(f"{path}/._{extension}", data)]
            entries.append(member(f"{path}.{extension}", data, mtime=time if form == tarfile.PAX_FORMAT else 7))
    data = packed([entry for entry in entries if fits(entry, form)], form)
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        found = []
        for info in archive:
            folder, slash, base = info.name.rpartition("/")
            stem, _, extension = base.partition(".")
            if info.isfile() and stem:
                found.append((folder + slash + stem, extension, archive.extractfile(info).read()))
    expected = [
        {"__key__": key} | {extension: data for _, extension, data in files}
        for key, files in groupby(found, key=lambda file: file[0])
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tar, "_block_bytes", lambda self, file: block)
        patch.setattr(tar, "_BUFFERED_BLOCK", 1 << 20 if buffered else 0)
        patch.setattr(tar, "_SEEK_FROM", 1 << 20 if buffered else 512)
        assert read_all(source_of(tmp_path_factory.mktemp("tar"), data)) == expected


def fits(entry, form):
    try:
        return bool(entry[0].tobuf(form, "utf-8"))
    except ValueError:
        return False


@given(st.integers(0, 1535), st.integers(1, 255))
def test_a_damaged_header_is_refused_or_changes_no_data(tmp_path_factory, place, flip):
    data = bytearray(packed([member("a.x", b"data", mtime=1.5)]))
    data[place] ^= flip
    try:
        outcome = read_all(source_of(tmp_path_factory.mktemp("tar"), data))
    except ShardsError as error:
        assert "a.tar" in str(error)
    else:
        assert outcome == [{"__key__": "a", "x": b"data"}]
