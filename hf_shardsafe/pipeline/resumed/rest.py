"""What an earlier run left unread of one of its steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hf_shardsafe.pipeline.in_flight import Between, falls_short, rows_until
from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, UnreadIndexes
from hf_shardsafe.pipeline.node import OneInput
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.plan.runs import END, Runs, Span
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


@storable
class Ordering(NamedTuple):
    """The fields of a `Context` that decide the order of rows and their seeded draws."""

    epoch: tuple[int, ...]
    ranks: int
    visit: tuple[int, ...]

    @classmethod
    def of(cls, context: Context) -> Ordering:
        return cls(context.epoch, context.ranks, context.visit)

    def applied(self, context: Context) -> Context:
        return replace(context, epoch=self.epoch, ranks=self.ranks, visit=self.visit)


@storable
class UnreadRest(NamedTuple):
    """The `stretches` come first."""

    stretches: tuple[Between, ...] = ()
    input: Position | None = None

    def has_passed(self, end: UnreadRest) -> bool:
        if len(self.stretches) != len(end.stretches):
            return len(self.stretches) < len(end.stretches)
        if self.stretches:
            return has_passed(self.stretches[0].start, end.stretches[0].start)
        return has_passed(self.input, end.input)


def _unread(stretches: Sequence[Between], rest: Position | None) -> UnreadRest | None:
    return UnreadRest(tuple(stretches), rest) if stretches or rest else None


@dataclass(frozen=True, eq=False)
class Rest(OneInput, Rearranged, Streamer):
    """The rows of `child` that `positions` and `stretches` stand for, in the order that they had in that `ordering`."""

    label = "rest"
    ordering: Ordering
    #: Whether it is read by index. There are then no stretches.
    is_counted: bool
    #: Each is read to its end, while a stretch has an end of its own or is shared.
    positions: tuple[Position, ...] = ()
    stretches: tuple[Between, ...] = ()

    @property
    def is_indexed(self) -> bool:
        return self.is_counted

    @property
    def is_endless(self) -> bool:
        return bool(self.positions) and self.child.is_endless

    # By index.

    @cached_property
    def _reads(self) -> list[Read]:
        return list(chain.from_iterable(expect(UnreadIndexes, position).reads for position in self.positions))

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of((read.start, read.stop) for read in self._reads)

    def length(self, session: Session, limit: int = END) -> int:
        return min(self._runs.total, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        below, first = self.ordering.applied(context), int(self._runs.ends.searchsorted(start, "right"))
        for number, (low, high) in enumerate(self._runs.between(start, stop), first):
            yield NodeRead(self.child, below, self._reads[number].scope, low, high)

    # As a stream.

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        def shares() -> list[Position | None]:
            return self._dealt(context, self.stretches, self.positions, consumer.total)

        return context.session.once((self, "shares", consumer.total), shares)[consumer.number]

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self.child.streamer, self.ordering.applied(context), expect(UnreadRest, position))
        return Stream(cursor.rows(), cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        saved, below = expect(UnreadRest, position), self.ordering.applied(context)
        in_stretches = sum(rows_between(self.child.streamer, below, stretch) for stretch in saved.stretches)
        return in_stretches + self.child.streamer.total_unread(below, [saved.input])

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadRest, position) for position in positions]
        stretches = [stretch for one in saved for stretch in one.stretches]
        return self._dealt(context, stretches, [one.input for one in saved], parts)

    def _dealt(
        self, context: Context, stretches: Sequence[Between], positions: Sequence[Position | None], parts: int
    ) -> list[Position | None]:
        """The rows as `parts` positions.

        A stretch is only shared once nothing else is left, since each of its readers must read all of it.
        """
        inputs = self.child.streamer.divide(self.ordering.applied(context), positions, parts)
        readers_each = 1 if any(inputs) or not stretches else -(-parts // len(stretches))
        pieces = [
            stretch._replace(first=stretch.first + reader * stretch.step, step=stretch.step * readers_each)
            for reader in range(readers_each)
            for stretch in stretches
        ]
        return [_unread(pieces[part::parts], rest) for part, rest in enumerate(inputs)]


def rows_between(streamer: Streamer, context: Context, stretch: Between) -> float:
    """About how many rows a stretch holds. 1 where its stream has no end to count from."""
    rows = streamer.unread(context, stretch.start) - streamer.total_unread(context, [stretch.end])
    return rows / stretch.step if rows >= 1 else 1


class _Cursor:
    def __init__(self, child: Streamer, context: Context, start: UnreadRest) -> None:
        self._child, self._context = child, context
        self._stretches, self._input = deque(start.stretches), start.input
        self._below: Stream | None = None
        #: In a shared stretch: the rows of other readers that come before this one's next.
        self._to_pass = 0

    def rows(self) -> Iterator[Element]:
        while self._stretches:
            stretch = self._stretches[0]
            self._below, self._to_pass = self._child.stream(self._context, stretch.start), stretch.first
            for row in rows_until(self._below, stretch.end):
                is_mine = not self._to_pass
                self._to_pass = (self._to_pass or stretch.step) - 1
                if is_mine:
                    yield row
            self._stretches.popleft()
        self._below = self._child.resume(self._context, self._input)
        yield from self._below.rows

    def position(self) -> UnreadRest | None:
        if self._below is None:
            return _unread(self._stretches, self._input)
        if not self._stretches:
            return _unread((), self._below.position())
        current, *later = self._stretches
        if (reached := self._below.position()) and falls_short(self._below, current.end):
            later.insert(0, current._replace(start=reached, first=self._to_pass))
        return _unread(later, self._input)
