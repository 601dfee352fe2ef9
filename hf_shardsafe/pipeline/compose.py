"""Building trees. Reordering steps move below per-row ones, so that they act on reads and not on finished rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod
from typing import Any, cast

from hf_shardsafe.formats.base import CorruptRecord
from hf_shardsafe.pipeline.byte_range_shards import ByteRangeShards
from hf_shardsafe.pipeline.flows import Bound, Chunked, Dealt, Each, Filter, Rationed, Row, Windows
from hf_shardsafe.pipeline.merges import Alternate, Laps
from hf_shardsafe.pipeline.mix import BLEND, Mix
from hf_shardsafe.pipeline.node import END, WHOLE, Consumer, IndexedNode, Node, RowOp, ShuffleOptions, Stream
from hf_shardsafe.pipeline.pieces import Concat, Cycle, Excerpt, NodeRead, Part, Rearranged, Repeat
from hf_shardsafe.pipeline.rows import Batches, Rows, to_columns
from hf_shardsafe.pipeline.shuffle import Shuffled
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.runs import Span, even_part
from hf_shardsafe.plan.schedule import Remainder
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

_AWAITED_TOGETHER = 256
_WITHOUT_REPLACEMENT = "all_exhausted_without_replacement"


def _per_row(node: Node) -> bool:
    return isinstance(node, Rows | Each) and not node.op.indexed


def _under(node: Any, child: Node) -> Node:
    """`node` again, over a child that may have changed kind."""
    return mapped(child, node.op) if isinstance(node, Rows | Each) else cast(Node, node.with_inputs(child))


@dataclass(frozen=True)
class _Apply:
    op: RowOp

    def __call__(self, context: Context, rows: list[Row], first: int) -> Iterator[Row]:
        return self.op(context, iter(rows), first)


@dataclass(frozen=True)
class _Collate:
    smallest: int

    def __call__(self, context: Context, rows: list[Row], first: int) -> list[Row]:
        return [to_columns(rows)] if len(rows) >= self.smallest else []


def mapped(node: Node, op: RowOp) -> Node:
    if isinstance(node, IndexedNode):
        return Rows(node, op)
    return Chunked(node, _AWAITED_TOGETHER, _Apply(op), op.indexed, True) if op.reads_ahead else Each(node, op)


def batched(node: Node, size: int, drop_last: bool) -> Node:
    if isinstance(node, IndexedNode) and node.is_dense:
        return Batches(node, size, drop_last)
    return Chunked(node, size, _Collate(size if drop_last else 1))


def repeated(node: Node, times: int | None) -> Node:
    return Repeat(node, max(times, 0)) if isinstance(node, IndexedNode) and times is not None else Laps((node,), times)


def _lines(nodes: Sequence[Node]) -> tuple[IndexedNode, ...] | None:
    lines = tuple(node for node in nodes if isinstance(node, IndexedNode))
    return lines if len(lines) == len(nodes) else None


def concatenated(nodes: Sequence[Node]) -> Node:
    return Concat(lines) if (lines := _lines(nodes)) else Laps(tuple(nodes), 1)


def interleaved(
    nodes: Sequence[Node], weights: tuple[float, ...] | None, strategy: str, draws: ShuffleOptions | None
) -> Node:
    lines = _lines(nodes)
    return Mix(lines, weights, strategy, draws) if lines else Alternate(tuple(nodes), weights, strategy, draws)


def bound(node: Node, rank: int, world_size: int, remainder: Remainder) -> Node:
    if _per_row(node):
        return _under(node, bound(node.inputs[0], rank, world_size, remainder))
    return (Part if isinstance(node, IndexedNode) else Bound)(node, rank, world_size, remainder)  # type: ignore[arg-type]


def shuffled(node: Node, shuffle: ShuffleOptions) -> Node:
    def each(children: Sequence[Node]) -> tuple[Any, ...]:
        """The buffer is shared among the sources."""
        size = max(1, shuffle.buffer_size // max(len(children), 1))
        seeds = (derive_key(shuffle.seed, number) >> 11 for number in range(len(children)))
        return tuple(
            shuffled(c, ShuffleOptions(seed, size, shuffle.seed_is_explicit))
            for c, seed in zip(children, seeds, strict=True)
        )

    if isinstance(node, Shuffled | Slice | ByteRangeShards | SkipPast):
        return replace(node, shuffle=shuffle)
    if _per_row(node) or isinstance(node, Repeat | Part) or (isinstance(node, Bound) and not node.fixed):
        return _under(node, shuffled(node.inputs[0], shuffle))
    if isinstance(node, Mix | Alternate) or (isinstance(node, Laps) and len(node.children) == 1):
        return replace(node, children=each(node.children))
    if isinstance(node, Concat) and node.children:
        return Mix(each(node.children), None, BLEND, shuffle)
    if isinstance(node, IndexedNode):
        return Shuffled(node, shuffle)
    if isinstance(node, Laps):
        return Alternate(each(node.children), None, _WITHOUT_REPLACEMENT, shuffle)
    if isinstance(node, Filter | Chunked) and not node.indexed:
        node = _under(node, shuffled(node.child, shuffle))
        if not isinstance(node, Chunked) or node.row_by_row:
            return node
    return Windows(node, shuffle.buffer_size, shuffle=shuffle)


def sliced(node: Node, start: int, stop: int) -> Node:
    """Rows `start` to `stop` of a lone reader's first epoch: the same records in every epoch and on any topology."""
    if _per_row(node):
        return _under(node, sliced(node.inputs[0], start, stop))
    if isinstance(node, IndexedNode):
        return Slice(node, start, stop)
    if node.endless and not start and stop < END:
        if isinstance(node, Laps) and node.times is None and isinstance(node.children[0], IndexedNode):
            return Cycle(node.children[0], stop)
        return Rationed(node, stop)
    if stop == END and (isinstance(node, ByteRangeShards) or (isinstance(node, Filter) and not node.indexed)):
        return SkipPast(node, start)
    return _varying(Dealt(node, start, stop))


