"""Where a redirect leads, what may be sent there, and how long that is remembered."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .failures import BadStatus

REDIRECTS = (301, 302, 303, 307, 308)
MOST_REDIRECTS = 10

_TARGETS_KEPT = 4096
# Any other header may be a credential.
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-language", "referer")
_PORTS = {"http": 80, "https": 443}

_T = TypeVar("_T")


def is_same_server(home: str, url: str) -> bool:
    """Whether the credentials for `home` may go to this URL. They may follow it from http to https."""
    one, other = ((at.hostname, at.scheme, at.port or _PORTS.get(at.scheme)) for at in map(urlsplit, (home, url)))
    return one == other or (one[0] == other[0] and (*one[1:], *other[1:]) == ("http", 80, "https", 443))


def for_strangers(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a request, without their credentials."""
    headers = {name: value for name, value in options.get("headers", {}).items() if name.lower() in _PUBLIC_HEADERS}
    return {name: value for name, value in options.items() if name not in ("auth", "cookies")} | {"headers": headers}


class Targets:
    """Hubs ration their redirects, so each URL's target is kept until it fails. Only the event loop uses this."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, asyncio.Task[str]] = OrderedDict()

    async def ask(
        self, url: str, locate: Callable[[], asyncio.Task[str]], get: Callable[[str], Awaitable[_T]], again: bool = True
    ) -> _T:
        """What `get` gives for the target. One that may have expired is looked for once `again`."""
        if (task := self._kept.get(url)) is None:
            task = self._kept[url] = locate()
            if len(self._kept) > _TARGETS_KEPT:
                self._kept.popitem(last=False)
        self._kept.move_to_end(url)
        again &= task.done()
        try:
            return await get(await asyncio.shield(task))
        except Exception as error:
            is_busy = isinstance(error, BadStatus) and error.status in (429, 503) and not task.exception()
            if not is_busy and self._kept.get(url) is task:
                self.forget(url)
            if again and isinstance(error, BadStatus) and not error.passing:
                return await self.ask(url, locate, get, False)
            raise

    def forget(self, url: str) -> None:
        self._kept.pop(url, None)
