"""A web server on loopback that serves a folder with ranges, and misbehaves on request."""

import html
import re
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit


@dataclass
class Request:
    target: str
    headers: dict[str, str]
    method: str = "GET"
    body: bytes = b""
    sent: int = 0
    """Bytes of the reply's body."""

    @property
    def range(self):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.header("Range") or self.header("x-ms-range"))
        return match and (int(match[1]), int(match[2]) + 1)

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    def header(self, name):
        return next((value for key, value in self.headers.items() if key.lower() == name.lower()), "")


@dataclass(frozen=True)
class Fault:
    status: int | None = None
    """Answer with this status, and quote the request in the reason, as careless servers do."""
    cut_after: int | None = None
    """Close the connection after this many bytes of the body."""
    stall_after: int | None = None
    """Fall silent after this many bytes of the body."""
    trickle: str | None = None
    """Send the "head" or the "body" a byte at a time, never falling silent and never coming to an end."""
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


def ranged(request, data, headers):
    """The reply to a request for these bytes, or for a range of them."""
    if not request.range:
        return 200, headers, data
    start, stop = request.range[0], min(request.range[1], len(data))
    if start >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


class HttpServer(ThreadingHTTPServer):
    """Use it in a `with` block.

    Args:
        root: The folder to serve, or the URL of another server on loopback to stand in front of. A subclass with
            an `answer(request)` needs neither.
        delay: Seconds to wait before each reply.
    """

    request_queue_size = 256

    def __init__(self, root=None, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay = root, delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = True
        self.validators = True
        self.faults = deque()
        """Each request takes the next one. None is a sound reply."""
        self.fault_for = lambda request: None
        """Chooses the fault when `faults` has none."""
        self.requests = []
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server, request = self.server, Request(self.path, dict(self.headers), self.command, body)
        server.requests.append(request)
        fault = server.fault_for(request) or Fault()
        with suppress(IndexError):
            fault = server.faults.popleft() or fault
        time.sleep(server.delay)
        if fault.status:
            status, headers, body = fault.status, fault.headers, fault.body
        elif hasattr(server, "answer"):
            status, headers, body = server.answer(request)
        else:
            status, headers, body = self._forward() if isinstance(server.root, str) else self._serve(request)
        if fault.trickle == "head":
            return self._trickle(b"HTTP/1.1 200 OK\r\nX-Slow: " + b"o" * 5000)
        self.send_response(status, fault.status and f"No to {self.path} {self.headers.get('X-Token', '')}")
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else body
        if fault.trickle:
            return self._trickle(body[:-1])
        limit = fault.stall_after if fault.cut_after is None else fault.cut_after
        request.sent = len(body[:limit])
        self.wfile.write(body[:limit])
        if request.sent < len(body):
            # The pause lets the client take in what was sent before it learns of the cut.
            server.stopped.wait(0.02 if fault.stall_after is None else None)
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_POST = do_GET

    def _trickle(self, data):
        self.close_connection = True
        for byte in data:
            self.wfile.write(bytes([byte]))
            if self.server.stopped.wait(0.02):
                return
        self.server.stopped.wait()

    def _forward(self):
        connection = HTTPConnection(urlsplit(self.server.root).netloc)
        connection.request(self.command, self.path, headers=dict(self.headers))
        reply = connection.getresponse()
        own = ("connection", "date", "server", "transfer-encoding")
        return (
            reply.status,
            {name: value for name, value in reply.getheaders() if name.lower() not in own},
            reply.read(),
        )

    def _serve(self, request):
        address = urlsplit(self.path).path
        path = Path(self.server.root, unquote(address).lstrip("/"))
        if not path.exists():
            return 404, {}, b""
        if path.is_dir():
            return self._index(path) if address.endswith("/") else (301, {"Location": address + "/"}, b"")
        size, time_ns = path.stat().st_size, path.stat().st_mtime_ns
        headers = {"ETag": f'"{time_ns:x}"'} if self.server.validators else {}
        start, stop = 0, size
        if span := self.server.ranges and request.range:
            start, stop = span[0], min(span[1], size)
            if start >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with open(path, "rb") as file:
            file.seek(start)
            return 206 if span else 200, headers, b"" if self.command == "HEAD" else file.read(stop - start)

    def _index(self, folder):
        links = ["../", "/", "?sort=name", *(quote(path.name) + "/" * path.is_dir() for path in folder.iterdir())]
        page = "".join(f'<a href="{html.escape(link)}">link</a>' for link in links)
        return 200, {"Content-Type": "text/html"}, page.encode()
