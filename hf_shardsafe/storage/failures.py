"""What an HTTP status or a library's exception means to a reader: try again, or stop and say why."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from hf_shardsafe.errors import MissingFileError, ShardSafeError, StorageError, printable, redact

_LONGEST_REQUESTED_PAUSE = 600.0
_LONGEST_SERVER_MESSAGE = 500
_LONGEST_CHAIN = 10


class Trouble(Enum):
    """What a failure hints at, which decides for how long to try again."""

    OUTAGE = auto()
    RATE_LIMIT = auto()
    UNREACHABLE = auto()  # an outage if the server has answered before, and most likely a typo if not
    UNEXPLAINED = auto()  # no sign that waiting would help


class TransientError(Exception):
    """A failure that another attempt may not meet. `pause` is how many seconds the server asked for."""

    def __init__(self, cause: str, trouble: Trouble = Trouble.OUTAGE, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.trouble, self.pause = trouble, pause


class RefusedError(StorageError):
    """The server refused a request. Some servers answer so for a file that does not exist."""


class AccessDeniedError(RefusedError, PermissionError):
    """The credentials do not allow this."""


def shown(url: str) -> str:
    return printable(redact(url))


def _requested_pause(headers: Mapping[str, str]) -> float:
    pauses = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    if after := headers.get("Retry-After", "").strip():
        with suppress(ValueError, TypeError):
            pauses.append(float(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time())
    return min(max([0.0, *pauses]), _LONGEST_REQUESTED_PAUSE)


def status_error(url: str, status: int, headers: Mapping[str, str]) -> Exception:
    """What an unwanted HTTP status means. The Hub gives its reason in a header."""
    message = shown(re.sub(r"\bhf_[A-Za-z0-9]{20,}", "hf_...", headers.get("X-Error-Message", "")))
    answer = f'HTTP {status}, "{message[:_LONGEST_SERVER_MESSAGE]}"' if message else f"HTTP {status}"
    place = f"{shown(url)}: {answer}."
    if headers.get("X-Error-Code") == "EgressLimitReached":
        return StorageError(f"{place} The account has used up its download allowance. Raise it, or use a copy.")
    if status == 429:
        return TransientError(answer, Trouble.RATE_LIMIT, _requested_pause(headers))
    if status in (408, 425) or status >= 500:
        return TransientError(answer, Trouble.OUTAGE, _requested_pause(headers))
    if status in (401, 403):
        fix = "Pass token= or run `hf auth login`" if url.startswith("hf://") else "Check storage_options or the link"
        return AccessDeniedError(f"{place} Access was denied. {fix}, and check that the account may read this file.")
    if status in (404, 410):
        return MissingFileError(f"{place} The file was not found. Check its name and revision.")
    return RefusedError(f"{place} The server refused the request.{'' if message else ' Check the URL.'}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its causes. Libraries wrap the one that tells most in several of their own."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _s3_status(url: str, response: dict[str, Any]) -> Exception | None:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = response.get("Error", {}).get("Code") or ""
    if code == "RequestTimeout":  # which comes as a 400
        return TransientError(code)
    return status_error(url, status, {} if code.isdigit() else {"X-Error-Message": code}) if status else None


def _stated_status(url: str, error: Exception) -> Exception | None:
    for wrapper in (error, error.__cause__):
        response = getattr(wrapper, "response", None)
        if isinstance(response, dict):  # botocore
            return _s3_status(url, response)
        if isinstance(status := getattr(response, "status_code", None), int):  # requests and httpx
            return status_error(url, status, getattr(response, "headers", {}))
    if type(error).__name__ == "HttpError" and isinstance(status := getattr(error, "code", None), int):  # gcsfs
        return status_error(url, status, {})
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs again
        return status_error(url, 403, {})
    return None


def _network_failure(url: str, error: Exception) -> Exception | None:
    for cause in _chain(error):
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            fix = "Name its authority's certificate in SSL_CERT_FILE, or add it to the system's store."
            return StorageError(f"{shown(url)}: the server's certificate is not trusted. {fix}")
        if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
            return TransientError("unknown host", Trouble.UNREACHABLE)
        if isinstance(cause, ConnectionRefusedError):
            return TransientError("connection refused", Trouble.UNREACHABLE)
        if isinstance(cause, TimeoutError):
            return TransientError("no answer")
    return None


def classify(url: str, error: Exception) -> Exception:
    """Turns a library's exception into a `TransientError` if another attempt may help, or else the error to raise.

    The library's own text is mostly left out, since it may quote the request with its signature.
    """
    if isinstance(error, ShardSafeError | TransientError | ImportError):
        return error
    if known := _stated_status(url, error) or _network_failure(url, error):
        return known
    kind = type(error).__name__
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"Unable to find '{shown(url)}'. Check its name.")
    if isinstance(error, PermissionError) or "Credential" in kind:
        return AccessDeniedError(f"{shown(url)}: access was denied ({kind}). Pass credentials in storage_options.")
    if isinstance(error, ValueError | TypeError | NotImplementedError) or "Offline" in kind:
        return StorageError(shown(f"{url}: {kind}: {error}. Check the URL and storage_options."))
    is_local_fault = type(error).__module__ in ("builtins", "zipfile", "tarfile") and not isinstance(error, OSError)
    return TransientError(kind, Trouble.UNEXPLAINED if is_local_fault else Trouble.OUTAGE)
