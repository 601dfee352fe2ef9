"""The distributed job that this process belongs to, and notes that its ranks leave for each other.

Everything goes through the process group's store. That runs on the CPU beside any backend, needs no
collective call, and so cannot hang a job in which only some ranks take part.
"""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hf_shardsafe.errors import JobError

T = TypeVar("T")

_LONGEST_VALUE = 4 << 20
_ordinals: Counter[object] = Counter()
_inherited_group = False


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _distributed() is not None


os.register_at_fork(after_in_child=_note_fork)


def worker() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else (0, 1)


def live() -> tuple[int, int]:
    """Rank and world size, from the process group or else the launcher's environment."""
    if group := _distributed():
        return group.get_rank(), group.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdigit() and world_size.isdigit() else (0, 1)


def next_ordinal(*kind: object) -> int:
    """How often this process has asked before. Ranks that run the same script get the same answer."""
    _ordinals[kind] += 1
    return _ordinals[kind] - 1


def poll(look: Callable[[], T | None], seconds: float) -> T | None:
    """The store's own waiting would block other threads' use of it, and cannot watch two keys."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while (found := look()) is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return found


@dataclass(frozen=True)
class JobStore:
    store: Any
    prefix: str

    def under(self, *names: object) -> JobStore:
        return JobStore(self.store, "/".join([self.prefix, *map(str, names)]))

    def _call(self, method: str, name: object, *values: object) -> Any:
        key = f"{self.prefix}/{name}"
        try:
            return getattr(self.store, method)([key] if method == "check" else key, *values)
        except RuntimeError as error:
            raise JobError("The job's store is gone: the rank or the launcher that held it has ended.") from error

    def put(self, name: object, value: bytes) -> None:
        pieces = [value[at : at + _LONGEST_VALUE] for at in range(0, len(value), _LONGEST_VALUE)] or [b""]
        for number, piece in enumerate(pieces[1:], 1):
            self._call("set", f"{name}+{number}", piece)
        self._call("set", name, b"%d:%s" % (len(pieces), pieces[0]))

    def peek(self, name: object) -> bytes | None:
        if not self._call("check", name):
            return None
        count, _, first = self._call("get", name).partition(b":")
        return b"".join([first, *(self._call("get", f"{name}+{number}") for number in range(1, int(count)))])

    def wait(self, name: object, seconds: float) -> bytes | None:
        return poll(lambda: self.peek(name), seconds)

    def settle(self, name: object, value: str) -> str:
        """The value of whichever rank came first."""
        return str(self._call("compare_set", name, "", value).decode())

    def first_to(self, name: object) -> bool:
        return bool(self._call("add", name, 1) == 1)

    def append(self, name: object, line: bytes) -> None:
        self._call("append", name, line + b"\n")

    def lines(self, name: object) -> list[bytes]:
        """Only after `append`, since reading a key that is not there would block."""
        return list(self._call("get", name).splitlines())

    def erase(self, name: object) -> None:
        self._call("delete_key", name)


def board() -> JobStore | None:
    """None outside a job of several ranks, and in a forked process, which shares its parent's socket."""
    group = _distributed()
    if group is None or _inherited_group or group.get_world_size() == 1:
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return JobStore(group.distributed_c10d._get_default_store(), f"hf_shardsafe/{attempt}")


@dataclass(frozen=True)
class SharedWork:
    """An `index.catalog.SharedScan`. A rank only waits for work that another has already begun."""

    board: JobStore
    seconds: float

    @classmethod
    def of_this_job(cls, seconds: float) -> SharedWork | None:
        return cls(found.under("index"), seconds) if (found := board()) else None

    def claim(self, name: str) -> bool:
        return self.board.first_to(f"claim/{name}")

    def publish(self, name: str, value: bytes) -> None:
        self.board.put(f"done/{name}", value)

    def collect(self, name: str) -> bytes | None:
        return self.board.wait(f"done/{name}", self.seconds) or None
