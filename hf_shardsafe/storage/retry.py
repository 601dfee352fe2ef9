"""Bounded retries with jitter, at the pace that the server asks for."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from hf_shardsafe.errors import MissingFileError, ShardSafeError, StorageError, printable, redact
from hf_shardsafe.limits import Limits

T = TypeVar("T")

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 20.0
_LONGEST_REQUESTED_PAUSE = 600.0
# Not the module's generator: ranks seed that one alike, and a retry must not advance it.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


def _requested_pause(headers: Mapping[str, str]) -> float:
    pauses = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    if after := headers.get("Retry-After", "").strip():
        with suppress(ValueError, TypeError):
            pauses.append(float(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time())
    return min(max([0.0, *pauses]), _LONGEST_REQUESTED_PAUSE)


def status_error(url: str, status: int, headers: Mapping[str, str]) -> Exception:
    """What an unwanted HTTP status means to the reader."""
    if status in (408, 425, 429) or status >= 500:
        return TransientError(f"HTTP {status}", _requested_pause(headers))
    place = f"{printable(redact(url))}: HTTP {status}."
    if status in (401, 403):
        fix = "Pass token= or run `hf auth login`" if url.startswith("hf://") else "Check storage_options or the link"
        return AccessDeniedError(f"{place} Access was denied. {fix}, and check that the account may read this file.")
    if status in (404, 410):
        return MissingFileError(f"{place} The file was not found. Check its name and revision.")
    return RefusedError(f"{place} The server refused the request. Check the URL.")


class RefusedError(StorageError):
    """Some servers also say this of files that do not exist."""


class AccessDeniedError(RefusedError, PermissionError):
    pass


class RetryPolicy:
    """Counts the failures since the last progress."""

    def __init__(self, url: str, limits: Limits, stopped: threading.Event | None = None) -> None:
        self._url, self._limits = url, limits
        self._stopped = stopped or threading.Event()
        self._failures = 0

    def progressed(self) -> None:
        self._failures = -1  # the attempt that made progress is not held against the next

    def failed(self, error: Exception) -> None:
        """Wait before the next attempt, or raise if there is to be none."""
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "Name its authority's certificate in REQUESTS_CA_BUNDLE."
            raise StorageError(
                f"{printable(redact(self._url))}: the server's certificate is not trusted. {fix}"
            ) from None
        self._failures += 1
        if self._failures > self._limits.retries:
            # A client library's own text may quote the request, query and all.
            cause = str(error) if isinstance(error, TransientError) else type(error).__name__
            raise StorageError(
                f"{printable(redact(self._url))}: giving up after {self._failures} attempts ({cause}). "
                "Check the server and the network, or raise limits={'retries': ..., 'stall_seconds': ...}."
            ) from None
        backoff = min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE) if self._failures else 0.0
        asked = error.pause if isinstance(error, TransientError) else 0.0
        if self._stopped.wait(asked * _jitter.uniform(1, 1.25) + backoff * _jitter.uniform(0.5, 1)):
            raise StorageError(f"{printable(redact(self._url))}: reading was stopped.") from None

    def run(self, call: Callable[[], T]) -> T:
        """Call into a file system library, whose errors come in many types."""
        while True:
            try:
                return call()
            except Exception as error:
                verdict = self._classify(error)
            if not isinstance(verdict, TransientError):
                raise verdict from None
            self.failed(verdict)

    def _classify(self, error: Exception) -> Exception:
        if isinstance(error, ShardSafeError | TransientError | ImportError):
            return error
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if status := getattr(response, "status_code", None):
            return status_error(self._url, status, getattr(response, "headers", {}))
        kind = type(error).__name__
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"Unable to find '{printable(redact(self._url))}'. Check its name.")
        if isinstance(error, PermissionError) or "Credential" in kind:
            return AccessDeniedError(
                f"{printable(redact(self._url))}: access was denied ({kind}). Pass credentials in storage_options."
            )
        if isinstance(error, ValueError | TypeError | NotImplementedError) or "Offline" in kind:
            return StorageError(printable(redact(f"{self._url}: {kind}: {error}. Check the URL and storage_options.")))
        return TransientError(kind)
