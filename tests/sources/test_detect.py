import gzip

import numpy as np
import pytest

from lightning_shards.errors import DataError, OptionError
from lightning_shards.formats.text.source import TextLines
from lightning_shards.sources.detect import as_source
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
