"""The way to an object: limited policies, redirects, proxies, and a library that has changed."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.remote.connections import connections
from lightning_shards.storage.remote.redirects import is_same_server
from tests.reading import read_all
from tests.storage.http_server import Fault, HttpServer
from tests.storage.stores import jsonl, on

RECORDS, JSONL = jsonl(200)


@on("s3", "gs", "az")
def test_a_policy_for_one_folder_is_enough(store):
    names = ["team/a1.jsonl", "team/a2.jsonl", "team/b/c1.jsonl"]
    urls = [store.put(name, b"1\n") for name in names]
    store.put("team/locked[1].txt", b"1\n"), store.put("other/a.jsonl", b"1\n")

    def policy(request):
        """As on S3, an object that is missing is denied too."""
        if "delimiter" in request.query:
            return None if request.query.get("prefix", "").startswith("team/") else Fault(403)
        return None if request.path.endswith(tuple(names)) else Fault(403)

    def found(path):
        return [file.name for file in find_files([f"{store.url}/{path}"], (".jsonl",), store.options)]

    store.server.fault_for = policy
    assert (found("team"), found("team/a?.jsonl"), found("team/[b]/c?.jsonl")) == (urls, urls[:2], urls[2:])
    for path, cause in ("other", "HTTP 403"), ("team/locked[1].txt", "HTTP 403"), ("team/a3.jsonl", "does not exist"):
        with pytest.raises(ShardsError, match=cause):
            found(path)


@pytest.fixture
def hub(store):
    """Sends each request on to a signed URL of the store, which refuses an old signature."""
    with HttpServer() as hub:
        hub.signature = 0
        hub.fault_for = lambda request: Fault(302, headers={"Location": f"{store.url}/a?sig={hub.signature}"})
        store.server.fault_for = lambda request: request.query["sig"] != str(hub.signature) and Fault(403)
        store.put("a", JSONL)
        yield hub


def read_in_pieces(file):
    def read(start):
        with file.open(start, 200) as stream:
            return stream.read(200)

    with ThreadPoolExecutor(8) as pool:
        return b"".join(pool.map(read, range(0, file.size, 200)))


def test_a_redirects_target_is_kept_until_it_is_refused(hub):
    (file,) = find_files([f"{hub.url}/a.jsonl"], ())
    for hub.signature in 0, 1:
        hub.requests.clear()
        assert read_in_pieces(file) == read_in_pieces(file) == JSONL
        # With a range, the target might be signed for that range alone.
        assert [request.range for request in hub.requests] == [None]


def test_a_target_that_is_good_for_one_request_is_not_relied_on(store, hub):
    (file,) = find_files([f"{hub.url}/a.jsonl"], ())

    def use_up(request):
        if request.query["sig"] != str(hub.signature):
            return Fault(403)
        hub.signature += 1

    store.server.fault_for = use_up
    for _ in range(2):
        with file.open() as stream:
            assert stream.read() == JSONL


@pytest.mark.parametrize("to_the_session", [False, True])
def test_no_credential_goes_to_another_host(store, hub, to_the_session):
    options = {"headers": {"X-Token": b"HUSH", "User-Agent": "mine"}, "cookies": {"session": "HUSH"}}
    source = JsonLines(
        f"{hub.url}/a?key=HUSH", storage_options={"client_kwargs": options} if to_the_session else options
    )
    assert read_all(source) == RECORDS
    assert all(str(request).count("HUSH") == 3 for request in hub.requests)
    assert all("HUSH" not in str(one) and one.header("User-Agent") == "mine" for one in store.server.requests)


def test_credentials_follow_a_redirect_on_their_own_server(store):
    url = store.put("a.jsonl", JSONL)
    store.server.fault_for = lambda request: request.path == "/b" and Fault(302, headers={"Location": url})
    address = store.url.replace("//", "//me:a b@")
    assert read_all(JsonLines(f"{address}/b", storage_options={"headers": {"X-Token": "dummy"}})) == RECORDS
    assert all(request.header("Authorization") and request.header("X-Token") for request in store.server.requests)
    assert is_same_server("http://a/x", "https://a/y") and not is_same_server("https://a/x", "http://a/y")


@pytest.fixture
def proxy(store, monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(connections, "_backends", {})
    with HttpServer(store.server.url) as proxy:
        yield proxy


@on("http", "gs")
@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_the_environments_proxy_is_obeyed(store, proxy, monkeypatch, variable, no_proxy):
    monkeypatch.setenv(variable, proxy.url.replace("//", "//me:dummy@"))
    monkeypatch.setenv("no_proxy", no_proxy)
    assert read_all(JsonLines(store.put("a.jsonl", JSONL), storage_options=store.options)) == RECORDS
    assert len(proxy.requests) == (0 if no_proxy else len(store.server.requests))
    assert all(request.header("Proxy-Authorization") for request in proxy.requests)


def test_each_host_of_a_redirect_has_its_own_proxy(store, proxy, hub, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", hub.url.removeprefix("http://"))
    assert read_all(f"{hub.url}/a.jsonl") == RECORDS
    assert len(proxy.requests) == len(store.server.requests)


@pytest.mark.parametrize(
    ("store", "kind", "name"),
    [
        ("s3", "s3fs.S3FileSystem", "_get_s3_method_kwargs"),
        ("gs", "gcsfs.core.GCSFileSystem", "_get_params"),
        ("az", "adlfs.AzureBlobFileSystem", "_timeout_kwargs"),
    ],
    indirect=["store"],
)
def test_a_library_that_has_renamed_a_private_name_is_read_through_fsspec(store, monkeypatch, kind, name):
    def renamed(self, asked):
        if asked == name and sys._getframe(1).f_globals["__name__"].startswith("lightning_shards"):
            raise AttributeError(asked)
        return object.__getattribute__(self, asked)

    monkeypatch.setattr(f"{kind}.__getattribute__", renamed)
    monkeypatch.setattr(connections, "_backends", {})
    store.put("data/a.jsonl", JSONL)
    with pytest.warns(UserWarning, match=f"has no {name}, so each read takes two requests"):
        assert read_all(JsonLines(f"{store.url}/data", storage_options=store.options)) == RECORDS
