"""Reading the windows of a shuffle whose order `plan.shuffle` has fixed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from hf_shardsafe.pipeline.indexed_shards import IndexedShards, catalogs
from hf_shardsafe.pipeline.node import WHOLE, IndexedNode
from hf_shardsafe.plan.shuffle import Group, LocalOrder, lane_count
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.gather import Gatherer
from hf_shardsafe.reader.prefetch import in_turn

_SPARSE = 8  # records are fetched one by one when less than this part of a window is wanted
_FETCHES_AHEAD = 16
_WINDOWS_LOCATED = 64  # at a time, which bounds the offsets in memory

#: Windows of a group, and their slices in order, in lists that never span two windows.
_Stage = tuple[Group, range, Iterator[list[Any]]]


@dataclass(frozen=True)
class WindowReader:
    """`seekable` says whether single records of `child` are cheap to seek to."""

    child: IndexedNode
    buffer_size: int
    seekable: bool

    def read(self, context: Context, order: LocalOrder, start: int, stop: int) -> Iterator[Iterator[Any]]:
        """Positions `start` to `stop` of `order`, a part of a window at a time."""
        seekable = self.seekable
        child, groups = self.child, order.groups(start, stop)
        if (first := next(groups, None)) is None:
            return
        # What lies below was shuffled or sliced once and for all; only this step follows the epoch.
        below = replace(context.frozen(), lane_records=-(-self.buffer_size // lane_count(seekable)))
        work = ((group, group.covering(start, stop)) for group in chain([first], groups))
        if seekable and (stop - start) * _SPARSE < first.size / first.windows:
            for group, windows in work:
                for window in windows:
                    records = group.records(window, start, stop).tolist()
                    yield in_turn((child.open(below, WHOLE, r, r + 1) for r in records), _FETCHES_AHEAD)
            return
        remote = any(catalog.remote for catalog in catalogs(child))
        if seekable and isinstance(child, IndexedShards) and child.catalog.shard_format.parses_joined and not remote:
            stages = self._gathered(below, child, work)
        else:
            stages = (self._by_lane(below, *stage) for stage in work)
        # Locally, one window is handed out while the next is read, so that memory is reused at a steady level.
        # Remote lanes are slow to start, and are instead opened before the window that precedes them is handed out.
        ready: list[Any] = []
        stage, step = next(stages, None), 0
        while stage:
            group, windows, batches = stage
            for window in windows:
                items: list[Any] = []
                size = group.position(window + 1) - group.position(window)
                while len(items) < size:
                    if ready:
                        yield iter(ready[:step])
                        del ready[:step]
                    items += (batch := next(batches))
                    step = max(step, len(batch))
                if ready:
                    yield iter(ready)
                ready = list(map(items.__getitem__, group.picks(window, start, stop).tolist()))
                items = batch = []  # or they would keep alive what has been handed out
                if window == windows[-1]:
                    stage = next(stages, None)
                if remote:
                    yield iter(ready)
                    ready = []
        yield iter(ready)

    def _by_lane(self, context: Context, group: Group, windows: range) -> _Stage:
        """Each block is a read of its own, from which every window takes its slice."""
        context = context if len(group.blocks) > 1 else replace(context, lane_records=0)
        spans = zip(group.edges(windows.start), group.edges(windows.stop), strict=True)
        lanes = [self.child.open(context, WHOLE, a, b) if a < b else iter(()) for a, b in spans]
        slices = (zip(lanes, group.edges(window), group.edges(window + 1), strict=True) for window in windows)
        return group, windows, (list(islice(lane, b - a)) for lane, a, b in chain.from_iterable(slices))

    def _gathered(
        self, context: Context, source: IndexedShards, work: Iterator[tuple[Group, range]]
    ) -> Iterator[_Stage]:
        gatherer = Gatherer(context, source.catalog, source.parsing)
        ends, counts = source.catalog.ends(context.session), source.catalog.counts(context.session)
        for group, windows in work:
            firsts, stops = np.array(group.blocks).T
            numbers = np.ravel(ends.searchsorted(firsts, "right")).tolist()
            within_shards, bases = (stops <= ends[numbers]).all(), ends[numbers] - counts[numbers]
            while windows and within_shards and gatherer.suits(numbers):
                some, windows = windows[:_WINDOWS_LOCATED], windows[_WINDOWS_LOCATED:]
                edges = np.array([group.edges(window) for window in (*some, some.stop)]) - bases
                yield group, some, gatherer.batches(numbers, edges)
            if windows:
                yield self._by_lane(context, group, windows)
