"""Reading the windows of a shuffle whose order `plan.shuffle` has fixed, whatever way they are read in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.held_rows import brought_back, held_within, weighed
from hf_shardsafe.pipeline.indexed import Indexed
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import WHOLE
from hf_shardsafe.plan.shuffle import Group, LocalOrder
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import drained
from hf_shardsafe.reader.prefetch import in_turn

_SPARSE = 8  # records are fetched one by one when less than this part of a window is wanted
_FETCHES_AHEAD = 16


class Work(NamedTuple):
    """The windows of a group that a read needs."""

    group: Group
    windows: range


@dataclass(frozen=True)
class Windows:
    """The positions `start` to `stop` of `order`. `seekable`: single records of `child` are cheap to seek to."""

    child: Indexed
    order: LocalOrder
    start: int
    stop: int
    seekable: bool

    def work(self) -> Iterator[Work]:
        groups = self.order.groups(self.start, self.stop)
        return (Work(group, group.covering(self.start, self.stop)) for group in groups)

    def picks(self) -> Iterator[Integers]:
        """The child's indexes in their shuffled order, a window at a time."""
        return (group.records(window, self.start, self.stop) for group, windows in self.work() for window in windows)

    def lanes(self, context: Context, work: Work) -> list[Iterator[Element]]:
        """A read of the child for each block of the group."""
        spans = zip(work.group.edges(work.windows.start), work.group.edges(work.windows.stop), strict=True)
        return [self.child.open(context, WHOLE, a, b) if a < b else iter(()) for a, b in spans]

    @cached_property
    def _first_group(self) -> Group:
        return next(self.order.groups(self.start, self.stop))

    @property
    def window_records(self) -> int:
        """About the most that a window holds."""
        size = self._first_group.size
        return min(self.order.buffer_size, size + size // 2)  # later groups may be larger

    @property
    def is_sparse(self) -> bool:
        """Whether so little of a window is wanted that its records are best fetched one by one."""
        return (self.stop - self.start) * _SPARSE < self._first_group.size / self._first_group.windows


@dataclass(frozen=True)
class RowWindows(Windows):
    """Reads any indexed child. A function may have made its rows any size."""

    def read(self, context: Context) -> Iterator[Iterator[Element]]:
        """The rows, a window at a time."""
        if self.start >= self.stop:
            return
        sizes = [(source.held_bytes(context.session), source.limits) for source in sources_of(self.child)]
        record_bytes, limits = max(sizes, key=lambda one: one[0])
        room = context.buffer_bytes(limits) // 2
        if self.seekable and (self.is_sparse or self.window_records * record_bytes > room):
            yield self._by_record(context, min(_FETCHES_AHEAD, room // (2 * record_bytes)))
        else:
            yield from self._by_lane(context, limits, room)

    def _by_record(self, context: Context, ahead: int) -> Iterator[Element]:
        below = replace(context.shared_by(ahead), lane_records=1)
        positions = chain.from_iterable(window.tolist() for window in self.picks())
        return in_turn((self.child.open(below, WHOLE, position, position + 1) for position in positions), ahead)

    def _by_lane(self, context: Context, limits: Limits, room: int) -> Iterator[Iterator[Element]]:
        for group, windows in self.work():
            below = context.shared_by(2).for_lanes(len(group.blocks), -(-group.size // group.windows))
            lanes, ends = self.lanes(below, Work(group, windows)), group.edges(windows.stop)
            for window in windows:
                slices = zip(group.edges(window), group.edges(window + 1), ends, strict=True)
                items = held_within(context, limits, room, self._sliced(below, lanes, slices, room // 4 // len(lanes)))
                items = list(map(items.__getitem__, group.picks(window, self.start, self.stop).tolist()))
                yield map(brought_back, drained(items))

    def _sliced(
        self, context: Context, lanes: list[Iterator[Element]], slices: Iterable[tuple[int, int, int]], row_bytes: int
    ) -> Iterator[Element]:
        """A window's rows. A paused lane keeps its last row alive, so after one past `row_bytes` it is opened anew."""
        for number, (first, stop, end) in enumerate(slices):
            row = None
            for row in islice(lanes[number], stop - first):
                yield row
            if self.seekable and weighed(row)[1] > row_bytes:
                lanes[number] = self.child.open(context, WHOLE, stop, end) if stop < end else iter(())
