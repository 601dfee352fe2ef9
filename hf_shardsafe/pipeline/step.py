"""The base for a step that takes rows one at a time. It gets resuming and rebalancing from its input."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hf_shardsafe.pipeline.node import OneInput
from hf_shardsafe.pipeline.starvation import StarvationWatch, watched
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.reader.context import Context

#: What a step remembers between rows. It is saved in checkpoints, so it holds digests and counts, never payloads.
StepState = dict[str, str | int | float | bool | None]


@storable
class StepPosition(NamedTuple):
    input: Position
    state: tuple[tuple[str, str | int | float | bool | None], ...] = ()

    def has_passed(self, end: StepPosition) -> bool:
        return has_passed(self.input, end.input)


@dataclass(frozen=True, eq=False)
class Step(OneInput, Streamer):
    """A subclass writes `apply`, and gives itself a `label`. This one drops every other row of each consumer:

    @dataclass(frozen=True, eq=False)
    class EveryOther(Step):
        label = "every_other"

        def apply(self, context, rows, state):
            for row in rows:
                state["keep"] = not state.get("keep")
                if state["keep"]:
                    yield row
    """

    @abstractmethod
    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        """At most one row for each of `rows`, yielded before the next is taken. Update `state` before yielding.

        `state` begins empty, and is restored on a resume. Where unread rows are dealt to other consumers, on a new
        topology or to rebalance, it begins empty again. A step that cannot allow that says so in `tied_to_topology`.
        """

    @property
    def handles_rows(self) -> bool:
        return True

    @property
    def keeps_state(self) -> bool:
        """If not, its position is just that of its input."""
        return True

    @property
    def may_drop_rows(self) -> bool:
        """If so, it is an error and not a hang when it keeps nothing of an endless input."""
        return True

    def _wrap(self, position: Position | None, state: StepState) -> Position | None:
        if position is None or not self.keeps_state:
            return position
        return StepPosition(position, tuple(state.items()))

    def _unwrap(self, position: Position) -> StepPosition:
        return expect(StepPosition, position) if self.keeps_state else StepPosition(position)

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self._wrap(self.child.streamer.start(context, consumer), {})

    def stream(self, context: Context, position: Position) -> Stream:
        saved = self._unwrap(position)
        below, state = self.child.streamer.stream(context, saved.input), dict(saved.state)
        if self.may_drop_rows and self.child.is_endless:
            new_watch = partial(StarvationWatch.over, self.child, context, f"{self.label or 'map'}()")
            rows = watched(lambda inputs: self.apply(context, inputs, state), below.rows, new_watch)
        else:
            rows = self.apply(context, below.rows, state)
        return Stream(rows, lambda: self._wrap(below.position(), state))

    def unread(self, context: Context, position: Position) -> float:
        return self.child.streamer.unread(context, self._unwrap(position).input)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        inputs = [self._unwrap(position).input for position in positions]
        return [self._wrap(part, {}) for part in self.child.streamer.redistribute(context, inputs, parts)]


def numbered(rows: Iterator[Row], state: StepState) -> tuple[Iterator[Row], int]:
    """The same rows, counted in `state["index"]`, and the index of the first."""
    first = int(state.get("index") or 0)

    def counting() -> Iterator[Row]:
        for state["index"], row in enumerate(rows, first + 1):
            yield row

    return counting(), first
