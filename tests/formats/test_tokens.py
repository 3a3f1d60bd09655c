import gzip
import os
import shutil
import struct
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import ShardedDataModule, ShardedDataset, ShardsError, Tokens
from lightning_shards.formats.tokens import source as tokens_source
from lightning_shards.reading.window import WindowMemory
from lightning_shards.stream import chain
from lightning_shards.testing import check
from tests.ranks import without_warnings
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

TOKENS = np.random.default_rng(0).permutation(50_000)[:20_011]


def raw(path, tokens=TOKENS, dtype="uint16"):
    tokens.astype(dtype).tofile(path)
    return path


def llmc(path, tokens=TOKENS, magic=20240520, version=1, dtype="uint16"):
    path.write_bytes(struct.pack("<3i1012x", magic, version, len(tokens)) + tokens.astype(dtype).tobytes())
    return path


def megatron(path, tokens=TOKENS, code=8, dtype="uint16"):
    lengths = np.array(list(map(len, np.array_split(tokens, 7))), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 7, 8)
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + np.arange(8).tobytes())
    return raw(path, tokens, dtype)


def fairseq(path, code=8, dtype="uint16"):
    lengths = np.array(list(map(len, np.array_split(TOKENS, 7))), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, 7)
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes())
    return raw(path, TOKENS, dtype)


def lit_gpt(path, code=8, dtype="uint16"):
    path.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, code, len(TOKENS)) + TOKENS.astype(dtype).tobytes())
    return path


def saved(path, array):
    with open(path, "wb") as file:
        np.save(file, array)
    return path


def gzipped(path):
    (packed := path.with_name(f"{path.name}.gz")).write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return packed


def windows(tokens, length, overlap=0):
    return [tokens[at : at + length].tolist() for at in range(0, len(tokens) - length + 1, length - overlap)]


LAYOUTS = {
    "raw": lambda at: (raw(at / "a.bin"), "uint16"),
    "raw, wide": lambda at: (raw(at / "a.bin", dtype="uint32"), np.uint32),
    "raw, big-endian": lambda at: (raw(at / "a.bin", dtype=">u2"), ">u2"),
    "raw, named .npy": lambda at: (raw(at / "a.npy"), "uint16"),
    "llm.c": lambda at: (llmc(at / "a.bin"), None),
    "llm.c for Llama 3": lambda at: (llmc(at / "a.bin", TOKENS, 20240801, 7, "uint32"), None),
    "megatron": lambda at: (megatron(at / "a.b_text_document.bin"), None),
    "megatron, int32": lambda at: (megatron(at / "a.bin", code=4, dtype="int32"), "uint32"),
    "megatron, gzip": lambda at: (gzipped(megatron(at / "a.bin")), None),
    "fairseq": lambda at: (fairseq(at / "train.en-de.en.bin"), None),
    "fairseq, uint32": lambda at: (fairseq(at / "a.bin", 9, "uint32"), None),
    "lit-gpt": lambda at: (lit_gpt(at / "a.bin"), "uint16"),
    "lit-gpt, int32": lambda at: (lit_gpt(at / "a.bin", 4, "int32"), None),
    "npy": lambda at: (saved(at / "a.npy", TOKENS.astype("int32")), None),
    "npy, gzip": lambda at: (gzipped(saved(at / "a.npy", TOKENS.astype("uint16"))), None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_as_a_file_a_folder_a_glob_a_zip_and_a_url(tmp_path, name):
    (folder := tmp_path / "data").mkdir()
    path, dtype = LAYOUTS[name](folder)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    with HttpServer(folder) as server:
        for place in path, folder, f"{folder}/*", tmp_path / "all.zip", f"{server.url}/{path.name}":
            records = read_all(Tokens(place, 129, dtype=dtype, overlap=1))
            assert [record.tolist() for record in records] == windows(TOKENS, 129, 1)
            assert records[0].dtype == np.int64
    assert [r.tolist() for r in read_all(Tokens(path, 64, dtype=dtype, unpack=True))] == windows(TOKENS, 64)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 3000), min_size=1, max_size=4),
    length=st.integers(1, 200),
    overlap=st.floats(0, 0.999),
    packs=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*would never be used")
