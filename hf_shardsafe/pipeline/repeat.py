"""`repeat`. Each pass over the input is a lap, with an order of its own."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, by_index, cycled
from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.pipeline.starvation import sweeps
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.plan.runs import END, WHOLE, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

# Readers of a tiny input drift many laps apart. Only so many of those are cut again; later ones change hands whole.
_LAPS_RECUT = 4


@storable
class OpenLap(NamedTuple):
    lap: int
    input: Position


@storable
class LapRun(NamedTuple):
    """The share of `consumer` in the laps from `first` to `stop`. None is the end of the repeat."""

    consumer: Consumer
    first: int
    stop: int | None = None


@storable
class UnreadLaps(NamedTuple):
    """The open laps come first. `latest` is the lap of the last row that was given."""

    open: tuple[OpenLap, ...] = ()
    runs: tuple[LapRun, ...] = ()
    latest: int = 0

    @property
    def laps_left(self) -> int:
        """How many laps are unfinished. An open end counts as END laps, so this only serves to compare positions."""
        return len(self.open) + sum((run.stop or END) - run.first for run in self.runs)

    def has_passed(self, end: UnreadLaps) -> bool:
        if self.laps_left != end.laps_left or not end.open:
            return self.laps_left <= end.laps_left
        return bool(self.open) and has_passed(self.open[0].input, end.open[0].input)

    @property
    def in_first_lap(self) -> bool:
        return any(one.lap == 0 for one in self.open) or any(run.first == 0 for run in self.runs)


@dataclass(frozen=True, eq=False)
class Repeat(OneInput, Rearranged, Streamer):
    """The child `times` over, or without end for None.

    In a finite repeat each reader keeps its share. In an endless one the shares go round, so that a reader whose
    share is small, or has nothing that a filter keeps, neither starves nor repeats a few records far too often.
    """

    times: int | None

    @property
    def is_indexed(self) -> bool:
        return self.times is not None and self.child.is_indexed

    @property
    def is_endless(self) -> bool:
        return self.times is None or self.child.is_endless

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.MOVE_BELOW if self.is_indexed else OnShuffle.EACH_INPUT

    @property
    def label(self) -> str:
        return "repeat" if self.is_indexed else "laps"

    def settings(self) -> list[object]:
        return [self.times]

    @property
    def laps(self) -> int:
        return END if self.times is None else self.times

    def lap(self, context: Context, number: int) -> tuple[Node, Context]:
        """What a lap reads, and in which context."""
        return self.child, context.lap(number)

    def length(self, session: Session, limit: int = END) -> int:
        return min(by_index(self.child).length(session, limit) * self.laps, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        if scope == WHOLE and not start:  # needs no length, and so no scan
            laps = (by_index(self.child).open(context.lap(lap), WHOLE, 0, stop) for lap in range(self.laps))
            return islice(chain.from_iterable(laps), stop)
        return super().open(context, scope, start, stop)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        """Each lap gets an even part of the scope, and the parts add up to it: 7 over 3 laps is 2 + 2 + 3."""
        (low, high), stop = self.concrete(context.session, scope, stop)
        lap_start = low
        for lap in range(self.laps):
            share_start, share_stop = (low + lap) // self.laps, (high + lap) // self.laps
            begin = share_start + max(start - lap_start, 0)
            end = min(share_start + stop - lap_start, share_stop)
            if begin < end:
                yield NodeRead(self.child, context.lap(lap), (share_start, share_stop), begin, end)
            lap_start += share_stop - share_start

    @property
    def rotates(self) -> bool:
        """Whether the shares go round the readers from lap to lap."""
        return self.times is None

    def lap_share(self, context: Context, consumer: Consumer, lap: int) -> Position | None:
        node, context = self.lap(context, lap)
        if self.rotates:
            rank = (consumer.rank + lap) % consumer.world_size
            worker = (consumer.worker + lap // consumer.world_size) % consumer.num_workers
            consumer = consumer._replace(rank=rank, worker=worker)
            if consumer.total > 1 and node.is_indexed and consumer.number >= by_index(node).length(context.session):
                return None  # spares the plan: with fewer records than readers, most laps are empty
        return node.streamer.start(context, consumer)

    def first_lap(self, context: Context, saved: UnreadLaps) -> Position | None:
        """What is unread of the first lap."""
        begun = (one.input for one in saved.open if one.lap == 0)
        to_come = (self.lap_share(context, run.consumer, 0) for run in saved.runs if run.first == 0)
        return next(chain(begun, to_come), None)

    def runs_after_an_empty_lap(self, context: Context, run: LapRun) -> list[LapRun] | None:
        """What a reader without end goes on with if it has had no row yet. None keeps the runs that it has."""
        if run.consumer.total == 1:
            return []
        second_look = replace(context, error_budget=ErrorBudget(quiet=True))
        return [] if next(self.child.streamer.read_all(second_look).rows, None) is None else None

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        if self.times is None:  # shares of whole batches can be tiny, and endless ranks need no levelling
            consumer = consumer._replace(batch_size=1, remainder="keep")
        return UnreadLaps(runs=(LapRun(consumer, 0),)) if self.laps > 0 else None

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self, context, expect(UnreadLaps, position))
        return Stream(cursor.rows(), cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        def unread_of(lap: int, share: Position | None) -> float:
            node, below = self.lap(context, lap)
            return node.streamer.total_unread(below, [share])

        saved = expect(UnreadLaps, position)
        rows = sum(unread_of(*one) for one in saved.open)
        for run in saved.runs:
            if run.stop is None and self.times is None:
                return inf
            share = self.lap_share(context, run.consumer, run.first)
            rows += unread_of(run.first, share) * ((run.stop or self.laps) - run.first)
        return rows

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        """Laps that some consumer has begun are cut one by one. The others are shared anew."""
        saved = [expect(UnreadLaps, position) for position in positions]
        runs = [run for one in saved for run in one.runs]
        futures = [run for run in runs if run.stop is None]
        fresh = max((run.first for run in futures), default=self.laps)
        if futures and len(futures) < futures[0].consumer.total:  # the others have begun the last lap
            fresh = self.laps if self.times is not None else fresh

        by_lap: dict[int, list[Position | None]] = defaultdict(list)
        for one in saved:
            for open_lap in one.open:
                by_lap[open_lap.lap].append(open_lap.input)
        recut_until = min((run.first for run in runs), default=0) + _LAPS_RECUT
        backlog = []
        for run in runs:
            stop = run.stop or fresh
            for lap in range(run.first, min(stop, recut_until)):
                by_lap[lap].append(self.lap_share(context, run.consumer, lap))
            if max(run.first, recut_until) < stop:
                backlog.append(LapRun(run.consumer, max(run.first, recut_until), stop))
        cuts = {}
        for lap in sorted(by_lap):
            node, below = self.lap(context, lap)
            cuts[lap] = node.streamer.divide(below, by_lap[lap], parts)

        result: list[Position | None] = []
        for part in range(parts):
            open_laps = [OpenLap(lap, mine) for lap, cut in cuts.items() if (mine := cut[part])]
            my_runs = backlog[part::parts]
            if fresh < self.laps:
                my_runs.append(LapRun(Consumer(part, parts), fresh))
            result.append(UnreadLaps(tuple(open_laps), tuple(my_runs)) if open_laps or my_runs else None)
        return result


class _Cursor:
    def __init__(self, repeat: Repeat, context: Context, start: UnreadLaps) -> None:
        self._repeat, self._context = repeat, context
        self._open, self._runs = deque(start.open), deque(start.runs)
        self._lap = start.latest
        self._current: Stream | None = None
        self._has_rows = False

    def rows(self) -> Iterator[Element]:
        while self._open:
            yield from self._read_lap(*self._open.popleft())
        while self._runs:
            run = self._runs.popleft()
            if run.first + 1 < (run.stop or self._repeat.laps):
                self._runs.appendleft(run._replace(first=run.first + 1))
            self._has_rows &= self._repeat.rotates
            yield from self._read_lap(run.first, self._repeat.lap_share(self._context, run.consumer, run.first))
            sweeps(self._context)[self._repeat] += 1 / run.consumer.total
            if not self._has_rows and self._repeat.times is None:
                runs = self._repeat.runs_after_an_empty_lap(self._context, run)
                self._runs, self._has_rows = (self._runs, True) if runs is None else (deque(runs), False)

    def _read_lap(self, lap: int, position: Position | None) -> Iterator[Element]:
        if position is not None:
            node, context = self._repeat.lap(self._context, lap)
            self._lap, self._current = lap, node.streamer.stream(context, position)
            for row in self._current.rows:
                self._has_rows = True
                yield row
            self._current = None

    def position(self) -> UnreadLaps | None:
        current = self._current and self._current.position()
        open_laps = (OpenLap(self._lap, current), *self._open) if current else tuple(self._open)
        return UnreadLaps(open_laps, tuple(self._runs), self._lap) if open_laps or self._runs else None


@dataclass(frozen=True, eq=False)
class Cycle(Cut, Rearranged):
    """The first `count` rows of an indexed node that is repeated without end."""

    label = "cycle"
    counts_rows = True
    count: int

    def settings(self) -> list[object]:
        return [self.count]

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.count + self.gaps, limit) if by_index(self.child).length(session, 1) else 0

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        low, high = scope
        stop = min(stop, self.length(context.session))
        yield from cycled(
            NodeRead(self.child, context, (low, END if high >= self.count + self.gaps else high), start, stop)
        )
