import json
import sys

import numpy as np
import pytest
import yaml

SCRIPT = """
from lightning_shards import ShardedDataModule

class Words(ShardedDataModule):
    def __init__(self, least: int = 0, **options):
        super().__init__(**options)
        self.least = least

    def setup(self, stage):
        super().setup(stage)
        self.tokenize = lambda text: [1] * len(text.split())

    def keep(self, record, split):
        return len(record["text"]) >= self.least

    def transform(self, record, split):
        return self.tokenize(record["text"])

if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "words_job.py").write_text(SCRIPT)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ["a", "a b c d e"] * 50))


def test_without_hooks_text_counts_in_characters(cli):
    flags = "--length-of", "text", "--pack", 5, "--too-long", "truncate", "--batch-size", 2, "--sample", "all"
    facts = cli("stats", "a.jsonl", *flags, "--json").json
    assert (facts["total_length"], facts["cut_share"], facts["steps"], facts["estimated"]) == (500, 0.4, 30, ["steps"])
    assert "--length-of FIELD" in cli("stats", "a.jsonl").out
    assert "about" in cli("stats", "a.jsonl", "--length-of", "text", "--sample", 10).out


@pytest.mark.parametrize("named", ["words_job.py:Words", "words_job:Words", None])
def test_a_datamodule_from_a_config_gives_its_hooks(cli, tmp_path, named):
    packing = {"class_path": "lightning_shards.Packing", "init_args": {"length": 10, "too_long": "split"}}
    data = {"train": "a.jsonl", "least": 2, "batch_size": 5, "batching": {"train": packing}}
    config = {"model": {"width": 3}, "data": data if named else {"class_path": "words_job.Words", "init_args": data}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    facts = cli("stats", "--config", "job.yaml", *(["--datamodule", named] if named else []), "--json").json
    assert (facts["kept_share"], facts["total_length"], facts["steps"], facts["estimated"]) == (0.5, 250, 5, [])


def test_data_and_flags_go_to_a_datamodule(cli):
    assert cli("stats", "a.jsonl", "--datamodule", "words_job.py:Words", "--json").json["total_length"] == 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give the DATA"),
        (["a.jsonl", "--length-of", "txt"], "--length-of txt"),
        (["a.jsonl", "--too-long", "skip"], "needs --pack"),
        (["--datamodule", "words_job.py:Word"], "no subclass of ShardedDataModule named 'Word'"),
        (["--config", "a.yaml"], "Add --datamodule"),
        (["--config", "a.yaml", "--datamodule", "words_job.py:Words"], "lest"),
    ],
)
def test_mistakes(cli, tmp_path, arguments, message):
    (tmp_path / "a.yaml").write_text("data: {lest: 2}")
    status, _, err = cli("stats", *arguments)
    assert status == 2 and message in err


def test_the_commands_read_token_files(cli, tmp_path):
    np.arange(100, 205, dtype=np.uint16).tofile(tmp_path / "a.bin")
    assert "--length N" in cli("plan", "a.bin").err and "--dtype" in cli("plan", "a.bin", "--length", 10).err
    flags = "a.bin", "--length", 10, "--dtype", "uint16", "--json"
    assert cli("plan", *flags).json["tokens_left_over"] == 5
    assert cli("stats", *flags).json["total_length"] == 100
    assert cli("peek", *flags, "--overlap", 1).json["records"][1]["record"] == list(range(109, 119))