def collates(node: Node) -> bool:
    return isinstance(node, Batches) or (isinstance(node, Chunked) and isinstance(node.convert, _Collate))


def _inherited_shuffle(node: Node) -> ShuffleOptions | None:
    """The shuffle below a step that fixes its order, with a buffer of about as many records."""
    if not (shuffles := node.shuffles()):
        return None
    batches = [step.size or 1 for step in node.walk() if isinstance(step, Batches | Chunked) and collates(step)]
    return replace(shuffles[0], buffer_size=max(2, shuffles[0].buffer_size // prod(batches)))


def _varying(node: Node) -> Node:
    """Fixing which rows a shuffle gives must not fix their order for every epoch."""
    shuffle = None if node.endless else _inherited_shuffle(node)
    return Windows(node, shuffle.buffer_size, shuffle=shuffle, later_epochs_only=True) if shuffle else node


def sharded(node: Node, parts: int, index: int) -> Node:
    """The same records in every epoch."""
    if _per_row(node) or (isinstance(node, Filter) and not node.indexed):
        return _under(node, sharded(node.inputs[0], parts, index))
    if isinstance(node, IndexedNode):
        return Slice(node, parts=(parts, index))
    if any(isinstance(step, Bound) for step in node.walk()):  # or its parts would depend on the number of workers
        node = Dealt(node, 0, END)
    return _varying(Bound(node, index, parts, "keep", True))


def _selected(stretch: NodeRead) -> IndexedNode:
    """The records of a read as a line of their own, in which the shuffles follow the epoch again."""
    line, context, scope, start, stop = stretch
    if start >= stop:
        return Concat(())
    if isinstance(line, Rows) and not line.op.indexed:
        return Rows(_selected(stretch._replace(line=line.child)), line.op)
    if isinstance(line, Shuffled):
        scope, stop = line.concrete(context.session, scope, stop)
        if (start, stop) == scope:  # then no seed has a say, and ranks with different ones agree
            return replace(line, kept=line.scattered(context)[0].between(*scope))
        return replace(line, kept=line.order(context, scope)[0].select(start - scope[0], stop - scope[0]))
    if isinstance(line, Rearranged):
        parts = tuple(map(_selected, line.input_reads(context, scope, start, stop)))
        return parts[0] if len(parts) == 1 else Concat(parts)
    if isinstance(line, Mix) and line.shuffle:
        supplies = line.supplies(context, scope, start, stop)
        return Mix(tuple(Concat(tuple(map(_selected, supply))) for supply in supplies), None, BLEND, line.shuffle)
    return Excerpt(line, context.epoch, scope, start, stop)


@dataclass(frozen=True, eq=False)
class Slice(Rearranged):
    """`take` and `skip`, or with `parts`, `shard`. `shuffle` is one that came after."""

    label = "slice"
    child: IndexedNode
    start: int = 0
    stop: int = END
    parts: tuple[int, int] | None = None
    shuffle: ShuffleOptions | None = None
    _free: list[IndexedNode] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        bounds = self.parts or (self.start, None if self.stop == END else self.stop)
        return [*bounds, *([self.shuffle.buffer_size] if self.shuffle else [])]

    def _source(self, session: Session) -> tuple[Span, int, int]:
        if self.parts:
            share = even_part(self.child.length(session), *self.parts)
            return share, *share
        return WHOLE, self.start, self.stop

    def length(self, session: Session, limit: int = END) -> int:
        _, start, stop = self._source(session)
        return max(self.child.length(session, min(stop, start + limit)) - start, 0)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        session = context.session
        source, first, end = self._source(session)
        lone_first_pass = context.epoch == (0,) and (scope == WHOLE or scope == (0, self.length(session, scope[1] + 1)))
        if not self.shuffle and (lone_first_pass or not self.child.shuffles()):
            if first + start < (end := min(end, first + stop)):
                yield NodeRead(self.child, context.frozen(), source, first + start, end)
            return
        if not self._free:
            line = _selected(NodeRead(self.child, context.frozen(), source, first, first + self.length(session)))
            fixed = any(isinstance(step, Excerpt) and step.shuffles() for step in line.walk())
            shuffle = self.shuffle or (_inherited_shuffle(self.child) if fixed else None)
            self._free.append(cast(IndexedNode, shuffled(line, shuffle)) if shuffle else line)
        yield NodeRead(self._free[0], context, scope, start, stop)


def _identity(item: Any) -> tuple[str, int]:
    return (item.error.shard, item.offset) if isinstance(item, CorruptRecord) else (item.shard.url, item.offset)


@dataclass(frozen=True, eq=False)
class SkipPast(Node):
    """`skip` where rows cannot be counted ahead. Each reader goes through the skipped rows once to find the rest."""

    label = "skip"
    child: ByteRangeShards | Filter
    count: int
    shuffle: ShuffleOptions | None = None
    _rest: list[Node] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.count, *([self.shuffle.buffer_size] if self.shuffle else [])]

    def _find_rest(self, context: Context) -> Node:
        child = self.child
        if isinstance(child, ByteRangeShards):
            skipped = set(map(_identity, islice(child.stream(context, Consumer(), None).rows, self.count)))
            return Filter(child, _NotAmong(skipped), False)
        stream = child.stream(context, Consumer(), None)
        for _ in islice(stream.rows, self.count):
            pass
        # A slice counts skipped records too, unless an earlier step has already closed their gaps.
        below = child.child
        while isinstance(below, Each) and not below.op.skips:
            below = below.child
        gaps = isinstance(below, IndexedNode | Each)
        return child.with_inputs(sliced(child.child, stream.position()[1] + context.error_budget.skipped * gaps, END))

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        if not self._rest:
            rest = self._find_rest(replace(context.frozen(), error_budget=ErrorBudget(quiet=True)))
            self._rest.append(shuffled(rest, self.shuffle) if self.shuffle else rest)
        return self._rest[0].stream(context, consumer, position)


@dataclass(frozen=True)
class _NotAmong:
    skipped: set[tuple[str, int]]

    def __call__(self, item: Any, index: int) -> bool:
        return _identity(item) not in self.skipped
