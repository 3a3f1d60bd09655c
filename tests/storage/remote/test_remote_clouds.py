"""What is particular to GCS, Azure and the Hub, through their real clients."""

import gzip
import pickle

import pytest

from lightning_shards import JsonLines, ShardedDataModule, ShardsError
from lightning_shards.finding.discovery import find_files
from lightning_shards.finding.listings import Listings
from lightning_shards.reading.blocks import BlockReader
from tests.reading import indexed_of, read_all
from tests.storage.http_server import Fault
from tests.storage.stores import jsonl, on

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

RECORDS, JSONL = jsonl(500)


def source_of(store, data=JSONL, name="a.jsonl"):
    return JsonLines(store.put(name, data), storage_options=store.options)


def ids_from_workers(store, source):
    """With the rank's own requests forgotten."""
    options = {"num_workers": 2, "multiprocessing_context": "fork", "batch_size": 50}
    loader = ShardedDataModule(train=source, **options).loader("train")
    store.server.requests.clear()
    try:
        return sorted(number for batch in loader for number in batch["id"].tolist())
    finally:
        loader.close()


@on("gs", "az", "hf")
def test_process_workers_read_every_record_and_list_nothing(store):
    assert ids_from_workers(store, source_of(store)) == list(range(500))
    others = [request for request in store.server.requests if not request.range]
    assert all("/resolve/" in request.path for request in others)
    assert len(others) <= 2


@on("gs")
def test_gcs_is_read_without_grpc(store, monkeypatch, tmp_path):
    """gcsfs's default class spares a plain-HTTP endpoint its gRPC calls, so making that class counts as one."""
    extended = pytest.importorskip("gcsfs.extended_gcsfs")
    import grpc.aio

    def refuse(*_, **__):
        (tmp_path / "grpc").touch()
        raise TypeError("gRPC does not survive a fork")

    monkeypatch.setattr(extended.ExtendedGcsFileSystem, "__init__", refuse)
    for module in grpc, grpc.aio:
        monkeypatch.setattr(module, "secure_channel", refuse)
        monkeypatch.setattr(module, "insecure_channel", refuse)
    assert ids_from_workers(store, source_of(store)) == list(range(500))
    assert not (tmp_path / "grpc").exists()


@on("gs", "az")
def test_an_object_with_a_content_encoding_is_read_as_it_is_stored(store):
    store.server.gzipped.add("a.jsonl")
    assert read_all(source_of(store, gzip.compress(JSONL))) == RECORDS


@on("gs")
def test_gcs_requests_carry_the_token_and_the_paying_project(store):
    from google.oauth2.credentials import Credentials

    store.options |= {"token": Credentials("dummy-token"), "requester_pays": True}
    assert read_all(source_of(store)) == RECORDS
    sent = {(request.header("Authorization"), request.query["userProject"]) for request in store.server.requests}
    assert sent == {("Bearer dummy-token", "dummy-project")}


@on("hf")
@pytest.mark.parametrize("megabytes", [2, 12])
def test_indexing_on_the_hub_costs_two_api_calls_whatever_the_size(store, megabytes):
    data = (b'"%s"\n' % (b"x" * 997)) * 1000 * megabytes
    assert indexed_of(source_of(store, data)).records == 1000 * megabytes
    assert (store.server.count("/api/"), store.server.count("/datasets/")) == (2, 1)
    assert store.server.sent <= 1.1 * len(data)


@on("hf")
def test_a_list_of_hub_files_shares_its_api_calls(store):
    urls = [store.put(f"data/{number}.jsonl", b"1\n") for number in range(40)]
    store.server.delay = 0.05
    assert [file.name for file in find_files(urls, (), store.options)] == urls
    assert store.server.count("/api/") <= 10


@on("hf")
@pytest.mark.parametrize("path", ["", "/data", "/data/", "/data/*", "/data/*/*/*.jsonl", "/**/*.jsonl"])
def test_many_hub_folders_are_listed_in_few_api_calls_at_one_commit(store, path):
    urls = [store.put(f"data/{number}/train/a.jsonl", b"1\n") for number in range(30)]
    commit = store.server.branches["main"]
    store.server.page_size = 50
    store.server.fault_for = lambda request: "/tree/" in request.path and store.server.put("data/x/y/z.jsonl", b"1")
    files = find_files([store.url + path], (), store.options)
    assert [(file.name, file.entry.commit) for file in files] == [(url, commit) for url in urls]
    assert len(store.server.requests) <= 8


