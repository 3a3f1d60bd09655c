"""`Files` and `read_files`: each file is a record."""

import io
import os
import time
import zipfile
from collections import Counter

import pytest

from lightning_shards import Aligned, BadRecord, Files, Holdout, Mix, ShardedDataModule, ShardsError, read_files
from lightning_shards.formats.files import folder_cache
from lightning_shards.testing._job import play
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks
from tests.storage.http_server import Fault
from tests.storage.stores import on

# In sorted order, as torchvision's ImageFolder has them, which is not the natural one.
CLASSES = ["10", "9", "Zebra", "ant é"]
PETS = {
    f"{folder}/{name}": f"{folder} {name}".encode()
    for folder in CLASSES
    for name in ["_DSC1.JPG", "a #%.png", "deep/b.jpeg", *(f"{number}.jpg" for number in range(8))]
}
CLUTTER = dict.fromkeys(
    ["9/.hidden.jpg", "9/._1.jpg", "9/Thumbs.db", "9/notes.txt", ".cache/a.jpg", "__MACOSX/9/1.jpg"], b"no"
)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def zipped(files, start=""):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(start + name, data)
    return stream.getvalue()


class AsTheyAre(ShardedDataModule):
    def collate(self, samples, split):
        return samples


def records(source, split="val", **options):
    return [record for batch in AsTheyAre(**{split: source}, **options).loader(split) for record in batch]


def labelled(source):
    return sorted((record["bytes"], record["label"]) for record in records(source))


EXPECTED = sorted((data, CLASSES.index(name.partition("/")[0])) for name, data in PETS.items())


@on("local", "http", "s3", "memory")
def test_a_folder_a_glob_and_a_zip_give_each_file_with_its_label(store):
    for name, data in (PETS | CLUTTER).items():
        store.put(f"pets/{name}", data)
    store.put("pets.zip", zipped(PETS | CLUTTER, "pets/"))
    for path in "pets", "pets/**/*", "pets.zip", "pets.zip/pets":
        files = Files(f"{store.url}/{path}", label="folder", storage_options=store.options)
        assert files.classes == CLASSES, path
        assert labelled(files) == EXPECTED, path
        assert files.labels.tolist() == [record["label"] for record in records(files)]


class Numbered(ShardedDataModule):
    def transform(self, record, split):
        return {"id": EXPECTED.index((record["bytes"], record["label"]))}


