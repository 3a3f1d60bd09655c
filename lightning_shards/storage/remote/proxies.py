"""The proxy that the environment names for a URL."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


class Proxies:
    """For one aiohttp session. Its own `trust_env` would also read ~/.netrc, and then refuse a token."""

    def __init__(self, session_options: Mapping[str, Any]) -> None:
        self._is_users_choice = bool({"proxy", "trust_env"} & session_options.keys())
        self._by_host: dict[tuple[str, str], str | None] = {}

    def of(self, url: str) -> str | None:
        parts = urlsplit(url)
        key = scheme, host = parts.scheme, parts.netloc.rpartition("@")[2]
        if key not in self._by_host:
            self._by_host[key] = None if self._is_users_choice else _from_environment(scheme, host)
        return self._by_host[key]


def _from_environment(scheme: str, host: str) -> str | None:
    named = getproxies()
    proxy = named.get(scheme) or named.get("all")
    # aiohttp does not speak SOCKS.
    if not proxy or proxy.startswith("socks") or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
