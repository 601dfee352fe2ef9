"""Steps over a line that keep it a line: one row for each row, or one for each batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hf_shardsafe.pipeline.node import END, WHOLE, IndexedNode, RowOp
from hf_shardsafe.plan.runs import Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


def to_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(rows[0])
    if any(row.keys() != names.keys() for row in rows):
        names = {name: None for row in rows for name in row}
    return {name: [row.get(name) for row in rows] for name in names}


def chunks(items: Iterator[Any], size: int | None) -> Iterator[list[Any]]:
    while chunk := list(islice(items, size)):
        yield chunk


@dataclass(frozen=True, eq=False)
class Rows(IndexedNode):
    child: IndexedNode
    op: RowOp

    def length(self, session: Session, limit: int = END) -> int:
        return self.child.length(session, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        return self.op(context, self.child.open(context, scope, start, stop), start)


@dataclass(frozen=True, eq=False)
class Batches(IndexedNode):
    label = "batch"
    child: IndexedNode
    size: int
    drop_last: bool

    def settings(self) -> list[object]:
        return [self.size, self.drop_last]

    def length(self, session: Session, limit: int = END) -> int:
        rows = self.child.length(session, min(limit * self.size, END))
        return rows // self.size if self.drop_last else -(-rows // self.size)

    def below(self, session: Session, scope: Span, start: int, stop: int) -> tuple[Span, int, int]:
        """The same positions, counted in rows."""
        if scope != WHOLE:
            last = scope[1] == self.length(session, scope[1] + 1)
            scope = scope[0] * self.size, self.child.length(session) if last else scope[1] * self.size
        return scope, start * self.size, min(stop * self.size, scope[1])

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        rows = self.child.open(context, *self.below(context.session, scope, start, stop))
        return (to_columns(chunk) for chunk in chunks(rows, self.size) if len(chunk) == self.size or not self.drop_last)
