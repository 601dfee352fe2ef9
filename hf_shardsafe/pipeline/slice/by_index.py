"""A slice of an indexed node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, by_index, overlap
from hf_shardsafe.pipeline.mix import BLEND, Mix
from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.shuffle import Shuffle, inherited_shuffle, shuffled
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.plan.runs import END, WHOLE, Runs, Span, even_part
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


@dataclass(frozen=True, eq=False)
class Excerpt(OneInput, Rearranged):
    """Indexes of the child, in the order that it has in one epoch and scope."""

    epoch: tuple[int, ...]
    ranks: int
    scope: Span
    first: int
    end: int

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.end - self.first, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        start, stop = self.first + start, min(self.first + stop, self.end)
        if start < stop:
            yield NodeRead(self.child, replace(context, epoch=self.epoch, ranks=self.ranks), self.scope, start, stop)

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        blocks, seekable = by_index(self.child).blocks(session, ranks)
        inside = blocks.between(self.first, self.end)
        return Runs(inside.starts - self.first, inside.lengths), seekable


@dataclass(frozen=True, eq=False)
class InLaps(OneInput, Rearranged):
    """Tells the child which laps of a repeat it was selected from, for random draws that differ from lap to lap."""

    maps_each_row = True
    on_shuffle = OnShuffle.MOVE_BELOW
    laps: tuple[int, ...]

    def length(self, session: Session, limit: int = END) -> int:
        return by_index(self.child).length(session, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        yield NodeRead(self.child, replace(context, visit=(*context.visit, *self.laps)), scope, start, stop)

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        return by_index(self.child).blocks(session, ranks)


@dataclass(frozen=True, eq=False)
class Slice(Cut, Rearranged):
    """The indexes `first` to `end`, or with `part`, one of so many even parts. `shuffle` is one that came after."""

    label = "slice"
    counts_rows = True
    on_shuffle = OnShuffle.ABSORB
    first: int = 0
    end: int = END
    #: The number of parts, and which of them.
    part: tuple[int, int] | None = None
    _selection: list[Node] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        bounds = self.part or (self.first, None if self.end == END else self.end)
        return [*bounds, *([self.shuffle.buffer_size] if self.shuffle else [])]

    def _bounds(self, session: Session) -> tuple[Span, int, int]:
        """The scope, start and stop in the child."""
        if self.part:
            share = even_part(by_index(self.child).length(session), *self.part)
            return share, *share
        if self.end == END:
            return WHOLE, self.first + self.gaps, END
        return WHOLE, self.first, self.end + self.gaps

    @cached_property
    def _head_and_tail(self) -> tuple[Slice, Slice]:
        """The rows that make up for gaps come last, so that their number has no say in the order of the others."""
        return replace(self, gaps=0), Slice(self.child, self.end, self.end + self.gaps)

    def length(self, session: Session, limit: int = END) -> int:
        _, first, end = self._bounds(session)
        return max(by_index(self.child).length(session, min(end, first + limit)) - first, 0)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        session = context.session
        if self.gaps and self.end != END:
            head, tail = self._head_and_tail
            yield from overlap(NodeRead(head, context, scope, start, stop), 0, head.length(session))
            yield from overlap(NodeRead(tail, context, scope, start, stop), head.length(session), tail.length(session))
            return
        child_scope, first, end = self._bounds(session)
        lone_first_epoch = context.epoch == (0,) and (
            scope == WHOLE or scope == (0, self.length(session, scope[1] + 1))
        )
        if not self.shuffle and (lone_first_epoch or not self.child.shuffles()):
            end = min(end, first + stop)
            if first + start < end:
                yield NodeRead(self.child, context.frozen(), child_scope, first + start, end)
            return
        if not self._selection:
            node = _selected(NodeRead(self.child, context.frozen(), child_scope, first, first + self.length(session)))
            order_is_fixed = any(isinstance(step, Excerpt) and step.shuffles() for step in node.walk())
            shuffle = self.shuffle or (inherited_shuffle(self.child) if order_is_fixed else None)
            self._selection.append(shuffled(node, shuffle) if shuffle else node)
        yield NodeRead(self._selection[0], context, scope, start, stop)


def _selected(read: NodeRead) -> Node:
    """The records of a read as a node of their own, in which the shuffles follow the epoch again."""
    node, context, scope, start, stop = read
    if start >= stop:
        return Concat(())
    if node.maps_each_row:
        return node.with_inputs(_selected(read._replace(node=node.inputs[0])))
    if isinstance(node, Shuffle):
        scope, stop = node.concrete(context.session, scope, stop)
        if (start, stop) == scope:  # then no seed has a say, and ranks with different ones agree
            return replace(node, kept=node.scattered(context).blocks.between(*scope))
        return replace(node, kept=node.records(context, scope, start, stop))
    if isinstance(node, Rearranged):
        parts = _each_selected(node.input_reads(context, scope, start, stop), context)
        return parts[0] if len(parts) == 1 else Concat(parts)
    if isinstance(node, Mix) and node.shuffle:
        sources = [Concat(_each_selected(supply, context)) for supply in node.supplies(context, scope, start, stop)]
        return Mix(tuple(sources), None, BLEND, shuffle=node.shuffle)
    return Excerpt(node, context.epoch, context.ranks, scope, start, stop)


def _each_selected(reads: Iterator[NodeRead], above: Context) -> tuple[Node, ...]:
    parts = []
    for read in reads:
        laps = read.context.visit[len(above.visit) :]
        parts.append(InLaps(_selected(read), laps) if laps else _selected(read))
    return tuple(parts)
