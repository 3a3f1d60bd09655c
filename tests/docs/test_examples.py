import contextlib
import csv
import inspect
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import cli  # noqa: F401  (Imported once here, not in every rank.)

from tests.ranks import on_ranks, run_command, write_records
from tests.tiny_models import WORD_CHAT, word_tokenizer

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
TRAINED = ["byte_model", "forecast", "translate"]


def test_the_demo_learns_and_loses_no_record(tmp_path):
    output = run_command(sys.executable, EXAMPLES / "demo.py", write_records(tmp_path / "a.jsonl", 1001))
    losses = re.findall(r"loss (\S+), steps per rank \[8, 8\], records seen 1,001, missing 0, repeated 0", output)
    assert len(losses) == 3 and float(losses[2]) < float(losses[1]) < float(losses[0])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example with its config, in a folder with the sample data. Gives what rank 0 prints."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "make_data.py"), run_name="__main__")
    (tmp_path / "lightning_shards" / "sources").mkdir(parents=True)
    (tmp_path / "lightning_shards" / "sources" / "csv.py").symlink_to(ROOT / "lightning_shards/formats/csv/source.py")

    def run(name, command, *flags, ranks=2, config=None):
        def be_rank():
            os.chdir(tmp_path)
            script = str(EXAMPLES / f"{name}.py")
            sys.argv = [script, command, "--config", str(EXAMPLES / f"{config or name}.yaml"), *map(str, flags)]
            sys.argv += ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
            with contextlib.redirect_stdout(io.StringIO()) as output:
                runpy.run_path(script, run_name="__main__")
            assert torch.distributed.get_world_size() == ranks
            return output.getvalue()

        return on_ranks(ranks, be_rank)[0]

    return run


