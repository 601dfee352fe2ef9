"""A line read in the order of `plan.shuffle`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from hf_shardsafe.pipeline.node import END, WHOLE, Line, Shuffle
from hf_shardsafe.pipeline.pieces import Excerpt
from hf_shardsafe.pipeline.rows import Rows
from hf_shardsafe.pipeline.source import Source, catalogs
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.runs import Runs, Span
from hf_shardsafe.plan.shuffle import SEEKING_LANES, WHOLE_SHARD_LANES, Group, LocalOrder, even_blocks, scatter
from hf_shardsafe.reader.ahead import in_turn
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session

_SPARSE = 8  # records are fetched one by one when less than this part of a window is wanted
_FETCHES_AHEAD = 16


def _blocks(line: Line, session: Session) -> tuple[Runs, int]:
    if isinstance(line, Source):
        return line.blocks(session)
    if isinstance(line, Rows):
        return _blocks(line.child, session)
    if isinstance(line, Excerpt):
        blocks, lanes = _blocks(line.child, session)
        inside = blocks.between(line.start, line.stop)
        return Runs(inside.starts - line.start, inside.lengths), lanes
    plain = not line.shuffles() and all(c.known.level == "offsets" and not c.compressed for c in catalogs(line))
    length = line.length(session)
    return (even_blocks(length), SEEKING_LANES) if plain else (Runs.of([(0, length)]), WHOLE_SHARD_LANES)


@dataclass(frozen=True, eq=False)
class Shuffled(Line):
    """With `kept`, only those runs of the child, which is how a slice of a shuffle is shuffled anew each epoch."""

    label = "shuffle"
    child: Line
    shuffle: Shuffle
    kept: Runs | None = None
    _latest: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size, *sorted({catalog.known.level for catalog in catalogs(self)})]

    def length(self, session: Session, limit: int = END) -> int:
        return self.child.length(session, limit) if self.kept is None else min(self.kept.total, limit)

    def scattered(self, context: Context) -> tuple[Runs, int]:
        """The epoch's line, and how many of its blocks to read side by side."""
        if (line := self._latest.get("line")) is None or line[0] != context.epoch:
            blocks, lanes = _blocks(self.child, context.session)
            blocks = blocks if self.kept is None else self.kept
            line = self._latest["line"] = context.epoch, scatter(blocks, context.epoch), lanes
        return line[1], line[2]

    def order(self, context: Context, scope: Span) -> tuple[LocalOrder, bool]:
        """The scope's order, and whether single records are cheap to seek to."""
        line, lanes = self.scattered(context)
        if (order := self._latest.get("order")) is None or order[0] != (context.epoch, scope):
            key = derive_key(self.shuffle.seed, context.epoch, scope[0])
            local = LocalOrder(line.between(*scope), key, self.shuffle.buffer_size, lanes)
            order = self._latest["order"] = (context.epoch, scope), local
        return order[1], lanes != WHOLE_SHARD_LANES

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        scope, stop = self.concrete(context.session, scope, stop)
        return chain.from_iterable(self._windows(context, scope, start - scope[0], stop - scope[0]))

    def _windows(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Iterator[Any]]:
        order, seekable = self.order(context, scope)
        # What lies below was shuffled or sliced once and for all; only this step follows the epoch.
        below = replace(context.frozen(), lane_records=-(-self.shuffle.buffer_size // SEEKING_LANES))

        def lanes_of(group: Group) -> list[Iterator[Any]]:
            windows = group.covering(start, stop)
            reader = below if len(group.blocks) > 1 else context.frozen()
            spans = zip(group.edges(windows.start), group.edges(windows.stop), strict=True)
            return [self.child.open(reader, WHOLE, a, b) if a < b else iter(()) for a, b in spans]

        groups = order.groups(start, stop)
        group, lanes = next(groups, None), None
        if group and seekable and (stop - start) * _SPARSE < group.size / group.windows:
            for sparse in (group, *groups):
                for window in sparse.covering(start, stop):
                    records = sparse.records(window, start, stop).tolist()
                    yield in_turn((self.child.open(below, WHOLE, r, r + 1) for r in records), _FETCHES_AHEAD)
            return
        # Locally, one window is handed out while the next is read, so that memory is reused at a steady level.
        # Remote lanes are slow to start, and are instead opened before the window that precedes them is handed out.
        remote = any(catalog.remote for catalog in catalogs(self))
        ready: list[Any] = []
        while group:
            lanes = lanes or lanes_of(group)
            windows, following = group.covering(start, stop), next(groups, None)
            for window in windows:
                items: list[Any] = []
                step = -(-len(ready) // len(lanes))
                for lane, a, b in zip(lanes, group.edges(window), group.edges(window + 1), strict=True):
                    if ready:
                        yield iter(ready[:step])
                        del ready[:step]
                    items += islice(lane, b - a)
                ready = list(map(items.__getitem__, group.picks(window, start, stop).tolist()))
                if window == windows[-1]:
                    lanes = lanes_of(following) if following else []
                if remote:
                    yield iter(ready)
                    ready = []
            group = following
        yield iter(ready)
