"""`take` from an endless stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from hf_shardsafe.pipeline.position import Consumer, Position, expect
from hf_shardsafe.pipeline.step import Step, StepPosition, StepState
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.reader.context import Context


@dataclass(frozen=True, eq=False)
class Ration(Step):
    """`count` rows in all: each consumer gives its part of that number from its own share."""

    label = "ration"
    is_endless = False
    handles_rows = False
    counts_rows = True
    count: int

    def settings(self) -> list[object]:
        return [self.count]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        start, stop = even_part(self.count, consumer.total, consumer.number)
        return self._wrap(self.child.streamer.start(context, consumer), {"left": stop - start})

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        left = int(state["left"] or 0)
        for row in islice(rows, left):
            state["left"] = left = left - 1
            yield row

    def unread(self, context: Context, position: Position) -> int:
        return int(dict(expect(StepPosition, position).state)["left"] or 0)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        left = sum(self.unread(context, position) for position in positions)
        if not left:
            return [None] * parts
        inputs = self.child.streamer.divide(context, [self._unwrap(one).input for one in positions], parts)
        rations = (even_part(left, parts, part) for part in range(parts))
        return [self._wrap(mine, {"left": stop - start}) for mine, (start, stop) in zip(inputs, rations, strict=True)]