def test_windows_start_every_stride_and_stay_in_their_file(tmp_path_factory, sizes, length, overlap, packs):
    folder, overlap = tmp_path_factory.mktemp("tokens"), int(overlap * length)
    parts = [TOKENS[3000 * number :][:size] for number, size in enumerate([*sizes, 200])]
    for number, part in enumerate(parts):
        path = saved(folder / f"{number}.npy", part.astype("uint16" if number % 2 else "int32"))
        if packs and number:
            gzipped(path)
    expected = [window for part in parts for window in windows(part, length, overlap)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens_source, "_USUAL_BLOCK", 1 << 10)
        data = ShardedDataModule(Tokens(sorted(folder.iterdir()), length, overlap=overlap), batch_size=50)
        loader, found = data.loader("train"), {}
    for number, batch in enumerate(loader):
        assert batch.dtype == torch.int64 and batch.is_contiguous()
        found.update(zip(loader.batch_info(number).ids, batch.tolist(), strict=True))
    assert found == dict(enumerate(expected))
    assert data.plan().tokens_left_over == sum(map(len, parts)) - len({token for row in expected for token in row})


def test_with_a_hook_and_a_holdout(tmp_path):
    class Shifted(ShardedDataModule):
        def transform_batch(self, columns, split):
            assert columns.dtype == np.int64
            return {"x": columns[:, :-1], "y": columns[:, 1:]}

    source = Tokens(llmc(tmp_path / "a.bin"), 65, overlap=1)
    check(Shifted(source, val=0.1, batch_size=16))
    assert "tokens left over   42 of 20,011" in str(ShardedDataModule(source).plan())


def test_workers_datasets_and_pinning_give_the_same_tensors(tmp_path, monkeypatch):
    source = Tokens(llmc(tmp_path / "a.bin"), 64)
    expected = torch.tensor(windows(TOKENS, 64)).split(32)
    monkeypatch.setattr(chain, "pins", lambda spec, target: spec.options.pin_memory)
    monkeypatch.setattr(torch.accelerator, "current_device_index", int)
    monkeypatch.setattr(torch.accelerator, "set_device_index", int)
    monkeypatch.setattr(chain, "pin_memory", torch.clone)
    options = {"num_workers": 2}, {"num_workers": 1, "worker_type": "thread"}, {"pin_memory": True}
    loaders = [ShardedDataModule(source, shuffle=False, **one).loader("train") for one in options]
    for batches in ShardedDataset(source, batch_size=32, shuffle=False), *loaders:
        assert all(torch.equal(*pair) for pair in zip(batches, expected, strict=True))


class ReadByBlocks(Tokens):
    """A subclass does not take the short way that local files of `Tokens` take."""


@settings(max_examples=40)
@given(
    st.integers(0, 7), st.sampled_from([None, 0.3]), st.sampled_from(["2KB", "20KB"]), st.booleans(), st.integers(1, 3)
)
def test_local_files_give_what_their_blocks_give(tmp_path_factory, overlap, val, buffer, shuffle, ranks):
    folder = tmp_path_factory.mktemp("tokens")
    saved(folder / "a.npy", TOKENS[:7000].astype(">u2")), saved(folder / "b.npy", TOKENS[7000:9000].astype("i4"))
    llmc(folder / "c.bin", TOKENS[9000:])

    def batches(kind):
        source = kind(folder, 8, overlap=overlap)
        data = ShardedDataModule(source, val, batch_size=50, shuffle=shuffle, shuffle_buffer=buffer)
        splits = ["train", "val"] if val else ["train"]
        return [batch.tolist() for split in splits for batch in data.loader(split, rank=ranks - 1, world_size=ranks)]

    assert batches(Tokens) == batches(ReadByBlocks)


@pytest.mark.parametrize("tokens", [TOKENS[::-1], TOKENS[:100]], ids=["rewritten", "cut"])
def test_a_file_that_changes_between_windows_is_an_error(tmp_path, tokens):
    source = Tokens(raw(tmp_path / "a.bin"), 8, dtype="uint16")
    batches = iter(ShardedDataModule(source, batch_size=50, shuffle_buffer="2KB").loader("train"))
    next(batches)
    os.utime(raw(tmp_path / "a.bin", tokens), ns=(0, 0))
    with pytest.raises(ShardsError, match=r"a\.bin has changed"):
        list(batches)


