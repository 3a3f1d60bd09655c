import errno
import json
import multiprocessing
import os
import random
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import (
    BadRecord,
    Cached,
    Files,
    FromDataset,
    Holdout,
    JsonLines,
    Mix,
    Packing,
    ShardedDataModule,
    ShardsError,
    TokenBudget,
)
from lightning_shards.cache import store
from lightning_shards.sources.cached import filling
from lightning_shards.testing import check
from tests.ranks import Trains, ids_of, make_trainer, on_ranks, warnings_from, write_records
from tests.tiny_models import word_tokenizer

COUNT, SAMPLE = 2000, 80


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", COUNT)


def tokens_of(record, shift=0):
    return {"id": record["id"], "input_ids": [letter + shift for letter in record["text"].encode()]}


def noted(log, record, dies_at=None):
    with open(log, "a") as file:
        file.write(f"{record['id']} {os.getpid()}\n")
    if dies_at is not None and len(calls(log)) > dies_at:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"id": record["id"]}


def calls(log):
    return Counter(int(line.split()[0]) for line in Path(log).read_text().splitlines())


def check_once_but_for_the_sample(log, redone=0):
    assert sorted(calls(log)) == list(range(COUNT))
    assert sum(count > 1 for count in calls(log).values()) <= SAMPLE + redone


def records(source, tmp_path, **options):
    class Listed(ShardedDataModule):
        def collate(self, samples, split):
            return samples

    data = Listed(source, **{"shuffle": False, "cache_dir": tmp_path / "cache", "num_workers": 0} | options)
    return [record for batch in data.loader("train") for record in batch]


def expected(path, function=tokens_of):
    return [function(json.loads(line)) for line in path.read_text().splitlines()]


def entries(tmp_path):
    return sorted(file for file in (tmp_path / "cache/results-v1").glob("??/*") if file.stat().st_size > 100)


def test_three_ranks_and_two_runs_call_the_function_once_for_each_record(path, tmp_path):
    def fit():
        data = ShardedDataModule(Cached(path, partial(noted, tmp_path / "log")), val=0.1, cache_dir=tmp_path / "cache")
        make_trainer(max_epochs=2).fit(model := Trains(), data)
        return model.steps

    first, second = on_ranks(3, fit), on_ranks(3, fit)
    check_once_but_for_the_sample(tmp_path / "log")
    plain = ShardedDataModule(path, val=0.1).loader("train")
    assert ids_of(first, 1) == ids_of(second) == sorted(i for batch in plain for i in batch["id"].tolist())
    assert all(step["ids"] == step["info"].ids for steps in second for step in steps)


def test_the_order_and_the_checkpoint_are_those_of_the_source(path, tmp_path):
    plain, cached = (ShardedDataModule(one, shuffle_buffer="9KB").loader("train") for one in (path, Cached(path, dict)))
    batches = iter(plain)
    next(batches)
    cached.load_state_dict(plain.state_dict())
    assert [batch["text"] for batch in cached] == [batch["text"] for batch in batches]


def test_another_function_version_or_file_builds_anew(path, tmp_path):
    for shift in 0, 1:
        function = partial(tokens_of, shift=shift)
        assert records(Cached(path, function), tmp_path) == expected(path, function)

    def rare(record):
        return tokens_of(record, 2 * (record["id"] == 1234))

    assert records(Cached(path, rare, version=2), tmp_path) == expected(path, rare)
    path.write_text(path.read_text().replace("record 1234", "recorD 1234"))
    assert records(Cached(path, tokens_of), tmp_path) == expected(path)


def test_a_rare_difference_between_two_functions_or_two_tokenizers_is_noticed(path, tmp_path):
    def plain(record):
        return record["id"]

    def rare(record):
        return record["id"] * (record["id"] != 1234)

    assert (
        sum(records(Mix({"a": Cached(path, plain), "b": Cached(path, rare)}), tmp_path)) == 2 * sum(range(COUNT)) - 1234
    )
    tokenizer = word_tokenizer(["record"])
    source = Cached(path, lambda record: tokenizer(record["text"])["input_ids"])
    assert records(source, tmp_path)[1999] == [1, 0]
    tokenizer.add_tokens(["1999"])
    assert records(source, tmp_path)[1999] == [1, 2]


def test_the_function_gets_the_weights_that_training_has(path, tmp_path):
    class Frozen(Trains):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.tensor(float(os.getpid())))

        def embed(self, record):
            return {"id": record["id"], "shift": self.shift}

        def training_step(self, batch, batch_idx):
            assert (batch["shift"] == self.shift).all()
            return super().training_step(batch, batch_idx)

    def fit(steps, **options):
        model, trainer = Frozen(), make_trainer(max_steps=steps)
        data = ShardedDataModule(Cached(path, model.embed), val=Holdout(0.1, group="text"))
        trainer.fit(model, data, **options)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return len(model.steps)

    assert on_ranks(2, partial(fit, 2)) == [2, 2]
    assert on_ranks(1, partial(fit, 3, ckpt_path=tmp_path / "2.ckpt")) == [1]


