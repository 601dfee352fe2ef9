"""Messages between the ranks of a job that write one output, passed as files in its work folder.

The ranks must share that folder anyway, so this needs no process group. Each process has an inbox with a new, random
name. They learn each other's inboxes before any row is read, so a failure always reaches the others, and the files of
a killed job are never taken for this job's.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from hf_shardsafe.errors import JobError, redact, warn

T = TypeVar("T")

_PAUSE_SECONDS = 0.05
_CHECK_SECONDS = 1
_LOOK_SECONDS = 10
_MENTION_SECONDS = 120
_ADVICE = "Call write() on every rank, with one folder that they all see, or pass all_ranks=False to write alone."


class Meeting:
    """All ranks `join`. Then rank 0 `collect`s and `conclude`s, and every other rank makes its `report`."""

    def __init__(self, work: Path, inbox: Path, rank: int, world_size: int, wait_seconds: float) -> None:
        self._work, self._inbox = work, inbox
        self._rank, self._world_size, self._wait_seconds = rank, world_size, wait_seconds
        #: The inbox of each rank that this one talks to: of all others for rank 0, and else of rank 0.
        self._peers: dict[int, Path] = {}

    def _send(self, folder: Path, name: str, message: object) -> None:
        draft = folder / f"{name}.{self._inbox.name}.tmp"
        with suppress(FileNotFoundError):  # that process has ended
            draft.write_text(json.dumps(message))
            draft.replace(folder / name)

    def _read(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except OSError:
            return None

    def _raise_if_failed(self) -> None:
        if failure := self._read(self._inbox / "failure"):
            raise JobError(failure)

    def _activity(self) -> int:
        """A number that changes while any rank writes."""
        total = 0
        for folder, _, names in os.walk(self._work):
            for name in names:
                with suppress(OSError):
                    total += os.stat(os.path.join(folder, name)).st_mtime_ns
        return total

    def _receive(self, name: str, sender: int, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Wait for a message. Ranks may finish hours apart, so only the time in which nothing is written counts."""
        activity, mentioned = 0, False
        quiet_since = looked = time.monotonic()
        while (message := self._read(self._inbox / name)) is None:
            self._raise_if_failed()
            meanwhile()
            time.sleep(_PAUSE_SECONDS)
            now = time.monotonic()
            if now - looked < min(_LOOK_SECONDS, self._wait_seconds):
                continue
            looked, before, activity = now, activity, self._activity()
            if activity != before:
                quiet_since = now
            waited = f"Rank {self._rank} has waited {now - quiet_since:.0f} s for rank {sender} to write. {_ADVICE}"
            if now - quiet_since > self._wait_seconds:
                raise JobError(waited)
            if now - quiet_since > _MENTION_SECONDS and not mentioned:
                mentioned = True
                warn(waited)
        return message

    def join(self) -> None:
        """Return once all ranks have come."""
        if self._rank:
            self._receive("welcome", 0, self._answer_call)
            return
        self._send(self._work, "call", self._inbox.name)
        try:
            for rank in range(1, self._world_size):
                self._peers[rank] = self._work / self._receive(f"inbox-{rank}", rank)
        finally:
            (self._work / "call").unlink(missing_ok=True)
        self._tell_peers("welcome", True)

    def _answer_call(self) -> None:
        """Tell rank 0 where this rank's inbox is. The call may be a killed job's, until rank 0 replaces it."""
        call = self._read(self._work / "call")
        if call and self._work / call != self._peers.get(0):
            self._peers[0] = self._work / call
            self._tell_peers(f"inbox-{self._rank}", self._inbox.name)

    def _tell_peers(self, name: str, message: object) -> None:
        for inbox in self._peers.values():
            self._send(inbox, name, message)

    def watching(self, rows: Iterable[T]) -> Iterator[T]:
        """The rows, until another rank fails. Without this, a rank would work on for hours in vain."""
        checked = time.monotonic()
        for row in rows:
            yield row
            if time.monotonic() - checked > _CHECK_SECONDS:
                self._raise_if_failed()
                checked = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Shows the waiting ranks that this one is at work, while it only reads."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(min(_LOOK_SECONDS, self._wait_seconds) / 4):
                with suppress(OSError):
                    (self._inbox / "busy").touch()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def report(self, report: object) -> Any:
        """Send this rank's report, and return rank 0's result."""
        self._tell_peers(f"report-{self._rank}", report)
        return self._receive("result", 0)

    def collect(self) -> list[Any]:
        """The reports of rank 1 and up."""
        return [self._receive(f"report-{rank}", rank) for rank in self._peers]

    def conclude(self, result: object) -> None:
        self._tell_peers("result", result)

    def fail(self, error: BaseException) -> None:
        """Tell the others, without waiting for them. Rank 0 passes on what another rank has told it."""
        own = f"Rank {self._rank} failed, so nothing was written: {type(error).__name__}: {redact(str(error))}"
        with suppress(OSError):  # a full disk must not hide the first error
            self._tell_peers("failure", self._read(self._inbox / "failure") or own)
