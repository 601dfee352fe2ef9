"""The bytes that a worker has read last, kept in memory for when it must open the same places again."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable

from hf_shardsafe.storage.shard import File, Remote, Shard

#: What a piece costs besides its bytes, which also bounds how many there are.
_PIECE_BYTES = 1024


class RecentBytes:
    """Holds up to `limit` bytes, and forgets those first that were used longest ago. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._pieces: OrderedDict[tuple[Shard, int], bytes] = OrderedDict()
        self._starts: dict[Shard, list[int]] = defaultdict(list)
        self._lock = threading.Lock()

    def read(self, shard: Shard, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """The shard's bytes from `start` to `stop`. `fetch` is called for each stretch of them that is not held."""
        parts = []
        while start < stop:
            data, end = self._look_up(shard, start, stop)
            if not data:
                self._keep(shard, start, data := fetch(start, end))
            parts.append(data)
            start += len(data)
            if start < end:  # the file ends here
                break
        return b"".join(parts)

    def _look_up(self, shard: Shard, start: int, stop: int) -> tuple[bytes, int]:
        """What is held from `start` on, and where that ends. If nothing is, where the next held bytes begin."""
        with self._lock:
            starts = self._starts[shard]
            if place := bisect_right(starts, start):
                first = starts[place - 1]
                if data := self._pieces[shard, first][start - first : stop - first]:
                    self._pieces.move_to_end((shard, first))
                    return data, start + len(data)
            return b"", min([stop, *starts[place : place + 1]])

    def _keep(self, shard: Shard, start: int, data: bytes) -> None:
        with self._lock:
            if not 0 < len(data) <= self._limit // 4 or (shard, start) in self._pieces:
                return
            self._pieces[shard, start] = data
            insort(self._starts[shard], start)
            self._held += len(data) + _PIECE_BYTES
            while self._held > self._limit:
                (old_shard, old_start), old = self._pieces.popitem(last=False)
                self._starts[old_shard].remove(old_start)
                self._held -= len(old) + _PIECE_BYTES


class RecentFile:
    """A local `File` that is read through `RecentBytes`, since a mounted bucket may have no page cache."""

    def __init__(self, file: File, recent: RecentBytes) -> None:
        self.shard, self.size = file.shard, file.size
        self.check, self.close = file.check, file.close
        self._file, self._recent = file, recent

    def read(self, offset: int, size: int) -> bytes:
        return self._recent.read(self.shard, offset, offset + size, lambda at, end: self._file.read(at, end - at))


class RecentRemote:
    """A `Remote` that is read through `RecentBytes`. That keeps what was fetched ahead and never used, too."""

    def __init__(self, shard: Shard, remote: Remote, recent: RecentBytes) -> None:
        self.metadata, self.probe, self.close = remote.metadata, remote.probe, remote.close
        self._shard, self._remote, self._recent = shard, remote, recent

    def fetch(self, start: int, stop: int) -> bytes:
        if self.metadata.ignores_range:  # it sends the file from its start in any case
            return self._remote.fetch(start, stop)
        return self._recent.read(self._shard, start, stop, self._remote.fetch)
