import base64
import logging
import traceback

import pytest

from lightning_shards import JsonLines, ShardedDataModule, ShardsError
from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.cli import main
from lightning_shards.contract import storable
from lightning_shards.storage import redact
from tests.reading import indexed_of, read_all
from tests.storage.http_server import Fault
from tests.storage.stores import jsonl, on

RECORDS, JSONL = jsonl(100)
QUERY = "?X-Amz-Signature=HUSH%2Fsigned%3D&unusual=HUSH-key"


def signed(url, query=QUERY):
    return url.replace("://", "://user:HUSH-pass%40word@") + query


def everything_in(error):
    """The printed traceback, and each linked exception even if printing leaves it out."""
    text = "".join(traceback.format_exception(error))
    while error := error.__cause__ or error.__context__:
        text += f"{error} {error!r}"
    return text


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://me:pa@ss@host:8/a b.csv?sig=x&b=c", "https://***@host:8/a b.csv?***"),
        ("https://token@host/a?secret", "https://***@host/a?***"),
        ("s3://KEY:se/cret@bucket/a", "s3://***@bucket/a"),
        ("https:/me:pass@host/a", "https:/***@host/a"),
        ("['az://c/a.csv?sv=1&sig=x', 'ftp://u:p@h/b'] failed", "['az://c/a.csv?***', 'ftp://***@h/b'] failed"),
    ],
)
def test_redact_hides_logins_and_queries(text, redacted):
    assert redact(text) == redact(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    ["data/a?.csv", "s3://b/year=202?/m=1/a?.csv", "http://host:80/a@b", "hf://datasets/a/b@main/c", "Why? a: b@c"],
)
def test_redact_leaves_the_rest(text):
    assert redact(text) == text


def test_credentials_reach_the_server_as_written_and_nothing_else(store, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    url = store.put("a.jsonl", JSONL)
    source = JsonLines(signed(url), storage_options={"headers": {"X-Token": "HUSH-token"}}, remote_cache="1MB")
    assert read_all(source) == read_all(signed(url)) == RECORDS
    request = store.server.requests[0]
    assert request.target == "/a.jsonl" + QUERY
    assert request.headers["X-Token"] == "HUSH-token"
    assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"user:HUSH-pass@word"
    indexed = indexed_of(source)
    shown = [source, indexed.index, indexed.locate(3), indexed.fingerprint(), source.scan_options(), caplog.text]
    saved = [(path, path.read_bytes()) for path in default_cache_dir().rglob("*") if path.is_file()]
    assert saved
    assert "HUSH" not in repr([shown, saved, capsys.readouterr()])


def test_an_index_outlives_a_signature(store):
    url = store.put("a.jsonl", JSONL)
    indexed_of(JsonLines(signed(url)))
    store.server.requests.clear()
    indexed_of(JsonLines(signed(url, QUERY.replace("signed", "anew"))))
    assert store.server.sent == 1


@pytest.mark.parametrize("fault", [Fault(400), Fault(403), Fault(404), Fault(503), Fault(cut_after=0)])
@pytest.mark.parametrize("sound", [0, 1], ids=["listing", "reading"])
def test_no_failure_shows_a_credential(store, clock, recwarn, fault, sound):
    source = JsonLines(signed(store.put("a.jsonl", JSONL)), storage_options={"headers": {"X-Token": "HUSH-token"}})
    store.server.faults.extend([None] * sound + [fault] * 200)
    with pytest.raises(ShardsError, match=r"a\.jsonl") as caught:
        read_all(source)
    assert "HUSH" not in everything_in(caught.value) + str([warning.message for warning in recwarn])


def test_no_mistake_in_the_arguments_shows_a_credential(store):
    url = signed(store.put("a.jsonl", JSONL))
    config = {"class_path": "JsonLines", "init_args": {"path": url, "storage_options": {"secret": QUERY[-8:]}}}
    for paths in [
        [url, 7],
        [url, url],
        url.replace("a.jsonl", "*.csv"),
        url.replace("a.jsonl", "b/"),
        url.replace("//", "/"),
        " " + url,
        "zip::" + url,
        str(config),
    ]:
        with pytest.raises(ShardsError) as caught:
            read_all(JsonLines(paths))
        assert "HUSH" not in everything_in(caught.value)


@on("s3")
def test_s3_keys_show_nowhere(store):
    url = store.put("a.jsonl", JSONL)
    key, secret = store.options["key"], store.options["secret"]
    indexed = indexed_of(JsonLines(url, storage_options=store.options))
    store.server.faults.append(Fault(403))
    with pytest.raises(ShardsError, match=r"a\.jsonl cannot be read.*credentials") as denied:
        list(indexed.read(0, 1))
    with pytest.raises(ShardsError, match="takes no login") as misplaced:
        indexed_of(JsonLines(url.replace("//", f"//{key}:{secret}@"), storage_options=store.options))
    shown = everything_in(denied.value) + everything_in(misplaced.value) + repr([indexed.source, indexed.index])
    assert "dummy" not in shown


def test_a_password_with_a_space_and_a_header_in_bytes_show_nowhere(store):
    url = store.put("a.jsonl", JSONL).replace("://", "://user:HUSH HUSH@") + "?name=a b&sig=HUSH"
    source = JsonLines(url, storage_options={"headers": {"X-Token": b"HUSH-token"}})
    assert read_all(source) == RECORDS
    store.server.fault_for = lambda request: Fault(403)
    with pytest.raises(ShardsError, match="cannot be read") as caught:
        read_all(source)
    shown = [everything_in(caught.value), source, str(ShardedDataModule([url])), storable([url, source])]
    assert "HUSH" not in repr(shown)


@pytest.mark.parametrize(
    "arguments",
    [
        ["doctor", "{url}"],
        ["{url}"],
        ["cache", "{url}"],
        ["plan", "a.txt", "--ranks", "{url}"],
        ["plan", "a.txt", "--other={url}"],
        ["doctor", "--storage_options", '{"secret": "HUSH"}'],
        ["index", '{"secret": "HUSH"}'],
        ["stats", "--config", "{url}"],
    ],
)
def test_the_command_shows_no_credential_in_a_stray_argument(store, capsys, arguments):
    assert main([argument.replace("{url}", signed(f"{store.url}/a")) for argument in arguments])
    shown = "".join(capsys.readouterr())
    assert "***" in shown and "HUSH" not in shown
