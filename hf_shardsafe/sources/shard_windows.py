"""Reading the windows of a shuffle straight from indexed shards.

The order never depends on how a window is read. There are three ways:

- by lane: each block is a read of its own, from which every window takes its slice;
- gathered: the slices of local tars are read into one buffer and parsed together, which is quicker;
- by record: each record is fetched when its turn comes, so that no window is held at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.shuffle_windows import Windows, Work
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.shuffle import lane_count
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import drained, fetch_deferred
from hf_shardsafe.reader.gather import Gatherer
from hf_shardsafe.reader.sizes import SLOW_ONE_BY_ONE_BYTES, held_bytes, mention_large_window
from hf_shardsafe.stopwatch import READ, timed

_WINDOWS_LOCATED = 64  # at a time, which bounds the offsets in memory


class _Stage(NamedTuple):
    """Windows that are being read. `slices` gives their records in stored order, in lists that never span two."""

    work: Work
    context: Context
    slices: Iterator[Sequence[Element]]


@dataclass(frozen=True)
class ShardWindows(Windows):
    catalog: Catalog
    parsing: ParseOptions
    #: Gives the records at any indexes of the source.
    select: Callable[[Context, Iterable[Integers]], Iterator[Element]]
    #: Whether each record is fetched on its own in any case, because most of its bytes are not needed.
    skims: bool
    #: Whether records from many places can be parsed at once, without reading bytes that are not needed.
    parses_in_bulk: bool

    def read(self, context: Context) -> Iterator[Iterator[Element]]:
        """The records, a part of a window at a time."""
        if self.start >= self.stop:
            return
        catalog, session = self.catalog, context.session
        record_bytes = held_bytes(catalog, self.parsing, catalog.mean_record_bytes(session))
        room = context.buffer_bytes(catalog.storage.limits) // 2
        too_large = self.window_records * record_bytes > room and catalog.serves_ranges
        can_seek = self.seekable or (too_large and bool(catalog.seeking(session).cheap.all()))
        if can_seek and too_large and record_bytes < SLOW_ONE_BY_ONE_BYTES:
            mention_large_window(catalog, self.window_records * record_bytes, "So its bytes are read more than once.")
            yield from self._in_parts(context, max(room // record_bytes, 1))
        elif can_seek and (too_large or self.is_sparse or self.skims):
            yield self.select(context, self.picks())
        elif self.seekable and self.parses_in_bulk and not catalog.remote:
            yield from self._handed_out(self._gathered(context))
        else:
            yield from self._handed_out(self._by_lane(context, work) for work in self.work())

    def _in_parts(self, context: Context, most: int) -> Iterator[Iterator[Element]]:
        """Small records are too many to fetch one by one. Each `most` of them are read in stored order instead."""
        for window in self.picks():
            for part in np.array_split(window, -(-len(window) // most)):
                stored_order = part.argsort()
                items = list(self.select(context, [part[stored_order]]))
                items = list(map(items.__getitem__, stored_order.argsort().tolist()))
                yield drained(items)

    def _handed_out(self, stages: Iterator[_Stage]) -> Iterator[Iterator[Element]]:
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
                    items += (batch := timed(READ, next, slices))
                    step = max(step, len(batch))
                yield ready
                items = list(map(items.__getitem__, group.picks(window, self.start, self.stop).tolist()))
                batch = ()  # or it would keep alive what has been handed out
                is_full = context.window is not None and context.window.spill is not None
                ready = fetch_deferred(context, self.catalog, self.parsing, items)
                if window == windows[-1]:
                    stage, slices = None, iter(())  # the old lanes let go of their buffers before the new ones fill
                    stage = next(stages, None)
                if self.catalog.remote or is_full:
                    yield ready
        yield ready

    def _by_lane(self, context: Context, work: Work) -> _Stage:
        group, windows = work
        lanes_context = context.for_lanes(len(group.blocks), -(-group.size // group.windows), may_defer=True)
        lanes = self.lanes(lanes_context, work)
        slices = (zip(lanes, group.edges(window), group.edges(window + 1), strict=True) for window in windows)
        return _Stage(work, lanes_context, (list(islice(lane, b - a)) for lane, a, b in chain.from_iterable(slices)))

    def _gathered(self, context: Context) -> Iterator[_Stage]:
        lanes_context = context.for_lanes(lane_count(self.seekable), self.order.buffer_size, may_defer=True)
        gatherer = Gatherer(lanes_context, self.catalog, self.parsing)
        ends, counts = self.catalog.ends(context.session), self.catalog.counts(context.session)
        for group, windows in self.work():
            firsts, stops = np.array(group.blocks).T
            numbers = np.ravel(ends.searchsorted(firsts, "right")).tolist()
            within_shards, bases = (stops <= ends[numbers]).all(), ends[numbers] - counts[numbers]
            while windows and within_shards and gatherer.suits(numbers):
                some, windows = windows[:_WINDOWS_LOCATED], windows[_WINDOWS_LOCATED:]
                edges = np.array([group.edges(window) for window in (*some, some.stop)]) - bases
                yield _Stage(Work(group, some), lanes_context, gatherer.batches(numbers, edges))
            if windows:
                yield self._by_lane(context, Work(group, windows))
