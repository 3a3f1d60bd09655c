"""For the tests of listings: small folders and zips on any store, and what a source makes of them."""

import io
import zipfile
from urllib.parse import unquote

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
