import hashlib

import pytest

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding.discovery import find_files
from tests.reading import read_all
from tests.storage.http_server import Fault
from tests.storage.stores import on

buckets = on("s3", "gs", "az")


def fill(store, *names):
    """Each object holds its place in the list."""
    for number, name in enumerate(names):
        store.put(name, b"%d\n" % number)


def records(store, path):
    return read_all(JsonLines(f"{store.url}/{path}", storage_options=store.options))


@buckets
def test_an_empty_object_does_not_hide_the_folder_of_its_name(store):
    fill(store, "data/a.jsonl", "data/sub/b.jsonl", "data/z.jsonl")
    for marker in ["data", "data/", "data/sub", "data/sub/"]:
        store.put(marker, b"")
    for path in ["", "data", "data/", "data/*", "data/**/*.jsonl"]:
        assert records(store, path) == [0, 1, 2], path
    for path in ["data/sub", "data/sub/", "data/s*/*.jsonl"]:
        assert records(store, path) == [1], path


@buckets
def test_a_file_and_a_folder_of_one_name_are_both_read(store):
    fill(store, "data/a.jsonl", "data/a.jsonl/b.jsonl")
    assert records(store, "data") == records(store, "data/*") == records(store, "data/**") == [0, 1]
    assert (records(store, "data/a.jsonl"), records(store, "data/a.jsonl/")) == ([0], [1])


@buckets
def test_keys_with_a_double_slash_are_read_in_the_order_of_a_local_copy(store):
    fill(store, "data/a.jsonl", "data//b.jsonl", "data/b.jsonl", "data///c.jsonl", "data//sub//d.jsonl", "/e.jsonl")
    for path in ["data", "data/*", "data/**/*.jsonl"]:
        assert records(store, path) == [0, 1, 2, 3, 4], path
    assert records(store, "data/*.jsonl") == [0, 1, 2, 3]
    assert records(store, "data//b.jsonl") == [1]
    assert records(store, "") == [0, 1, 2, 3, 4, 5]


@on("s3", "gs", "az", "hf")
def test_names_that_mean_something_in_a_url_are_read(store):
    names = ["a #1.jsonl", "b+c&d.jsonl", "e%20f.jsonl", "g@h.jsonl", "i?.jsonl", "j [1]/é.jsonl"]
    fill(store, *(f"data/{name}" for name in names))
    assert records(store, "data") == list(range(6))
    assert [records(store, f"data/{name}") for name in names] == [[number] for number in range(6)]


@on("gs", "az", "hf")
def test_every_page_of_a_listing_is_read(store):
    fill(store, *(f"data/{number}.jsonl" for number in range(5)), *(f"data/{name}/a.jsonl" for name in "abc"))
    store.server.page_size = 2
    assert records(store, "data") == list(range(8))


@on("gs", "az")
def test_a_page_that_fails_is_asked_for_again_alone(store):
    fill(store, *(f"{number}.jsonl" for number in range(6)))
    store.server.page_size = 2
    store.server.faults.extend([None, None, Fault(503)])
    assert len(find_files([store.url], (), store.options)) == 6
    targets = [request.target for request in store.server.requests]
    assert len(targets) == len(set(targets)) + 1 == 5


@on("s3")
def test_a_listing_that_breaks_off_is_an_error(store):
    page = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    store.server.faults.append(Fault(200, body=page))
    with pytest.raises(ShardsError, match="does not say where it goes on"):
        find_files([store.url], (), store.options)


@on("http", "s3", "gs", "az")
def test_a_list_of_files_costs_one_request_each(store):
    urls = [store.put(f"data/{number}.jsonl", b"1\n") for number in range(10)]
    assert [file.name for file in find_files(urls, (), store.options)] == urls
    assert len(store.server.requests) == 10


@on("s3", "gs", "az", "hf")
def test_names_and_versions_are_those_in_stored_indexes(store, request):
    data, url = b"1\n", store.put("data/a.jsonl", b"1\n")
    version = {
        "s3": f"ETag={hashlib.md5(data).hexdigest()}",
        "gs": "generation=1",
        "az": "etag=0x1",
        "hf": f"blob_id={hashlib.sha1(data).hexdigest()}",
    }[request.node.callspec.params["store"]]
    for path in [url, f"{store.url}/data", f"{store.url}/data/", f"{store.url}/*/*.jsonl"]:
        (file,) = find_files([path], (), store.options)
        assert (file.name, file.size, file.version) == (url, 2, version)


@on("az")
@pytest.mark.parametrize(
    "root", ["abfs://bucket@dummy.dfs.core.windows.net", "abfs://dummy.dfs.core.windows.net/bucket"]
)
def test_an_azure_url_may_name_the_account(store, root):
    fill(store, "data/a.jsonl", "data/b.jsonl")
    assert read_all(JsonLines(f"{root}/data", storage_options=store.options)) == [0, 1]


@on("s3", "gs", "az", "hf")
def test_what_is_missing_is_named(store):
    fill(store, "data/a.jsonl")
    for path, message in {"nowhere/*": "matches no file", "data/b.jsonl": "not exist", "dat/": "not exist"}.items():
        with pytest.raises(ShardsError, match=message):
            records(store, path)
    with pytest.raises(ShardsError, match=r"no such (bucket|repository)"):
        find_files([f"{store.url}x/data/*.jsonl"], (), store.options)