@on("s3")
@pytest.mark.parametrize("kind", ["folder", "zip", "s3"])
def test_each_file_comes_once_on_real_ranks_also_over_a_resume(store, tmp_path, kind):
    for name, data in PETS.items() if kind == "s3" else ():
        store.put(f"pets/{name}", data)
    write(tmp_path, {"pets.zip": zipped(PETS)} | {f"pets/{name}": data for name, data in PETS.items()})
    path = {"folder": tmp_path / "pets", "zip": tmp_path / "pets.zip", "s3": f"{store.url}/pets/"}[kind]

    def fit(steps, resume):
        files = Files(path, label="folder", storage_options=store.options if kind == "s3" else None)
        trainer, model = make_trainer(max_steps=steps), Evaluates()
        trainer.fit(model, Numbered(files, batch_size=3, num_workers=1), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.steps

    first = on_ranks(2, lambda: fit(3, None))
    assert len(ids_of(first)) == 18
    assert ids_of(first + on_ranks(3, lambda: fit(-1, tmp_path / "last.ckpt"))) == list(range(len(PETS)))


@pytest.fixture
def pets(tmp_path):
    return write(tmp_path / "pets", PETS)


def test_an_evaluation_is_warned_if_its_labels_are_not_the_checkpoints(pets, tmp_path):
    class AnyLabel(Numbered):
        def transform(self, record, split):
            return super().transform(record, split) if split == "train" else 0

    class Idle(Evaluates):
        def validation_step(self, batch, batch_idx):
            pass

    train, trainer = Files(pets, label="folder"), make_trainer(max_steps=1)
    trainer.fit(Evaluates(), AnyLabel(Mix({"pets": train}), batch_size=3))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    fewer = write(tmp_path / "val", {name: data for name, data in PETS.items() if not name.startswith("9/")})

    def validate(train=None, **options):
        data = AnyLabel(train, val=Files(fewer, **options), batch_size=3)
        make_trainer().validate(Idle(), data, ckpt_path=tmp_path / "last.ckpt", verbose=False)

    with pytest.raises(ShardsError, match="val data's 3 classes are not the 4"):
        validate(label="folder")
    validate(train, label="folder")
    validate(label="folder", classes=CLASSES)
    validate()


def test_the_data_may_move(pets, tmp_path):
    first = play(AsTheyAre(Files(pets), batch_size=4), (2, 0), steps=2)
    rest = play(AsTheyAre(Files(pets.rename(tmp_path / "moved")), batch_size=4), (3, 0), state=first.state)
    assert sorted(i for its in first.ranks + rest.ranks for step in its for i in step.ids) == list(range(len(PETS)))


def test_a_bare_folder_or_glob_of_media_is_read_this_way_unless_it_has_other_data(pets):
    (pets / "all.zip").write_bytes(zipped(PETS))
    for paths, count in (pets, 44), (f"{pets}/*/*.jpg", 32), (pets / "9" / "1.jpg", 1), (pets / "all.zip", 44):
        found = records(paths)
        assert len(found) == count and found[0].keys() == {"path", "bytes"}
    data = ShardedDataModule(val=pets)
    assert data.locate("val", [0])[0].file == records(pets)[0]["path"] == str(pets / "9" / "0.jpg")
    (pets / "labels.csv").write_text("name,label\na,1\n")
    with pytest.warns(UserWarning, match=r"its \d+ media files are not.*Files\("):
        assert records(pets) == [{"name": "a", "label": "1"}]


@pytest.mark.parametrize(
    ("match", "count"),
    [("jpg", 36), (".PNG", 4), (["*.jpeg", "png"], 8), ("9/*", 12), ("deep/*", 4), ("notes.txt", 1), ("*", 45)],
)
def test_match_takes_extensions_and_patterns_in_any_case(pets, match, count):
    assert len(records(Files(write(pets, CLUTTER), match=match))) == count


def test_what_may_be_the_wrong_files_is_told_of(tmp_path):
    folder = write(tmp_path / "features", {f"{number}.pt": b"" for number in range(9)})
    assert [record["bytes"] for record in records(Files(folder))] == [b""] * 9
    with pytest.raises(ShardsError, match=r"use Files\("):
        records(folder)
    with pytest.raises(ShardsError, match=r"no file that matches \['\*.wav'\]\. It has 9 \.pt"):
        records(Files(folder, match="wav"))
    with pytest.warns(UserWarning, match=r"takes 1 \.png, and leaves out 9 \.pt"):
        records(Files(write(folder, {"preview.png": b""})))
    with pytest.warns(UserWarning, match=r"preview\.png lie in no class's folder"):
        assert len(records(Files(write(folder, {"cat/a.png": b""}), label="folder", match="png"))) == 1
    with pytest.raises(ShardsError, match="named twice"):
        records(Files([folder, folder / "cat"]))
    with pytest.warns(UserWarning, match="train and val data share"):
        ShardedDataModule(Files(folder, match="png"), Files(folder / "cat")).loader("val")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.jpg", "val/a/1.jpg"], "train and val, which are taken as classes"),
        (["Pets/cat/1.jpg", "Pets/dog/1.jpg"], "the one class 'Pets'"),
        (["cat/1.jpg", "dog/1", "emu/1.jpg"], "dog is no class"),
        (["cat/1.jpg", "dog/1.jpg", "emu.zip"], r"leaves out 1 \.zip"),
    ],
)
def test_classes_that_may_be_wrong_are_told_of(tmp_path, names, message):
    with pytest.warns(UserWarning, match=message):
        records(Files(write(tmp_path / "set", dict.fromkeys(names, b"")), label="folder"))


def test_asking_for_classes_that_are_splits_warns_until_they_are_taken_as_splits(tmp_path):
    files = Files(write(tmp_path / "set", dict.fromkeys(["train/a/1.jpg", "val/a/1.jpg"], b"")), label="folder")
    with pytest.warns(UserWarning, match="takes the folders train and val as classes"):
        assert files.classes == ["train", "val"]
    ShardedDataModule(splits_from=files)
    assert files.classes == ["a"]


def test_a_class_on_a_disk_that_is_not_mounted_is_an_error(pets, tmp_path):
    (pets / "dog").symlink_to(tmp_path / "disk" / "dog")
    with pytest.raises(ShardsError, match="dog is a link that leads nowhere"):
        records(Files(pets, label="folder"))
    write(tmp_path / "disk", {"dog/1.jpg": b""})
    assert Files(pets, label="folder").classes == [*CLASSES, "dog"]


