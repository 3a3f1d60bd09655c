"""Why a request failed, and whether asking again can help."""

import errno
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_CHECK_ACCESS = "Check the URL, the credentials and storage_options; a signed URL may have expired"
# AWS sends these with status 400 or 403.
_PASSING_CODES = re.compile("Throttl|SlowDown|RequestTimeout|RequestLimitExceeded|TooManyRequests|IDPCommunication")
_WRONG_REQUEST = (
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    ImportError,
    NotImplementedError,
)
# By name, since the cloud libraries are optional.
_WRONG_REQUEST_NAMES = re.compile("Profile|Param|TooManyRedirects|NonRetryable|PartialCredentials|error_perm")
_NO_CREDENTIALS_NAMES = re.compile("Credential|Token|Authentication")


class Changed(Exception):
    """The store holds another version than the one asked for."""


class RangeIgnored(Exception):
    """The server answered with the whole object."""


class Refused(Exception):
    """Asking again would not help. The message holds the cause and the cure."""


class BadStatus(Exception):
    """A reply that is an error. `expired` means that credentials which are loaded anew may be accepted."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str], *, expired: bool = False
    ) -> None:
        detail = ": ".join(filter(None, [code, message.strip()]))
        super().__init__(f"HTTP {status} {detail}".strip())
        self.status, self.code, self.expired = status, code, expired
        self.passing = (
            status in (408, 425, 429)
            or (status >= 500 and status not in (501, 505))
            or bool(_PASSING_CODES.match(code))
        )
        self.wait = _wait_asked_for(status, {name.lower(): value for name, value in headers.items()})


class Diagnosis(NamedTuple):
    """It holds no exception, so raising from it shows no library's traceback. `cause` may still quote a credential."""

    cause: str
    cure: str = _CHECK_ACCESS
    passing: bool = False
    missing: bool = False
    expired: bool = False
    is_reply: bool = False
    wait: float = 0.0
    """Seconds for which the server asked to be left alone."""


def diagnose(error: Exception, has_answered: bool) -> Diagnosis:
    """What is not known to be a fault in the request is taken for the network's."""
    if isinstance(error, Refused):
        return Diagnosis(str(error), cure="")
    if isinstance(error, BadStatus):
        if error.passing:
            return Diagnosis(str(error), "Check the server", passing=True, is_reply=True, wait=error.wait)
        return Diagnosis(str(error), missing=error.status in (404, 410), expired=error.expired, is_reply=True)
    chain = list(_with_causes(error))
    for link in chain:
        if isinstance(link, ssl.SSLCertVerificationError):
            return Diagnosis(_told(link), "Check the host's name, and that this machine trusts its certificate")
        # google-auth's, which gcsfs rewords as "Invalid Credentials" whatever it says.
        if type(link).__name__ == "RefreshError":
            passing = getattr(link, "retryable", False) or type(link.__cause__).__name__ == "TransportError"
            return Diagnosis(_told(link), "Check the credentials", passing)
    name = type(error).__name__
    # s3fs turns a 400 into EINVAL.
    if isinstance(error, _WRONG_REQUEST) or _WRONG_REQUEST_NAMES.search(name) or _errno(error) == errno.EINVAL:
        return Diagnosis(_told(error))
    if _NO_CREDENTIALS_NAMES.search(name):
        # A metadata service that throttles looks the same as having no credentials, except that it gave some before.
        return Diagnosis(_told(error), "Check the credentials and storage_options", passing=has_answered)
    missing = isinstance(error, FileNotFoundError)
    return Diagnosis(_told(error), "Check the URL, the server and the network", not missing, missing)


def _told(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _errno(error: Exception) -> int | None:
    return error.errno if isinstance(error, OSError) else None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _wait_asked_for(status: int, headers: Mapping[str, str]) -> float:
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", after):
        return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0.0)
    # The Hugging Face Hub's way, as in `RateLimit: "api";r=0;t=55`.
    reset = re.search(r";\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset and status == 429 else 0.0