@on("hf")
def test_a_glob_in_one_hub_folder_does_not_list_the_folders_below(store):
    for number in range(9):
        store.put(f"data/{number}/a.jsonl", b"1\n")
    url = store.put("data/a.jsonl", b"1\n")
    assert [file.name for file in find_files([f"{store.url}/data/*.jsonl"], (), store.options)] == [url]
    assert [request.query.get("recursive") for request in store.server.requests] == [None, None, "false"]


@on("hf")
def test_another_rank_reads_at_rank_0s_commit_with_no_api_call(store):
    source, first, other = source_of(store, b"1\n"), Listings(), Listings()
    with first.in_use():
        indexed_of(source)
    store.put("a.jsonl", b"2\n")
    store.server.requests.clear()
    other.adopt(first.to_share())
    with other.in_use():
        assert read_all(source) == [1]
    assert store.server.count("/api/") == 0


@on("hf")
def test_the_hub_is_reached_through_the_environments_proxy_whatever_netrc_holds(store, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login dummy password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", store.server.url)
    monkeypatch.setenv("no_proxy", "localhost")
    assert read_all(source_of(store)) == RECORDS
    assert all(request.target.startswith(("http://127.0.0.1", "/signed/")) for request in store.server.requests)


@pytest.mark.parametrize(
    ("store", "query", "sent"),
    [("gs", "?generation=1", {"generation": "1"}), ("az", "?versionid=v1", {"versionid": "v1"})],
    indirect=["store"],
)
def test_a_url_may_name_an_objects_version(store, query, sent):
    assert read_all(JsonLines(store.put("a.jsonl", b"1\n") + query, storage_options=store.options)) == [1]
    assert all(request.query.items() >= sent.items() for request in store.server.requests)


@on("hf")
def test_a_run_stays_on_its_commit_and_the_next_takes_the_new_one(store):
    source = source_of(store, b"1\n")
    indexed = pickle.loads(pickle.dumps(indexed_of(source)))
    store.put("a.jsonl", b"2\n")
    assert [list(block) for block in BlockReader(indexed).read([0])] == [[b"1\n"]]
    assert read_all(source) == [2]


@on("hf")
@pytest.mark.parametrize(
    ("written", "branch"), [("v1", "v1"), ("a%2Fb", "a/b"), ("refs/convert/parquet",) * 2, ("refs/pr/3",) * 2]
)
def test_a_hub_url_may_name_a_revision(store, written, branch):
    store.put("data/a.jsonl", b"1\n")
    store.server.put("data/a.jsonl", b"2\n", branch)
    assert read_all(JsonLines(f"{store.url}@{written}/data/*.jsonl", storage_options=store.options)) == [2]
    with pytest.raises(ShardsError, match="no such revision"):
        find_files([f"{store.url}@other/data/*.jsonl"], (), store.options)


@on("hf")
@pytest.mark.parametrize("redirect", ["signed", "cache", None])
def test_the_token_goes_to_the_hub_and_nowhere_else(store, redirect):
    store.server.redirect = redirect
    assert read_all(source_of(store)) == RECORDS
    for request in store.server.requests:
        wanted = "" if request.path.startswith("/signed/") else f"Bearer {store.server.TOKEN}"
        assert request.header("Authorization") == wanted


@on("hf")
def test_a_signed_hub_url_that_has_expired_is_replaced(store):
    indexed = indexed_of(source_of(store))
    store.server.signature = "second"
    store.server.requests.clear()
    assert len(list(BlockReader(indexed).read([0, 2, 4]))) == 3
    assert (store.server.count("/api/"), store.server.count("/datasets/")) == (0, 1)
    store.server.fault_for = lambda request: request.path.startswith("/signed/") and Fault(403)
    with pytest.raises(ShardsError, match=r"a\.jsonl cannot be read.*HTTP 403") as caught:
        list(indexed.read(0, 1))
    assert "second" not in str(caught.value)


@on("hf")
def test_the_hubs_offline_switch_is_obeyed(store, monkeypatch):
    indexed = indexed_of(source_of(store))
    store.server.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for attempt in [lambda: list(indexed.read(0, 1)), lambda: indexed_of(source_of(store))]:
        with pytest.raises(ShardsError, match="HF_HUB_OFFLINE"):
            attempt()
    assert not store.server.requests
