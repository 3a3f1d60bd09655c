"""As much of Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub as a reader meets, on loopback."""

import base64
import gzip
import hashlib
import itertools
import json
import re
import uuid
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.storage.http_server import HttpServer, ranged

JSON, XML = {"Content-Type": "application/json"}, {"Content-Type": "application/xml"}
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def one_level(keys, prefix):
    """The keys and the common prefixes below a prefix, each with whether it is a prefix."""
    parts = [key.removeprefix(prefix).partition("/") for key in keys if key.startswith(prefix)]
    return sorted({(prefix + name + slash, bool(slash)) for name, slash, _ in parts})


def every_level(keys, prefix):
    level = one_level(keys, prefix)
    return level + [item for name, is_prefix in level if is_prefix for item in every_level(keys, name)]


class BucketServer(HttpServer):
    """Has one bucket, named "bucket"."""

    def __init__(self):
        super().__init__()
        self.objects, self.versions, self.gzipped = {}, {}, set()
        self.page_size = 1000
        self._versions = itertools.count(1)

    def put(self, key, data):
        self.objects[key], self.versions[key] = data, next(self._versions)

    def page(self, prefix, token, most):
        """Both services may send an empty page that is not the last. With small pages, the first is one."""
        if not token and self.page_size < 1000:
            return [], "0"
        level, start = one_level(self.objects, prefix), int(token or 0)
        stop = start + min(int(most or self.page_size), self.page_size)
        return level[start:stop], str(stop) if stop < len(level) else ""


class GcsServer(BucketServer):
    @property
    def options(self):
        return {"endpoint_url": self.url, "token": "anon", "project": "dummy-project"}

    def answer(self, request):
        match, query = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/o(?:/(.+))?", request.path), request.query
        if match and not match[1]:
            level, token = self.page(query.get("prefix", ""), query.get("pageToken"), query.get("maxResults"))
            page = {
                "items": [self._facts(key) for key, is_prefix in level if not is_prefix],
                "prefixes": [key for key, is_prefix in level if is_prefix],
                "nextPageToken": token,
                "kind": "storage#objects",
            }
            return 200, JSON, json.dumps({name: value for name, value in page.items() if value}).encode()
        if not match or (key := match[1]) not in self.objects:
            return 404, JSON, json.dumps({"error": {"code": 404, "message": "Not Found"}}).encode()
        if query.get("alt") != "media":
            return 200, JSON, json.dumps(self._facts(key)).encode()
        if int(query.get("ifGenerationMatch", self.versions[key])) != self.versions[key]:
            return 412, {}, b""
        headers = {"x-goog-generation": self.versions[key]}
        if key in self.gzipped and "gzip" not in request.header("Accept-Encoding"):
            return 200, headers, gzip.decompress(self.objects[key])
        return ranged(
            request, self.objects[key], headers | ({"Content-Encoding": "gzip"} if key in self.gzipped else {})
        )

    def _facts(self, key):
        size, generation = str(len(self.objects[key])), str(self.versions[key])
        return {"name": key, "bucket": "bucket", "size": size, "generation": generation, "etag": "CAE="}


class AzureServer(BucketServer):
    KEY = base64.b64encode(b"dummy-account-key").decode()

    @property
    def options(self):
        return {"connection_string": f"AccountName=dummy;AccountKey={self.KEY};BlobEndpoint={self.url}/dummy"}

    def answer(self, request):
        match = re.fullmatch(r"/dummy/bucket(?:/(.+))?", request.path)
        if not match:
            return 404, {"x-ms-error-code": "ContainerNotFound"}, b""
        if request.query.get("comp") == "list":
            return 200, XML, self._listing(request.query).encode()
        if (key := match[1]) not in self.objects:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        headers = {"ETag": f'"0x{self.versions[key]}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        return ranged(
            request, self.objects[key], headers | ({"Content-Encoding": "gzip"} if key in self.gzipped else {})
        )

    def _listing(self, query):
        level, token = self.page(query.get("prefix", ""), query.get("marker"), query.get("maxresults"))
        items = [
            f"<BlobPrefix><Name>{escape(key)}</Name></BlobPrefix>"
            if is_prefix
            else f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>0x{self.versions[key]}</Etag><Content-Length>{len(self.objects[key])}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for key, is_prefix in level
        ]
        return (
            f'<?xml version="1.0" encoding="utf-8"?><EnumerationResults ServiceEndpoint="{self.url}/dummy" '
            f'ContainerName="bucket"><Prefix>{escape(query.get("prefix", ""))}</Prefix><Delimiter>/</Delimiter>'
            f"<Blobs>{''.join(items)}</Blobs><NextMarker>{token}</NextMarker></EnumerationResults>"
        )


class HubServer(HttpServer):
    """Has one dataset. It sends a request for a file on to a signed URL, under another name for this host."""

    REPO, TOKEN = "owner/set", "hf_dummy_token"

    def __init__(self):
        super().__init__()
        self.commits, self.branches = {}, {}
        self.page_size = 1000
        self.signature = "first"
        """Setting another makes the signed URLs expire."""
        self.redirect = "signed"
        """Or "cache", to a path on the Hub itself as for a small file, or None as a mirror has it."""
        self.options = {"endpoint": self.url, "token": self.TOKEN}

    def put(self, path, data, branch="main"):
        commit = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | {path: data}
        self.branches[branch] = commit

    def count(self, start):
        return sum(request.path.startswith(start) for request in self.requests)

    def answer(self, request):
        target = urlsplit(request.target).path
        if match := re.fullmatch(r"/(signed|cache)/(\w+)/(.+)", request.path):
            if match[1] == "signed" and not request.target.endswith(self._query()):
                return 403, {}, b""
            return ranged(request, self.commits[match[2]][match[3]], {})
        match = re.fullmatch(rf"(?:/api)?/datasets/{self.REPO}(?:/([\w-]+)/([^/]+)/?(.*))?", target)
        if not match:
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        action, revision, path = match[1], unquote(match[2] or "main"), unquote(match[3] or "")
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound", "X-Error-Message": f"Invalid rev id: {revision}"}, b""
        files = self.commits[commit]
        if action in (None, "revision"):
            return 200, JSON, json.dumps({"id": self.REPO, "sha": commit}).encode()
        if action == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            known = [path for path in paths if path in files or one_level(files, f"{path}/")]
            return 200, JSON, json.dumps([self._facts(files, path) for path in known]).encode()
        if action == "tree" and (level := one_level(files, path and f"{path}/")):
            start, recursive = int(request.query.get("cursor", 0)), request.query["recursive"]
            if recursive == "true":
                level = every_level(files, path and f"{path}/")
            stop = start + self.page_size
            more = (
                {"Link": f'<{self.url}{target}?recursive={recursive}&cursor={stop}>; rel="next"'}
                if stop < len(level)
                else {}
            )
            page = [self._facts(files, name.removesuffix("/")) for name, _ in level[start:stop]]
            return 200, JSON | more, json.dumps(page).encode()
        if action != "resolve" or path not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if self.redirect == "signed":
            host = f"http://localhost:{self.server_port}"
            return 302, {"Location": f"{host}/signed/{commit}/{quote(path)}{self._query()}"}, b""
        if self.redirect == "cache":
            return 307, {"Location": f"/cache/{commit}/{quote(path)}"}, b""
        return ranged(request, files[path], {})

    def _query(self):
        return f"?Signature={self.signature}%7E%2F%3D"

    def _facts(self, files, path):
        if path not in files:
            return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
        return {"type": "file", "path": path, "oid": hashlib.sha1(files[path]).hexdigest(), "size": len(files[path])}
