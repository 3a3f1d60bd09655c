"""No file is in training and in evaluation, unless that is plainly meant."""

import gzip
import os

import pytest

from lightning_shards import (
    Aligned,
    Csv,
    Files,
    JsonLines,
    Mix,
    ShardedDataModule,
    ShardedDataset,
    ShardsError,
    TextLines,
    Wrapper,
)
from lightning_shards.cli import main
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks, write_records
from tests.storage.folders import AsTheyAre, anywhere, folder_in, left_out_by, put_all, records_of
from tests.storage.stores import on

TITLES = ["how to train a dog", "the driving test", "autumn", "rivers", "on bread"]


def numbered(names):
    """Each file has one record, which is its place in the list."""
    return {name: b"%d\n" % number for number, name in enumerate(names.split() if isinstance(names, str) else names)}


def bytes_of(data, split="train"):
    return [int(record["bytes"]) for record in records_of(data, split)]


@anywhere
@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl",
        "trainset.jsonl devset.jsonl",
        "TrainData/a.jsonl TestData/a.jsonl",
        "TrainData.jsonl TestData.jsonl",
        "Training/a.jsonl Testing/a.jsonl",
        "wiki.train.jsonl wiki.valid.jsonl",
        "split=train/0.jsonl split=dev/0.jsonl",
    ],
)
def test_several_splits_as_train_are_an_error_whose_cures_work(store, as_zip, names):
    path = folder_in(store, numbered(names), as_zip)
    for data in path, JsonLines(f"{path}/**/*.jsonl"), Mix({"a": path}):
        with pytest.raises(ShardsError, match=r"several splits.*splits_from="):
            records_of(data)
    assert records_of(AsTheyAre(splits_from=path)) == [0]
    assert records_of([f"{path}/{name}" for name in names.split()]) == [0, 1]
    assert sorted(records_of(AsTheyAre(predict=path), "predict")) == [0, 1]


@on("disk")
@pytest.mark.parametrize(
    "names",
    ["data.jsonl test.jsonl", "a.jsonl a_dev.jsonl", "train.jsonl test_hard.jsonl", "1.txt 2.txt 3.txt val.txt"],
)
def test_evaluation_data_among_other_data_is_an_error_in_every_way_of_training(store, names, capsys):
    path = put_all(store, numbered(names))
    for read in records_of, lambda path: len(ShardedDataset(path, batch_size=1)):
        with pytest.raises(ShardsError, match="splits_from="):
            read(path)
    with pytest.raises(ShardsError, match="splits_from="):
        AsTheyAre(path, sharding="files").setup("fit")
    assert main(["plan", path]) and "splits_from=" in capsys.readouterr().err


