"""The ranks of a job that write one output, meeting in its work folder.

They must share that folder anyway, so this needs no process group. Files that a killed job left behind cannot be
taken for this job's, because each report must answer a call that rank 0 has made up anew.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hf_shardsafe.errors import JobError, warn
from hf_shardsafe.storage.atomic import write_atomically

_PAUSE_SECONDS = 0.05
_LOOK_SECONDS = 10
_MENTION_SECONDS = 120
_ADVICE = "Call write() on every rank, with one folder that they all see, or pass all_ranks=False to write alone."


class Meeting:
    """Rank 0 calls, `collect`s and then `conclude`s. Every other rank makes its `report`."""

    def __init__(self, work: Path, scratch: Path, rank: int, world_size: int, wait_seconds: float) -> None:
        self._work, self._scratch = work, scratch
        self._rank, self._world_size, self._wait_seconds = rank, world_size, wait_seconds
        self._answered = ""
        if not rank:
            self._put(work / "call", scratch.name)

    def _put(self, path: Path, message: object) -> None:
        write_atomically(path, [json.dumps(message).encode()])

    def _get(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except OSError:
            return None

    def _activity(self) -> int:
        """A number that changes while any rank writes."""
        total = 0
        for folder, _, names in os.walk(self._work):
            for name in names:
                with suppress(OSError):
                    total += os.stat(os.path.join(folder, name)).st_mtime_ns
        return total

    def _wait(self, is_over: Callable[[], bool], awaited: Callable[[], str]) -> None:
        """Ranks may finish hours apart, so only the time in which nothing is written counts."""
        activity, mentioned = 0, False
        quiet_since = looked = time.monotonic()
        while not is_over():
            time.sleep(_PAUSE_SECONDS)
            now = time.monotonic()
            if now - looked < min(_LOOK_SECONDS, self._wait_seconds):
                continue
            looked, before, activity = now, activity, self._activity()
            if activity != before:
                quiet_since = now
            message = f"Rank {self._rank} has waited {now - quiet_since:.0f} s for {awaited()} to write. {_ADVICE}"
            if now - quiet_since > self._wait_seconds:
                raise JobError(message)
            if now - quiet_since > _MENTION_SECONDS and not mentioned:
                mentioned = True
                warn(message)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Shows the waiting ranks that this one is at work, while it only reads."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(min(_LOOK_SECONDS, self._wait_seconds) / 4):
                with suppress(OSError):
                    (self._scratch / "busy").touch()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def collect(self) -> list[Any]:
        """The reports of rank 1 and up."""
        missing = set(range(1, self._world_size))
        reports = {}

        def all_here() -> bool:
            for rank in sorted(missing):
                found = self._get(self._work / f"report-{rank}")
                if found and found["call"] == self._scratch.name:
                    if found["error"]:
                        raise JobError(f"Rank {rank} failed, so nothing was written: {found['error']}")
                    reports[rank] = found["report"]
                    missing.remove(rank)
            return not missing

        self._wait(all_here, lambda: f"rank {min(missing)}")
        return [reports[rank] for rank in sorted(reports)]

    def conclude(self, result: object, error: str = "") -> None:
        """Leave the outcome in the folder of every other process, which removes it with that folder."""
        for folder in self._work.iterdir():
            if folder.is_dir() and folder != self._scratch:
                with suppress(OSError):
                    (folder / "outcome.tmp").write_text(json.dumps({"result": result, "error": error}))
                    (folder / "outcome.tmp").rename(folder / "outcome")
        (self._work / "call").unlink(missing_ok=True)

    def _answer(self, report: object, error: str) -> None:
        call, path = self._get(self._work / "call"), self._work / f"report-{self._rank}"
        if call and call != self._answered:
            self._put(path, {"call": call, "report": report, "error": error})
            self._answered = call

    def fail(self, error: str) -> None:
        """Tell the others, without waiting for them."""
        if self._rank:
            self._answer(None, error)
        else:
            self.conclude(None, error)

    def report(self, report: object) -> Any:
        """Returns rank 0's result."""
        outcome = self._scratch / "outcome"

        def concluded() -> bool:
            self._answer(report, "")
            return outcome.exists()

        try:
            self._wait(concluded, lambda: "rank 0")
        finally:
            (self._work / f"report-{self._rank}").unlink(missing_ok=True)
        found = self._get(outcome)
        if found["error"]:
            raise JobError(f"Nothing was written, since rank 0 reports: {found['error']}")
        return found["result"]
