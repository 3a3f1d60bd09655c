"""For the tests of listings: small folders and zips on any store, and what a source makes of them."""

import io
import warnings
import zipfile
from urllib.parse import unquote

import pytest

from lightning_shards import ShardedDataModule
from lightning_shards.finding.discovery import find_files
from tests.reading import indexed_of


def put_all(store, files, folder="data"):
    """`files` maps names to bytes, or lists names. Gives the folder's URL."""
    for name, data in (files if isinstance(files, dict) else dict.fromkeys(files, b"1\n")).items():
        store.put(f"{folder}/{name}", data)
    return f"{store.url}/{folder}"


def below(names, folder="data"):
    return [unquote(name).rpartition(f"/{folder}/")[2] for name in names]


def names_of(store, path, suffixes=(".jsonl",)):
    return below(file.name for file in find_files([f"{store.url}/{path}"], suffixes, store.options))


def doubts_of(data):
    """The same with a cold and a warm index cache."""
    cold = indexed_of(data).doubts()
    assert indexed_of(data).doubts() == cold
    return cold


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def folder_in(store, files, as_zip=False):
    """The path of a folder with these files, or of a zip of them."""
    return store.put("data.zip", zipped(files)) if as_zip else put_all(store, files)


# A disk, a web server and a zip. The test takes `store` and `as_zip`.
anywhere = pytest.mark.parametrize(
    ("store", "as_zip"), [("disk", False), ("http", False), ("disk", True)], indirect=["store"]
)


class AsTheyAre(ShardedDataModule):
    def collate(self, samples, split):
        return samples


def records_of(data, split="train"):
    """In file order, with any warning as an error. `data` is a DataModule, or the training data."""
    data = data if isinstance(data, ShardedDataModule) else AsTheyAre(data)
    data.shuffle = False
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return [record for batch in data.loader(split) for record in batch]


def left_out_by(data, split="train"):
    """The reasons that `plan` gives, by the last part of each name."""
    plan = (data if isinstance(data, ShardedDataModule) else ShardedDataModule(data)).plan(split)
    assert all(name in str(plan) for name in plan.left_out)
    return {name.rstrip("/").rpartition("/")[2]: reason for name, reason in plan.left_out.items()}
