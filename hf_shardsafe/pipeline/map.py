"""One row for each row: decoding, `map`, and the steps on columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.pipeline.chunks import Chunks
from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, by_index, numbering_of
from hf_shardsafe.pipeline.node import AppliesWork, Node, OnShuffle
from hf_shardsafe.pipeline.step import Step, StepState, numbered
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Row
from hf_shardsafe.plan.runs import END, Runs, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


class RowOp(ABC):
    """Turns each row into one row, or into None for a record that is skipped. None passes through."""

    #: Whether a row's result depends on its index, which keeps reordering steps from moving below it.
    indexed = False
    #: Whether it only moves values about, so that it does not matter in what form they were decoded.
    ignores_values = False
    #: Whether it takes further rows before it has given the result of the first.
    reads_ahead = False
    skips = False

    @abstractmethod
    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        """`first` is the index of the first row."""


_AWAITED_TOGETHER = 256


@dataclass(frozen=True, eq=False)
class Map(Step, Indexed, AppliesWork):
    op: RowOp

    @property
    def is_indexed(self) -> bool:
        return self.child.is_indexed

    @property
    def is_dense(self) -> bool:
        return not self.op.skips and self.child.is_dense

    @property
    def may_drop_rows(self) -> bool:
        return self.op.skips

    @property
    def maps_each_row(self) -> bool:
        return not self.op.indexed

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE if self.op.indexed else OnShuffle.MOVE_BELOW

    @property
    def counts_rows(self) -> bool:
        return self.op.indexed

    @property
    def keeps_state(self) -> bool:
        """Where the input has no indexes, each consumer numbers its own rows."""
        return self.op.indexed and not self.is_indexed

    @property
    def label(self) -> str:
        return "indexed" if self.keeps_state else ""

    def tied_to_topology(self) -> str:
        return "map(with_indices=True) on uncounted rows" if self.keeps_state else super().tied_to_topology()

    @property
    def work(self) -> object:
        return self.op

    def with_work(self, work: Any) -> Node:
        return self if work is self.op else replace(self, op=work)

    def length(self, session: Session, limit: int = END) -> int:
        return by_index(self.child).length(session, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return self.op(context, by_index(self.child).open(context, scope, start, stop), start)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        yield NodeRead(self.child, context, scope, start, stop)

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        return by_index(self.child).blocks(session, ranks)

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        first = 0
        if self.keeps_state:
            rows, first = numbered(rows, state)
        results = self.op(context, rows, first)
        return (row for row in results if row is not None) if self.op.skips else results


@dataclass(frozen=True, eq=False)
class LoneReaderOnly(Step):
    """Marks rows whose numbers must be those of the whole stream, which only a lone reader knows."""

    keeps_state = False
    handles_rows = False

    def tied_to_topology(self) -> str:
        return "add_column on uncounted rows"

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        if consumer.total > 1:
            raise ShardSafeError(
                "add_column cannot match values to rows that are not counted ahead once ranks or workers divide them. "
                "Index the shards, and call it before filter() and batched map()."
            )
        return super().start(context, consumer)

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        return rows


def mapped(node: Node, op: RowOp) -> Node:
    """`op` on the rows of `node`. What reads ahead in a stream goes by chunks, so that its position stays exact."""
    if op.reads_ahead and not node.is_indexed:
        return _AwaitedChunks(node, _AWAITED_TOGETHER, OnChunk(op), numbering_of(node, op.indexed), row_by_row=True)
    return Map(node, op)


def awaits(node: Node) -> bool:
    """Whether a step is a map that reads ahead, in either of the forms that `mapped` gives it."""
    return isinstance(node, _AwaitedChunks) or (isinstance(node, Map) and node.op.reads_ahead)


@dataclass(frozen=True)
class OnChunk:
    """Applies a `RowOp` to one chunk of a stream."""

    op: RowOp

    def __call__(self, context: Context, rows: list[Row], indices: Sequence[int]) -> Iterator[Row]:
        return (row for row in self.op(context, iter(rows), indices[0]) if row is not None)


@dataclass(frozen=True, eq=False)
class _AwaitedChunks(Chunks):
    convert: OnChunk

    @property
    def work(self) -> object:
        return self.convert.op

    def with_work(self, work: Any) -> Node:
        return self if work is self.work else replace(self, convert=OnChunk(work))
