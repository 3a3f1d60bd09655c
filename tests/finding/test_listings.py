"""A URL is listed once for all ranks, and a folder once for each opening."""

import pickle

import pytest

from lightning_shards import JsonLines, Mix, ShardedDataModule, ShardsError, TextLines
from lightning_shards.finding import selection
from lightning_shards.finding.discovery import find_files
from lightning_shards.finding.listings import Listings
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer
from tests.storage.stores import on


def put_files(store, count=5):
    return [store.put(f"data/{number}.jsonl", b"%d\n" % number) for number in range(count)]


def requests(store):
    """Since the last call."""
    count = len(store.server.requests)
    store.server.requests.clear()
    return count


def listed(data):
    """Rank 0, after `prepare_data`."""
    listings = Listings()
    with listings.in_use():
        indexed_of(data)
    return listings


def other_rank(first):
    listings = Listings()
    listings.adopt(pickle.loads(pickle.dumps(first.to_share())))
    return listings


def test_a_warm_start_on_a_list_of_urls_asks_once_for_each_file_on_one_rank(store):
    urls = put_files(store)
    expected = indexed_of(urls).fingerprint()
    requests(store)
    first = listed(urls)
    assert requests(store) == len(urls)
    for rank in first, other_rank(first):
        with rank.in_use():
            assert (indexed_of(urls).fingerprint(), requests(store)) == (expected, 0)


def test_setup_alone_asks_once_for_each_file(store):
    urls = put_files(store)
    indexed_of(urls), requests(store)
    ShardedDataModule(train=urls).setup("fit")
    assert requests(store) == len(urls)


@on("http", "s3")
@pytest.mark.parametrize("path", ["data", "data/*.jsonl", "d*", "data/3.jsonl"])
def test_another_rank_reads_what_it_has_not_listed(store, path):
    put_files(store)
    source = JsonLines(f"{store.url}/{path}", storage_options=store.options)
    rank = other_rank(listed(source))
    requests(store)
    with rank.in_use():
        indexed_of(source)
        assert requests(store) == 0
        assert read_all(source) == ([3] if "3" in path else list(range(5)))


@pytest.mark.parametrize("path", ["data/", "data/*.jsonl", "data/0.jsonl"])
@pytest.mark.parametrize("login", ["", "me:hidden-password@"])
def test_what_is_shared_holds_no_credential_and_each_rank_sends_its_own(store, path, login):
    put_files(store, 1)
    url = f"{store.url.replace('://', f'://{login}')}/{path}?sig=hidden-signature"
    source = JsonLines(url, storage_options={"headers": {"X-Token": "hidden-token"}})
    first = listed(source)
    assert first.to_share() and b"hidden" not in pickle.dumps(first.to_share())
    sent = []
    for rank in first, other_rank(first):
        requests(store)
        with rank.in_use():
            assert read_all(source) == [0]
        sent.append([(request.target, request.headers) for request in store.server.requests])
    assert sent[0] == sent[1]
    assert all(headers["X-Token"] and ("Authorization" in headers) == bool(login) for _, headers in sent[1])


def test_the_keys_of_a_bucket_are_not_shared(s3_server):
    from tests.storage.s3_server import options_for

    options = options_for(s3_server.url) | {"secret": "hidden-secret"}
    first = listed(JsonLines(s3_server.bucket({"a.jsonl": b"1\n"}), storage_options=options))
    assert first.to_share() and b"hidden" not in pickle.dumps(first.to_share())


def test_a_rank_lists_for_itself_what_rank_0_has_not(store, tmp_path):
    urls = put_files(store)
    rank = other_rank(listed(urls[:1]))
    requests(store)
    with rank.in_use():
        find_files(urls[:2], [".jsonl"])
        assert requests(store) == 1
        find_files(urls[:1], [".jsonl"], {"headers": {"X-Account": "another"}})
        assert requests(store) == 1
        with HttpServer(tmp_path / "store") as other:
            find_files([f"{other.url}/data/0.jsonl"], [".jsonl"])
        assert len(other.requests) == 1


def test_all_ranks_get_rank_0s_files_and_a_later_change_is_an_error(store):
    put_files(store, 2)
    url = f"{store.url}/data"
    other_node = listed(url)
    store.put("data/2.jsonl", b"2\n")
    other_node.adopt(listed(url).to_share())
    with other_node.in_use():
        assert read_all(url) == [0, 1, 2]
        store.put("data/2.jsonl", b"22\n")
        with pytest.raises(ShardsError, match=r"2\.jsonl has changed"):
            read_all(url)
    assert read_all(url) == [0, 1, 22]


@on("disk", "memory")
def test_what_only_this_machine_or_process_sees_is_not_shared(store):
    assert listed(put_files(store)).to_share() == {}


@on("disk", "http")
@pytest.mark.parametrize("path", ["data", "data/*", "data/a.jsonl"])
def test_other_suffixes_give_what_they_give_without_listings(store, path):
    for name in "a.jsonl", "b.txt", "c.png", "sub/d.txt", "sub/e.jsonl":
        store.put(f"data/{name}", b"1\n")
    paths, choices = [f"{store.url}/{path}"], [(), (".jsonl",), (".txt",), (".jsonl", ".txt")]
    expected = {suffixes: find_files(paths, suffixes) for suffixes in choices}
    for first in choices:
        with Listings().in_use():
            assert {suffixes: find_files(paths, suffixes) for suffixes in [first, *choices]} == expected


def test_the_parts_of_a_mix_are_shared_too(store):
    put_files(store)
    mix = Mix({"a": f"{store.url}/data", "b": TextLines(store.put("b.txt", b"one\n"))})
    rank = other_rank(listed(mix))
    requests(store)
    with rank.in_use():
        assert (indexed_of(mix).records, requests(store)) == (6, 0)


@on("disk")
def test_a_local_folder_is_walked_once_in_a_block_and_again_in_the_next(store, monkeypatch):
    put_files(store, 2)
    walks, walk = [], selection.files_below
    monkeypatch.setattr(selection, "files_below", lambda *given: walks.append(given) or walk(*given))
    listings = listed(f"{store.url}/data")
    assert len(walks) == 1
    store.put("data/2.jsonl", b"2\n")
    with listings.in_use():
        assert read_all(f"{store.url}/data") == [0, 1, 2]