def test_holdouts_go_by_the_sources_records_and_a_loader_keeps_its_files(tmp_path):
    for number in range(60):
        (folder := tmp_path / "clips" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.wav").write_text(str(number))
    files, holdout = Files(tmp_path / "clips", label="folder"), Holdout(0.2, stratify="label")
    (plain,) = ShardedDataModule(files, val=holdout).loader("val")
    data = ShardedDataModule(Cached(files, lambda record: record["bytes"]), val=holdout)
    loader = data.loader("val")
    (tmp_path / "clips/a/-1.wav").write_text("new")
    data.plan()
    assert list(loader) == [plain["bytes"]]


def test_a_change_in_one_file_of_a_folder_or_one_item_of_a_dataset_is_noticed(tmp_path):
    (folder := tmp_path / "clips").mkdir()
    items = [b"%d" % number for number in range(500)]
    for changed in b"77", b"other":
        items[77] = changed
        for number, item in enumerate(items):
            if not (file := folder / f"{number:03}.wav").exists() or number == 77:
                file.write_bytes(item)
        assert records(Cached(Files(folder), lambda record: record["bytes"]), tmp_path) == items
        assert records(Cached(FromDataset(items), bytes), tmp_path) == items
    with pytest.raises(ShardsError, match="Give it version=1"):
        records(Cached(FromDataset([Path("a")]), str), tmp_path)
    assert records(Cached(FromDataset([Path("a")]), str, version=1), tmp_path) == ["a"]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda record: random.random(), "line .*another result each time"),
        (lambda record: torch.rand(2), "another result each time"),
        (lambda record: {"a": [object() if record["id"] == 1500 else 0]}, r"line 1501.*result\['a'\]\[0\]"),
    ],
)
def test_results_that_cannot_be_kept_are_refused(path, tmp_path, function, message):
    with pytest.raises(ShardsError, match=message):
        records(Cached(path, function), tmp_path)


