"""The manual's programs run as they stand, from an empty folder."""

import contextlib
import csv
import io
import json
import math
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import cli  # noqa: F401  (Imported once here, not in every rank.)

import lightning_shards
from tests.docs.manual import ROOT, blocks, files_and_commands, script
from tests.ranks import on_ranks, run_command
from tests.tiny_models import WORD_CHAT, word_tokenizer

SCRIPTS = ["README.md", "docs/getting-started.md", "docs/reference/writing-a-source.md"]
JOBS = ["pretraining", "finetuning", "tables", "forecasting", "images", "audio-video", "clusters", "science"]
GUIDES = [f"docs/guides/{job}.md" for job in JOBS]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def in_shell(line):
    program, *arguments = shlex.split(line)
    return run_command(Path(sys.executable).with_name(program), *arguments)


def forked(line):
    """The same on forked ranks, which spares each one the imports."""
    program, *arguments = shlex.split(line)
    if program == "torchrun":
        return in_shell(line)
    folder = os.getcwd()
    texts = [Path(name).read_text() for name in arguments if name.endswith((".py", ".yaml"))]
    is_alone = program != "python" or "--trainer.devices 1" in line or not re.search("devices(=|: )2", "".join(texts))

    def be_rank():
        os.chdir(folder)
        sys.path.insert(0, folder)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if program == "python":
                sys.argv = arguments
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                from lightning_shards.cli import main

                assert main(arguments) == 0
        return output.getvalue()

    return on_ranks(1 if is_alone else 2, be_rank)[0]


@pytest.fixture(params=[forked, pytest.param(in_shell, marks=pytest.mark.long)])
def follow(request):
    """Saves a guide's files and runs its commands, in order. Gives what each command printed."""

    def follow(job):
        return list(map(request.param, files_and_commands(f"docs/guides/{job}.md")))

    return follow


def run_fragments(job):
    """Runs a guide's fragments after its train.py, on its data. Gives what each prints, or its `data`'s first batch."""
    folder = os.getcwd()

    def run():
        os.chdir(folder)
        ours = {name: getattr(lightning_shards, name) for name in lightning_shards.__all__}
        names, results = ours | runpy.run_path("train.py"), []
        for code in (code for label, code in blocks(f"docs/guides/{job}.md") if label == "py fragment"):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            data = names.pop("data", None)
            results.append(output.getvalue() if data is None else next(iter(data.loader("train"))))
        return results

    return on_ranks(1, run)[0]


def logged(name):
    """The last value in each run's log."""
    runs = [list(csv.DictReader(path.read_text().splitlines())) for path in sorted(Path().glob("*_logs/*/metrics.csv"))]
    return [[float(row[name]) for row in rows if row[name]][-1] for rows in runs if rows and name in rows[0]]


