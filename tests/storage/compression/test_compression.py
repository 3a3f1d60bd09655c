import bz2
import gzip
import io
import lzma
import multiprocessing
import pickle
import random
import shutil
import struct
import subprocess
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from isal import igzip

from lightning_shards import ShardsError, TextLines
from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.contract.files.file_layout import Block
from lightning_shards.contract.files.source import FileSource
from lightning_shards.storage.compression import bz2_blocks, seeking, system_zlib
from lightning_shards.storage.compression import input as feed
from lightning_shards.storage.compression.codecs import CODECS, detect_codec
from lightning_shards.storage.compression.zstd_frames import zstd
from lightning_shards.storage.datafile import DataFile
from lightning_shards.storage.index_cache import IndexCache
from lightning_shards.storage.stored import StoredFile
from tests.reading import indexed_of, read_all


def make_lines(count, seed=0):
    draw = random.Random(seed)
    return [f"{number} {draw.randbytes(draw.randrange(40)).hex()} of the same old text" for number in range(count)]


def as_bytes(lines):
    return "".join(line + "\n" for line in lines).encode()


LINES = make_lines(5000)
DATA = as_bytes(LINES)


def in_parts(compress, size=30_011, between=b"", data=DATA):
    return b"".join(compress(data[at : at + size]) + between for at in range(0, len(data), size))


def deflated(data, level=6, strategy=zlib.Z_DEFAULT_STRATEGY, memory=4):
    compressor = zlib.compressobj(level, zlib.DEFLATED, 31, memory, strategy)
    return compressor.compress(data) + compressor.flush()


def gzip_with_every_header_field(data):
    header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\x06\x00AB\x02\x00\x00\x00" + b"a name\0" + b"a comment\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + deflated(data)[10:]


def gzip_flushed(data):
    compressor = zlib.compressobj(wbits=31)
    flushed = in_parts(lambda part: compressor.compress(part) + compressor.flush(zlib.Z_SYNC_FLUSH), 9001, data=data)
    return flushed + compressor.flush()


