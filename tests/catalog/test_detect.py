import gzip
import re

import numpy as np
import pytest

from lightning_shards import Csv, FromDataset, ShardedDataModule, Tar
from lightning_shards.base.errors import DataError, OptionError
from lightning_shards.catalog.detect import as_source
from lightning_shards.formats.text.source import TextLines
from tests.formats.awkward import parquet, tar
from tests.reading import read_all

NAMES = {
    "JsonLines": ["a.jsonl", "a.JSONL", "a.ndjson.zst", "a.json.gz"],
    "TextLines": ["a.txt", "a.csv.txt.bz2"],
    "Csv": ["a.csv", "A.TSV.GZ"],
    "Parquet": ["a.parquet"],
    "Arrays": ["a.npy"],
    "Tar": ["a.tar", "a.tar.xz", "a.tgz"],
}


@pytest.mark.parametrize(("source", "name"), [(source, name) for source, names in NAMES.items() for name in names])
def test_the_extension_decides(tmp_path, source, name):
    (tmp_path / name).write_text("x")
    for data in (tmp_path / name, tmp_path, str(tmp_path / "*"), [tmp_path / name]):
        assert type(as_source(data)).__name__ == source


def test_a_folder_is_read_past_what_is_not_data(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "more" / "b.tsv.gz").write_bytes(gzip.compress(b"y\tx\n4\t3\n"))
    (tmp_path / "empty.jsonl").touch()
    for name in ["README.txt", "._a.csv", "_SUCCESS", "a.csv.crc", "plot.png"]:
        (tmp_path / name).write_text("not data")
    assert read_all(tmp_path) == [{"x": "1", "y": "2"}, {"x": "3", "y": "4"}]


def test_mixed_formats_are_listed(tmp_path):
    for name in ["a.csv", "b.jsonl", "c.parquet"]:
        (tmp_path / name).write_text("x")
    with pytest.raises(DataError, match=r"Csv \(.*a\.csv\), JsonLines \(.*b\.jsonl\), Parquet \(.*c\.parquet\).*glob"):
        as_source(tmp_path)


def test_an_unknown_extension_needs_a_source_unless_text_is_the_default(tmp_path):
    (tmp_path / "train.en").write_text("x")
    with pytest.raises(DataError, match=r"train\.en does not follow from its extension.*Csv"):
        as_source(tmp_path / "train.en")
    assert read_all(as_source(tmp_path / "train.en", text_by_default=True)) == ["x"]


def test_a_bare_npz_path_is_ambiguous(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(3))
    with pytest.raises(DataError, match=r'records="rows".*records="arrays"'):
        as_source(tmp_path / "a.npz")


def test_a_source_is_kept_and_records_are_not_paths():
    source = TextLines("a.csv")
    assert as_source(source) is source
    with pytest.raises(OptionError, match="FromDataset"):
        as_source([{"text": "a record"}])


def test_tar_shards_with_side_files_name_the_source_to_use(tmp_path):
    (tmp_path / "00000.tar").write_bytes(tar([("0.txt", b"x")]))
    (tmp_path / "00000.parquet").write_bytes(parquet([{"id": "0"}]))
    (tmp_path / "00000_stats.json").write_text("{}")
    with pytest.raises(DataError, match=r"name the source: Tar\(folder\) takes only"):
        as_source(tmp_path)
    assert [record["__key__"] for record in read_all(Tar(tmp_path))] == ["0"]


@pytest.mark.parametrize(("name", "delimiter"), [("iris.data", ","), ("photos.tsv000", "\t")])
def test_a_table_with_another_extension_names_a_call_that_reads_it(tmp_path, name, delimiter):
    path = tmp_path / name
    path.write_text(f"a{delimiter}b\n1{delimiter}2\n")
    for data in (path, tmp_path):
        with pytest.raises(DataError, match=name) as caught:
            as_source(data)
        (call,) = re.findall(r"use (Csv\(.*\))", str(caught.value))
        assert read_all(eval(call, {"Csv": Csv, "path": path})) == [{"a": "1", "b": "2"}]


def test_another_source_says_what_reads_hdf5(tmp_path):
    (tmp_path / "train.h5").write_bytes(b"\x89HDF")
    with pytest.raises(DataError, match=r"train\.h5.*use Arrays\("):
        read_all(Csv(tmp_path))


@pytest.mark.parametrize("name", ["tensors.pt", "train.mat"])
def test_a_file_that_no_format_reads_names_files_and_from_dataset(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff\xd8\xff")
    for data in (tmp_path / name, tmp_path, str(tmp_path / "*")):
        with pytest.raises(DataError, match=f"{name}.*Files.*FromDataset") as caught:
            as_source(data)
        assert "TextLines" not in str(caught.value)


@pytest.mark.parametrize(
    "prompt",
    ["What is 2+2?", "Hello", "Is 1/2 [sic] a half?", "Pick {one, two}", "Sum up a://b", "Two\nlines", "Long. " * 999],
    ids=lambda prompt: prompt[:12],
)
def test_prompts_given_as_paths_say_what_to_wrap(tmp_path, monkeypatch, prompt):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"wrap their list: FromDataset\(\[\.\.\.\]\)"):
        ShardedDataModule(predict=[prompt]).setup("predict")
    assert list(ShardedDataModule(predict=FromDataset([prompt])).loader("predict")) == [[prompt]]


def test_a_missing_file_is_not_taken_for_a_prompt(tmp_path):
    for path in ["nowhere/train.csv", "*.nothing", tmp_path / "my data"]:
        with pytest.raises(DataError, match="looked for") as caught:
            as_source(path)
        assert "FromDataset" not in str(caught.value)