def test_a_holdout_is_the_same_from_a_folder_its_zip_and_its_class_folders(tmp_path):
    files = {f"{name}/{number}.jpg": f"{name} {number}".encode() for name in ("cat", "dog") for number in range(50)}
    write(tmp_path, {"pets.zip": zipped(files, "pets/")} | {f"pets/{name}": data for name, data in files.items()})
    held = [
        [record["bytes"] for batch in AsTheyAre(Files(paths, label="folder"), 0.2).loader("val") for record in batch]
        for paths in (tmp_path / "pets", tmp_path / "pets.zip", [tmp_path / "pets" / name for name in ("cat", "dog")])
    ]
    assert held[0] == held[1] == held[2] != []


def test_evaluation_and_the_parts_of_a_mix_have_the_training_classes(pets, tmp_path):
    val = Files(write(tmp_path / "val", {"Zebra/a.jpg": b"z"}), label="folder")
    data = AsTheyAre(Files(pets, label="folder"), val)
    assert val.classes == CLASSES
    assert [record["label"] for batch in data.loader("val") for record in batch] == [2]
    more = Files(write(tmp_path / "more", {"Yak/a.jpg": b"y"}), label="folder")
    data.train = Mix({"pets": data.train, "more": more})
    assert [record["label"] for batch in data.loader("val") for record in batch] == [3]
    assert {record["bytes"]: record["label"] for batch in data.loader("train") for record in batch}[b"y"] == 2
    data.train = Files(pets, label="folder", classes=CLASSES[::-1])
    assert [record["label"] for batch in data.loader("val") for record in batch] == [1]
    write(tmp_path / "val", {"zebra/a.jpg": b""})
    with pytest.raises(ShardsError, match="'zebra', which is not among the training data's classes"):
        data.loader("val")
    assert Files([pets / "Zebra" / "1.jpg", tmp_path / "more" / "Yak"], label="folder").classes == ["Yak", "Zebra"]


def test_splits_are_found_by_their_folders(tmp_path):
    write(tmp_path / "set", {"train/a/1.jpg": b"1", "train/b/test.jpg": b"2", "valid/b/3.jpg": b"3", "LICENSE": b""})
    data = AsTheyAre(splits_from=Files(tmp_path / "set", label="folder"))
    assert data.splits_from.classes == ["a", "b"]
    assert [(record["bytes"], record["label"]) for batch in data.loader("val") for record in batch] == [(b"3", 1)]
    assert AsTheyAre(splits_from=tmp_path / "set").plan("train").records == 2