def test_a_windows_memory_is_used_again_only_when_no_row_of_it_is_held():
    memory, kind = WindowMemory(), np.dtype("uint16")
    held = memory.empty((4, 1 << 18), kind)[1:2, ::2]
    second = memory.empty((4, 1 << 18), kind)
    assert not np.shares_memory(held, second)
    second[:] = 7
    del second
    assert (memory.empty((3, 1 << 18), kind) == 7).all()


def test_splits_are_found_by_name(tmp_path):
    for name in "fineweb_train_000001", "fineweb_train_000002", "fineweb_val_000000":
        llmc(tmp_path / f"{name}.bin")
    data = ShardedDataModule(splits_from=Tokens(tmp_path, 100))
    assert (data.plan("train").records, data.plan("val").records) == (400, 200)


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("second", [8, 0x0408, 999])
def test_a_first_token_that_looks_like_gzip(tmp_path, second, unpack):
    tokens = np.concatenate([[0x8B1F, second], TOKENS])
    source = Tokens(raw(tmp_path / "a.bin", tokens), 100, dtype="uint16", unpack=unpack)
    assert [record.tolist() for record in read_all(source)] == windows(tokens, 100)


def cut_off(path, count):
    path.write_bytes(path.read_bytes()[:-count])
    return path


def cut_index(at):
    cut_off(megatron(at / "a.bin").with_suffix(".idx"), 100)
    return at / "a.bin"


def lazy_index(at):
    (at / "a.idx").write_bytes(b"TNTIDX\0\0" + struct.pack("<5Q", 1, 8, 2, 0, 0))
    return raw(at / "a.bin")


