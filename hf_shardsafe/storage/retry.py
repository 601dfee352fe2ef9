"""Trying again with backoff and jitter, at the pace that the server asks for, and for a bounded time."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Container
from typing import TypeVar

from hf_shardsafe.errors import StorageError, warn
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.failures import TransientError, Trouble, classify, shown
from hf_shardsafe.storage.shard import server_of
from hf_shardsafe.storage.stopping import StopSignal

T = TypeVar("T")

_USUAL_RETRIES = 8
_UNREACHABLE_RETRIES = 3
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 20.0
_QUIET_SECONDS = 5.0
_SECONDS_BETWEEN_WARNINGS = 60.0
# Not the module's generator: ranks seed that one alike, and a retry must not advance it.
_jitter = random.SystemRandom()
#: When each server's outage was last mentioned. All the threads of a process meet it together.
_warned_at: dict[str, float] = {}


class RetryPolicy:
    """Follows one request's failures since its last progress.

    A server that is among the `answered` gets `outage_seconds` to come back. Any other gets a few attempts.
    """

    def __init__(
        self, url: str, limits: Limits, stop: StopSignal | None = None, answered: Container[str] = frozenset()
    ) -> None:
        self._url, self._limits, self._answered = url, limits, answered
        self._sleep = stop.sleep if stop else time.sleep
        self._failures = 0
        self._failing_since: float | None = None

    def run(self, call: Callable[[], T]) -> T:
        """Calls a function of a file system library until it succeeds, or until `failed` raises."""
        while True:
            try:
                return call()
            except Exception as error:
                failure = error
            self.failed(failure)

    def progressed(self) -> None:
        self._failures = -1  # the attempt that made progress is not held against the next
        self._failing_since = None

    def failed(self, error: Exception) -> None:
        """Wait before the next attempt, or raise if there is to be none."""
        failure = classify(self._url, error)
        if not isinstance(failure, TransientError):
            raise failure from None
        self._sleep(0)  # a connection that was cut by a stop is no fault of the server's
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        self._failures += 1
        waited = time.monotonic() - self._failing_since
        is_patient = server_of(self._url) in self._answered and failure.trouble is not Trouble.UNEXPLAINED
        if self._failures > self._most_retries(failure, is_patient):
            raise self._gave_up(f"{self._failures} attempts", failure, "retries") from None

        pause = self._next_pause(failure)
        # A rate limit says when it ends, so its first pauses are taken in full.
        is_expected = failure.trouble is Trouble.RATE_LIMIT and self._failures <= _USUAL_RETRIES
        if is_patient and not is_expected:
            if waited > self._limits.outage_seconds:
                raise self._gave_up(f"{waited:.0f} s", failure, "outage_seconds") from None
            pause = min(pause, self._limits.outage_seconds - waited)
        if waited + pause >= min(_QUIET_SECONDS, self._limits.outage_seconds / 2):
            self._mention(failure, is_patient)
        self._sleep(pause)

    def _most_retries(self, failure: TransientError, is_patient: bool) -> float:
        if self._limits.retries is not None:
            return self._limits.retries
        if is_patient:
            return math.inf
        return _UNREACHABLE_RETRIES if failure.trouble is Trouble.UNREACHABLE else _USUAL_RETRIES

    def _next_pause(self, failure: TransientError) -> float:
        backoff = min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE) if self._failures else 0.0
        return failure.pause * _jitter.uniform(1, 1.25) + backoff * _jitter.uniform(0.5, 1)

    def _mention(self, failure: TransientError, is_patient: bool) -> None:
        server, now = server_of(self._url), time.monotonic()
        if now - _warned_at.get(server, -math.inf) < _SECONDS_BETWEEN_WARNINGS:
            return
        _warned_at[server] = now
        if is_patient and self._limits.outage_seconds < math.inf:
            plan = f"Waiting up to {self._limits.outage_seconds:g} s for it, as limits={{'outage_seconds': ...}} says."
        else:
            plan = "Trying again."
        # With the time in it, Python does not take a later warning for a repeat.
        warn(f"{self._url} is not being served at {time.strftime('%H:%M:%S')} ({failure}). {plan}")

    def _gave_up(self, effort: str, failure: TransientError, limit: str) -> StorageError:
        return StorageError(
            f"{shown(self._url)}: giving up after {effort} ({failure}). "
            f"Check the URL, the server and the network, or raise limits={{'{limit}': ...}}."
        )