def test_a_listing_is_cached_until_a_folder_changes(pets, tmp_path, monkeypatch):
    listings, find = [], folder_cache.find_every_file
    monkeypatch.setattr(folder_cache, "find_every_file", lambda path: listings.append(path) or find(path))

    def count(paths):
        time.sleep(0.03)  # A folder that has only just changed is not trusted.
        return AsTheyAre(paths, cache_dir=tmp_path / "cache").plan().records

    for paths in pets, Files(f"{pets}/*/deep/*"):
        before = count(paths)
        assert (count(paths), len(listings)) == (before, 1)
        times = os.stat(deep := pets / "9" / "deep")
        (deep / f"new{before}.jpg").touch()
        os.utime(deep, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert (count(paths), count(paths), len(listings)) == (before + 1, before + 1, 2)
        listings.clear()


@pytest.mark.filterwarnings("ignore:The training data has changed")
def test_new_files_join_a_pass_and_move_no_other_to_the_other_side(pets):
    def paths(*plays):
        return [
            record["path"] for one in plays for its in one.ranks for step in its for record in step.value if step.ids
        ]

    data = AsTheyAre(Files(pets, label="folder"), 0.25, batch_size=2, on_change="continue")
    first, held = play(data, (2, 0), steps=3), paths(play(data, (1, 0), "val"))
    write(pets, {f"9/new{number}.jpg": b"" for number in range(30)})
    rest, now_held = play(data, (3, 0), state=first.state), paths(play(data, (1, 0), "val"))
    assert set(held) < set(now_held)
    assert sorted(paths(first, rest) + now_held) == sorted(record["path"] for record in records(Files(pets)))
    write(pets, {"bee/1.jpg": b""})
    for state in first.state, rest.state:
        with pytest.raises(ShardsError, match="classes was"):
            play(data, (1, 0), state=state)


def test_a_holdout_by_label_reads_no_file(pets):
    data = AsTheyAre(Files(pets, label="folder", max_record_bytes=1), Holdout(0.273, stratify="label"))
    (ids,) = data.loader("val").stream.spec.opened.listed.pieces()
    assert Counter(data.train.labels[ids].tolist()) == dict.fromkeys(range(4), 3)


def test_files_line_up_with_captions(pets, tmp_path):
    (tmp_path / "captions.txt").write_text("".join(f"{record['path']}\n" for record in records(pets)))
    pairs = records(Aligned({"image": pets, "caption": tmp_path / "captions.txt"}), "train")
    assert len(pairs) == 44 and all(pair["image"]["path"] == pair["caption"] for pair in pairs)


def test_a_file_that_is_gone_too_large_or_corrupt_in_its_zip_is_a_bad_record(pets, tmp_path):
    loader = AsTheyAre(
        val=Files(write(pets, {"9/large.jpg": bytes(99)}), max_record_bytes=50), on_error="shrink"
    ).loader("val")
    (pets / "9" / "1.jpg").unlink()
    with pytest.warns(UserWarning, match="left out") as told:
        assert sum(map(len, loader)) == 43
    assert ["1.jpg: it cannot be opened" in str(told[0].message), "max_record_bytes" in str(told[1].message)] == [
        True
    ] * 2
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jpg", b"sound")
        archive.writestr("b.jpg", b"rotten")
    path.write_bytes(path.read_bytes().replace(b"rotten", b"broken"))
    with pytest.raises(ShardsError, match=r'a\.zip/b\.jpg: this member of the zip is corrupt.*on_error="shrink"'):
        records(Files(path))


def test_a_store_is_retried_and_its_outage_is_no_bad_record(store, clock):
    for number in range(40):
        store.put(f"a/{number}.jpg", b"%d" % number)
    loader = AsTheyAre(val=Files(f"{store.url}/a/", retry_for=5), batch_size=4, on_error="shrink").loader("val")
    store.server.faults += [Fault(status=503)] * 3
    assert [int(record["bytes"]) for batch in loader for record in batch] == list(range(40))
    store.server.fault_for = lambda request: Fault(status=503)
    with pytest.raises(ShardsError, match=r"cannot be read.*retry_for"):
        list(loader)


def test_no_more_than_the_buffer_is_fetched_ahead(store):
    for number in range(100):
        store.put(f"a/{number}.jpg", bytes(1000))
    loader = AsTheyAre(Files(f"{store.url}/a/"), batch_size=4, shuffle_buffer=10_000).loader("train")
    store.server.requests.clear()
    next(iter(loader))
    loader.close()
    assert 4 <= len(store.server.requests) <= 14


@on("local", "http", "s3")
def test_read_files_gives_what_records_name(store):
    for name, data in PETS.items():
        store.put(f"pets/{name}", data)
    store.put("pets.zip", zipped(PETS))
    store.put("deep.zip", zipped(PETS, "all/"))
    for root in f"{store.url}/pets", f"{store.url}/pets.zip", f"{store.url}/deep.zip/all":
        options = {"root": root, "storage_options": store.options}
        assert read_files(PETS, **options) == list(PETS.values())
        assert (
            read_files("./9/1.jpg", **options) == read_files([f"{store.url}/pets/9/1.jpg"], **options)[0] == b"9 1.jpg"
        )
        beside = {**options, "root": f"{root}/9/deep/"}
        assert read_files(["../1.jpg", "../../10/./deep/../2.jpg"], **beside) == [b"9 1.jpg", b"10 2.jpg"]
        for name, message in ("9/none.jpg", "none.jpg"), ("9", "9: "), (None, "takes paths"):
            with pytest.raises(BadRecord, match=message):
                read_files(["9/1.jpg", name], **options)
        with pytest.raises(BadRecord, match="max_record_bytes"):
            read_files("9/1.jpg", max_record_bytes=3, **options)
    assert read_files([]) == []


def test_a_bad_record_in_collate_says_why_it_is_not_left_out(pets):
    class Late(ShardedDataModule):
        def collate(self, samples, split):
            return read_files("none.jpg", root=pets)

    with pytest.raises(BadRecord, match=r"(?s)none.jpg.*read it in transform"):
        list(Late(Files(pets), on_error="shrink").loader("train"))


def test_read_files_downloads_once_with_a_cache(store, tmp_path):
    url = store.put("a.wav", b"sound" * 1000)
    for _ in range(2):
        store.server.requests.clear()
        assert read_files(url, remote_cache="10MB", cache_dir=tmp_path / "cache") == b"sound" * 1000
    assert [request.range for request in store.server.requests] == [(0, 1)]
