"""Taking URLs apart, and keeping the credentials in them out of sight."""

import hashlib
import re

HIDDEN = "***"

_SCHEME = re.compile(r"(?:\w+::)*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# A password may hold "/", "@" and spaces. A name without one is a token on the web, but a container in
# abfs://name@account. One slash is what pathlib leaves of a URL's two.
_LOGIN = re.compile(
    r"(?P<start>\b[\w+.-]+://?)[^/\n:@?\['\"]*:(?!\d+[/?])[^\n@]*@(?:[^/\n?]*@)?|(?P<web>\bhttps?://?)[^/\s?]*@",
    re.IGNORECASE,
)
# Off the web, a "?" that no "name=" follows is a wildcard.
_NAMED_QUERY = r"\?[\w.%-]+="
_QUERY = re.compile(rf"""(?:(?P<web>\bhttps?:/[^\s?]*)\?|{_NAMED_QUERY})(?:\S*[^\s'",)\]}}])?""", re.IGNORECASE)
_QUOTED_URL = re.compile(r"""(['"])(\w+://.*?)\1""")
_OPTIONS = re.compile(r"""(storage_options['"]?\s*:\s*\{).*""", re.DOTALL)
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|sig|s[eprstv]|spr|srt|sip|sk(oid|tid|[estv])",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """A URL, or a text with URLs in it, with "***" for each `user:password` and query string.

    A query may hold spaces. So it is hidden to the end of a text that starts with its URL, or to the closing quote.
    """
    text = _LOGIN.sub(lambda match: f"{match['start'] or match['web']}{HIDDEN}@", text)
    address, query = split_query(text)
    text = _QUOTED_URL.sub(lambda match: match[1] + redact(match[2]) + match[1], address + (query and f"?{HIDDEN}"))
    return _OPTIONS.sub(rf"\1{HIDDEN}", _QUERY.sub(lambda match: f"{match['web'] or ''}?{HIDDEN}", text))


def scheme_of(path: str) -> str | None:
    """The "s3" of "s3://bucket/key". None for a local path."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else None


def is_web(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def has_login(url: str) -> bool:
    return _LOGIN.match(url) is not None


def login_of(url: str) -> str:
    """The "user:password", if it has one."""
    login = _LOGIN.match(url)
    return login[0].partition("://")[2].removesuffix("@") if login else ""


def split_query(url: str) -> tuple[str, str]:
    """The address, and the query with its "?". A local path has no query."""
    if scheme_of(url) is None:
        return url, ""
    login = _LOGIN.match(url)
    match = re.compile(r"\?" if is_web(url) else _NAMED_QUERY).search(url, login.end() if login else 0)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def public_name(url: str) -> str:
    """Names an object without its credentials, and the same however it is signed."""
    address, query = split_query(url)
    if login := _LOGIN.match(address):
        address = (login["start"] or login["web"]) + address[login.end() :]
    # What is left may choose the object, as in "download?id=7", or be a secret under a name that we do not know.
    rest = "&".join(pair for pair in query[1:].split("&") if not _SIGNING.fullmatch(pair.partition("=")[0]))
    return f"{address}?query={hashlib.blake2b(rest.encode(), digest_size=8).hexdigest()}" if rest else address


def is_remote(path: str) -> bool:
    return scheme_of(path) not in (None, "file", "local")
