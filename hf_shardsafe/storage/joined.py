"""The parts of a split archive, read as one file."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from hf_shardsafe.storage.local import LocalFile
from hf_shardsafe.storage.shard import Remote, RemoteMetadata, Shard


class _Stretch(NamedTuple):
    """Bytes of one part, counted from that part's start."""

    part: Shard
    start: int
    stop: int


class _Layout:
    def __init__(self, shard: Shard) -> None:
        self._parts = shard.parts
        self._starts = [0, *accumulate(part.size or 0 for part in shard.parts)]

    def stretches(self, start: int, stop: int) -> Iterator[_Stretch]:
        """Where the archive's bytes from `start` to `stop` lie."""
        stop = min(stop, self._starts[-1])
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            base, end = self._starts[number], min(self._starts[number + 1], stop)
            yield _Stretch(self._parts[number], start - base, end - base)
            start = end


class JoinedFile:
    """Local parts, with the methods of `LocalFile`. One part is open at a time, for there may be thousands."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.size = shard.size or 0
        self._layout = _Layout(shard)
        self._current: LocalFile | None = None
        self._lock = threading.Lock()

    def _open(self, part: Shard) -> LocalFile:
        if self._current is None or self._current.shard is not part:
            if self._current is not None:
                self._current.check()
            self.close()
            self._current = LocalFile(part)
            self._current.check()  # a part of another size would shift all that follows it
        return self._current

    def read(self, offset: int, size: int) -> bytes:
        pieces = []
        with self._lock:
            for part, start, stop in self._layout.stretches(offset, offset + size):
                pieces.append(self._open(part).read(start, stop - start))
        return b"".join(pieces)

    def read_into(self, offset: int, target: memoryview) -> bool:
        with self._lock:
            for part, start, stop in self._layout.stretches(offset, offset + len(target)):
                if not self._open(part).read_into(start, target[: stop - start]):
                    return False
                target = target[stop - start :]
        return len(target) == 0

    def check(self) -> None:
        with self._lock:
            if self._current is not None:
                self._current.check()

    def close(self) -> None:
        if self._current is not None:
            self._current.close()
            self._current = None


def open_local(shard: Shard) -> LocalFile | JoinedFile:
    return JoinedFile(shard) if shard.parts else LocalFile(shard)


class JoinedRemote:
    """Remote parts. Each checks its own answers against the size and version that it was listed with."""

    def __init__(self, shard: Shard, metadata: RemoteMetadata, open_part: Callable[[Shard], Remote]) -> None:
        self.metadata = metadata
        self._layout = _Layout(shard)
        self._open_part = open_part
        self._remotes: dict[Shard, Remote] = {}

    def fetch(self, start: int, stop: int) -> bytes:
        pieces = []
        for stretch in self._layout.stretches(start, stop):
            remote = self._remotes.get(stretch.part) or self._open(stretch.part)
            pieces.append(remote.fetch(stretch.start, stretch.stop))
            self.metadata.ignores_range |= remote.metadata.ignores_range
        return b"".join(pieces)

    def _open(self, part: Shard) -> Remote:
        return self._remotes.setdefault(part, self._open_part(part))

    def probe(self) -> None:
        """The parts were measured when they were joined."""

    def close(self) -> None:
        for remote in list(self._remotes.values()):
            remote.close()
