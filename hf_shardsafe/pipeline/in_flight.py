"""Rows that a step has read and not yet given, such as the rest of a batched map's chunk.

They are saved as the stretch of input that they came from, and are made again after a resume or when they change
hands. If that gives other rows, the whole stretch is given, so rows may come twice but none is lost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from hf_shardsafe.errors import warn
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Element, Position, Stream, has_passed, storable
from hf_shardsafe.plan.runs import Cut, cut_evenly
from hf_shardsafe.reader.context import Context

#: In place of a position where a stretch's end was not recorded.
UNKNOWN_END: Position = ()


@storable
class Between(NamedTuple):
    """The rows of one stream from `start` up to `end`. None is the stream's own end.

    Readers that share a stretch each take every `step`-th row, from the one with the number `first` on.
    """

    start: Position
    end: Position | None
    first: int = 0
    step: int = 1


@runtime_checkable
class Holding(Protocol):
    """The position of a step that holds rows. A resume after a change takes it apart through these."""

    @property
    def input(self) -> Position | None:
        """What the step has not read yet."""

    @property
    def rows_held(self) -> int: ...

    def held_from(self) -> list[Between]:
        """The stretches of input that the held rows came from."""

    def only_held(self) -> Position:
        """The held rows, with nothing after them."""


def holder_has_passed(position: Holding, end: Holding) -> bool:
    """`has_passed` for the positions of a step that holds rows."""
    if not has_passed(position.input, end.input):
        return False
    if has_passed(end.input, position.input):
        return position.rows_held <= end.rows_held
    return all(has_passed(stretch.start, end.input) for stretch in position.held_from())


class InputStream:
    """A step's input, which is only opened again if it does not already stand where it is wanted."""

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        self.latest: Stream | None = None

    def at(self, position: Position) -> Stream:
        if self.latest is None or self.latest.position() != position:
            self.latest = self._node.streamer.stream(self._context, position)
        return self.latest


def rows_until(stream: Stream, end: Position | None) -> Iterator[Element]:
    """The stream's rows up to `end`. If a filter now drops the last of them, one row from beyond takes its place."""
    while end == UNKNOWN_END or not has_passed(stream.position(), end):
        if (row := next(stream.rows, None)) is None:
            return
        yield row


def falls_short(stream: Stream, end: Position | None) -> bool:
    """Whether the stream is known to have rows left before `end`."""
    return end != UNKNOWN_END and not has_passed(stream.position(), end)


def deal_held(lengths: Sequence[int], parts: int, rows_after: float) -> list[list[Cut]]:
    """Divide chunks or windows with so many rows left in each. `rows_after` is how many unread rows follow them.

    Whoever gets a piece of one must make all of it again. So they stay whole, unless they are most of what is left.
    """
    if rows_after < sum(lengths):
        return cut_evenly(lengths, parts)
    whole = [Cut(item, 0, length) for item, length in enumerate(lengths)]
    return [whole[part::parts] for part in range(parts)]


def _findings(context: Context) -> list[str]:
    return context.session.once("unrepeatable", list)


def note_other_rows(context: Context, step: str, repeated: int) -> None:
    """Say that rows in flight came out otherwise when they were made again, and how many of them come twice."""
    _findings(context).append(step)
    warn(
        f"{step}, or a step before it, gave other rows when it was run again for a resume or to even out the ranks. "
        f"So its rows in flight are given whole, which repeats up to {repeated} rows. If no step has changed: draw "
        "random numbers in map(seed=0), and keep nothing between calls."
    )


def found_unrepeatable(context: Context) -> bool:
    """Whether rows have come out otherwise since this was last asked."""
    found = bool(findings := _findings(context))
    findings.clear()
    return found
