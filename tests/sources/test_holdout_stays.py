"""No record changes side when files change, and no checkpoint is scored on what it was trained on."""

import bz2
import gzip
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import Aligned, Files, Holdout, Mix, Parquet, ShardedDataModule, ShardsError, TextLines, Tokens
from tests.ranks import Evaluates, make_trainer, write_records

PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}


def as_bytes(kind, ids, variant):
    """The same records, saved in one of several ways."""
    end, out = ["\n", "\r\n"][variant % 2], io.BytesIO()
    if kind == "parquet":
        table = pa.table({"id": ids, "text": [f"record {i}" for i in ids]})
        pq.write_table(table, out, compression=["snappy", "zstd"][variant % 2], row_group_size=7 + 50 * variant)
    elif kind == "npy":
        np.save(out, np.array(ids))
    elif kind == "tar":
        with tarfile.open(fileobj=out, mode="w") as archive:
            for i in ids:
                archive.addfile(tarfile.TarInfo(f"{i}.txt"))
    elif kind == "json":
        return ("[" + f",{end}".join(json.dumps({"id": i}) for i in ids) + "]").encode()
    else:
        lines = {"jsonl": [json.dumps({"id": i}) for i in ids], "csv": ["id,x", *(f"{i},a" for i in ids)]}
        return (end.join(lines.get(kind, map(str, ids))) + end * (variant < 2)).encode()
    return out.getvalue()


class Numbers(ShardedDataModule):
    def transform(self, record, split):
        return int(record.get("id", record.get("__key__")) if isinstance(record, dict) else record)


def sides(train, **options):
    data = Numbers(train, val=0.2, test=0.1, batch_size=5000, **options)
    return {i: split for split in ("train", "val", "test") for batch in data.loader(split) for i in batch.tolist()}


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt", "parquet", "npy", "tar"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(draw=st.data())
def test_appending_recompressing_renaming_and_reordering_move_no_record(tmp_path_factory, kind, draw):
    counts, found = [20, *draw.draw(st.lists(st.integers(1, 9) | st.integers(90, 300), max_size=3))], []
    for _ in range(2):
        folder = tmp_path_factory.mktemp("data")
        for name, (file, count) in zip(draw.draw(st.permutations("abcd")), enumerate(counts), strict=False):
            suffix = "" if kind == "parquet" else draw.draw(st.sampled_from(list(PACKERS)))
            content = as_bytes(kind, [1000 * file + row for row in range(count)], draw.draw(st.integers(0, 3)))
            (folder / f"{name}.{kind}{suffix}").write_bytes(PACKERS[suffix](content))
        found.append(sides(folder))
        assert len(found[-1]) == sum(counts)
        counts = [count + draw.draw(st.integers(0, 120)) for count in counts]
    assert found[0].items() <= found[1].items()


