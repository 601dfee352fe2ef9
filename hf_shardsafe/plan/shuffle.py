"""The shuffled order, in three steps.

1. `cut_blocks` and `scatter` lay blocks of neighbouring records in an order that follows from the epoch alone.
2. A consumer reorders its own blocks by the seed and reads them a `Group` at a time, side by side.
3. Each window takes a slice from every block of the group, and is permuted in memory.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.plan.hashing import Integers, derive_key, permutation
from hf_shardsafe.plan.runs import Runs, Span

SEEKING_LANES = 64
WHOLE_SHARD_LANES = 16
_LONG_READ_BYTES = 4 << 20
_TYPICAL_ROW_BYTES = 4096
_FEWEST_BLOCKS = 128
_AMPLE_BLOCKS = 4096
_BLOCKS_PER_SHARD = 8
BLOCKS_PER_RANK = 96  # 12 for each of 8 workers, so that a batch of 32 draws on about 10 shards
_SMALL_JOB_RANKS = 8


def is_large_job(ranks: int) -> bool:
    return ranks > _SMALL_JOB_RANKS


def blocks_for_job(ranks: int) -> int:
    """The fewest blocks that give every worker of a large job many places to draw on.

    Ranks may differ in their number of workers, and must still cut the same blocks, so only the ranks count.
    """
    return BLOCKS_PER_RANK * ranks if is_large_job(ranks) else 1


def block_length(records: int, shards: int, size: int, ranks: int = 1) -> int:
    """How many records a block has. Long reads are preferred, unless that leaves too few blocks to mix."""
    long_read = _LONG_READ_BYTES * records // max(size, 1)
    ample = records // max(_AMPLE_BLOCKS, _BLOCKS_PER_SHARD * shards)
    length = max(ample, min(long_read, records // _FEWEST_BLOCKS))
    return max(1, min(length, records // blocks_for_job(ranks)))


def lane_count(seekable: bool) -> int:
    """How many blocks are read side by side. More of them mix better, but each costs a read for every window."""
    return SEEKING_LANES if seekable else WHOLE_SHARD_LANES


def cut_blocks(counts: Integers, seekable: NDArray[np.bool_], length: int) -> Runs:
    """Cut each shard into even blocks of at most `length`. A shard that cannot seek stays whole."""
    pieces = np.where(seekable, -(-counts // length), np.minimum(counts, 1))
    size, extra = np.divmod(counts, np.maximum(pieces, 1))
    lengths = np.repeat(size, pieces)
    lengths += np.arange(len(lengths)) < np.repeat(np.cumsum(pieces) - pieces + extra, pieces)
    return Runs(np.cumsum(lengths) - lengths, lengths)


def join_blocks(counts: Integers, runs: Integers, length: int) -> Runs:
    """Join neighbouring runs of a shard into blocks of about `length`. A longer run stays whole."""
    starts, ends = np.cumsum(runs) - runs, np.cumsum(counts)
    shard_starts = (ends - counts)[ends.searchsorted(starts, "right")]
    within = starts - shard_starts
    firsts = starts[(within == 0) | (np.diff(within // length, prepend=0) != 0)]
    return Runs(firsts, np.diff(firsts, append=counts.sum()))


def even_blocks(records: int, ranks: int) -> Runs:
    """Blocks for a dataset whose indexes are not the records of shards, such as a batched one."""
    length = block_length(records, 1, records * _TYPICAL_ROW_BYTES, ranks)
    return cut_blocks(np.array([records]), np.array([True]), length)


def scatter(blocks: Runs, epoch: tuple[int, ...]) -> Runs:
    """The blocks in an epoch's order. No seed enters, so ranks with different seeds still share it."""
    key = derive_key("scatter", epoch)
    if len(blocks) == 1:  # turn a lone block, or its records would never change rank
        ((start, stop),) = blocks
        turn = start + key % blocks.total
        return Runs.of([(turn, stop), (start, turn)])
    return blocks.permuted(key)


