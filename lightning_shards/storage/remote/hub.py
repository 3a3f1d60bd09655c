"""Repositories on the Hugging Face Hub. Its API allows few calls, so a listing fixes the commit and reads use none."""

import asyncio
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from fsspec.implementations.http import HTTPFileSystem
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send

from .backends import Page
from .failures import BadStatus, Refused
from .redirects import MOST_REDIRECTS, REDIRECTS
from .replies import Entry, Part, body_of, receive_reply, version_of
from .web import HttpBackend

_URL = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)/)?+(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_LOG_IN = 'give a token that may read it, with `hf auth login`, HF_TOKEN or storage_options={"token": ...}'


class _Repo(NamedTuple):
    kind: str
    name: str
    revision: str


class HubBackend(HttpBackend):
    lists_trees = True

    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(HTTPFileSystem, {}, loop)
        settings = kind(**{**options, "skip_instance_cache": True})
        self._endpoint, self._token = settings.endpoint.rstrip("/"), settings.token
        # Only the event loop uses it.
        self._batches: dict[_Repo, tuple[set[str], asyncio.Task[tuple[str, dict[str, Any]]]]] = {}

    def stat(self, url: str) -> Entry:
        (repo, path), token = _parse(url), self._current_token()

        async def join_batch() -> tuple[str, dict[str, Any]]:
            if repo not in self._batches:
                self._batches[repo] = set(), self._shared(self._look_up(repo, token))
            paths, task = self._batches[repo]
            paths.add(path)
            return await asyncio.shield(task)

        commit, facts = self._run(join_batch())
        if not path:
            return Entry(url, is_folder=True, commit=commit)
        if path not in facts:
            raise FileNotFoundError
        return _entry(url, facts[path], commit)

    def page(self, folder: Entry, token: Any) -> Page:
        return self._page(folder, token or "recursive=false")

    def tree_page(self, folder: Entry, token: Any) -> Page:
        return self._page(folder, token or "recursive=true")

    def read(self, entry: Entry, part: Part) -> None:
        (repo, path), token = _parse(entry.url), self._current_token()
        kind = "" if repo.kind == "models" else f"{repo.kind}/"
        url = f"{self._endpoint}/{kind}{repo.name}/resolve/{entry.commit}/{quote(path)}"

        async def get(target: str) -> Any:
            return await self._send("GET", target, token, part.header)

        async def fetch() -> None:
            async with await self._targets.ask(url, lambda: self._shared(self._locate(url, token)), get) as reply:
                await receive_reply(reply, entry, "", part)

        self._run(fetch())

    async def _look_up(self, repo: _Repo, token: str | None) -> tuple[str, dict[str, Any]]:
        """The commit, and the facts of all paths that were asked for until the commit was known."""
        try:
            url = f"{self._api(repo)}/revision/{quote(repo.revision, safe='')}?expand=sha"
            async with await self._send("GET", url, token) as reply:
                commit = json.loads(await body_of(reply))["sha"]
        finally:
            paths = self._batches.pop(repo)[0]
        if not (form := [("paths", path) for path in sorted(paths) if path]):
            return commit, {}
        async with await self._send("POST", f"{self._api(repo)}/paths-info/{commit}", token, data=form) as reply:
            return commit, {facts["path"]: facts for facts in json.loads(await body_of(reply))}

    def _page(self, folder: Entry, query: str) -> Page:
        (repo, path), token = _parse(folder.url), self._current_token()
        url = f"{self._api(repo)}/tree/{folder.commit}{path and '/'}{quote(path, safe='')}?{query}"

        async def fetch() -> tuple[bytes, str]:
            async with await self._send("GET", url, token) as reply:
                return await body_of(reply), reply.headers.get("Link", "")

        body, links = self._run(fetch())
        named = [(facts["path"].removeprefix(path and f"{path}/"), facts) for facts in json.loads(body)]
        address = folder.url.rstrip("/")
        items = [(name, _entry(f"{address}/{name}", facts, folder.commit)) for name, facts in named]
        # Only the link's query is used, since a mirror's links may name the Hub itself.
        more = re.search(r'<([^>]*)>\s*;\s*rel="?next', links)
        return Page(items, more and urlsplit(more[1]).query)

    async def _locate(self, url: str, token: str | None) -> str:
        """Where a file's bytes are, which mostly is a signed URL on another host. It is asked for with no range."""
        for _ in range(MOST_REDIRECTS):
            async with await self._send("HEAD", url, token, allow_redirects=False) as reply:
                if reply.status not in REDIRECTS:
                    return url
                url = urljoin(url, reply.headers["Location"])
            if not self._is_hub(url):
                return url
        raise Refused("the Hub redirects in a circle. Check HF_ENDPOINT")

    async def _send(self, method: str, url: str, token: str | None, span: str | None = None, **options: Any) -> Any:
        headers = {"Authorization": f"Bearer {token}"} if token and self._is_hub(url) else {}
        reply, _ = await self._request(method, url, span, None, headers=headers, **options)
        if reply.status in (200, 206, 416) or (method == "HEAD" and reply.status in REDIRECTS):
            return reply
        reply.release()
        code, message = reply.headers.get("X-Error-Code", ""), reply.headers.get("X-Error-Message", reply.reason or "")
        error = BadStatus(reply.status, code, message.replace(token, "***") if token else message, reply.headers)
        raise _explained(error) if self._is_hub(str(reply.url)) else error

    def _current_token(self) -> str | None:
        if constants.HF_HUB_OFFLINE:
            raise Refused("HF_HUB_OFFLINE is set. Unset it, or download the files and give the local path")
        return get_token_to_send(self._token)

    def _api(self, repo: _Repo) -> str:
        return f"{self._endpoint}/api/{repo.kind}/{repo.name}"

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._endpoint)[:2]


def _parse(url: str) -> tuple[_Repo, str]:
    """The repository, and the path in it."""
    if not (match := _URL.fullmatch(url.partition("://")[2])):
        raise Refused("it names no repository. Write hf://datasets/owner/name/path, or name@revision")
    repo = _Repo(match["kind"] or "models", match["name"], unquote(match["revision"] or "main"))
    return repo, (match["path"] or "").strip("/")


def _entry(url: str, facts: Mapping[str, Any], commit: str) -> Entry:
    if facts["type"] == "directory":
        return Entry(url, is_folder=True, commit=commit)
    return Entry(url, False, facts["size"], version_of("blob_id", facts["oid"]), commit)


def _explained(error: BadStatus) -> Exception:
    told = str(error).rstrip(".")
    if error.code == "GatedRepo":
        return Refused(f"the repository is gated ({told}). Accept its terms on the Hub, and {_LOG_IN}")
    if error.code == "RevisionNotFound":
        return Refused(f"the repository has no such revision, or no longer ({told}). Check what follows the @")
    # The Hub does not tell a stranger whether a private repository exists.
    if error.code == "RepoNotFound" or "Invalid username or password" in told:
        return Refused(f"there is no such repository, or it is private ({told}). Check its name, or {_LOG_IN}")
    if error.status in (401, 403):
        return Refused(f"{told}. To go on, {_LOG_IN}")
    return error
