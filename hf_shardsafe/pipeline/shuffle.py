"""A line read in the order of `plan.shuffle`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from hf_shardsafe.pipeline.indexed_shards import IndexedShards, catalogs
from hf_shardsafe.pipeline.node import END, WHOLE, IndexedNode, ShuffleOptions
from hf_shardsafe.pipeline.pieces import Excerpt
from hf_shardsafe.pipeline.rows import Rows
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.runs import Runs, Span
from hf_shardsafe.plan.shuffle import Group, LocalOrder, even_blocks, lane_count, scatter
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.gather import Gatherer
from hf_shardsafe.reader.prefetch import in_turn
from hf_shardsafe.storage.session import Session

_SPARSE = 8  # records are fetched one by one when less than this part of a window is wanted
_FETCHES_AHEAD = 16
_WINDOWS_LOCATED = 64  # at a time, which bounds the offsets in memory

#: Windows of a group, and their slices in order, in lists that never span two windows.
_Stage = tuple[Group, range, Iterator[list[Any]]]


def _blocks(line: IndexedNode, session: Session) -> tuple[Runs, bool]:
    """What a shuffle moves, and whether single records are cheap to seek to."""
    if isinstance(line, IndexedShards):
        return line.blocks(session)
    if isinstance(line, Rows):
        return _blocks(line.child, session)
    if isinstance(line, Excerpt):
        blocks, seekable = _blocks(line.child, session)
        inside = blocks.between(line.start, line.stop)
        return Runs(inside.starts - line.start, inside.lengths), seekable
    plain = not line.shuffles() and all(c.known.level == "offsets" and not c.compressed for c in catalogs(line))
    length = line.length(session)
    return even_blocks(length) if plain else Runs.of([(0, length)]), plain


@dataclass(frozen=True, eq=False)
class Shuffled(IndexedNode):
    """With `kept`, only those runs of the child, which is how a slice of a shuffle is shuffled anew each epoch."""

    label = "shuffle"
    child: IndexedNode
    shuffle: ShuffleOptions
    kept: Runs | None = None
    _latest: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size, *sorted({catalog.known.level for catalog in catalogs(self)})]

    def length(self, session: Session, limit: int = END) -> int:
        return self.child.length(session, limit) if self.kept is None else min(self.kept.total, limit)

    def scattered(self, context: Context) -> tuple[Runs, bool]:
        """The epoch's line, and whether it can seek."""
        if (line := self._latest.get("line")) is None or line[0] != context.epoch:
            blocks, seekable = _blocks(self.child, context.session)
            blocks = blocks if self.kept is None else self.kept
            line = self._latest["line"] = context.epoch, scatter(blocks, context.epoch), seekable
        return line[1], line[2]

    def order(self, context: Context, scope: Span) -> tuple[LocalOrder, bool]:
        """The scope's order, and whether it can seek."""
        line, seekable = self.scattered(context)
        if (order := self._latest.get("order")) is None or order[0] != (context.epoch, scope):
            key = derive_key(self.shuffle.seed, context.epoch, scope[0])
            local = LocalOrder(line.between(*scope), key, self.shuffle.buffer_size, lane_count(seekable))
            order = self._latest["order"] = (context.epoch, scope), local
        return order[1], seekable

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        scope, stop = self.concrete(context.session, scope, stop)
        return chain.from_iterable(self._windows(context, scope, start - scope[0], stop - scope[0]))

    def _windows(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Iterator[Any]]:
        order, seekable = self.order(context, scope)
        child, groups = self.child, order.groups(start, stop)
        if (first := next(groups, None)) is None:
            return
        # What lies below was shuffled or sliced once and for all; only this step follows the epoch.
        below = replace(context.frozen(), lane_records=-(-self.shuffle.buffer_size // lane_count(seekable)))
        work = ((group, group.covering(start, stop)) for group in chain([first], groups))
        if seekable and (stop - start) * _SPARSE < first.size / first.windows:
            for group, windows in work:
                for window in windows:
                    records = group.records(window, start, stop).tolist()
                    yield in_turn((child.open(below, WHOLE, r, r + 1) for r in records), _FETCHES_AHEAD)
            return
        remote = any(catalog.remote for catalog in catalogs(self))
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