def test_a_zip_an_unpacked_copy_and_chosen_columns_have_the_same_sides(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(as_bytes("parquet", list(range(300)), 1))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(path, "b.parquet")
    others = tmp_path / "all.zip", Parquet(path, unpack=True), Parquet(path, ["id"]), Parquet(path, ["id"], unpack=True)
    assert [sides(other) for other in others] == [sides(path)] * 4


@pytest.mark.parametrize("source", [Files, TextLines])
def test_a_new_pair_of_files_moves_no_other_pair(tmp_path, source):
    def held(numbers):
        for part in "xy":
            (tmp_path / part).mkdir(exist_ok=True)
            for number in numbers:
                (tmp_path / part / f"{number}.txt").write_text(f"{part} {number}")
        data = ShardedDataModule(Aligned({part: source(tmp_path / part) for part in "xy"}), val=0.3, batch_size=1)
        return {repr(batch["y"]) for batch in data.loader("val")}

    assert held(range(1, 41)) <= held([0]) and len(held([])) > 5


def test_the_key_of_a_file_is_the_one_that_trained_models_refer_to(tmp_path):
    held = {}
    for kind in "jsonl", "csv", "parquet", "npy", "tar":
        (path := tmp_path / f"a.{kind}").write_bytes(as_bytes(kind, list(range(1, 21)), 0))
        held[kind] = [i for i, side in sides(path).items() if side == "val"]
    assert held == {
        "jsonl": [3, 7, 15, 19],
        "csv": [6, 10, 11, 17],
        "parquet": [6, 10, 13, 17],
        "npy": [6, 10, 15, 19],
        "tar": [1, 7, 12, 18],
    }


def test_short_files_that_all_start_alike_are_refused(tmp_path):
    for number in range(600):
        (tmp_path / f"{number}.txt").write_text(f"begin\n{number}\n")
    with pytest.raises(ShardsError, match=r"start with the same record.*group="):
        ShardedDataModule(tmp_path, val=0.2).plan()


@pytest.mark.parametrize(("length", "overlap"), [(128, 64), (16, 15), (64, 2)])
def test_no_held_out_token_is_trained_on_where_rows_overlap(tmp_path, length, overlap):
    for number, tokens in enumerate(np.split(np.arange(2000 * (length - overlap), dtype=np.int32), 2)):
        np.save(tmp_path / f"{number}.npy", tokens)
    data = ShardedDataModule(Tokens(tmp_path, length, overlap=overlap), val=0.1, test=0.1, batch_size=500)
    train, val, test = (np.unique(np.concatenate(list(data.loader(split)))) for split in ("train", "val", "test"))
    assert len(val) and len(test) and not np.isin(train, np.append(val, test)).any()
    assert data.plan().records > 0.6 * 2000


def test_one_shared_token_costs_no_row(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1601, dtype=np.int32))
    assert ShardedDataModule(Tokens(tmp_path, 17, overlap=1), val=0.1).plan().records == 90


@pytest.fixture
def trained(tmp_path):
    """Trains with some options, and gives a function that scores the checkpoint with others."""

    def fit(train=None, **options):
        trainer = make_trainer(max_steps=1, limit_val_batches=0)
        trainer.fit(Evaluates(), ShardedDataModule(train or folder, **options))
        trainer.save_checkpoint(tmp_path / "a.ckpt")

        def score(stage, kind=ShardedDataModule, **others):
            data = kind(**{"train": train or folder} | others)
            getattr(make_trainer(), stage)(model := Evaluates(), data, tmp_path / "a.ckpt", verbose=False)
            return {i for _, i in model.seen}

        return score

    (folder := tmp_path / "data").mkdir()
    write_records(folder / "a.jsonl", 200)
    return fit


class Renamed(ShardedDataModule):
    pass


@pytest.mark.parametrize(
    ("then", "stage", "now"),
    [
        ({"val": 0.1}, "test", {"test": 0.1}),
        ({"val": 0.1}, "test", {"val": 0.1, "test": 0.1, "kind": Renamed}),
        ({"val": 0.1}, "validate", {"val": 0.2}),
        ({"val": 0.1}, "validate", {"val": Holdout(0.1, seed=1)}),
        ({}, "validate", {"val": 0.1}),
    ],
)
def test_a_checkpoint_is_not_scored_on_its_training_data(trained, then, stage, now):
    score = trained(**then)
    with pytest.raises(ShardsError, match=r"not known to have been held out.*restore_position=False"):
        score(stage, **now)
    assert score(stage, **now, restore_position=False)


def test_what_was_held_out_is_scored_whatever_else_has_changed(trained, tmp_path):
    score = trained(val=0.1, test=0.2)
    val, test = score("validate", val=0.1, test=0.2), score("test", test=0.2)
    assert (len(val), len(test)) == (20, 40) and score("validate", val=0.05) < val
    shutil.move(tmp_path / "data/a.jsonl", tmp_path / "data/b.jsonl")
    write_records(tmp_path / "data/c.jsonl", 100, start=200)
    assert score("validate", val=0.1) > val


def test_a_file_whose_rows_may_have_shifted_is_refused_and_a_new_part_is_not(trained, tmp_path):
    parts = {"a": tmp_path / "data", "b": write_records(tmp_path / "b.jsonl", 50, start=200)}
    score = trained(Mix({"a": parts["a"]}), val=0.1)
    assert len(score("validate", train=Mix(parts), val=0.1)) == 25
    write_records(tmp_path / "data/a.jsonl", 199, start=1)
    with pytest.raises(ShardsError, match="not known to have been held out"):
        score("validate", val=0.1)
