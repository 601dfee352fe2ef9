"""Streams joined end to end, repeated or interleaved, each consumer on its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_shardsafe.pipeline.node import END, Consumer, Node, ShuffleOptions, Stream
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.reader.context import Context

_PERIOD = 4096


@dataclass(frozen=True, eq=False)
class Laps(Node):
    """The children one after another, `times` over, or without end for None."""

    label = "laps"
    children: tuple[Node, ...]
    times: int | None

    def settings(self) -> list[object]:
        return [self.times]

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        turn, inner, borrows = position or (0, None, False)
        current = Stream(iter(()), lambda: inner)
        if self.times is None:  # shares of whole batches can be tiny, and a tiny share would repeat far too often
            consumer = replace(consumer, batch_size=1)

        def rows() -> Iterator[Any]:
            nonlocal turn, inner, borrows, current
            width, idle = len(self.children), -1 if inner is not None else 0
            while turn < (END if self.times is None else self.times * width):
                reader = Consumer() if borrows else consumer
                current = self.children[turn % width].stream(context.lap(turn // width), reader, inner)
                idle += 1
                for row in current.rows:
                    idle = 0
                    yield row
                turn, inner, current = turn + 1, None, Stream(iter(()), lambda: None)
                if self.times is None and idle >= width:
                    if borrows:
                        return
                    borrows, idle = True, 0  # with no share of its own, a reader repeats the whole

        return Stream(rows(), lambda: [turn, current.position(), borrows])

    @property
    def endless(self) -> bool:
        return self.times is None or super().endless


class _Peeking:
    """Looks one row ahead if asked to. Its position moves only once `take` has returned."""

    def __init__(self, stream: Stream, peeks: bool) -> None:
        self._stream, self._peeks = stream, peeks
        self._ahead: tuple[Any, Any] | None = None

    def _next(self) -> tuple[Any, Any]:
        return self._stream.position(), next(self._stream.rows, None)

    def take(self) -> tuple[Any, bool]:
        """A row or None, and whether the stream is known to have run out."""
        if not self._peeks:
            return (row := next(self._stream.rows, None)), row is None
        self._ahead = self._ahead or self._next()
        if (row := self._ahead[1]) is not None:
            self._ahead = self._next()
        return row, self._ahead[1] is None

    def position(self) -> Any:
        return self._ahead[0] if self._ahead else self._stream.position()


@dataclass(frozen=True, eq=False)
class Alternate(Node):
    label = "alternate"
    children: tuple[Node, ...]
    probabilities: tuple[float, ...] | None
    strategy: str
    shuffle: ShuffleOptions | None

    def settings(self) -> list[object]:
        return [self.probabilities, self.strategy]

    def _draws(self, context: Context, consumer: Consumer, first: int) -> Iterator[int]:
        width = len(self.children)
        if self.shuffle is None:
            yield from (draw % width for draw in range(first, END))
            return
        edges = np.cumsum(self.probabilities or [1 / width] * width)
        for period in range(first // _PERIOD, END):
            key = derive_key(self.shuffle.seed, context.epoch, consumer.index, period)
            points = (permutation(_PERIOD, key) + key % 1024 / 1024) / _PERIOD * edges[-1]
            yield from edges.searchsorted(points, "right")[max(first - period * _PERIOD, 0) :].tolist()

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        width, consumer = len(self.children), replace(consumer, batch_size=1)
        drawn, laps, starts, given = position or (0, [0] * width, [None] * width, [False] * width)
        laps, given = list(laps), list(given)
        wanted = [source for source in range(width) if not self.probabilities or self.probabilities[source]]
        again = self.strategy == "all_exhausted"
        # As in datasets, a source runs out with its last row, not when it is next drawn.
        peeks = [(again or self.strategy == "first_exhausted") and not child.endless for child in self.children]

        def opened(source: int, start: Any = None) -> _Peeking:
            stream = self.children[source].stream(context.lap(laps[source] * again), consumer, start)
            return _Peeking(stream, peeks[source])

        streams = [opened(source, start) for source, start in enumerate(starts)]

        def finished() -> bool:
            if self.strategy != "first_exhausted":
                return all(laps[source] for source in wanted)
            # A source of which this reader has no share has not run out, and must not cost it the others.
            finite = [laps[source] for source in wanted if not self.children[source].endless]
            return any(laps[source] and given[source] for source in wanted) or all(finite or laps)

        def rows() -> Iterator[Any]:
            nonlocal drawn
            if finished():
                return
            for source in self._draws(context, consumer, drawn):
                row, ran_out = streams[source].take()
                drawn += 1
                given[source] |= row is not None
                if ran_out:
                    laps[source] += 1
                    if again and given[source]:
                        streams[source] = opened(source)
                if row is not None:
                    yield row
                if ran_out and finished():
                    return

        return Stream(rows(), lambda: [drawn, list(laps), [stream.position() for stream in streams], list(given)])

    @property
    def endless(self) -> bool:
        return (all if self.strategy == "first_exhausted" else any)(child.endless for child in self.children)
