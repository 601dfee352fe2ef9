"""Streams joined end to end, repeated or interleaved, each consumer on its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_shardsafe.pipeline.node import END, Consumer, Node, Shuffle, Stream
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
        turn, inner = position or (0, None)
        current = Stream(iter(()), lambda: inner)

        def rows() -> Iterator[Any]:
            nonlocal turn, inner, current
            width, idle = len(self.children), -1 if position else 0
            while turn < (END if self.times is None else self.times * width):
                current = self.children[turn % width].stream(context.lap(turn // width), consumer, inner)
                idle += 1
                for row in current.rows:
                    idle = 0
                    yield row
                turn, inner, current = turn + 1, None, Stream(iter(()), lambda: None)
                if self.times is None and idle >= width:  # an empty share would spin for ever
                    return

        return Stream(rows(), lambda: [turn, current.position()])


@dataclass(frozen=True, eq=False)
class Alternate(Node):
    label = "alternate"
    children: tuple[Node, ...]
    probabilities: tuple[float, ...] | None
    strategy: str
    shuffle: Shuffle | None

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
        width = len(self.children)
        drawn, laps, starts = position or (0, [0] * width, [None] * width)
        laps = list(laps)
        wanted = [source for source in range(width) if not self.probabilities or self.probabilities[source]]
        again = self.strategy == "all_exhausted"
        streams = [
            child.stream(context.lap(lap * again), consumer, start)
            for child, lap, start in zip(self.children, laps, starts, strict=True)
        ]
        finished = any if self.strategy == "first_exhausted" else all

        def rows() -> Iterator[Any]:
            nonlocal drawn
            if finished(laps[source] for source in wanted):
                return
            for source in self._draws(context, consumer, drawn):
                drawn += 1
                if (row := next(streams[source].rows, None)) is None:
                    laps[source] += 1
                    if finished(laps[other] for other in wanted):
                        return
                    if again:
                        streams[source] = self.children[source].stream(context.lap(laps[source]), consumer, None)
                        row = next(streams[source].rows, None)
                if row is not None:
                    yield row

        return Stream(rows(), lambda: [drawn, list(laps), [stream.position() for stream in streams]])