@anywhere
@pytest.mark.parametrize(
    "names",
    [
        [f"{title}.txt" for title in TITLES],
        [f"{title}.jpg" for title in [*TITLES, "train", "test"]],
        ["bus/1.jpg", "train/2.jpg"],
        ["bus/1.jpg", "test tube/2.jpg", "train/3.jpg"],
        ["train-0.jsonl", "latest.jsonl", "interval.jsonl"],
        ["code.jsonl", "test_cases.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
    ],
)
def test_a_word_for_a_split_may_be_just_a_word(store, as_zip, names):
    assert len(records_of(folder_in(store, numbered(names), as_zip))) == len(names)


@anywhere
def test_the_files_of_val_and_test_are_taken_out_of_train(store, as_zip):
    files = numbered("a.jsonl b.jsonl val.jsonl held/c.jsonl") | {"val.jsonl.gz": gzip.compress(b"2\n")}
    path = folder_in(store, files, as_zip)
    whole = JsonLines(path)
    for train in path, whole, Mix({"a": path}), Wrapper(whole):
        data = AsTheyAre(train, f"{path}/val.jsonl", {"held": f"{path}/held", "absent": f"{path}/none"}, whole)
        assert data.plan().records == 2 and records_of(data, "val") == [2]
    data.train = whole
    assert records_of(data) == [0, 1] and sorted(records_of(data, "predict")) == [0, 1, 2, 3]
    assert left_out_by(data)["val.jsonl"] == "validation or test data"
    folder_in(store, files | {"a.jsonl": b"".join(b"%d\n" % number for number in range(4, 99))}, as_zip)
    data = AsTheyAre(path, 0.5, f"{path}/val.jsonl")
    assert sorted(records_of(data) + records_of(data, "val")) == [1, *range(3, 99)]


@on("disk")
@pytest.mark.parametrize(("suffix", "kind"), [("jsonl", JsonLines), ("jpg", Files)])
def test_they_are_taken_out_through_any_link(store, tmp_path, suffix, kind):
    path = put_all(store, numbered(f"a.{suffix} b.{suffix}"))
    for folder in "held", "links":
        (tmp_path / folder).mkdir()
    os.symlink(f"{path}/b.{suffix}", tmp_path / "held" / f"c.{suffix}")
    os.symlink(path, tmp_path / "other")
    for name in "ab":
        os.symlink(f"{path}/{name}.{suffix}", tmp_path / "links" / f"{name}.{suffix}")
    for train in path, tmp_path / "other", tmp_path / "links":
        for val in tmp_path / "held", tmp_path / "held" / f"c.{suffix}", f"{path}/b*", f"{tmp_path}/other/b.{suffix}":
            assert (bytes_of if kind is Files else records_of)(AsTheyAre(kind(train), kind(val))) == [0], (train, val)


@on("disk")
def test_they_are_taken_out_of_pairs_and_of_other_columns(store):
    path = put_all(store, {"a.en": b"a\n", "a.de": b"A\n", "val.en": b"v\n", "val.de": b"V\n"})
    train, val = (Aligned({name: f"{path}/{stem}.{name}" for name in ("en", "de")}) for stem in ("*", "val"))
    assert records_of(AsTheyAre(train, val)) == [{"en": "a", "de": "A"}]
    put_all(store, {"a.csv": b"x,y\na,b\n", "b.csv": b"x,y\nc,d\n"})
    assert records_of(AsTheyAre(Csv(path, columns=["x"]), f"{path}/b.csv")) == [{"x": "a"}]


@pytest.mark.parametrize("sharding", ["auto", "dispatch"])
def test_real_ranks_train_on_the_rest(tmp_path, sharding):
    write_records(tmp_path / "train.jsonl", 8)
    val = write_records(tmp_path / "val.jsonl", 4, 100)

    def fit():
        data = ShardedDataModule(tmp_path, val, batch_size=2, sharding=sharding)
        make_trainer(limit_val_batches=0).fit(model := Evaluates(), data)
        return model.steps

    assert ids_of(on_ranks(2, fit)) == list(range(8))


@on("disk")
def test_a_file_that_cannot_be_taken_out_is_an_error_unless_the_paths_are_the_same(store):
    path = put_all(store, numbered("a.jsonl b.jsonl") | {"both/c.json": b'{"train": [1], "val": [2]}'})
    a, b, both = f"{path}/a.jsonl", f"{path}/b.jsonl", f"{path}/both/c.json"
    for train, test in ([a, b], b), (Mix({"a": a, "b": b}), b), (a, f"{path}/[ab].jsonl"), (f"{path}/b.*", b):
        with pytest.raises(ShardsError, match=r"train and test data share .*\.jsonl"):
            records_of(AsTheyAre(train, test=test))
    assert records_of(AsTheyAre(a, JsonLines(a))) == [0]
    assert records_of(AsTheyAre(JsonLines(f"{path}/both", field="train"), JsonLines(both, field="val"))) == [1]


@on("disk")
def test_a_corpus_of_code_may_have_tests(store):
    path = put_all(store, ["api/a.py", "cli/test.py", "testing/b.py"])
    assert len(records_of(TextLines(f"{path}/**/*.py"))) == 3


class Filters(AsTheyAre):
    def keep(self, record, split):
        return record != 3


class Divides(AsTheyAre):
    def keep(self, record, split):
        return record % 2 == (split == "val")


@anywhere
def test_keep_must_divide_a_file_that_is_in_both(store, as_zip):
    path = folder_in(store, {"a.jsonl": b"0\n1\n2\n3\n", "b.jsonl": b"4\n5\n"}, as_zip)
    for train in path, f"{path}/a.jsonl", Mix({"part": path}):
        for split in "train", "val":
            with pytest.raises(ShardsError, match=r"keep does not divide: it keeps .*a\.jsonl, line 1 for both"):
                records_of(Filters(train, f"{path}/a.jsonl"), split)
    data = Divides(path, f"{path}/a.jsonl")
    assert (records_of(data), records_of(data, "val")) == ([0, 2, 4], [1, 3])


@on("disk")
def test_keep_is_tried_before_a_trainers_first_step_and_a_named_split_is_still_taken_out(store):
    path = put_all(store, numbered("train.jsonl val.jsonl"))
    with pytest.raises(ShardsError, match="keep does not divide"):
        make_trainer(num_sanity_val_steps=0).fit(Evaluates(), Filters(f"{path}/train.jsonl", f"{path}/train.jsonl"))
    assert records_of(Filters(path, f"{path}/val.jsonl")) == [0]


@anywhere
@pytest.mark.parametrize("folders", [("train", "test"), ("Training", "Testing"), ("seg_train", "seg_test")])
def test_the_outermost_folder_decides(store, as_zip, folders):
    files = numbered([f"{folder}/{name}/1.jpg" for folder in folders for name in ("bus", "tank", "train")])
    data = AsTheyAre(splits_from=Files(folder_in(store, files, as_zip), label="folder"))
    assert (bytes_of(data), bytes_of(data, "test")) == ([0, 1, 2], [3, 4, 5])
    assert [record["label"] for record in records_of(data, "test")] == [0, 1, 2]


@anywhere
@pytest.mark.parametrize("names", [[f"{title}.txt" for title in TITLES], ["bus/1.jpg", "tank/1.jpg", "train/1.jpg"]])
def test_splits_from_refuses_a_folder_that_is_mostly_in_no_split(store, as_zip, names):
    with pytest.raises(ShardsError, match=r"Most files of .* are in no split.*as train="):
        records_of(AsTheyAre(splits_from=folder_in(store, numbered(names), as_zip)))


@on("disk")
def test_splits_from_lists_what_it_leaves_out(store):
    files = numbered("train.jsonl oil.jsonl stores.jsonl days.jsonl") | {"train.jsonl.gz": gzip.compress(b"0\n")}
    data = AsTheyAre(splits_from=put_all(store, files))
    assert records_of(data) == [0]
    assert left_out_by(data).keys() == files.keys() - {"train.jsonl"}


@anywhere
@pytest.mark.parametrize("folders", [("train", "test"), ("Training", "Validation")])
def test_a_test_folder_has_the_classes_of_the_training_folder_beside_it(store, as_zip, folders):
    train, test = folders
    names = [f"{train}/{name}/1.jpg" for name in ("ant", "bee", "cat")] + [
        f"{test}/{name}/1.jpg" for name in ("bee", "cat")
    ]
    files = Files(f"{folder_in(store, numbered(names), as_zip)}/{test}", label="folder")
    assert [record["label"] for record in records_of(AsTheyAre(test=files), "test")] == [1, 2]
    assert files.classes == ["ant", "bee", "cat"]


@on("disk")
def test_an_evaluation_folder_among_the_classes_is_no_class(store):
    path = put_all(store, ["cat/1.jpg", "dog/1.jpg", "held/cat/2.jpg"])
    with pytest.raises(ShardsError, match="held is val data, and would be a class"):
        records_of(AsTheyAre(Files(path, label="folder"), Files(f"{path}/held", label="folder")))