def test_an_error_in_the_function_names_the_record(path, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        records(Cached(path, lambda record: 1 / (record["id"] - 700)), tmp_path, on_error="skip")
    assert "a.jsonl, line 701" in caught.value.__notes__[0]


def test_bad_records_go_by_on_error_in_every_run(path, tmp_path):
    broken = [5]

    def picky(record):
        if record["id"] in broken:
            raise BadRecord("it is five")
        return tokens_of(record)

    wanted = [record for record in expected(path) if record["id"] not in (5, 9)]
    path.write_text(path.read_text().replace('{"id": 9,', "{9,"))
    for on_error in "shrink", "skip":
        got = []
        told = warnings_from(lambda: got.extend(records(Cached(path, picky), tmp_path, on_error=on_error)), "five")  # noqa: B023
        assert got == wanted and "line 6" in told[0]
    with pytest.raises(ShardsError, match="line 6: it is five"):
        records(Cached(path, picky), tmp_path)
    broken.clear()
    with pytest.warns(match="line 10"):
        assert len(records(Cached(path, picky), tmp_path, on_error="skip")) == COUNT - 1


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def test_a_killed_build_goes_on(path, tmp_path):
    killed = in_a_fork(lambda: records(Cached(path, partial(noted, tmp_path / "log", dies_at=500)), tmp_path))
    killed.join(60)
    assert killed.exitcode == -signal.SIGKILL
    assert records(Cached(path, partial(noted, tmp_path / "log")), tmp_path) == [{"id": i} for i in range(COUNT)]
    check_once_but_for_the_sample(tmp_path / "log", redone=32)
    assert not list((tmp_path / "cache/results-v1/drafts").iterdir())


def test_two_jobs_at_once_and_their_forks_share_the_work(path, tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "_SECONDS_FOR_EACH_FORK", 1e-9)
    monkeypatch.setattr("lightning_shards.spec.options.cores_of_a_rank", lambda ranks: 2)

    def job():
        assert records(Cached(path, partial(noted, tmp_path / "log")), tmp_path) == [{"id": i} for i in range(COUNT)]

    for process in [in_a_fork(job), in_a_fork(job)]:
        process.join(60)
        assert process.exitcode == 0
    check_once_but_for_the_sample(tmp_path / "log")
    assert len(set((tmp_path / "log").read_text().split()[1::2])) > 2


def test_a_fork_that_gets_other_results_stores_none(path, tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "_SECONDS_FOR_EACH_FORK", 1e-9)
    monkeypatch.setattr("lightning_shards.spec.options.cores_of_a_rank", lambda ranks: 3)
    assert records(Cached(path, lambda record: os.getpid()), tmp_path) == [os.getpid()] * COUNT


def test_on_a_full_disk_it_warns_and_computes_what_is_missing(path, tmp_path, monkeypatch):
    room, append = [20_000], store.Draft._append

    def filling_up(draft, data):
        room[0] -= len(data)
        with draft._keeping_failure():
            if room[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
        append(draft, data)

    with monkeypatch.context() as patched, pytest.warns(match="No results can be saved.*No space"):
        patched.setattr(store.Draft, "_append", filling_up)
        assert records(Cached(path, tokens_of), tmp_path) == expected(path)
    saved = len(entries(tmp_path))
    assert records(Cached(path, tokens_of), tmp_path) == expected(path)
    assert 0 < saved < len(entries(tmp_path))


@pytest.mark.parametrize("function", [tokens_of, lambda record: [record["id"] + 0.5] * 99], ids=["by block", "by id"])
def test_damaged_entries_are_made_again(path, tmp_path, function):
    records(Cached(path, function), tmp_path)
    files, rng = entries(tmp_path), random.Random(0)
    whole = [file.read_bytes() for file in files]
    for file, content in zip(files[4:], whole[4:], strict=True):
        at = rng.randrange(len(content))
        file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    files[0].unlink()
    files[1].write_bytes(whole[1][:-1])
    files[2].write_bytes(whole[3])
    assert records(Cached(path, function), tmp_path) == expected(path, function)
    assert [file.read_bytes() for file in files] == whole


def test_results_are_as_private_as_the_data(path, tmp_path):
    path.chmod(0o600)
    records(Cached(path, tokens_of), tmp_path)
    assert {file.stat().st_mode & 0o077 for file in entries(tmp_path)} == {0}


NUMBERS = st.lists(st.integers() | st.integers(-200, 70_000), max_size=4) | st.lists(st.floats(), max_size=3)
ARRAYS = st.builds(np.array, st.lists(st.integers(0, 9), max_size=3), st.sampled_from(["u1", "i8", "f4", "?"]))
VALUES = NUMBERS | ARRAYS | st.lists(st.booleans() | st.integers(0, 1), max_size=2) | st.text(max_size=2) | st.none()


@given(
    st.one_of(
        [st.lists(one, min_size=1, max_size=40) for one in (NUMBERS, VALUES, st.fixed_dictionaries({"a": VALUES}))]
    )
)
def test_results_come_back_as_they_were(tmp_path_factory, results):
    folder = tmp_path_factory.mktemp("any")
    source = Cached(write_records(folder / "a.jsonl", len(results)), lambda record: results[record["id"]])
    assert repr(records(source, folder)) == repr(results)


def sample_of(form, record):
    tokens = [record["id"] * 40 + place for place in range(record["id"] * 7 % 41)]
    return {
        "list": tokens,
        "array": np.array(tokens, np.int32),
        "dict": {"input_ids": tokens},
        "labels": {"input_ids": tokens, "labels": [-100] * (len(tokens) // 2) + tokens[len(tokens) // 2 :]},
        "mask": {"input_ids": tokens, "completion_mask": [token % 2 for token in tokens]},
        "other": {"input_ids": tokens, "id": record["id"]},
    }[form]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["list", "array", "dict", "labels", "mask", "other"])
@pytest.mark.parametrize(
    "batching",
    [
        Packing(48, style="hf"),
        Packing(32, "split"),
        Packing(16, "split", separator=70_000),
        Packing(32, "truncate", separator=1),
        Packing(32, "truncate"),
        Packing(32, "skip"),
        TokenBudget(64),
    ],
    ids=repr,
)
def test_packing_from_arrays_gives_the_batches_of_packing_from_samples(tmp_path, form, batching):
    class OneByOne(ShardedDataModule):
        def transform(self, record, split):
            return record

    def run(kind):
        source = Cached(write_records(tmp_path / "a.jsonl", 600), partial(sample_of, form))
        loader = kind(source, batching=batching, batch_size=8, num_workers=0).loader("train")
        return [{key: getattr(one, "tolist", lambda one=one: one)() for key, one in batch.items()} for batch in loader]

    assert run(ShardedDataModule) == run(OneByOne)


def test_it_passes_the_checks_of_a_source_and_combines(path, tmp_path):
    check(Cached(JsonLines(path), dict))
    mix = Mix({"a": Cached(path, dict), "b": Cached(write_records(tmp_path / "b.jsonl", 50, COUNT), dict)})
    data = ShardedDataModule(mix, val=Holdout(0.2, group="id"), num_workers=2, cache_dir=tmp_path / "cache")
    seen = [i for split in ("train", "val") for batch in data.loader(split) for i in batch["id"].tolist()]
    assert sorted(seen) == list(range(COUNT + 50))


def test_a_folder_may_grow(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_records(folder / "b.jsonl", 300)

    def loader():
        data = ShardedDataModule(Cached(folder, dict), val=Holdout(0.1, group="id"), on_change="continue")
        return data.loader("train")

    seen = next(iter(first := loader()))["id"].tolist()
    write_records(folder / "a.jsonl", 300, 300)
    with pytest.warns(match="has changed"):
        (second := loader()).load_state_dict(first.state_dict())
    seen += [i for batch in second for i in batch["id"].tolist()]
    assert sorted(seen) == sorted(i for batch in loader() for i in batch["id"].tolist())
