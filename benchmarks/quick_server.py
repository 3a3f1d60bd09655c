"""A web server for files that takes little of the cores that it shares with the loader. It waits before each reply."""

import asyncio
import multiprocessing
import re
from contextlib import contextmanager
from urllib.parse import quote, unquote


class _Connection(asyncio.Protocol):
    def __init__(self, pages, delay):
        self._pages, self._delay, self._received = pages, delay, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(self._delay, self._reply, request.decode())

    def _reply(self, request):
        path = unquote(request.split(" ", 2)[1])
        body, head = self._pages[path], "200 OK\r\nContent-Type: text/html"
        if span := re.search(r"bytes=(\d+)-(\d+)", request):
            head = f'206 Partial Content\r\nContent-Range: bytes {span[1]}-{span[2]}/{len(body)}\r\nETag: "1"'
            body = body[int(span[1]) : int(span[2]) + 1]
        self._transport.write(f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)


def _serve(folder, delay, pipe):
    pages = {}
    for path in folder, *folder.rglob("*"):
        name = f"/{path.relative_to(folder).as_posix()}".removesuffix("/.")
        if path.is_dir():
            links = (f'<a href="{quote(one.name)}{"/" * one.is_dir()}"></a>' for one in path.iterdir())
            pages[f"{name}/"] = "".join(links).encode()
        else:
            pages[name] = path.read_bytes()

    async def run():
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(pages, delay), "127.0.0.1", 0, backlog=512
        )
        pipe.send(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
        await server.serve_forever()

    asyncio.run(run())


@contextmanager
def quickly_served(folder, delay):
    """Gives the folder's URL."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(folder, delay, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
