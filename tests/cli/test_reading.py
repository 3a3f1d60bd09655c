"""`index`, `check` and `peek`, and what all subcommands share."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from lightning_shards import Csv, JsonLines
from lightning_shards.contract.files import indexing

ROOT = Path(__file__).parents[2]


def test_help_loads_nothing_heavy_and_only_plan_loads_torch(numbers, tmp_path):
    np.save(array := tmp_path / "a.npy", np.eye(3))
    script = f"""
import runpy, sys
from lightning_shards.cli import main
for command in [], ["plan"], ["check"]:
    assert main([*command, "--help"]) == 0
assert not {{"numpy", "fsspec", "tqdm", "torch", "lightning"}} & set(sys.modules)
for data in {str(numbers)!r}, {str(array)!r}:
    assert [main([command, data]) for command in ("index", "check", "peek")] == [0, 0, 0]
assert [main(["cache"]), main(["cache", "clear"])] == [0, 0]
main(["doctor"])
assert not {{"torch", "lightning", "matplotlib"}} & set(sys.modules)
sys.argv[1:] = ["cache", "--cache-dir", {str(tmp_path / "absent")!r}]
runpy.run_module("lightning_shards.cli", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "There is no folder" in done.stderr


def test_a_job_finds_the_index_that_was_built_ahead(cli, numbers, tmp_path, monkeypatch):
    (table := tmp_path / "t.csv").write_bytes("a;b\né;1\n".encode("cp1252"))
    cache = tmp_path / "cache"
    facts = cli("index", numbers, "--cache-dir", cache, "--json").json
    assert (facts["records"], facts["files"]) == (1003, 2)
    assert "1 record in" in cli("index", table, "--cache-dir", cache, "--encoding", "cp1252", "--delimiter", ";").out
    for source in JsonLines(numbers), Csv(table, delimiter=";", encoding="cp1252"):
        monkeypatch.setattr(indexing, "_scan", lambda *_: pytest.fail("scanned again"))
        source.index(cache)


def test_index_warns_of_a_cache_folder_that_cannot_be_written(cli, numbers):
    status, _, err = cli("index", numbers, "--cache-dir", numbers / "a.jsonl" / "cache")
    assert status == 0 and err.startswith("warning: ") and "cannot be written" in err


def test_check_passes_sound_data(cli, numbers):
    assert cli("check", numbers)[:2] == (0, "Checked 1,003 records: none bad.\n")


def test_check_lists_each_bad_record_by_file_and_line(cli, tmp_path):
    lines = ["{oops" if n in (1, 2, 2500, 5000) else "" if n == 7 else f'{{"n": {n}}}' for n in range(1, 5001)]
    (plain := tmp_path / "a.jsonl").write_text("\n".join(lines))
    (packed := tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b"1\nnope\n"))
    expected = [*((str(plain), f"line {n}") for n in (1, 2, 2500, 5000)), (str(packed), "line 2")]
    result = cli("check", tmp_path, "--json")
    assert (result.status, result.json["records"]) == (1, 5001)
    assert [(bad["file"], bad["place"]) for bad in result.json["bad_records"]] == expected
    status, out, err = cli("check", tmp_path / "*.jsonl*")
    assert err.count("Checking") < len(expected)
    *listed, verdict = out.splitlines()
    assert [line.partition(": not valid JSON")[0] for line in listed] == [", ".join(bad) for bad in expected]
    assert (status, verdict) == (1, "Checked 5,001 records: 5 bad.")


def test_check_goes_on_after_a_file_that_cannot_be_indexed(cli, tmp_path):
    for name in "a.jsonl.gz", "c.jsonl.gz":
        (tmp_path / name).write_bytes(gzip.compress(b"1\n" * 1000)[:-10])
    (tmp_path / "b.jsonl").write_text("1\n{\n")
    result = cli("check", tmp_path, "--json")
    first, second = result.json["bad_files"]
    assert "a.jsonl.gz" in first and "c.jsonl.gz" in second
    assert (result.status, result.json["records"], len(result.json["bad_records"])) == (1, 2, 1)


