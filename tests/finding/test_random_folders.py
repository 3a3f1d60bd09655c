"""Of a random folder, each data file is read once into the right split, or an error names a file."""

import bz2
import gzip
import os
import random

import pytest

from lightning_shards import Files, ShardsError
from tests.storage.folders import AsTheyAre, records_of, zipped

PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}
SPLIT_NAMES = [
    {"train": "train", "val": "validation", "test": "test"},
    {"train": "Training", "test": "Testing"},
    {"train": "trainset", "val": "devset"},
    {"train": "TrainData", "test": "TestData"},
    {"train": "wiki_train", "val": "wiki_valid"},
    {"train": ""},
]
SIDE_FILES = ["README.md", "README_en.txt", "LICENSE", "md5sums.txt", "metadata.json", "_SUCCESS", ".DS_Store", "a.py"]
ODD_NAMES = ["_Yq3", "license", "notice", "a b", "é", "latest", "10", "9", "contest", "[1]", "readme"]
SEEDS = [range(60), pytest.param(range(60, 2000), marks=pytest.mark.long)]


class Folder:
    def __init__(self, root, seed):
        self.root, self.draw = root, random.Random(seed)
        self.files, self.links, self.is_clean = {}, {}, True
        self.expected = {}
        """By split, the numbers that its files hold."""

    def number_for(self, split):
        self.expected.setdefault(split, []).append(number := sum(map(len, self.expected.values())))
        return b"%d\n" % number

    def add_side_files(self):
        folders = sorted({"", *(name[: name.rfind("/") + 1] for name in self.files)})
        for name in self.draw.sample(SIDE_FILES, 3):
            self.files[self.draw.choice(folders) + name] = b"-1\n"

    def write(self):
        if not self.links and self.draw.random() < 0.3:
            (path := self.root.with_suffix(".zip")).write_bytes(zipped(self.files))
            return path
        for name, data in self.files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)
        for name, target in self.links.items():
            os.symlink(self.root / target, self.root / name)
        return self.root

    def check(self, source, value):
        """`source` makes one of a path, and `value` gives what is compared of a record."""
        self.add_side_files()
        path = self.write()
        has_splits = len(self.expected) > 1
        if has_splits:
            with pytest.raises(ShardsError):
                records_of(source(path))
        data = AsTheyAre(**{"splits_from" if has_splits else "train": source(path)})
        try:
            found = {split: sorted(map(value, records_of(data, split))) for split in self.expected}
        except ShardsError as error:
            is_named = any(name.rpartition("/")[2] in str(error) for name in self.files)
            assert is_named and not self.is_clean, (error, self.files)
        else:
            assert found == self.expected, self.files


def add_table(folder, split, start):
    draw, count = folder.draw, folder.draw.randint(1, 3)
    are_shards = (not start.endswith("/") and start) or draw.random() < 0.3
    stems = [f"{n:05}-of-{count:05}" for n in range(count)] if are_shards else draw.sample(ODD_NAMES, count)
    for place, stem in enumerate(stems):
        name, content, (own, other) = f"{start}{stem}.jsonl", folder.number_for(split), draw.sample(list(PACKERS), 2)
        folder.files[name + own] = PACKERS[own](content)
        accident = draw.choice(["copy", "link", "stale copy", "odd ending", "gone", *[None] * 15])
        if accident == "copy":
            folder.files[name + other] = PACKERS[other](content)
        elif accident == "link" and not are_shards:
            folder.links[f"{start}newest{place}.jsonl{own}"] = name + own
        elif accident == "stale copy":
            folder.files[name + other], folder.is_clean = PACKERS[other](b"-2\n"), False
        elif accident == "odd ending" and place:
            ending = draw.choice(["", ".jsonl.1", ".jsonl.lz4"])
            folder.files[f"{start}part-{place}{ending}"], folder.is_clean = folder.number_for(split), False
        elif accident == "gone" and are_shards and place:
            del folder.files[name + own]
            folder.is_clean = False


@pytest.mark.parametrize("seeds", SEEDS)
def test_tables(tmp_path, seeds):
    for seed in seeds:
        folder = Folder(tmp_path / f"set{seed}", seed)
        outer, joint = folder.draw.choice(["", "data/"]), folder.draw.choice("/-")
        for split, name in folder.draw.choice(SPLIT_NAMES).items():
            add_table(folder, split, outer + (name and name + joint))
        folder.check(lambda path: path, int)


@pytest.mark.parametrize("seeds", SEEDS)
def test_classes(tmp_path, seeds):
    for seed in seeds:
        folder, labels = Folder(tmp_path / f"set{seed}", seed), {}
        draw = folder.draw
        classes = sorted(draw.sample([*ODD_NAMES, "train", "test tube"], 4))
        for split, outer in draw.choice(SPLIT_NAMES).items():
            for name in classes if split == "train" else draw.sample(classes, 2):
                start = f"{outer}/{name}/".lstrip("/")
                for stem in draw.sample(ODD_NAMES, 2):
                    path = start + stem + draw.choice([".jpg", ".PNG", ".heif", ".tga"])
                    folder.files[path] = folder.number_for(split)
                    labels[int(folder.files[path])] = classes.index(name)
                accident = draw.choice(["link", "caption", "odd ending", *[None] * 15])
                if accident == "link":
                    folder.links[f"{start}same.jpg"] = path
                elif accident == "caption":
                    folder.files[f"{start}{stem}.txt"] = b"-1\n"
                elif accident == "odd ending":
                    folder.files[f"{start}77{draw.choice(['', '.xyz'])}"] = folder.number_for(split)
                    folder.is_clean = False

        def value(record, labels=labels):
            assert record["label"] == labels[int(record["bytes"])]
            return int(record["bytes"])

        folder.check(lambda path: Files(path, label="folder"), value)
