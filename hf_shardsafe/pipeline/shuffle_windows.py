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
        if too_large and source is None:
            consequence = "It is held all the same, because not all of its shards are indexed and uncompressed."
            mention_large_window(catalog, window_records * record_bytes, consequence)
        remote = any(catalog.remote for catalog in catalogs(self.child))
        if self.seekable and source is not None and source.parses_in_bulk and not remote:
            stages = self._gathered(context, source, work)
        else:
            stages = (self._by_lane(context, one) for one in work)
        yield from self._handed_out(stages, start, stop, remote)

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

    def _handed_out(self, stages: Iterator[_Stage], start: int, stop: int, remote: bool) -> Iterator[Iterator[Element]]:
        """Locally, one window is handed out while the next is read, so that memory is reused at a steady level.

        Remote lanes are slow to start, and are instead opened before the window that precedes them is handed out.
        """
        source = self._source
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
                ready = fetch_deferred(context, source.catalog, source.parsing, items) if source else drained(items)
                if window == windows[-1]:
                    stage, slices = None, iter(())  # the old lanes let go of their buffers before the new ones fill
                    stage = next(stages, None)
                if remote:
                    yield ready
        yield ready

    def _by_lane(self, context: Context, work: _Work) -> _Stage:
        group, windows = work
        count, window_records = len(group.blocks), -(-group.size // group.windows)
        lanes_context = context.for_lanes(count, window_records, may_defer=self._source is not None)
        spans = zip(group.edges(windows.start), group.edges(windows.stop), strict=True)
        lanes = [self.child.open(lanes_context, WHOLE, a, b) if a < b else iter(()) for a, b in spans]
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