def save_stand_in(name):
    """A tokenizer of words and a tiny GPT-2, in a folder that has the name of the model on the Hub."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = word_tokenizer({word for page in GUIDES[:2] for word in re.findall(r"\w+", blocks(page)[0][1])})
    tokenizer.chat_template = WORD_CHAT
    tokenizer.save_pretrained(name)
    sizes = {"vocab_size": len(tokenizer), "n_positions": 64, "n_layer": 1, "n_embd": 8, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(name)


def test_the_readme_trains_and_resumes():
    runpy.run_path(str(ROOT / "examples/make_data.py"), run_name="__main__")
    Path("train.py").write_text(script("README.md").replace("max_epochs=100", "max_epochs=1"))
    forked("python train.py")
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 15
    Path("train.py").write_text(script("README.md").replace("max_epochs=100", "max_epochs=3"))
    forked("python train.py")
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 45
    assert len(Path("lightning_logs/version_1/metrics.csv").read_text().splitlines()) == 1 + 2
    assert logged("val_loss")[1] < logged("val_loss")[0]


def test_getting_started_prints_what_it_says():
    Path("start.py").write_text(script("docs/getting-started.md"))
    output = in_shell("python start.py")
    assert re.search(r"steps\D+15\b", output) and re.search(r"accuracy (9[5-9]|100)%", output)
    for line in ["320 records so far", "900 records in all, 900 different"]:
        assert line in output


def test_a_source_written_from_the_page_passes_its_check():
    Path("points.py").write_text(script("docs/reference/writing-a-source.md"))
    assert runpy.run_path("points.py")["Points"].suffixes == (".points",)


def test_pretraining(follow):
    save_stand_in("openai-community/gpt2")
    follow("pretraining")
    (loss,) = logged("val_loss")
    assert loss < math.log(15) + 0.3  # The corpus draws evenly from 15 words.
    stats, *batches = run_fragments("pretraining")
    assert "web" in stats and "books" in stats
    assert [batch["input_ids"].shape[1] for batch in batches] == [128] * 3


def test_finetuning(follow):
    save_stand_in("HuggingFaceTB/SmolLM2-135M-Instruct")
    follow("finetuning")
    (loss,) = logged("val_loss")
    assert 0 < loss < 10
    rows = list(map(json.loads, Path("answers.jsonl").read_text().splitlines()))
    assert [row["record_id"] for row in rows] == list(range(7)) and all("answer" in row for row in rows)


def test_tables(follow):
    follow("tables")
    (accuracy,) = logged("accuracy")
    header, *rows = csv.reader(Path("submission.csv").read_text().splitlines())
    assert header == ["id", "sold"] and [int(row[0]) for row in rows] == list(range(20_000_000, 20_000_500))
    assert accuracy > 0.9 and 0.1 < sum(float(row[1]) > 0.5 for row in rows) / 500 < 0.4


def test_the_model_of_tables_keeps_its_training_under_ddp_fork_and_in_a_checkpoint():
    list(files_and_commands("docs/guides/tables.md"))
    runpy.run_path("make_data.py")
    Path("train.py").write_text(Path("train.py").read_text().replace("devices=2,", 'devices=2, strategy="ddp_fork",'))

    def parent():
        del os.environ["LOCAL_RANK"]
        os.chdir(folder)
        names = runpy.run_path("train.py", run_name="__main__")
        (path,) = Path().rglob("*.ckpt")
        trainer = names["L"].Trainer(accelerator="cpu", devices=1, logger=False)
        model, data = names["Model"].load_from_checkpoint(path), names["Listings"](predict=names["test"])
        return [one for batch in trainer.predict(model, data, ckpt_path=path) for one in batch["sold"].tolist()]

    folder = os.getcwd()
    (later,) = on_ranks(1, parent)
    submitted, rows = (
        list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("submission.csv", "test.csv")
    )
    sold = [("new" in row["title"]) + (row["city"] == "Oslo") + (int(row["price"] or 50) < 50) > 1 for row in rows]
    assert [float(row["sold"]) for row in submitted] == pytest.approx(later, abs=1e-4)
    assert sum((guess > 0.5) == truth for guess, truth in zip(later, sold, strict=True)) > 450


def test_images(follow):
    follow("images")
    (accuracy,) = logged("accuracy")
    assert accuracy > 0.9
    assert [batch["image"].shape for batch in run_fragments("images")] == [(32, 3, 32, 32)] * 2


def test_forecasting(follow):
    follow("forecasting")
    (error,) = logged("error")
    assert error < 0.1
    rows = list(map(json.loads, Path("forecast.jsonl").read_text().splitlines()))
    last_week = pq.read_table("sales.parquet")["sales"].to_numpy().reshape(40, 200)[:, -7:]
    assert [row["shop"] for row in rows] == list(range(40))
    assert ((last_week - [row["sales"] for row in rows]) ** 2).mean() < 0.1


def test_science_arrays(follow):
    follow("science")
    (loss,) = logged("val_loss")
    assert loss < 0.01
    chosen, pairs = run_fragments("science")
    assert list(chosen) == ["wind"] and pairs["wind"].shape == (32, 2, 8, 16)


def test_audio_and_video(follow):
    follow("audio-video")
    checkpoints = [torch.load(path) for path in sorted(Path().glob("lightning_logs/*/checkpoints/*"))]
    assert [(one["epoch"], "Speech" in one) for one in checkpoints] == [(1, True), (1, False)]
    assert checkpoints[1]["global_step"] == 12


def test_a_job_goes_on_with_fewer_ranks_to_the_same_weights(follow):
    ends = [re.findall(r"step \d+: y = .*", output) for output in follow("clusters")]
    Path("checkpoints").rename("earlier")
    unbroken = re.findall(r"step 50: y = .*", forked("python job.py points 50"))
    assert len(unbroken) == 1 and ends[2] == ends[4] == unbroken
    assert ends[1] == ends[3] and ends[1][0].startswith("step 20")