def zstd_long(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    frame = compressor.compress(data) + compressor.flush()
    # The compressor may shrink a window that the data cannot fill.
    return frame[:5] + bytes([31 - 10 << 3]) + frame[6:]


def zstd_checked(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def xz_fast(data):
    return lzma.compress(data, preset=0)


def xz_program(*options, data=DATA):
    if not shutil.which("xz"):
        pytest.skip("only the xz program writes several blocks to one stream")
    return subprocess.run(["xz", "-0", *options], input=data, capture_output=True, check=True).stdout


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\x00\x00\x00note"
SPLIT = {
    "gzip": lambda: deflated(DATA),
    "gzip by isal": lambda: in_parts(igzip.compress, 150_000),
    "gzip of stored blocks": lambda: deflated(DATA, level=0),
    "gzip of fixed codes": lambda: deflated(DATA, strategy=zlib.Z_FIXED),
    "gzip flushed": lambda: gzip_flushed(DATA),
    "gzip members": lambda: in_parts(gzip.compress, 1009, between=gzip.compress(b"")),
    "gzip padded": lambda: in_parts(deflated, 100_003, between=bytes(70_001)),
    "gzip header fields": lambda: in_parts(gzip_with_every_header_field),
    "bz2": lambda: bz2.compress(DATA, 1),
    "bz2 streams": lambda: in_parts(bz2.compress, between=bz2.compress(b"")),
    "zstd frames": lambda: in_parts(zstd.compress),
    "zstd skippable frames": lambda: SKIPPABLE_FRAME + in_parts(zstd_checked, between=SKIPPABLE_FRAME),
    "zstd long": lambda: in_parts(zstd_long),
    "xz streams": lambda: in_parts(xz_fast, between=bytes(8) + xz_fast(b"")),
    "xz blocks": lambda: xz_program("-T1", "--block-size=30011", "--check=sha256"),
    "xz blocks with sizes": lambda: xz_program("-T2", "--block-size=30011", "--check=none"),
    "xz streams of blocks": lambda: in_parts(lambda part: xz_program("--block-size=20001", data=part), 130_000),
}
WHOLE = {"zstd one frame": lambda: zstd.compress(DATA), "xz one block": lambda: xz_fast(DATA)}
COMPRESS = {"gzip": deflated, "bz2": lambda data: bz2.compress(data, 1), "zstd": zstd_checked, "xz": xz_fast}


@pytest.fixture
def close_points(monkeypatch):
    """A small file gets as many seek points as a large one would."""
    monkeypatch.setattr(seeking, "_SPACING", 16 << 10)
    monkeypatch.setattr(seeking, "_TABLE_FROM", 1)


@dataclass(frozen=True)
class Metered(StoredFile):
    reads: list = field(default_factory=list)
    """For each time it was opened: the hint, and how much was read."""

    def open(self, offset=0, size=None):
        reads = self.reads

        class Stream(io.FileIO):
            def close(self):
                if not self.closed:
                    reads.append((size, self.tell() - offset))
                super().close()

        stream = Stream(self.name)
        stream.seek(offset)
        return stream

    def total(self):
        return sum(read for _, read in self.reads)


def data_file(path, content=None):
    if content is not None:
        path.write_bytes(content)
    codec = detect_codec(path.read_bytes())
    return DataFile(Metered.local(str(path), path.stat()), codec, IndexCache(default_cache_dir(), "test"))


def read(file, offset, size):
    with file.open(offset, size) as stream:
        return stream.read(size)


def tables():
    return list(default_cache_dir().glob("seek-*/??/*"))


@pytest.mark.parametrize("form", SPLIT | WHOLE)
def test_every_form_gives_all_records(tmp_path, form):
    (tmp_path / "a.txt.gz").write_bytes((SPLIT | WHOLE)[form]())
    assert read_all(tmp_path / "a.txt.gz") == LINES


@pytest.mark.parametrize("form", SPLIT | WHOLE)
def test_any_range_reads_right_from_its_seek_point(tmp_path, form, close_points):
    points = data_file(tmp_path / "a", (SPLIT | WHOLE)[form]()).seek_points()
    assert points == [0] if form in WHOLE else len(points) >= 3
    file, draw = data_file(tmp_path / "a"), random.Random(0)
    assert file.seek_points() == points
    for point in [*points, len(DATA)]:
        for offset in (point, max(point - 1, 0), point + draw.randrange(9000)):
            size = draw.choice([1, 20_000, 70_000])
            assert read(file, offset, size) == DATA[offset : offset + size]
    # The size is only a hint.
    for point in points[1:3]:
        with file.open(point + 5, 10) as stream:
            assert stream.read() == DATA[point + 5 :]
    file.stored.reads.clear()
    read(file, len(DATA) - 1, 1)
    assert form in WHOLE or file.stored.total() < file.stored.size * 0.6
    assert read_all(TextLines(tmp_path / "a")) == LINES


@pytest.mark.parametrize("form", ["gzip header fields", "bz2", "zstd skippable frames", "xz streams"])
def test_seek_points_do_not_depend_on_how_the_bytes_arrive(tmp_path, form, close_points, monkeypatch):
    points = data_file(tmp_path / "a", SPLIT[form]()).seek_points()
    monkeypatch.setattr(feed, "_READ_AT_ONCE", 61)
    monkeypatch.setattr(seeking, "_MOST_WANTED", 1021)
    file = data_file(tmp_path / "b", SPLIT[form]())
    assert file.seek_points() == points
    assert read(file, points[1], len(DATA)) == DATA[points[1] :]


def test_gzip_is_entered_at_every_bit_of_a_byte_also_before_stored_blocks(tmp_path, close_points, monkeypatch):
    monkeypatch.setattr(seeking, "_SPACING", 1)
    draw = random.Random(1)
    data = b"".join(DATA[at : at + 1500] + draw.randbytes(700) for at in range(0, 60_000, 1000))
    file = data_file(tmp_path / "a", deflated(data, memory=1))
    with open(tmp_path / "a", "rb") as raw:
        items = CODECS["gzip"].survey(feed.CompressedInput(raw, 0), feed.DecoderStart(0))
        assert {item.bit % 8 for item in items if isinstance(item, feed.DecoderStart)} == set(range(8))
    for point in file.seek_points():
        assert read(file, point, 40_000) == data[point : point + 40_000]


def test_seek_points_stay_where_checkpoints_expect_them(tmp_path):
    # Stored blocks, since what a compressor writes differs between its versions.
    data = random.Random(0).randbytes(2_000_000)
    blocks = in_parts(lambda part: struct.pack("<BHH", 0, 50_000, 50_000 ^ 0xFFFF) + part, 50_000, data=data)
    content = deflated(b"")[:10] + blocks + b"\x03\x00" + struct.pack("<II", zlib.crc32(data), len(data))
    assert data_file(tmp_path / "a", content).seek_points() == [0, 550_000, 1_100_000, 1_650_000]


def test_without_the_zlib_library_gzip_splits_between_members(tmp_path, close_points, monkeypatch):
    monkeypatch.setattr(system_zlib, "_library", lambda: None)
    file = data_file(tmp_path / "a", in_parts(deflated, 150_000))
    assert file.seek_points() == [0, 150_000, 300_000]
    assert read(file, 200_000, len(DATA)) == DATA[200_000:]


def test_a_bz2_mark_that_the_data_spells_by_chance_is_passed_over(tmp_path, close_points):
    # A block lists the byte values in it as 16-bit masks, and these three masks are the mark.
    values = [64 + bit for bit in range(48) if bz2_blocks._BLOCK_MARK >> 47 - bit & 1]
    draw = random.Random(0)
    # No value comes twice in a row, since the length of a run would count as one more value.
    data = bytes(value for _ in range(120_000) for value in (draw.choice(values[:9]), draw.choice(values[9:])))
    content = bz2.compress(data, 1)
    assert f"{int.from_bytes(content):b}".count(f"{bz2_blocks._BLOCK_MARK:048b}") == 6
    file = data_file(tmp_path / "a", content)
    assert len(file.seek_points()) == 3
    assert read(file, 0, len(data) + 1) == data


@pytest.mark.parametrize("codec", COMPRESS)
def test_scattered_blocks_read_each_stored_byte_about_once_and_within_the_hint(tmp_path, codec):
    data = random.Random(0).randbytes(900_000).hex().encode()
    file = data_file(tmp_path / "a", in_parts(COMPRESS[codec], 600_000, data=data))
    # As a format's blocks do, these start just after a seek point and end just past the next.
    starts = [point and point + 20_000 for point in file.seek_points() if point + 20_000 < len(data)]
    assert len(starts) >= 3
    file.stored.reads.clear()
    for start, end in reversed(list(zip(starts, [*starts[1:], len(data)], strict=True))):
        assert read(file, start, end - start) == data[start:end]
    assert file.stored.total() < file.stored.size * (1.01 if codec == "bz2" else 1.25)
    assert all(size <= hint for hint, size in file.stored.reads)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


FAULTS = {
    "cut in half": lambda first, second: first[: len(first) // 2],
    "last byte missing": lambda first, second: first + second[:-1],
    "cut in a later header": lambda first, second: first + second[:2],
    "trailing garbage": lambda first, second: first + second + b"garbage",
    "garbage after padding": lambda first, second: first + bytes(512) + b"garbage",
    "later magic": lambda first, second: first + flipped(second, 0),
    "later header": lambda first, second: first + second[:3] + b"\xff" * 4 + second[7:],
    "first body": lambda first, second: flipped(first, len(first) // 2) + second,
    "later body": lambda first, second: first + flipped(second, len(second) // 2),
    "checksum": lambda first, second: first + flipped(second, len(second) - 2),
    "zeros for the end": lambda first, second: first + second[:900].ljust(len(second), b"\0"),
}


class FirstByte(FileSource):
    """A format that does not read to the end."""

    def scan(self, file):
        yield Block(len(read(file, 0, 1)), 0, 1)

    def read_blocks(self, file, blocks):
        yield [read(file, 0, 1)]


@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize("codec", COMPRESS)
def test_a_truncated_or_corrupt_file_is_refused_at_indexing(tmp_path, codec, with_table, request):
    if with_table:
        request.getfixturevalue("close_points")
    first, second = COMPRESS[codec](DATA[:30_000]), COMPRESS[codec](DATA[30_000:60_000])
    for name, fault in FAULTS.items():
        (tmp_path / name).write_bytes(fault(first, second))
        for source in (TextLines, FirstByte):
            with pytest.raises(ShardsError, match=f"{name}: its {codec} data is truncated or corrupt"):
                indexed_of(source(tmp_path / name))
    assert not [path for path in default_cache_dir().rglob("*") if path.is_file()]


@pytest.mark.parametrize("codec", COMPRESS)
def test_no_cut_or_flipped_bit_gives_other_bytes(tmp_path, codec, close_points):
    content = COMPRESS[codec](DATA[:200])
    for size in range(10, len(content)):
        with pytest.raises(ShardsError, match="truncated or corrupt"):
            read(data_file(tmp_path / "a", content[:size]), 0, 999)
    for at in range(10, len(content)):
        try:
            assert read(data_file(tmp_path / str(at), flipped(content, at)), 0, 999) == DATA[:200]
        except ShardsError as error:
            assert "truncated or corrupt" in str(error)


def test_a_fault_that_a_format_swallows_does_not_become_the_end_of_the_file(tmp_path):
    file = data_file(tmp_path / "a", deflated(DATA)[:5000])
    with pytest.raises(ShardsError, match="truncated"), file.open() as stream:
        with pytest.raises(feed.CorruptError):
            stream.read()
        stream.read()


def test_the_bytes_decide_and_not_the_extension(tmp_path):
    (tmp_path / "plain.txt.gz").write_bytes(DATA)
    (tmp_path / "packed.txt").write_bytes(deflated(DATA))
    (tmp_path / "text.txt.bz2").write_bytes(b"BZh9 is how this line starts\n")
    assert read_all(tmp_path / "plain.txt.gz") == read_all(tmp_path / "packed.txt") == LINES
    assert read_all(tmp_path / "text.txt.bz2") == ["BZh9 is how this line starts"]


def test_a_small_file_has_no_table(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(deflated(as_bytes(LINES[:100])))
    assert read_all(tmp_path / "a.txt.gz") == LINES[:100]
    assert not tables()


def test_a_huge_line_in_a_small_file_is_refused_in_bounded_memory(tmp_path):
    compressor = zlib.compressobj(wbits=31)
    first, later = (compressor.compress(b"x" * (1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    # It has no end, so reading all of its 4 GB would give another error.
    (tmp_path / "a.txt.gz").write_bytes(first + later * 4095)
    tracemalloc.start()
    try:
        with pytest.raises(ShardsError, match=r"a\.txt\.gz, line 1.*max_record_bytes"):
            indexed_of(TextLines(tmp_path / "a.txt.gz", max_record_bytes="2MB"))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unread", [0, 10_000])
def test_the_scan_makes_the_table_with_no_second_pass(tmp_path, close_points, unread):
    file = data_file(tmp_path / "a", deflated(DATA))
    read(file, 3, len(DATA) - 3 - unread)
    assert len(file.seek_points()) > 3
    assert file.stored.total() == file.stored.size


@pytest.mark.parametrize("form", ["gzip", "bz2"])
def test_a_missing_or_damaged_table_is_rebuilt_and_never_gives_other_bytes(tmp_path, close_points, form):
    points = data_file(tmp_path / "a", SPLIT[form]()).seek_points()
    (table,) = tables()
    sound = table.read_bytes()
    flips = [flipped(sound, at) for at in (3, 40, len(sound) // 2, len(sound) - 60, len(sound) - 83, len(sound) - 5)]
    for damaged in [None, b"", sound[:50], sound[:-1], sound[:-36], sound + sound, *flips]:
        table.unlink() if damaged is None else table.write_bytes(damaged)
        file = data_file(tmp_path / "a")
        for point in points:
            assert read(file, point, 1000) == DATA[point : point + 1000]
        assert table.read_bytes() == sound


def test_the_table_of_an_older_version_is_not_used(tmp_path, close_points):
    data_file(tmp_path / "a", deflated(DATA)).seek_points()
    other = as_bytes(make_lines(5000, seed=1))
    assert read(data_file(tmp_path / "a", deflated(other)), 200_000, 1000) == other[200_000:201_000]


def test_with_nowhere_to_save_a_table_the_blocks_and_bytes_are_the_same(tmp_path, close_points, monkeypatch):
    (tmp_path / "a.txt.gz").write_bytes(deflated(DATA))
    expected = indexed_of(tmp_path / "a.txt.gz").fingerprint()
    (tmp_path / "no folder").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "no folder"))
    with pytest.warns(UserWarning, match="No (indexes|seek tables) can be saved"):
        assert indexed_of(tmp_path / "a.txt.gz").fingerprint() == expected
        assert read_all(tmp_path / "a.txt.gz") == LINES


def reads_right(file, offset):
    return read(file, offset, 20_000) == DATA[offset : offset + 20_000]


def test_threads_forks_and_copies_read_one_file_at_once(tmp_path, close_points):
    file = data_file(tmp_path / "a", deflated(DATA))
    offsets = random.Random(0).sample(range(len(DATA)), 100)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda offset: reads_right(file, offset), offsets))

    def in_child():
        assert all(reads_right(file, offset) for offset in offsets)

    with file.open(100_000) as stream:
        start = stream.read(1000)
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert start + stream.read() == DATA[100_000:]
    assert reads_right(pickle.loads(pickle.dumps(file)), 250_000)
