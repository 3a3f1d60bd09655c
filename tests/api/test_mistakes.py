"""A beginner's mistake gets a message that says what to do."""

import gzip
import json
import sys
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_shards import FromDataset, Index, ShardedDataModule, ShardedDataset, Source, TextLines
from lightning_shards.base.errors import DataError, OptionError
from lightning_shards.cli import main
from tests.ranks import Trains, make_trainer, write_records


class Frame:
    """What is looked at of a pandas DataFrame."""

    iloc = columns = None
    __len__ = __getitem__ = dict.__len__


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        (Frame(), r'frame.to_dict\("records"\)'),
        ({"train": [1], "test": [2]}, r"FromDataset\(dataset\['train'\]\)"),
        ("What is 2+2?", r"FromDataset\(\[text\]\)"),
    ],
)
def test_from_dataset_of_what_is_no_dataset(given, cure):
    with pytest.raises(OptionError, match=cure):
        FromDataset(given)
    with pytest.raises(OptionError, match=cure):
        ShardedDataModule(FromDataset(lambda: given)).plan()


@pytest.mark.parametrize(
    ("block", "cure"),
    [
        (Frame(), r'DataFrame.*to_dict\("list"\)'),
        (np.ma.masked_equal([1, 2], 2), r"MaskedArray.*filled"),
        ({"x": np.ma.masked_equal([1, 2], 2)}, r"'x' is a MaskedArray.*filled"),
    ],
)
def test_a_block_that_is_no_rows(block, cure):
    class Mine(Source):
        def index(self, cache_dir):
            return Index([2])

        def read(self, index, start, stop):
            yield block

    with pytest.raises(DataError, match=cure):
        list(ShardedDataModule(Mine()).loader("train"))


def test_a_fingerprint_that_is_no_dict():
    with pytest.raises(OptionError, match="a dict of named values, and not a tuple"):
        Index([2], fingerprint=("v1", 2))


@pytest.mark.parametrize("as_h5py", [False, True])
def test_a_format_that_seeks_in_a_compressed_file(tmp_path, as_h5py):
    class Seeks(TextLines):
        def scan(self, file):
            with file.open() as stream:
                if as_h5py and not stream.seekable():
                    raise ValueError("seek of closed file")
                stream.seek(0, 2)
            return super().scan(file)

    (path := tmp_path / "a.h5.gz").write_bytes(gzip.compress(b"a\nb\n"))
    with pytest.raises(DataError, match=r"a\.h5\.gz is compressed with gzip.*unpack=True"):
        ShardedDataModule(Seeks(path)).plan()
    assert ShardedDataModule(Seeks(path, unpack=True)).plan().records == 2


@pytest.mark.parametrize(
    ("name", "cure"),
    [("collate_fn", "`collate"), ("transform", "`transform"), ("sampler", "Weighted"), ("worker_init_fn", "seed=")],
)
def test_an_argument_of_a_dataloader(name, cure):
    with pytest.raises(OptionError, match=f"takes no {name}=.*{cure}"):
        ShardedDataModule("a.jsonl", **{name: print})


def test_a_bare_dataset_is_a_split(monkeypatch):
    class OfTheHub(list):
        """Hugging Face's is no subclass of torch's."""

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=OfTheHub))
    dataset = TensorDataset(torch.arange(20))
    data = ShardedDataModule(dataset, val=0.2, test={"hub": OfTheHub([7, 8])})
    assert data.train is dataset
    assert sorted(torch.cat([batch[0] for split in ("train", "val") for batch in data.loader(split)])) == [*range(20)]
    assert [batch.tolist() for batch in data.loader("test", name="hub")] == [[7, 8]]
    assert len(ShardedDataset(dataset, batch_size=5)) == 4


def test_a_dict_by_number_is_a_dataset():
    assert list(ShardedDataModule(val=FromDataset({0: "a", 1: "b"})).loader("val")) == [["a", "b"]]


def test_a_subclass_that_does_not_call_init(tmp_path):
    class Forgets(ShardedDataModule):
        def __init__(self):
            self.train = write_records(tmp_path / "a.jsonl", 5)

    for use in Forgets.plan, Forgets.train_dataloader, Forgets.setup, lambda data: make_trainer().fit(Trains(), data):
        with pytest.raises(OptionError, match=r"Forgets.__init__ has not called super\(\).__init__"):
            use(Forgets())


@pytest.mark.parametrize("hook", ["keep", "transform", "collate"])
def test_a_hook_that_lacks_its_split(tmp_path, hook):
    mine = type("Mine", (ShardedDataModule,), {hook: lambda self, record: record})
    with pytest.raises(OptionError, match=rf"def {hook}\(self, \w+, split\)"):
        mine(write_records(tmp_path / "a.jsonl", 5)).loader("train")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_null_in_a_text_field_has_one_outcome_in_any_order(tmp_path, batch_size):
    for number, texts in enumerate(permutations(["a", None, "b"])):
        (path := tmp_path / f"{number}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        batches = ShardedDataModule(val=path, batch_size=batch_size).loader("val")
        assert tuple(text for batch in batches for text in batch["text"]) == texts


def test_a_file_name_stays_text_on_a_terminal(tmp_path, capsys):
    (path := tmp_path / "a\x1b[2J\nb\u202e.jsonl").write_text('{"id": 1}\n{oops\n')
    shown = "a\\x1b[2J\\nb\\u202e.jsonl"
    for command in "peek", "check", "plan":
        main([command, str(tmp_path)])
        output = "".join(capsys.readouterr())
        assert shown in output and "\x1b" not in output

    class Fails(ShardedDataModule):
        def transform(self, record, split):
            raise KeyError("id")

    path.write_text('{"id": 1}\n')
    with pytest.raises(KeyError) as in_hook:
        list(Fails(path).loader("train"))
    path.write_bytes(b"\x1f\x8b\x08 cut short")
    with pytest.raises(DataError) as in_file:
        ShardedDataModule(path).plan()
    assert shown in in_hook.value.__notes__[0] and shown in str(in_file.value)