FAULTS = {
    "lazy, cached or huffman format of fairseq.*--dataset-impl mmap": lambda at: (lazy_index(at), "uint16"),
    "its header says 20,011 tokens": lambda at: (cut_off(lit_gpt(at / "a.bin"), 2), "uint16"),
    "no header, and no Megatron .idx.*dtype=": lambda at: (raw(at / "a.bin"), None),
    "no whole number of uint32": lambda at: (raw(at / "a.bin"), "uint32"),
    "20,011 tokens of uint16.*cut off": lambda at: (cut_off(llmc(at / "a.bin"), 2), None),
    r"a\.idx says 20,011 tokens": lambda at: (cut_off(megatron(at / "a.bin"), 2), None),
    r"dtype='uint16' is given, but .*a\.idx says int32": lambda at: (megatron(at / "a.bin", TOKENS, 4, "i4"), "uint16"),
    r"a\.idx is cut off": lambda at: (cut_index(at), None),
    "gives type 7": lambda at: (megatron(at / "a.bin", code=7), None),
    "only an index": lambda at: (megatron(at / "a.bin").with_suffix(".idx"), None),
    "evaluation files": lambda at: (llmc(at / "a.bin", magic=20240522), "uint16"),
    r"shape \(2, 3\).*Arrays": lambda at: (saved(at / "a.npy", np.ones((2, 3), int)), None),
    "holds float64": lambda at: (saved(at / "a.npy", np.ones(3)), None),
    "as torch.save": lambda at: (torch.save(torch.ones(9), at / "a.bin") or at / "a.bin", "uint16"),
    "LitData": lambda at: (raw(at / "chunk-0-0.bin"), "uint16"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_would_be_misread_is_refused(tmp_path, message):
    path, dtype = FAULTS[message](tmp_path)
    with pytest.raises(ShardsError, match=message) as caught:
        indexed_of(Tokens(path, 8, dtype=dtype))
    assert path.name in str(caught.value)


@pytest.mark.parametrize(
    ("written", "read", "message"),
    [
        ("uint32", "uint16", "wider"),
        ("int64", "uint16", "wider"),
        ("int64", "int32", "wider"),
        ("uint16", "uint32", "narrower"),
        ("uint16", "int16", "unsigned"),
    ],
)
def test_the_wrong_type_is_refused(tmp_path, written, read, message):
    path = raw(tmp_path / "a.bin", TOKENS[:-1], written)
    without_warnings(ShardedDataModule(Tokens(path, 8, dtype=written)).plan)()
    with pytest.raises(ShardsError, match=f"a.bin is read with dtype='{read}'.*{message}.*byte order"):
        ShardedDataModule(Tokens(path, 8, dtype=read)).plan()
    assert indexed_of(Tokens(path, 8, dtype=np.dtype(read).str)).records


def test_labels_that_are_mostly_masked_are_not_taken_for_another_type(tmp_path):
    labels = np.where(np.arange(len(TOKENS)) % 50 < 40, -100, TOKENS)
    assert read_all(Tokens(raw(tmp_path / "a.bin", labels, "int32"), 50, dtype="int32"))[0][0] == -100


def test_files_whose_ends_waste_tokens_are_refused_unless_they_are_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    paths = [raw(folder / f"train_{number:02}.bin", TOKENS[:2000]) for number in range(20)]
    archive = shutil.make_archive(tmp_path / "all", "zip", folder)
    message = r"49% of the tokens.*train_00.bin has 2,000 tokens.*39 records in place of 20"
    for place in folder, f"{folder}/*.bin", archive:
        with pytest.raises(ShardsError, match=f"{message}.*as a list"):
            indexed_of(Tokens(place, 1024, dtype="uint16"))
    with pytest.raises(ShardsError, match=message):
        ShardedDataModule(splits_from=Tokens(folder, 1024, dtype="uint16")).plan()
    with pytest.warns(UserWarning, match=message):
        assert ShardedDataModule(Tokens(paths, 1024, dtype="uint16")).plan().records == 20
    assert without_warnings(ShardedDataModule(Tokens(folder, 64, dtype="uint16")).plan)().records == 20 * 31


def test_a_run_that_took_the_header_of_lit_gpt_for_tokens_goes_on_so(tmp_path):
    class Earlier(Tokens):
        _takes_header_for_tokens = True

    path = lit_gpt(tmp_path / "a.bin")
    earlier, now = (ShardedDataModule(kind(path, 8, dtype="uint16"), 0.1).loader("train") for kind in (Earlier, Tokens))
    next(batches := iter(earlier))
    now.load_state_dict(earlier.state_dict())
    assert torch.equal(torch.cat(list(now)), torch.cat(list(batches)))


def test_a_small_vocabulary_in_too_wide_a_type_and_a_megatron_prefix(tmp_path):
    path = raw(tmp_path / "a.bin", TOKENS[:-1] % 65, "uint16")
    with pytest.raises(ShardsError, match="narrower"):
        ShardedDataModule(Tokens(path, 8, dtype="uint32")).plan()
    with pytest.raises(ShardsError, match=r"give the file: .*a\.bin"):
        indexed_of(Tokens(tmp_path / "a", 8))


def test_mistakes_in_the_call(tmp_path):
    for options, message in ({"overlap": 8}, "less than the length"), ({"dtype": "float16"}, "no type of integers"):
        with pytest.raises(ShardsError, match=message):
            Tokens("a.bin", 8, **options)
    llmc(tmp_path / "a.bin", TOKENS[:5]), llmc(tmp_path / "b.bin")
    for path in tmp_path, tmp_path / "a.bin":
        with pytest.raises(ShardsError, match=r"use Tokens\("):
            ShardedDataModule(path).plan()
    assert without_warnings(ShardedDataModule(Tokens(tmp_path, 8)).plan)().tokens_left_over == 5 + 3


def test_a_resume_names_another_length(tmp_path):
    state = ShardedDataModule(Tokens(llmc(tmp_path / "a.bin"), 8)).loader("train").state_dict()
    with pytest.raises(ShardsError, match="length was 8 and is 16"):
        ShardedDataModule(Tokens(tmp_path, 16)).loader("train").load_state_dict(state)


def test_indexing_makes_no_pass_over_the_data(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(1 << 30)
    with HttpServer(tmp_path) as server:
        assert indexed_of(Tokens(f"{server.url}/a.bin", 1024, dtype="uint16")).records == 1 << 19
    assert len(server.requests) < 12
