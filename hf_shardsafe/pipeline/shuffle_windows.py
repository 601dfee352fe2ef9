"""Reading the windows of a shuffle whose order `plan.shuffle` has fixed.

The order never depends on how a window is read. There are three ways:

- by lane: each block is a read of its own, from which every window takes its slice;
- gathered: the slices of local tars are read into one buffer and parsed together, which is quicker;
- by record: each record is fetched when its turn comes, so that no window is held at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.held_rows import brought_back, held_within, weighed
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import Node, catalogs
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import WHOLE
from hf_shardsafe.plan.shuffle import Group, LocalOrder, lane_count
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import drained, fetch_deferred
from hf_shardsafe.reader.gather import Gatherer
from hf_shardsafe.reader.prefetch import in_turn
from hf_shardsafe.reader.sizes import SLOW_ONE_BY_ONE_BYTES, held_bytes, mention_large_window

_SPARSE = 8  # records are fetched one by one when less than this part of a window is wanted
_FETCHES_AHEAD = 16
_WINDOWS_LOCATED = 64  # at a time, which bounds the offsets in memory


class _Work(NamedTuple):
    """The windows of a group that a read needs."""

    group: Group
    windows: range


class _Stage(NamedTuple):
    """Windows that are being read. `slices` gives their records in stored order, in lists that never span two."""

    work: _Work
    context: Context
    slices: Iterator[list[Element]]


@dataclass(frozen=True)
class WindowReader:
    """`seekable` says whether single records of `child` are cheap to seek to."""

    child: Node
    buffer_size: int
    seekable: bool

    @property
    def _source(self) -> IndexedShards | None:
        """The child, if its items are records as stored."""
        return self.child if isinstance(self.child, IndexedShards) else None

    def read(self, context: Context, order: LocalOrder, start: int, stop: int) -> Iterator[Iterator[Element]]:
        """Positions `start` to `stop` of `order`, a part of a window at a time."""
        groups = order.groups(start, stop)
        if (first := next(groups, None)) is None:
            return
        work = (_Work(group, group.covering(start, stop)) for group in chain([first], groups))
        # What lies below was shuffled or sliced once and for all; only this step follows the epoch.
        context, source = context.frozen(), self._source
        catalog, record_bytes = self._largest_records(context)
        window_records = min(self.buffer_size, first.size + first.size // 2)  # later groups may be larger
        room = context.buffer_bytes(catalog.storage.limits) // 2
        too_large = window_records * record_bytes > room and catalog.serves_ranges
        sparse = (stop - start) * _SPARSE < first.size / first.windows
        can_seek = self.seekable or (too_large and source is not None and source.seeks_cheaply(context.session))
        if can_seek and (too_large or sparse or (source is not None and source.skims)):
            picks = (group.records(window, start, stop) for group, windows in work for window in windows)
            if source is None:
                yield self._by_record(context, picks, min(_FETCHES_AHEAD, room // (2 * record_bytes)))
            elif too_large and record_bytes < SLOW_ONE_BY_ONE_BYTES:
                mention_large_window(catalog, window_records * record_bytes, "So its bytes are read more than once.")
                yield from self._in_parts(context, source, picks, max(room // record_bytes, 1))
            else:
                yield source.select(context, picks)
            return
        if source is None:
            yield from self._of_rows(context, work, start, stop, catalog.storage.limits)
            return
        if self.seekable and source.parses_in_bulk and not catalog.remote:
            stages = self._gathered(context, source, work)
        else:
            stages = (self._by_lane(context, one) for one in work)
        yield from self._handed_out(source, stages, start, stop)

    def _largest_records(self, context: Context) -> tuple[Catalog, int]:
        """The source below whose records take the most memory, and how much each takes on average."""
        source, sizes = self._source, {}
        for catalog in catalogs(self.child):
            parsing = catalog.parsing if source is None else source.parsing
            sizes[catalog] = held_bytes(catalog, parsing, catalog.mean_record_bytes(context.session))
        return max(sizes.items(), key=lambda item: item[1])

    def _by_record(self, context: Context, picks: Iterable[Integers], ahead: int) -> Iterator[Element]:
        below = replace(context.shared_by(ahead), lane_records=1)
        positions = chain.from_iterable(window.tolist() for window in picks)
        return in_turn((self.child.open(below, WHOLE, position, position + 1) for position in positions), ahead)

    @staticmethod
    def _in_parts(
        context: Context, source: IndexedShards, picks: Iterable[Integers], most: int
    ) -> Iterator[Iterator[Element]]:
        """Small records are too many to fetch one by one. Each `most` of them are read in stored order instead."""
        for window in picks:
            for part in np.array_split(window, -(-len(window) // most)):
                stored_order = part.argsort()
                items = list(source.select(context, [part[stored_order]]))
                items = list(map(items.__getitem__, stored_order.argsort().tolist()))
                yield drained(items)

    def _of_rows(
        self, context: Context, work: Iterator[_Work], start: int, stop: int, limits: Limits
    ) -> Iterator[Iterator[Element]]:
        """The windows of a child that is not a source. A function may have made its rows any size."""
        room = context.buffer_bytes(limits) // 2
        for group, windows in work:
            below = context.shared_by(2).for_lanes(len(group.blocks), -(-group.size // group.windows))
            lanes, ends = self._lanes(below, _Work(group, windows)), group.edges(windows.stop)
            for window in windows:
                slices = zip(group.edges(window), group.edges(window + 1), ends, strict=True)
                items = held_within(context, limits, room, self._sliced(below, lanes, slices, room // 4 // len(lanes)))
                items = list(map(items.__getitem__, group.picks(window, start, stop).tolist()))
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

    @staticmethod
    def _handed_out(
        source: IndexedShards, stages: Iterator[_Stage], start: int, stop: int
    ) -> Iterator[Iterator[Element]]:
        """Locally, one window is handed out while the next is read, so that memory is reused at a steady level.

        Remote lanes are slow to start, and are instead opened before the window that precedes them is handed out.
        """
        ready: Iterator[Element] = iter(())
        stage, step = next(stages, None), 0
        while stage:
            (group, windows), context, slices = stage
            for window in windows:
                items: list[Element] = []
                size = group.position(window + 1) - group.position(window)
                while len(items) < size:
                    yield islice(ready, step)
                    items += (batch := next(slices))
                    step = max(step, len(batch))
                yield ready
                items = list(map(items.__getitem__, group.picks(window, start, stop).tolist()))
                batch = []  # or it would keep alive what has been handed out
                is_full = context.window is not None and context.window.spill is not None
                ready = fetch_deferred(context, source.catalog, source.parsing, items)
                if window == windows[-1]:
                    stage, slices = None, iter(())  # the old lanes let go of their buffers before the new ones fill
                    stage = next(stages, None)
                if source.catalog.remote or is_full:
                    yield ready
        yield ready

    def _lanes(self, context: Context, work: _Work) -> list[Iterator[Element]]:
        spans = zip(work.group.edges(work.windows.start), work.group.edges(work.windows.stop), strict=True)
        return [self.child.open(context, WHOLE, a, b) if a < b else iter(()) for a, b in spans]

    def _by_lane(self, context: Context, work: _Work) -> _Stage:
        group, windows = work
        lanes_context = context.for_lanes(len(group.blocks), -(-group.size // group.windows), may_defer=True)
        lanes = self._lanes(lanes_context, work)
        slices = (zip(lanes, group.edges(window), group.edges(window + 1), strict=True) for window in windows)
        return _Stage(work, lanes_context, (list(islice(lane, b - a)) for lane, a, b in chain.from_iterable(slices)))

    def _gathered(self, context: Context, source: IndexedShards, work: Iterator[_Work]) -> Iterator[_Stage]:
        lanes_context = context.for_lanes(lane_count(self.seekable), self.buffer_size, may_defer=True)
        gatherer = Gatherer(lanes_context, source.catalog, source.parsing)
        ends, counts = source.catalog.ends(context.session), source.catalog.counts(context.session)
        for group, windows in work:
            firsts, stops = np.array(group.blocks).T
            numbers = np.ravel(ends.searchsorted(firsts, "right")).tolist()
            within_shards, bases = (stops <= ends[numbers]).all(), ends[numbers] - counts[numbers]
            while windows and within_shards and gatherer.suits(numbers):
                some, windows = windows[:_WINDOWS_LOCATED], windows[_WINDOWS_LOCATED:]
                edges = np.array([group.edges(window) for window in (*some, some.stop)]) - bases
                yield _Stage(_Work(group, some), lanes_context, gatherer.batches(numbers, edges))
            if windows:
                yield self._by_lane(context, _Work(group, windows))
