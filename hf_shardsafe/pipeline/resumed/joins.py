"""Ways to join what is left of an epoch with what comes after it or beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, by_index, cycled, overlap
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import Node, OneInput
from hf_shardsafe.pipeline.repeat import OpenLap, Repeat, UnreadLaps
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, expect
from hf_shardsafe.plan.mixture import Mixture
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


def _shares(lengths: Sequence[int], scope: Span, start: int, stop: int) -> Iterator[tuple[int, Read]]:
    """Divide a read among parts of these lengths. Gives each part's number, with the read of it.

    A scope holds the same fraction of every part, one after the other. With parts of 10 and 30 rows, the scope 20 to 40
    is rows 5 to 10 of the first, and then rows 15 to 30 of the second.
    """
    low, high = (min(edge, sum(lengths)) for edge in scope)
    mixture = Mixture([lengths])
    at = low  # the index at which this scope's share of the part begins
    for number, (first, end) in enumerate(zip(mixture.counts(low), mixture.counts(high), strict=True)):
        begin, finish = first + max(start - at, 0), min(first + stop - at, end)
        if begin < finish:
            yield number, Read((first, end), begin, finish)
        at += end - first


def _in_proportion(parts: Sequence[tuple[Node, Context]], scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
    lengths = [by_index(node).length(context.session) for node, context in parts]
    for number, read in _shares(lengths, scope, start, stop):
        node, context = parts[number]
        yield NodeRead(node, context, *read)


@dataclass(frozen=True, eq=False)
class InTurn(Concat):
    """Every reader reads its share of the first input before that of the second, also where they are indexed."""

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        return _in_proportion([(child, context) for child in self.children], scope, start, stop)


@dataclass(frozen=True, eq=False)
class Blend(Mix):
    """Parts of one source, such as its old shards and its new ones, drawn in proportion to what is unread of each."""


@dataclass(frozen=True, eq=False)
class ResumedRepeat(Repeat):
    """A repeat whose first lap is `opening`: what is left of the laps that had begun.

    Its second lap is the child's lap with the number `next_lap`.
    """

    opening: Node
    next_lap: int

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.opening, self.child

    def with_inputs(self, *inputs: Node) -> ResumedRepeat:
        return self if inputs == self.inputs else replace(self, opening=inputs[0], child=inputs[1])

    @property
    def is_indexed(self) -> bool:
        return super().is_indexed and self.opening.is_indexed

    def lap(self, context: Context, number: int) -> tuple[Node, Context]:
        return self.child if number else self.opening, context.lap(self.next_lap + number - 1)

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        """The opening is divided at once, since the skeleton of a later resume could not do that."""
        position = super().start(context, consumer)
        if position is None:
            return None
        (run,) = expect(UnreadLaps, position).runs
        share = self.lap_share(context, run.consumer, 0)
        opening = (OpenLap(0, share),) if share else ()
        later = (run._replace(first=1),) if self.laps > 1 else ()
        return UnreadLaps(opening, later) if opening or later else None

    def length(self, session: Session, limit: int = END) -> int:
        later = by_index(self.child).length(session) * (self.laps - 1)
        return min(by_index(self.opening).length(session) + later, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return Rearranged.open(self, context, scope, start, stop)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        return _in_proportion([self.lap(context, number) for number in range(self.laps)], scope, start, stop)


@dataclass(frozen=True, eq=False)
class Refill(ResumedRepeat):
    """A source of a `RefilledMix`: what it still owes, and then all of it again and again."""


@dataclass(frozen=True, eq=False)
class RefilledMix(Mix):
    """The rest of an "all_exhausted" mix. A source that runs out begins again with all of its rows."""

    @cached_property
    def owed(self) -> tuple[Node, ...]:
        return tuple(child.opening if isinstance(child, Refill) else child for child in self.children)

    @property
    def is_indexed(self) -> bool:
        parts = (child.inputs if isinstance(child, Refill) else [child] for child in self.children)
        return all(node.is_indexed for nodes in parts for node in nodes)

    def lengths(self, session: Session) -> list[int]:
        """A source that has run out counts as one row long, so that it is still drawn."""
        owed = super().lengths(session)
        if not any(owed):
            return owed
        whole = (by_index(child.child if isinstance(child, Refill) else child) for child in self.children)
        return [length or node.length(session, 1) for length, node in zip(owed, whole, strict=True)]

    def in_laps(self, source: int, read: NodeRead) -> Iterator[NodeRead]:
        refill, context = self.children[source], read.context
        if not isinstance(refill, Refill):
            yield from super().in_laps(source, read)
            return
        owed = by_index(refill.opening).length(context.session)
        yield from overlap(read._replace(context=refill.lap(context, 0)[1]), 0, owed)
        for later in overlap(read._replace(node=refill.child), owed, END):
            yield from cycled(later, refill.next_lap)


@dataclass(frozen=True, eq=False)
class InPhases(OneInput, Rearranged):
    """An indexed mix in which all readers come together to the point where a source runs out.

    Otherwise the last readers would begin after that point, where the weights no longer hold or rows repeat.
    """

    label = "phases"
    child: Mix

    def length(self, session: Session, limit: int = END) -> int:
        return self.child.length(session, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        edges = context.session.once((self, "edges"), lambda: sorted({0, *self.child.run_out_at(context.session)}))
        for number, ((low, high), first, end) in _shares(np.diff(edges).tolist(), scope, start, stop):
            base = edges[number]
            yield NodeRead(self.child, context, (base + low, base + high), base + first, base + end)
