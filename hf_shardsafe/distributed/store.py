"""Notes that the ranks of a job leave for each other.

Everything goes through a key-value store. That runs on the CPU beside any backend and needs no collective call, so
it cannot hang a job in which only some ranks take part.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Protocol, TypeVar

from hf_shardsafe.errors import JobError

T = TypeVar("T")

_LONGEST_VALUE = 4 << 20
_KEYS_IN_A_REQUEST = 256


class Store(Protocol):
    """What is needed of a store. Those of `torch.distributed` fit. A failure is a RuntimeError."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def multi_get(self, keys: list[str], /) -> list[bytes]: ...

    def add(self, key: str, amount: int, /) -> int:
        """Returns the sum. A key that is not there counts as 0."""

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes:
        """Returns the value afterwards. A key that is not there counts as empty."""

    def check(self, keys: list[str], /) -> bool: ...

    def wait(self, keys: list[str], timeout: timedelta, /) -> None: ...

    def delete_key(self, key: str, /) -> bool: ...


def poll(look: Callable[[], T | None], seconds: float) -> T | None:
    """The first result of `look` that is not None. Unlike a store's own waiting, it can watch several keys."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while (found := look()) is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return found


@dataclass(frozen=True)
class JobStore:
    """The keys under `prefix`. `may_block`: the connection is ours alone, so waiting on it holds up no other thread."""

    store: Store
    prefix: str
    may_block: bool = False
    owner: int = field(default_factory=os.getpid)
    #: Called when the process group is destroyed or Python ends, while the store still works. Shared by all prefixes.
    before_closing: dict[str, Callable[[], object]] = field(default_factory=dict, compare=False)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        # A forked worker may collect a loader that its parent has dropped. Its farewell would garble their one socket.
        if os.getpid() != self.owner:
            raise JobError("Only the process that connected to the job's store can use it, and not one forked from it.")
        try:
            yield
        except RuntimeError as error:
            raise JobError(
                "The job's store is gone: its process group, or the rank that held it, has ended."
            ) from error

    def under(self, *names: object) -> JobStore:
        return replace(self, prefix="/".join([self.prefix, *map(str, names)]))

    def _key(self, name: object) -> str:
        return f"{self.prefix}/{name}"

    def put(self, name: object, value: bytes) -> None:
        """A value of any length, for `peek` and `wait`."""
        pieces = [value[at : at + _LONGEST_VALUE] for at in range(0, len(value), _LONGEST_VALUE)] or [b""]
        with self._reaching():
            for number, piece in enumerate(pieces[1:], 1):
                self.store.set(self._key(f"{name}+{number}"), piece)
            self.store.set(self._key(name), b"%d:%s" % (len(pieces), pieces[0]))

    def has(self, name: object) -> bool:
        with self._reaching():
            return self.store.check([self._key(name)])

    def peek(self, name: object) -> bytes | None:
        if not self.has(name):
            return None
        with self._reaching():
            return self._whole(name, self.store.get(self._key(name)))

    def peek_many(self, names: Sequence[str]) -> list[bytes | None]:
        """The value under each name, or None. It takes few requests as long as all values are there."""
        values: list[bytes | None] = []
        for at in range(0, len(names), _KEYS_IN_A_REQUEST):
            some = names[at : at + _KEYS_IN_A_REQUEST]
            keys = list(map(self._key, some))
            with self._reaching():
                if self.store.check(keys):
                    values += map(self._whole, some, self.store.multi_get(keys))
                else:
                    values += map(self.peek, some)
        return values

    def _whole(self, name: object, first_piece: bytes) -> bytes:
        count, _, first = first_piece.partition(b":")
        rest = [self.store.get(self._key(f"{name}+{number}")) for number in range(1, int(count))]
        return b"".join([first, *rest])

    def wait(self, name: object, seconds: float) -> bytes | None:
        return poll(lambda: self.peek(name), seconds)

    def settle(self, name: object, value: str, expected: str = "") -> str:
        """The value of whichever rank came first, or was first to replace `expected`."""
        with self._reaching():
            return self.store.compare_set(self._key(name), expected, value).decode()

    def settled(self, name: object, seconds: float) -> str | None:
        """Wait for a value of `settle`. Where it may block, that costs the same however long it takes."""
        if self.may_block and seconds:
            try:
                with self._reaching():
                    self.store.wait([self._key(name)], timedelta(seconds=seconds))
            except JobError:
                if not self.has(name):  # which raises if the store is gone
                    return None
        elif not poll(lambda: self.has(name) or None, seconds):
            return None
        with self._reaching():
            return self.store.get(self._key(name)).decode()

    def add(self, name: object, amount: int) -> int:
        with self._reaching():
            return self.store.add(self._key(name), amount)

    def first_to(self, name: object) -> bool:
        return self.add(name, 1) == 1

    def erase(self, name: object) -> None:
        with suppress(JobError), self._reaching():  # tidying up is no reason to fail
            self.store.delete_key(self._key(name))