def test_check_goes_on_after_a_file_that_cannot_be_read(cli, numbers, monkeypatch):
    def read_blocks(self, file, blocks, real=JsonLines.read_blocks):
        if file.name.endswith("a.jsonl"):
            raise OSError("Input/output error")
        return real(self, file, blocks)

    monkeypatch.setattr(JsonLines, "read_blocks", read_blocks)
    status, out, _ = cli("check", numbers)
    assert status == 1
    assert f"{numbers / 'a.jsonl'}: Input/output error" in out and "Checked 1,000 records" in out


def test_peek_crosses_files_and_leaves_later_ones_alone(cli, numbers):
    (numbers / "c.jsonl.gz").write_bytes(gzip.compress(b"1\n")[:-5])
    records = cli("peek", numbers, "--json").json["records"]
    assert [found["record"]["id"] for found in records] == [0, 1, 2, 3, 4]
    assert records[3]["location"] == f"{numbers / 'b.jsonl'}, line 1"
    assert cli("peek", numbers, "-n", 1).out == f"{numbers / 'a.jsonl'}, line 1\n  id: 0\n  text: '{'x' * 50}'\n"


def test_peek_shows_awkward_values_and_bad_records(cli, tmp_path):
    np.savez(arrays := tmp_path / "a.npz", x=np.array([[1.0, np.nan]]), y=np.array([b"\xff"]))
    (found,) = cli("peek", arrays, "--records", "rows", "--json").json["records"]
    assert found["record"] == {"x": [1.0, "nan"], "y": {"base64": "/w=="}}
    assert "x: float64 array of shape (2,)" in cli("peek", arrays, "--records", "rows").out
    (lines := tmp_path / "a.jsonl").write_text('{"\\ud800": "' + "y" * 999 + '"}\n{oops\n')
    status, out, _ = cli("peek", lines)
    assert status == 1
    assert "(length 999)" in out and "line 2\n  bad record: not valid JSON" in out


@pytest.mark.parametrize(
    ("name", "content", "flag", "cure", "record"),
    [
        ("a.dat", b"one\n", "--format", ["--format", "text"], "one"),
        ("a.txt", b"caf\xe9\n", "--encoding", ["--encoding", "cp1252"], "café"),
        ("a.csv", b"a,b:c\n1:2\n", "--delimiter", ["--delimiter", ":"], {"a,b": "1", "c": "2"}),
        ("a.tsv", b'a\tb\n"x\t1\n"y"\t2\n', None, ["--no-quoting", "--delimiter", "\\t"], {"a": '"x', "b": "1"}),
    ],
)
def test_an_error_names_the_flag_that_cures_it(cli, tmp_path, name, content, flag, cure, record):
    (path := tmp_path / name).write_bytes(content)
    if flag:
        status, out, err = cli("check", path)
        assert status == 1
        assert flag in (out + err).partition("On the command line:")[2]
    assert cli("check", path, *cure).status == 0
    assert cli("peek", path, *cure, "--json").json["records"][0]["record"] == record


@pytest.mark.parametrize("command", ["plan", "index", "check", "peek"])
def test_an_error_is_a_line_on_stderr_and_an_object_with_json(cli, tmp_path, command):
    result = cli(command, tmp_path / "absent.jsonl", "--json")
    assert result.status == 1
    assert "absent.jsonl does not exist" in result.json["error"]
    assert result.err == f"error: {result.json['error']}\n"