def losses(version=0, name="loss"):
    with open(f"lightning_logs/version_{version}/metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_every_config_is_tested():
    others = "anneal", "classify", "finetune", "generate", "language_model", "pretrain", "pretrain_tokens", "regress"
    assert {path.stem for path in EXAMPLES.glob("*.yaml")} == {*TRAINED, *others, "images", "speech", "video", "fields"}


@pytest.mark.parametrize("name", TRAINED)
def test_a_config_learns(run, name):
    run(name, "fit")
    first, second, third = losses()
    assert third < second < first


@pytest.mark.parametrize(("name", "folder"), [("images", "images"), ("speech", "speech"), ("video", "videos")])
def test_a_media_example_learns(run, tmp_path, name, folder):
    def make():
        write = runpy.run_path(str(EXAMPLES / "make_media.py"))[f"write_{folder}"]
        write(tmp_path / "sample_data" / folder, np.random.default_rng(0))

    on_ranks(1, make)
    run(name, "fit")
    if name == "images":
        assert losses(name="accuracy")[-1] == 1
    else:
        first, second, third = losses()
        assert third < second < first


def test_a_second_phase_goes_on_with_another_mixture(run, tmp_path):
    run("language_model", "fit")
    first, second, third = losses()
    assert third < second < first
    run("language_model", "fit", config="anneal")
    assert len(losses(1)) == 2 and max(losses(1)) < first
    (checkpoint,) = tmp_path.glob("lightning_logs/version_1/checkpoints/*.ckpt")
    versions = torch.load(checkpoint)["Documents"]["history"]["versions"]
    assert [[share[:2] for share in version["shares"]] for version in versions] == [
        [["prose", 1120], ["sums", 280]],
        [["prose", 450], ["sums", 900], ["stories", 150]],
    ]


def test_the_regression_fits(run):
    run("regress", "fit")
    assert losses()[-1] < losses()[0] / 10


@pytest.mark.long
def test_the_stencil_is_learned_from_hdf5(run):
    runpy.run_path(str(EXAMPLES / "make_fields.py"), run_name="__main__")
    run("fields", "fit")
    assert losses()[-1] < losses()[0] / 10


def test_the_classifier_scores_the_same_on_other_ranks(run):
    run("classify", "fit")
    run("classify", "validate", "--ckpt_path=classifier.ckpt", "--trainer.devices=3", ranks=3)
    for version in 0, 1:
        assert losses(version, "accuracy")[-1] == 1 and losses(version, "records")[-1] == 100


def read(name):
    return list(map(json.loads, Path("sample_data", name).read_text().splitlines()))


@pytest.fixture
def tiny(run, monkeypatch):
    """Saves a tokenizer of the sample data's words, and a GPT-2 with random weights, in the folder "tiny"."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    from transformers import GPT2Config, GPT2LMHeadModel

    texts = (text for record in read("answers.jsonl") for text in record.values())
    tokenizer = word_tokenizer({word for text in texts for word in re.findall(r"\w+|[.:]", text)})
    tokenizer.chat_template = WORD_CHAT
    tokenizer.save_pretrained("tiny")

    def save(**sizes):
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=len(tokenizer), n_positions=64, n_layer=1, bos_token_id=0, eos_token_id=0, **sizes
        )
        (model := GPT2LMHeadModel(config).eval()).save_pretrained("tiny")
        return tokenizer, model

    return save


@pytest.mark.parametrize(
    ("config", "flags"), [("pretrain", ["--data.tokenizer=tiny", "--model.vocab_size=50"]), ("pretrain_tokens", [])]
)
def test_pretraining_learns(run, tiny, config, flags):
    run("pretrain", "fit", *flags, config=config)
    for first, second, third in losses(), losses(name="val_loss"):
        assert third < second < first


def test_a_finetuned_model_answers_in_order(run, tiny):
    tiny(n_embd=32, n_head=2, initializer_range=0.1, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    run("finetune", "fit", "--model.name=tiny", "--model.learning_rate=0.004", "--trainer.max_epochs=6")
    assert losses(name="val_loss")[-1] < 0.1
    run("finetune", "predict", "--model.name=tiny", "--ckpt_path=sample_data/finetuned.ckpt")
    assert read("answered.jsonl") == [
        {"record_id": i, "answer": one["answer"]} for i, one in enumerate(read("questions.jsonl"))
    ]


def test_prompts_are_continued_in_order(run, tiny):
    prompts = [record["prompt"] for record in read("prompts.jsonl")]
    tokenizer, model = tiny(n_embd=8, n_head=1, initializer_range=1.0)

    def alone(prompt):
        tokens = tokenizer(prompt, return_tensors="pt")["input_ids"]
        more = model.generate(tokens, max_new_tokens=4, pad_token_id=0)[0, tokens.shape[1] :]
        return tokenizer.decode(more, skip_special_tokens=True)

    run("generate", "predict", "--model.name=tiny", "--model.new_tokens=4")
    rows = read("completions.jsonl")
    assert rows == [{"record_id": i, "prompt": text, "completion": alone(text)} for i, text in enumerate(prompts)]
    assert len({row["completion"] for row in rows}) > 1


@pytest.mark.parametrize(("codec", "suffix"), [("mpeg4", "mp4"), ("mpeg4", "ts"), ("libx264", "ts")])
def test_a_clip_starts_at_its_own_frame(tmp_path, codec, suffix):
    def wrong_starts():
        import av

        frames_from = runpy.run_path(str(EXAMPLES / "video.py"))["frames_from"]
        assert inspect.getsource(frames_from) in (EXAMPLES.parent / "docs/guides/audio-video.md").read_text()
        with av.open(path := str(tmp_path / f"a.{suffix}"), "w") as video:
            stream = video.add_stream(codec, 10, width=32, height=32, gop_size=15)
            for number in range(60):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 4 * number, np.uint8))))
            video.mux(stream.encode())

        def pixels(start):
            with av.open(path) as video:
                frames = video.decode(video=0) if start is None else frames_from(video, start / 10)
                return [frame.to_ndarray() for frame in frames]

        return [start for start in range(60) if not np.array_equal(pixels(start), pixels(None)[start:])]

    assert on_ranks(1, wrong_starts) == [[]]