@dataclass(frozen=True)
class Group:
    """Blocks that are open at the same time. `first` is the position of the group's first record."""

    blocks: list[Span]
    first: int
    size: int
    windows: int
    key: int

    def edges(self, window: int) -> list[int]:
        """For each block, its first record in `window`. The blocks are staggered to keep windows the same size."""
        count, lanes = self.windows, len(self.blocks)
        return [a + ((b - a) * window + lane * count // lanes) // count for lane, (a, b) in enumerate(self.blocks)]

    def position(self, window: int) -> int:
        return self.first + sum(self.edges(window)) - sum(start for start, _ in self.blocks)

    def covering(self, start: int, stop: int) -> range:
        """The windows that hold positions `start` to `stop`."""
        if start <= self.first and stop >= self.first + self.size:
            return range(self.windows)
        every = range(self.windows)
        first = bisect_right(every, start, key=self.position) - 1
        return range(max(first, 0), bisect_right(every, stop - 1, key=self.position))

    def picks(self, window: int, start: int, stop: int) -> Integers:
        """Indexes into the window's slices, laid end to end, for the positions `start` to `stop` in it."""
        first, end = self.position(window), self.position(window + 1)
        return permutation(end - first, derive_key(self.key, window))[max(start - first, 0) : stop - first]

    def records(self, window: int, start: int, stop: int) -> Integers:
        """The records at positions `start` to `stop` of a window, as indexes of the unshuffled dataset."""
        slices = zip(self.edges(window), self.edges(window + 1), strict=True)
        return np.concatenate([np.arange(a, b, dtype=np.int64) for a, b in slices])[self.picks(window, start, stop)]


def group_edges(blocks: int, lanes: int, buffer_size: int) -> Integers:
    """Divide `range(blocks)` into even groups of about `lanes`, and no wider than a window can use."""
    width = max(1, min(lanes, buffer_size // 2))
    count = max(1, (blocks + width // 2) // width)
    return np.arange(count + 1, dtype=np.int64) * blocks // count


class LocalOrder:
    """The order in which one consumer delivers its share. Positions count from 0."""

    def __init__(self, share: Runs, key: int, buffer_size: int, lanes: int) -> None:
        self._blocks = share.permuted(key)
        self._key, self.buffer_size = key, buffer_size
        self._edges = group_edges(len(share), lanes, buffer_size)
        self._positions = np.concatenate([[0], self._blocks.ends])[self._edges]

    def moved(self, new_index: Callable[[Integers], Integers]) -> LocalOrder:
        """The same order of the same records, where those have other indexes. Each block must stay in one piece."""
        order = copy(self)
        order._blocks = Runs(new_index(self._blocks.starts), self._blocks.lengths)
        return order

    def groups(self, start: int, stop: int) -> Iterator[Group]:
        if start >= stop:
            return
        first = int(self._positions.searchsorted(start, "right")) - 1
        last = min(int(self._positions.searchsorted(stop, "left")), len(self._edges) - 1)
        for number, (begin, end) in enumerate(pairwise(self._positions[first : last + 1].tolist()), first):
            blocks = list(self._blocks.between(begin, end))
            windows = -(-(end - begin) // self.buffer_size)
            yield Group(blocks, begin, end - begin, windows, derive_key(self._key, number))

    def select(self, start: int, stop: int) -> Runs:
        """The records at positions `start` to `stop`, as the fewest runs within each group."""
        spans: list[Span] = []
        for group in self.groups(start, stop):
            windows = group.covering(start, stop)
            whole_from = windows.start + (group.position(windows.start) < start)
            whole_to = windows.stop - (group.position(windows.stop) > stop)
            found: list[Span] = []
            if whole_from < whole_to:
                found += zip(group.edges(whole_from), group.edges(whole_to), strict=True)
            for window in {windows[0], windows[-1]}:
                if not whole_from <= window < whole_to:
                    found += [(record, record + 1) for record in group.records(window, start, stop).tolist()]
            spans += _joined(found, {first for first, _ in group.blocks})
        return Runs.of(spans)


def _joined(spans: list[Span], block_starts: set[int]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and joined[-1][1] == start and start not in block_starts:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return joined
