"""A remote file read ahead in a few long ranges."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace

from hf_shardsafe.storage.forward import Chunks, ForwardFile
from hf_shardsafe.storage.http import HttpFile
from hf_shardsafe.storage.shard import Remote, Shard

_FAR = 1 << 62
_SMALL_REQUEST = 1 << 16


@dataclass(frozen=True)
class ReadAhead:
    """Requests grow from `first` to `longest` bytes, with up to `depth` of them in flight."""

    first: int
    longest: int
    depth: int
    #: Ascending offsets at which the first ranges end, whatever their lengths.
    cuts: Sequence[int] = ()

    def cut_at(self, offsets: Sequence[int], stop: int) -> ReadAhead:
        """With cuts for ranges that hold whole records, which begin at `offsets`. The last one ends at `stop`.

        It stays as it is if one record is longer than a range may be.
        """
        cuts, start, length = [], offsets[0], self.first
        while stop - start > length + self.first // 2:
            cut = offsets[bisect_right(offsets, start + length) - 1]
            if cut <= start:
                return self
            cuts.append(cut)
            start, length = cut, self.longest
        return replace(self, cuts=(*cuts, stop))

    @property
    def most_bytes(self) -> int:
        """What a file holds at worst: the ranges in flight, and the two that a read may straddle."""
        return (self.depth + 2) * self.longest


FULL_READ_AHEAD = ReadAhead(1 << 20, 8 << 20, 4)
NO_READ_AHEAD = ReadAhead(_SMALL_REQUEST, 1 << 20, 0)


class PrefetchedFile(ForwardFile):
    """A remote `File` that fetches its next ranges on other threads, but none at or past `stop`."""

    def __init__(
        self, shard: Shard, remote: Remote, pool: Callable[[], Executor], read_ahead: ReadAhead, stop: int | None
    ):
        super().__init__()
        self.shard = shard
        self._remote, self._pool, self._read_ahead = remote, pool, read_ahead
        self._stop = _FAR if stop is None else stop
        self._requested = 0
        self._jumped = False
        if len(read_ahead.cuts) > 1 and read_ahead.depth and isinstance(remote, HttpFile):
            remote.expect(read_ahead.cuts[1])  # the second range is fetched as soon as the first has come

    @property
    def size(self) -> int | None:
        return self._remote.metadata.size

    def _worth_jumping(self, distance: int) -> bool:
        far = distance > max(self._requested - self._end, 0) + 4 * _SMALL_REQUEST
        self._jumped |= far
        return far and not self._remote.metadata.ignores_range

    def _chunks_from(self, offset: int) -> Chunks:
        # After a jump the reader is passing over large members, and a long request would fetch the next one.
        read_ahead = self._read_ahead
        length = _SMALL_REQUEST if self._jumped else read_ahead.first
        self._requested = offset
        flying: deque[Future[bytes]] = deque()

        def next_range() -> tuple[int, int]:
            nonlocal length
            start, left = self._requested, self._stop - self._requested
            if (cut := bisect_right(read_ahead.cuts, start)) < len(read_ahead.cuts):
                self._requested = read_ahead.cuts[cut]
            elif left <= 0:  # `stop` was an estimate: the further off it proves, the longer the requests
                self._requested += max(_SMALL_REQUEST, min(-left, read_ahead.longest))
            else:
                self._requested += left if left <= length * 3 // 2 else length
            length = min(length * 2, read_ahead.longest)
            return start, self._requested

        try:
            served = 0
            while data := flying.popleft().result() if flying else self._remote.fetch(*next_range()):
                served += 1
                depth = min(
                    read_ahead.depth, 1 if self._remote.metadata.ignores_range else 2 * served - 2 * self._jumped
                )
                while len(flying) < depth and self._requested < min(self._stop, self.size or _FAR):
                    flying.append(self._pool().submit(self._remote.fetch, *next_range()))
                yield offset, data
                offset += len(data)
        finally:
            for future in flying:
                future.cancel()

    def check(self) -> None:
        """Does nothing, since each answer was checked as it came."""

    def close(self) -> None:
        super().close()
        self._remote.close()
