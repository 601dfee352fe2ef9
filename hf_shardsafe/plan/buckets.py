"""Choosing batches of alike rows from those that wait.

The choice depends only on the waiting rows and the order they came in, and none is made while fewer would wait.
So adding the same rows to empty buckets restores them exactly, which is how a resume works.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable
from dataclasses import dataclass
from math import fsum, inf
from typing import NamedTuple

#: A batch that is emptier than this is topped up with shorter rows.
_WELL_FILLED = 0.9


class Waiting(NamedTuple):
    """A row, as far as the choice depends on it. It sorts by length, and `arrival` breaks ties."""

    length: float
    arrival: int
    key: Hashable = None
    nbytes: int = 0


@dataclass(frozen=True)
class BucketLimits:
    by_length: bool
    batch_size: int | None
    max_total: float | None
    buffer_size: int
    buffer_bytes: int


class Choice(NamedTuple):
    rows: list[Waiting]
    #: The batch is short, and had to go because the buffer was full.
    was_forced: bool = False


class Buckets:
    def __init__(self, limits: BucketLimits) -> None:
        self._limits = limits
        self._by_arrival: dict[int, Waiting] = {}
        self._by_key: dict[Hashable, list[Waiting]] = {}
        self._newest_key: Hashable = None
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._by_arrival)

    def add(self, row: Waiting) -> None:
        """Call `take` until it gives None before adding the next."""
        self._by_arrival[row.arrival] = row
        insort(self._by_key.setdefault(row.key, []), row)
        self._newest_key = row.key
        self.nbytes += row.nbytes

    def take(self, *, input_has_ended: bool = False) -> Choice | None:
        """The next batch, or None if more rows should come first."""
        if not self._limits.by_length and self._can_fill(newest := self._by_key.get(self._newest_key, [])):
            return Choice(self._remove_around(newest[0]))
        buffer_is_full = len(self) >= self._limits.buffer_size or self.nbytes > self._limits.buffer_bytes
        if not self or not (buffer_is_full or input_has_ended):
            return None
        # Beginning with the oldest row keeps any from waiting for ever, and keeps the batches' lengths in random order.
        fillable = {key for key, bucket in self._by_key.items() if self._can_fill(bucket)}
        if oldest := next((row for row in self._by_arrival.values() if row.key in fillable), None):
            return Choice(self._remove_around(oldest))
        fullest = max(self._by_arrival.values(), key=lambda row: len(self._by_key[row.key]))
        return Choice(self._remove_around(fullest), was_forced=not input_has_ended)

    def _can_fill(self, bucket: list[Waiting]) -> bool:
        batch_size, max_total = self._limits.batch_size, self._limits.max_total
        if batch_size and len(bucket) >= batch_size:
            return True
        return max_total is not None and fsum(row.length for row in bucket) >= max_total

    def _remove_around(self, first: Waiting) -> list[Waiting]:
        bucket = self._by_key[first.key]
        batch = _batch_around(bucket, first, self._limits.batch_size or len(bucket), self._limits.max_total or inf)
        if not bucket:
            del self._by_key[first.key]
        for row in batch:
            del self._by_arrival[row.arrival]
            self.nbytes -= row.nbytes
        return sorted(batch, key=lambda row: row.arrival)


def _batch_around(bucket: list[Waiting], first: Waiting, most_rows: int, max_total: float) -> list[Waiting]:
    """Remove `first` from the sorted `bucket`, with the rows that are nearest to it in length."""
    gap = bisect_left(bucket, first)
    batch = [bucket.pop(gap)]
    room = max_total - first.length
    while len(batch) < most_rows:
        neighbours = [at for at in (gap, gap - 1) if 0 <= at < len(bucket) and bucket[at].length <= room]
        if not neighbours:
            break
        gap = min(neighbours, key=lambda at: abs(bucket[at].length - first.length))
        batch.append(bucket.pop(gap))
        room -= batch[-1].length
    while len(batch) < most_rows and room > (1 - _WELL_FILLED) * max_total:
        longest_that_fits = bisect_right(bucket, room, key=lambda row: row.length) - 1
        if longest_that_fits < 0:
            break
        batch.append(bucket.pop(longest_that_fits))
        room -= batch[-1].length
    return batch
