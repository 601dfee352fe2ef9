"""Choosing batches of alike rows from those that wait.

The choice depends only on the waiting rows and the order they came in, and none is made while fewer would wait.
So adding the same rows to empty buckets restores them exactly, which is how a resume works.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

#: A batch that is emptier than this is topped up with shorter rows.
_WELL_FILLED = 0.9
_FULL = 1 << 50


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


@dataclass
class _Bucket:
    """The waiting rows of one key."""

    by_length: list[Waiting] = field(default_factory=list)
    by_arrival: OrderedDict[int, Waiting] = field(default_factory=OrderedDict)
    #: The sum of the lengths, where `max_total` is `_FULL`. Unlike a float, it is the same after any history.
    filled: int = 0
    turn: _Turn | None = None

    @property
    def oldest(self) -> Waiting:
        return next(iter(self.by_arrival.values()))


class _Turn(NamedTuple):
    """Sorts the buckets: those that fill a batch come first, then the fullest, and the oldest row breaks ties.

    Beginning with the oldest row keeps any from waiting for ever, and keeps the batches' lengths in random order.
    """

    is_short: bool
    minus_rows_if_short: int
    oldest_arrival: int
    key: Hashable


class Buckets:
    """The rows that wait for a batch. Choosing one takes no longer when more of them wait."""

    def __init__(self, limits: BucketLimits) -> None:
        self._limits = limits
        self._by_key: defaultdict[Hashable, _Bucket] = defaultdict(_Bucket)
        self._turns: list[_Turn] = []
        self._changed_keys: set[Hashable] = set()  # their turns are out of date
        self._newest = _Bucket()
        self._rows = self.nbytes = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, row: Waiting) -> None:
        """Lets a row wait. Call `take` until it gives None before adding the next."""
        self._newest = bucket = self._by_key[row.key]
        bucket.by_arrival[row.arrival] = row
        insort(bucket.by_length, row)
        bucket.filled += self._share(row)
        self._changed_keys.add(row.key)
        self._rows += 1
        self.nbytes += row.nbytes

    def take(self, *, input_has_ended: bool = False) -> Choice | None:
        """The next batch, or None if more rows should come first."""
        if not self._limits.by_length and self._can_fill(self._newest):
            return Choice(self._remove_batch(self._newest))
        buffer_is_full = self._rows >= self._limits.buffer_size or self.nbytes > self._limits.buffer_bytes
        if not self._rows or not (buffer_is_full or input_has_ended):
            return None
        turn = self._first_turn()
        return Choice(self._remove_batch(self._by_key[turn.key]), was_forced=turn.is_short and not input_has_ended)

    def _share(self, row: Waiting) -> int:
        return ceil(row.length / (self._limits.max_total or inf) * _FULL)

    def _can_fill(self, bucket: _Bucket) -> bool:
        return bucket.filled >= _FULL or len(bucket.by_length) >= (self._limits.batch_size or inf)

    def _first_turn(self) -> _Turn:
        while self._changed_keys:
            bucket = self._by_key[key := self._changed_keys.pop()]
            self._drop_turn(bucket)
            is_short = not self._can_fill(bucket)
            bucket.turn = _Turn(is_short, -len(bucket.by_length) if is_short else 0, bucket.oldest.arrival, key)
            insort(self._turns, bucket.turn)
        return self._turns[0]

    def _drop_turn(self, bucket: _Bucket) -> None:
        if bucket.turn:
            del self._turns[bisect_left(self._turns, bucket.turn)]

    def _remove_batch(self, bucket: _Bucket) -> list[Waiting]:
        first, most_rows = bucket.oldest, self._limits.batch_size or len(bucket.by_length)
        batch = _batch_around(bucket.by_length, first, most_rows, self._limits.max_total or inf)
        for row in batch:
            del bucket.by_arrival[row.arrival]
            bucket.filled -= self._share(row)
            self.nbytes -= row.nbytes
        self._rows -= len(batch)
        if bucket.by_length:
            self._changed_keys.add(first.key)
        else:
            self._changed_keys.discard(first.key)
            self._drop_turn(self._by_key.pop(first.key))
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