@pytest.mark.parametrize("command", ["check", "peek"])
@pytest.mark.parametrize("content", ["", "\n\n"])
def test_data_without_records_is_an_error(cli, tmp_path, command, content):
    (path := tmp_path / "a.jsonl").write_text(content)
    status, _, err = cli(command, path)
    assert status == 1 and "holds no records" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--delimiter", ";"], "--delimiter is for csv, and the format is jsonl"),
        (["--encoding", "klingon"], "is unknown"),
        (["--storage-options", "{}"], "needs --format"),
        (["--storage-options", "{secret"], "give a JSON object"),
        (["-n", "0"], "1 or more"),
    ],
)
def test_a_wrong_option_has_status_2(cli, numbers, flags, message):
    status, out, err = cli("peek", numbers, *flags)
    assert (status, out) == (2, "")
    assert message in err and "{secret" not in err


def test_an_unforeseen_error_has_no_traceback_unless_asked(cli, numbers, monkeypatch):
    monkeypatch.setattr(JsonLines, "index", lambda *_: 1 / 0)
    status, _, err = cli("index", numbers)
    assert status == 1 and err.startswith("error: ZeroDivisionError")
    with pytest.raises(ZeroDivisionError):
        cli("index", numbers, "--traceback")


@pytest.mark.parametrize(
    ("name", "content", "flags", "record"),
    [
        ("a.csv", "5,a\n", ["--names", "x,y", "--types", "x=int8"], {"x": 5, "y": "a"}),
        ("a.csv", "5,6\n", ["--no-header", "--types", "float32"], {"0": 5.0, "1": 6.0}),
        ("a.csv", "a,b,c\n'1,2'\n", ["--quotechar", "'", "--fill", "", "--columns", "a,c"], {"a": "1,2", "c": ""}),
        ("a.csv", 'a::b\n"^"x"::y\n', ["--escapechar", "^", "--delimiter", "::"], {"a": '"x', "b": "y"}),
        ("a.json", '{"data": [{"a": 1}]}', ["--field", "data"], {"a": 1}),
        ("a.conll", "a\nb\n\nc\n", ["--records", "paragraphs"], "a\nb"),
    ],
)
def test_flags_give_the_source_its_options(cli, tmp_path, name, content, flags, record):
    (tmp_path / name).write_text(content)
    result = cli("peek", tmp_path / name, "--json", *flags)
    assert result.err == "" and result.json["records"][0]["record"] == record


def test_flags_for_tables_and_arrays(cli, tmp_path):
    (tmp_path / "table/lang=en").mkdir(parents=True)
    feather.write_feather(pa.table({"a": [1], "b": [2]}), tmp_path / "table/lang=en/0.arrow")
    np.savez(tmp_path / "a.npz", x=[1, 2], y=[3])
    table = cli("peek", tmp_path / "table", "--json", "--partitioning", "hive", "--columns", "b,lang")
    assert table.json["records"][0]["record"] == {"b": 2, "lang": "en"}
    assert cli("peek", tmp_path / "a.npz", "--json", "--columns", "y").json["records"][0]["record"] == {"y": 3}


def test_an_error_names_the_flags_that_settle_it(cli, tmp_path):
    (tmp_path / "a.csv").write_text("5.1,a\n4.9,b\n")
    assert "On the command line: --header or --no-header, --names." in cli("check", tmp_path / "a.csv").out
    assert cli("check", tmp_path / "a.csv", "--header").status == 0


def test_a_folder_of_images(cli, tmp_path):
    for name in "cat/1.jpg", "cat/2.png", "dog/3.jpg":
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pets" / name).write_bytes(name.encode() * (1 + 99 * ("3" in name)))
    pets = tmp_path / "pets"
    assert "3 records in 3 files" in cli("index", pets).out
    assert "2: cat, dog" in cli("plan", pets, "--label", "folder").out
    assert (
        cli("peek", pets, "--match", "png").out
        == f"{pets}/cat/2.png\n  path: '{pets}/cat/2.png'\n  bytes: b'cat/2.png'\n"
    )
    checked = cli("check", pets, "--max-record-bytes", "100").out
    assert "dog/3.jpg: it has 900" in checked and "Checked 3 records: 1 bad" in checked
