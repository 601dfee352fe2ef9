"""The four things that every node can do with a position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hf_shardsafe.pipeline.position import Consumer, Position
from hf_shardsafe.reader.context import Context

#: A decoded record: a value for each column.
Row = dict[str, Any]
#: What a node gives: a `Record` below the decoder, and a `Row` above it. An indexed node gives None for a skipped one.
Element = Any


class Stream(NamedTuple):
    """`position()` tells what is unread after the last row that was taken from `rows`."""

    rows: Iterator[Element]
    position: Callable[[], Position | None]
    #: How many of the rows so far were repeats that make up for skipped records. They come last.
    stand_ins: Callable[[], int] = lambda: 0


class Streamer(ABC):
    """Streams from positions, and divides them again. All but `stream` are pure, and read no record."""

    @abstractmethod
    def start(self, context: Context, consumer: Consumer) -> Position | None:
        """The consumer's whole share. The shares of all consumers hold every row once."""

    @abstractmethod
    def stream(self, context: Context, position: Position) -> Stream:
        """The rows that `position` stands for. The same position always gives the same rows in the same order."""

    @abstractmethod
    def unread(self, context: Context, position: Position) -> float:
        """About how many rows are left."""

    @abstractmethod
    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        """The rows of all `positions`, as `parts` about equal ones. Where there are too few, the first get them."""

    def resume(self, context: Context, position: Position | None) -> Stream:
        """Like `stream`, and empty for None."""
        return Stream(iter(()), lambda: None) if position is None else self.stream(context, position)

    def read_all(self, context: Context) -> Stream:
        """Everything, as a lone reader gets it."""
        return self.resume(context, self.start(context, Consumer()))

    def total_unread(self, context: Context, positions: Iterable[Position | None]) -> float:
        return sum(self.unread(context, position) for position in positions if position is not None)

    def divide(self, context: Context, positions: Iterable[Position | None], parts: int) -> list[Position | None]:
        """Like `redistribute`, where some positions or all may be None."""
        unfinished = [position for position in positions if position is not None]
        return self.redistribute(context, unfinished, parts) if unfinished else [None] * parts
