"""A line read in the order of `plan.shuffle`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hf_shardsafe.pipeline.indexed_shards import IndexedShards, catalogs
from hf_shardsafe.pipeline.node import END, IndexedNode, ShuffleOptions
from hf_shardsafe.pipeline.pieces import Excerpt
from hf_shardsafe.pipeline.rows import Rows
from hf_shardsafe.pipeline.shuffle_windows import WindowReader
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.runs import Runs, Span
from hf_shardsafe.plan.shuffle import LocalOrder, even_blocks, lane_count, scatter
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


def _blocks(line: IndexedNode, session: Session) -> tuple[Runs, bool]:
    """What a shuffle moves, and whether single records are cheap to seek to."""
    if isinstance(line, IndexedShards):
        return line.blocks(session, 1)
    if isinstance(line, Rows):
        return _blocks(line.child, session)
    if isinstance(line, Excerpt):
        blocks, seekable = _blocks(line.child, session)
        inside = blocks.between(line.start, line.stop)
        return Runs(inside.starts - line.start, inside.lengths), seekable
    plain = not line.shuffles() and all(c.known.level == "offsets" and not c.compressed for c in catalogs(line))
    length = line.length(session)
    return even_blocks(length, 1) if plain else Runs.of([(0, length)]), plain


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
        order, seekable = self.order(context, scope)
        reader = WindowReader(self.child, self.shuffle.buffer_size, seekable)
        return chain.from_iterable(reader.read(context, order, start - scope[0], stop - scope[0]))
