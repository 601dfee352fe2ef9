"""Cutting shards whose record counts are unknown."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from hf_shardsafe.plan.runs import cut_part, even_part
from hf_shardsafe.plan.shuffle import BLOCKS_PER_RANK, is_large_job

#: Places in a shard are fractions of this, so that planning needs no exact size.
WHOLE_SHARD = 1 << 32
_GOLDEN = 0x9E3779B9
_SHORTEST_RANGE = 1 << 20
_RECORDS_PER_RANGE = 48  # finding a cut costs about a record's bytes, and a few requests
#: A large job pays more for its cuts, up to a fifth of what it reads, so that each worker has many places to draw on.
_SHORTEST_FINE_BLOCK = 1 << 18
_RECORDS_PER_FINE_BLOCK = 9


class Place(NamedTuple):
    """A record that has been read: its offset, and its number, which only counts where the shard is strided.

    `shard_size` is known where the rest of the shard can be cut by bytes. `marks` are checksums of the record, from a
    source that has no other way to know it again.
    """

    offset: int
    number: int
    shard_size: int | None = None
    marks: tuple[int, ...] = ()


class ByteRange(NamedTuple):
    """The part of a shard from `start / WHOLE_SHARD` to `stop / WHOLE_SHARD`, less all records up to `after`.

    A shard that cannot be cut by bytes is strided: a range then owns that share of its records, spread over all of it.
    """

    shard: int
    start: int = 0
    stop: int = WHOLE_SHARD
    after: Place | None = None

    @property
    def is_partial(self) -> bool:
        return self.stop - self.start < WHOLE_SHARD

    def holds(self, record: int) -> bool:
        """Whether the range owns a record of a strided shard. Shares come out even."""
        return self.start <= record * _GOLDEN % WHOLE_SHARD < self.stop

    @property
    def unread_start(self) -> int:
        """The first fraction at which the unread part may be cut."""
        if self.after is None or not self.after.shard_size:
            return self.start
        past_record = -(-(self.after.offset + 1) * WHOLE_SHARD // self.after.shard_size)
        return min(max(self.start, past_record), self.stop - 1)

    def weight(self, size: int) -> int:
        """About how many unread bytes a whole shard like this range would have."""
        if self.after and not self.after.shard_size:  # strided: the offset counts inflated bytes, so it may overshoot
            return max(size - self.after.offset, size // 8, 1)
        return max(size, 1)

    def part(self, start: int, stop: int) -> ByteRange:
        """The fractions `start` to `stop` of the unread part, as a range of their own.

        Of a shard that is cut by bytes, only the first part follows a known record.
        """
        if start == self.unread_start:
            return self._replace(stop=stop)
        strided = self.after and not self.after.shard_size
        return ByteRange(self.shard, start, stop, self.after if strided else None)


class RangeCutter:
    """Divides ranges by their bytes. With `whole`, none is cut as long as every part gets one."""

    def __init__(self, ranges: Sequence[ByteRange], sizes: Sequence[int], *, whole: bool) -> None:
        self._ranges, self._whole = ranges, whole
        self._weights = [one.weight(sizes[one.shard]) for one in ranges]
        lengths = (one.stop - one.unread_start for one in ranges)
        self._ends = list(accumulate(weight * length for weight, length in zip(self._weights, lengths, strict=True)))

    @property
    def total_bytes(self) -> float:
        return self._ends[-1] / WHOLE_SHARD if self._ends else 0

    def part(self, parts: int, index: int) -> list[ByteRange]:
        if self._whole and len(self._ranges) >= parts:
            return list(self._ranges[slice(*even_part(len(self._ranges), parts, index))])
        mine = []
        for cut in cut_part(self._ends, parts, index):
            source, weight = self._ranges[cut.item], self._weights[cut.item]
            first = source.unread_start
            start, stop = first + cut.start // weight, first + cut.stop // weight
            if start < stop:
                is_all_of_it = start == first and stop == source.stop
                mine.append(source if is_all_of_it else source.part(start, stop))
        return mine


def _shortest(record_bytes: int) -> int:
    return max(_SHORTEST_RANGE, _RECORDS_PER_RANGE * record_bytes)


def _even_parts(whole: ByteRange, parts: int) -> list[ByteRange]:
    edges = (even_part(whole.stop - whole.start, parts, index) for index in range(parts))
    return [ByteRange(whole.shard, whole.start + start, whole.start + stop) for start, stop in edges]


def cut_blocks(sizes: Sequence[int], ranks: int, record_bytes: int) -> list[ByteRange]:
    """All shards as about `BLOCKS_PER_RANK` ranges for each rank, or as whole shards if there are enough of those."""
    fine = _SHORTEST_FINE_BLOCK + _RECORDS_PER_FINE_BLOCK * record_bytes
    length = max(sum(sizes) // (BLOCKS_PER_RANK * ranks), fine if is_large_job(ranks) else _shortest(record_bytes))
    blocks = []
    for number, size in enumerate(sizes):
        blocks += _even_parts(ByteRange(number), max(1, round(size / length)))
    return blocks


def widen(ranges: Sequence[ByteRange], sizes: Sequence[int], lanes: int, record_bytes: int) -> list[ByteRange]:
    """Cut a few long ranges into about `lanes`, so that a window draws on many places."""
    if 2 * len(ranges) > lanes:
        return list(ranges)
    result = []
    for one in ranges:
        size = sizes[one.shard] * (one.stop - one.start) // WHOLE_SHARD
        parts = min(lanes // len(ranges), size // _shortest(record_bytes))
        result += _even_parts(one, parts) if parts > 1 and one.after is None else [one]
    return result
