"""Redirects, and replies that refuse: the error gives the true cause, and only what can pass is tried again."""

import json
import re
import sys

import aiohttp
import pytest

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding.discovery import find_files
from tests.reading import indexed_of, read_all
from tests.storage.cloud_servers import JSON, XML
from tests.storage.http_server import Fault, HttpServer
from tests.storage.stores import on


def read(file):
    with file.open() as stream:
        return stream.read()


def gcs_error(status, message):
    return Fault(status, headers=JSON, body=json.dumps({"error": {"code": status, "message": message}}).encode())


def xml_error(status, code, message="No"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Fault(status, headers=XML | {"x-ms-error-code": code}, body=body.encode())


def hub_error(status, code, message=""):
    return Fault(status, headers={"X-Error-Code": code, "X-Error-Message": message})


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/a%20b.jsonl?sig=a%2Fb%7E%3A%27&n=x%2a", None), ("/a b.jsonl?sig=%7E", "/a%20b.jsonl?sig=%7E")],
)
def test_a_redirect_is_followed_as_it_is_spelled(store, location, sent):
    store.put("a b.jsonl", b"1\n")
    with HttpServer() as front:
        front.fault_for = lambda request: Fault(302, headers={"Location": store.url + location})
        assert read_all(f"{front.url}/a.jsonl") == [1]
    assert {request.target for request in store.server.requests} == {sent or location}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("given_as", ["headers", "auth", "login"])
@pytest.mark.parametrize("to_the_session", [False, True])
def test_authorization_does_not_follow_a_redirect_to_another_host(store, given_as, to_the_session):
    url = store.put("a.jsonl", b"1\n")
    ways = {"headers": {"Authorization": "Bearer dummy"}, "auth": aiohttp.BasicAuth("me", "dummy")}
    options = {given_as: ways[given_as]} if given_as in ways else {}
    with HttpServer() as front:
        front.fault_for = lambda request: Fault(302, headers={"Location": url})
        address = front.url if options else front.url.replace("//", "//me:dummy@")
        source = JsonLines(f"{address}/a", storage_options={"client_kwargs": options} if to_the_session else options)
        assert read_all(source) == [1]
    assert all(request.header("Authorization") for request in front.requests)
    assert not any(request.header("Authorization") for request in store.server.requests)


def test_redirects_in_a_circle_are_not_tried_again(store, clock):
    file = store.file("a", b"1")
    store.server.fault_for = lambda request: Fault(302, headers={"Location": "/a"})
    with pytest.raises(ShardsError, match="redirects in a circle"):
        read(file)
    assert not clock.pauses


@pytest.mark.parametrize(
    ("store", "fault", "requests", "cause"),
    [
        ("http", Fault(401), 1, "HTTP 401.*credentials"),
        ("http", Fault(501), 1, "HTTP 501"),
        ("s3", xml_error(403, "AccessDenied", "Not for you"), 1, "HTTP 403 AccessDenied: Not for you.*credentials"),
        ("s3", xml_error(400, "ExpiredToken"), 2, "ExpiredToken.*credentials"),
        ("gs", gcs_error(403, "No storage.objects.get access"), 1, "HTTP 403.*storage.objects.get.*credentials"),
        ("gs", gcs_error(401, "Invalid Credentials"), 2, "HTTP 401.*Invalid Credentials"),
        ("gs", gcs_error(400, "Bucket is a requester pays bucket"), 1, "requester pays"),
        (
            "az",
            xml_error(403, "AuthorizationPermissionMismatch"),
            1,
            "403 AuthorizationPermissionMismatch.*credentials",
        ),
        ("az", xml_error(409, "BlobArchived"), 1, "HTTP 409 BlobArchived"),
        ("hf", hub_error(401, "GatedRepo"), 1, "gated.*Accept its terms"),
        ("hf", hub_error(403, "GatedRepo"), 1, "gated.*Accept its terms"),
        ("hf", hub_error(401, "", "Token hf_dummy_token is expired"), 1, "HTTP 401.*is expired.*token"),
        ("hf", hub_error(404, "RepoNotFound"), 1, "no such repository"),
    ],
    indirect=["store"],
)
def test_a_refusal_gives_its_cause_at_once(store, clock, fault, requests, cause):
    file = store.file("data/a.jsonl", b"1\n")
    store.server.fault_for = lambda request: fault
    for attempt in [
        lambda: read(file),
        lambda: find_files([file.name], (), store.options),
        lambda: find_files([f"{store.url}/data/*.jsonl"], (), store.options),
    ]:
        store.server.requests.clear()
        with pytest.raises(ShardsError, match=f"/data.* cannot be read.*{cause}") as caught:
            attempt()
        # An object that is denied may be a folder, which one more request tells.
        assert requests <= len(store.server.requests) <= requests + (fault.status == 403)
        assert not re.search("dummy(?!/bucket)", str(caught.value))
    assert not clock.pauses


