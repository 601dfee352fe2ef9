"""`batch`: by size, or by equal values in some columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from math import prod

from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.pipeline.chunks import ChunkOrigin, ChunkStep, chunked
from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, by_index
from hf_shardsafe.pipeline.node import Node, OnShuffle
from hf_shardsafe.pipeline.origin import batch_origin, traced
from hf_shardsafe.pipeline.step import Step, StepState
from hf_shardsafe.pipeline.streaming import Position, Row, Stream
from hf_shardsafe.plan.runs import END, WHOLE, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


def to_columns(rows: list[Row]) -> Row:
    names = dict.fromkeys(chain.from_iterable(rows))
    columns = {name: [row.get(name) for row in rows] for name in names}
    return traced(columns, batch_origin(rows))


class MakesBatches(Node, ABC):
    """A step that collates several rows into one."""

    @property
    @abstractmethod
    def rows_per_batch(self) -> int:
        """How many, or about how many."""


def records_per_row(node: Node) -> int:
    """About how many records have gone into each row of a pipeline."""
    return prod(step.rows_per_batch for step in node.walk() if isinstance(step, MakesBatches))


@dataclass(frozen=True, eq=False)
class Batch(ChunkStep, Indexed, MakesBatches):
    """Each `size` rows as one row of lists. Where rows are not counted ahead, each consumer batches its own."""

    size: int

    @property
    def is_indexed(self) -> bool:
        return self.child.is_indexed and self.child.is_dense

    @property
    def rows_per_batch(self) -> int:
        return self.size

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE if self.is_indexed else OnShuffle.BELOW_AND_ABOVE

    @property
    def label(self) -> str:
        return "batch" if self.is_indexed else "chunks"

    def settings(self) -> list[object]:
        return [self.size, self.drops_short_chunk] if self.is_indexed else [self.size]

    def _collated(self, chunk: list[Row]) -> list[Row]:
        return [] if self.drops_short_chunk and len(chunk) < self.size else [to_columns(chunk)]

    def outputs(self, context: Context, chunk: list[Row], origin: ChunkOrigin) -> list[Row]:
        return self._collated(chunk)

    def unread(self, context: Context, position: Position) -> float:
        return super().unread(context, position) / self.size

    def length(self, session: Session, limit: int = END) -> int:
        rows = by_index(self.child).length(session, min(limit * self.size, END))
        return rows // self.size if self.drops_short_chunk else -(-rows // self.size)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        if scope != WHOLE:
            low, high = scope
            is_last = high == self.length(context.session, high + 1)
            scope = low * self.size, by_index(self.child).length(context.session) if is_last else high * self.size
        yield NodeRead(self.child, context, scope, start * self.size, min(stop * self.size, scope[1]))

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Row]:
        (read,) = self.input_reads(context, scope, start, stop)
        return (batch for chunk in chunked(read.open(), self.size) for batch in self._collated(chunk))


@dataclass(frozen=True, eq=False)
class BatchByColumn(Step):
    """Batches of adjacent rows that agree in `columns`."""

    label = "groups"
    keeps_state = False
    columns: tuple[str, ...]

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        group: list[Row] = []
        for row in rows:
            if not group and (missing := [column for column in self.columns if column not in row]):
                raise ShardSafeError(printable(f"batch() finds no column {missing[0]!r} among {list(row)}."))
            if group and any(row[column] != group[0][column] for column in self.columns):
                yield to_columns(group)
                group = []
            group.append(row)
        if group:
            yield to_columns(group)

    def stream(self, context: Context, position: Position) -> Stream:
        """A group only ends with the first row of the next, so the position lags one row behind the input's."""
        below = self.child.streamer.stream(context, position)
        before_last_row: Position | None = position

        def tracked() -> Iterator[Row]:
            nonlocal before_last_row
            for row in below.rows:
                yield row
                before_last_row = below.position()
            before_last_row = below.position()

        return Stream(self.apply(context, tracked(), {}), lambda: before_last_row)
