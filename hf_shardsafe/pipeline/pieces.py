"""Lines that are made of stretches of other lines."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from hf_shardsafe.pipeline.node import END, WHOLE, IndexedNode
from hf_shardsafe.plan.runs import Span, even_part
from hf_shardsafe.plan.schedule import Remainder, padding, quota
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


class NodeRead(NamedTuple):
    line: IndexedNode
    context: Context
    scope: Span
    start: int
    stop: int

    def open(self) -> Iterator[Any]:
        return self.line.open(self.context, self.scope, self.start, self.stop)


def overlap(
    line: IndexedNode, context: Context, first: int, length: int, scope: Span, start: int, stop: int
) -> list[NodeRead]:
    """The part of a read that falls on `line`, which occupies `length` positions from `first`."""
    low, high, start, stop = (min(max(edge - first, 0), length) for edge in (*scope, start, stop))
    return [NodeRead(line, context, (low, high), start, stop)] if start < stop else []


def cycled(line: IndexedNode, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
    """A read of `line` repeated without end."""
    length = line.length(context.session)
    for lap in range(start // length, -(-stop // length)) if start < stop else ():
        yield from overlap(line, context.lap(lap), lap * length, length, scope, start, stop)


@dataclass(frozen=True, eq=False)
class Rearranged(IndexedNode):
    @abstractmethod
    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]: ...

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        input_reads = self.input_reads(context, scope, start, stop)
        opened = [stretch.open() for stretch in islice(input_reads, 1)]  # at once, so that prefetching begins
        return chain(*opened, chain.from_iterable(stretch.open() for stretch in input_reads))


@dataclass(frozen=True, eq=False)
class Excerpt(Rearranged):
    """Positions of the child, in the order that it has in one epoch and scope."""

    child: IndexedNode
    epoch: tuple[int, ...]
    scope: Span
    start: int
    stop: int

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.stop - self.start, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        if (start := self.start + start) < (stop := min(self.start + stop, self.stop)):
            yield NodeRead(self.child, replace(context, epoch=self.epoch), self.scope, start, stop)


@dataclass(frozen=True, eq=False)
class Concat(Rearranged):
    label = "concatenate"
    children: tuple[IndexedNode, ...]

    def length(self, session: Session, limit: int = END) -> int:
        total = 0
        for child in self.children:
            if total < limit:
                total += child.length(session, limit if limit == END else limit - total)
        return total

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        if scope == WHOLE and not start:  # needs no lengths, and so no scan
            return islice(chain.from_iterable(child.open(context, WHOLE, 0, stop) for child in self.children), stop)
        return super().open(context, scope, start, stop)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        first = 0
        for child in self.children:
            if first < stop:
                yield from overlap(child, context, first, length := child.length(context.session), scope, start, stop)
                first += length


@dataclass(frozen=True, eq=False)
class Repeat(Rearranged):
    """Each reader repeats its own share, so that ranks do not see the same record in the same step."""

    label = "repeat"
    child: IndexedNode
    times: int

    def settings(self) -> list[object]:
        return [self.times]

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.child.length(session, limit) * self.times, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        if scope == WHOLE and not start:
            laps = (self.child.open(context.lap(lap), WHOLE, 0, stop) for lap in range(self.times))
            return islice(chain.from_iterable(laps), stop)
        return super().open(context, scope, start, stop)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        (low, high), stop = self.concrete(context.session, scope, stop)
        first = low
        for lap in range(self.times):  # by Hermite's identity, these shares add up to the scope
            a, b = (low + lap) // self.times, (high + lap) // self.times
            if (begin := max(start - first, 0) + a) < (end := min(stop - first + a, b)):
                yield NodeRead(self.child, context.lap(lap), (a, b), begin, end)
            first += b - a


@dataclass(frozen=True, eq=False)
class Cycle(Rearranged):
    """The first `count` positions of an endless repeat."""

    label = "cycle"
    child: IndexedNode
    count: int

    def settings(self) -> list[object]:
        return [self.count]

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.count, limit) if self.child.length(session, 1) else 0

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        stop = min(stop, self.length(context.session))
        yield from cycled(self.child, context, (scope[0], END if scope[1] >= self.count else scope[1]), start, stop)


@dataclass(frozen=True, eq=False)
class Part(Rearranged):
    """One rank's share as a line of its own, for the steps that count rows after a split."""

    label = "split"
    child: IndexedNode
    rank: int
    world_size: int
    remainder: Remainder

    def settings(self) -> list[object]:
        return [self.world_size, self.remainder]

    def length(self, session: Session, limit: int = END) -> int:
        return min(quota(self.child.length(session), self.world_size, self.rank, self.remainder), limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        total, size = self.child.length(context.session), self.length(context.session)
        first, end = even_part(total, self.world_size, self.rank)
        stop = min(stop, size)
        share = first + scope[0], end if scope[1] >= size else min(first + scope[1], end)
        if first + start < min(first + stop, end):
            yield NodeRead(self.child, context, share, first + start, min(first + stop, end))
        if start < stop and first + stop > end:
            yield NodeRead(self.child, context, *padding(total, self.world_size, self.rank))