@pytest.mark.parametrize(
    ("store", "fault"),
    [
        ("s3", xml_error(400, "ExpiredToken")),
        ("s3", xml_error(400, "RequestTimeout")),
        ("s3", xml_error(503, "SlowDown")),
        ("gs", gcs_error(401, "Invalid Credentials")),
        ("az", xml_error(503, "ServerBusy")),
    ],
    indirect=["store"],
)
def test_a_refusal_that_can_pass_is_tried_again(store, fault):
    file = store.file("a", b"1")
    store.server.faults.append(fault)
    assert read(file) == b"1"
    assert len(store.server.requests) == 2


@on("s3", "gs", "az")
def test_an_empty_file_needs_no_right_to_list_but_a_folders_marker_does(store):
    urls = [store.put("a.jsonl", b""), store.put("data", b"")]
    store.server.fault_for = lambda request: "prefix" in request.query and Fault(403)
    assert [file.size for file in find_files(urls[:1], (), store.options)] == [0]
    with pytest.raises(ShardsError, match="HTTP 403"):
        find_files(urls[1:], (), store.options)


@pytest.fixture
def aws_profile(store, tmp_path, monkeypatch):
    """Takes the keys out of the store's options, and gives the profile's settings in their place."""

    def use(settings):
        (tmp_path / "aws").write_text(f"[profile {tmp_path.name}]\n{settings}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        return {**store.options, "key": None, "secret": None, "profile": tmp_path.name}

    return use


@on("s3")
def test_a_throttled_token_service_is_waited_for(store, aws_profile, clock, monkeypatch):
    role = (
        b"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>dummy-role</AccessKeyId>"
        b"<SecretAccessKey>dummy</SecretAccessKey><SessionToken>dummy</SessionToken>"
        b"<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
    )
    throttled = b"<ErrorResponse><Error><Code>Throttling</Code><Message>Rate exceeded</Message></Error></ErrorResponse>"
    options = aws_profile(
        "role_arn = arn:aws:iam::123456789012:role/dummy\nsource_profile = keys\n"
        "[profile keys]\naws_access_key_id = dummy\naws_secret_access_key = dummy"
    )
    with HttpServer() as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        sts.fault_for = lambda request: Fault(400, body=throttled) if clock.now < 120 else Fault(200, body=role)
        with pytest.warns(UserWarning, match="Throttling"):
            assert read_all(JsonLines(store.put("a.jsonl", b"1\n"), storage_options=options)) == [1]


@on("s3")
def test_credentials_that_cannot_be_had_are_waited_for_only_if_they_once_could(store, aws_profile, clock, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "dummy-id", "SecretAccessKey": "dummy"}
    script = tmp_path / "keys.py"
    options = aws_profile(f"credential_process = {sys.executable} -S {script}")
    source = JsonLines(store.put("a.jsonl", b"1\n"), storage_options=options)
    script.write_text("raise SystemExit('no keys today')")
    with pytest.raises(ShardsError, match=r"no keys today.*credentials"):
        indexed_of(source)
    assert not clock.pauses
    script.write_text(f"print({json.dumps(keys)!r})")
    indexed = indexed_of(source)
    script.write_text("raise SystemExit('no keys today')")
    clock.on_pause = lambda: clock.now > 1 and script.write_text(f"print({json.dumps(keys)!r})")
    store.server.faults.append(xml_error(400, "ExpiredToken"))
    assert len(list(indexed.read(0, 1))) == 1
    assert clock.now > 1


@on("gs")
def test_a_google_token_is_waited_for_unless_it_is_refused(store, clock):
    from google.oauth2.credentials import Credentials

    url, granted = store.put("a.jsonl", b"1\n"), Fault(200, body=b'{"access_token": "dummy", "expires_in": 9999}')
    with HttpServer() as tokens:

        def source():
            secrets = dict.fromkeys(["refresh_token", "client_id", "client_secret"], "dummy")
            token = Credentials(None, token_uri=tokens.url, **secrets)
            return JsonLines(url, storage_options=store.options | {"token": token})

        tokens.fault_for = lambda request: Fault(400, body=b'{"error": "invalid_grant"}')
        with pytest.raises(ShardsError, match=r"invalid_grant.*credentials"):
            read_all(source())
        assert not clock.pauses
        tokens.fault_for = lambda request: granted
        tokens.faults.append(Fault(cut_after=0, status=200, body=b"{}"))
        assert read_all(source()) == [1]
        assert clock.pauses
