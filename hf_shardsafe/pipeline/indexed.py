"""Nodes that can be read from any index, and streaming them: a position is a list of ranges of indexes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Literal, NamedTuple, TypeVar

from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, storable
from hf_shardsafe.plan.runs import END, WHOLE, Runs, Span, cut_evenly
from hf_shardsafe.plan.schedule import Read, Schedule, Topology
from hf_shardsafe.plan.shuffle import even_blocks
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Indexed(Node, ABC):
    """A node that has a length, and is streamed through `open`.

    A step that is indexed only if its inputs are overrides `is_indexed`, and is a `Streamer` as well.
    """

    @property
    def is_indexed(self) -> bool:
        return True

    @property
    def streamer(self) -> Streamer:
        return IndexedStreamer(self) if self.is_indexed else super().streamer

    @abstractmethod
    def length(self, session: Session, limit: int = END) -> int:
        """The number of indexes, or `limit` if there are more. A small limit avoids a scan."""

    @abstractmethod
    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        """One element for each index from `start` to `stop`, which lie within `scope`.

        The scope is the share that the indexes were first dealt out in. A seed only moves records within a scope,
        so disjoint scopes hold disjoint records for any seeds, and whoever takes over a read needs its scope.
        """

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        """The reads of its inputs that lie behind a read of this node. A source has none."""
        return iter(())

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        """The runs of indexes that a shuffle moves, and whether single ones are cheap to seek to."""
        seekable = not self.shuffles() and all(s.level == "offsets" and not s.is_compressed for s in sources_of(self))
        length = self.length(session)
        return even_blocks(length, ranks) if seekable else Runs.of([(0, length)]), seekable

    def concrete(self, session: Session, scope: Span, stop: int) -> tuple[Span, int]:
        """The scope and the stop with the real length in place of END."""
        scope = (0, self.length(session)) if scope == WHOLE else scope
        return scope, min(stop, scope[1])

    def read(self, context: Context, reads: Iterable[Read]) -> Iterator[Element]:
        return chain.from_iterable(self.open(context, *read) for read in reads)


def is_counted(node: Node) -> bool:
    """Whether a node's rows can be counted ahead."""
    return node.is_indexed and node.is_dense


#: The indices that a function gets: none, those of the dataset, or a count of one reader's rows.
Numbering = Literal["dataset", "reader"] | None


def numbering_of(node: Node, with_indices: bool) -> Numbering:
    """How the rows of `node` are numbered for a function: in the whole dataset, by each reader, or not at all."""
    if not with_indices:
        return None
    return "dataset" if is_counted(node) else "reader"


def by_index(node: Node) -> Indexed:
    """A node that `is_indexed`, as the type that says so."""
    assert isinstance(node, Indexed)
    return node


class NodeRead(NamedTuple):
    """The arguments of one call of `Indexed.open`."""

    node: Node
    context: Context
    scope: Span
    start: int
    stop: int

    def open(self) -> Iterator[Element]:
        return by_index(self.node).open(self.context, self.scope, self.start, self.stop)


@storable
class UnreadIndexes(NamedTuple):
    """To keep ranks level under `remainder="pad"`, records of `spare` stand in for the `missing` skipped ones."""

    reads: tuple[Read, ...]
    spare: tuple[Read, ...] = ()
    missing: int = 0

    def has_passed(self, end: UnreadIndexes) -> bool:
        return (size_of(self.reads), size_of(self.spare)) <= (size_of(end.reads), size_of(end.spare))


def size_of(reads: Iterable[Read]) -> int:
    return sum(read.stop - read.start for read in reads)


def indexes_in(position: Position) -> Iterator[int]:
    """The index of each row that a counted node gives from that position on."""
    return chain.from_iterable(range(read.start, read.stop) for read in expect(UnreadIndexes, position).reads)


def after(reads: Sequence[Read], used: int) -> tuple[Read, ...]:
    """What is left of `reads` once the first `used` indexes are gone."""
    for number, read in enumerate(reads):
        if used < read.stop - read.start:
            return read._replace(start=read.start + used), *reads[number + 1 :]
        used -= read.stop - read.start
    return ()


@dataclass(frozen=True)
class IndexedStreamer(Streamer):
    node: Indexed

    def start(self, context: Context, consumer: Consumer) -> UnreadIndexes | None:
        if consumer.total == 1:  # needs no length, and so no scan
            return UnreadIndexes((Read(WHOLE, 0, END),))
        topology = Topology(consumer.world_size, consumer.num_workers, consumer.batch_size, consumer.remainder)
        schedule = Schedule(self.node.length(context.session), topology, shorten=False)
        reads = tuple(schedule.reads(consumer.rank, consumer.worker))
        if not reads:
            return None
        if consumer.world_size == 1 or consumer.remainder != "pad" or self.node.is_dense:
            return UnreadIndexes(reads)
        share = schedule.share(consumer.rank, consumer.worker)
        spare = after([Read(share, *share), Read(WHOLE, 0, END)], 0)
        padding = size_of(reads) - (share[1] - share[0])
        return UnreadIndexes(reads[: len(reads) - padding], spare, missing=padding)  # a stand-in pads as well

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self.node, context, expect(UnreadIndexes, position))
        return Stream(cursor.rows(), cursor.position, lambda: cursor.stand_ins)

    def _bounded(self, context: Context, position: Position) -> list[Read]:
        length = self.node.length(context.session)
        reads = expect(UnreadIndexes, position).reads
        return [read._replace(stop=min(read.stop, length)) for read in reads if read.start < length]

    def unread(self, context: Context, position: Position) -> float:
        return size_of(self._bounded(context, position))

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        reads = _joined(sorted(read for position in positions for read in self._bounded(context, position)))
        result: list[Position | None] = []
        for cuts in cut_evenly([read.stop - read.start for read in reads], parts):
            mine = []
            for cut in cuts:
                read = reads[cut.item]
                mine.append(Read(read.scope, read.start + cut.start, read.start + cut.stop))
            result.append(UnreadIndexes(tuple(mine)) if mine else None)
        return result


def _joined(reads: list[Read]) -> list[Read]:
    """Put neighbours together again, so that repeated cuts do not shred the list."""
    joined: list[Read] = []
    for read in reads:
        if joined and (joined[-1].scope, joined[-1].stop) == (read.scope, read.start):
            joined[-1] = joined[-1]._replace(stop=read.stop)
        else:
            joined.append(read)
    return joined


class _Cursor:
    def __init__(self, node: Indexed, context: Context, start: UnreadIndexes) -> None:
        self._node, self._context, self._start = node, context, start
        self._used = self._spare_used = self.stand_ins = 0
        self._missing = start.missing

    def rows(self) -> Iterator[Element]:
        for row in self._node.read(self._context, self._start.reads):
            self._used += 1
            if row is None:
                self._missing += 1
            else:
                yield row
        self._used = END  # a lone reader's range has no known end
        if self._start.spare and self._missing:
            yield from self._stand_ins()

    def _stand_ins(self) -> Iterator[Element]:
        second_look = replace(self._context, error_budget=ErrorBudget(quiet=True))
        for row in self._node.read(second_look, self._start.spare):
            self._spare_used += 1
            if row is not None:
                self._missing -= 1
                self.stand_ins += 1
                yield row
            if not self._missing:
                return
        self._missing = 0

    def position(self) -> UnreadIndexes | None:
        reads = after(self._start.reads, self._used)
        spare = after(self._start.spare, self._spare_used)
        missing = self._missing if spare else 0
        return UnreadIndexes(reads, spare, missing) if reads or missing else None


def first_at_once(parts: Iterator[Iterable[T]]) -> Iterator[T]:
    """The items of all parts in turn. The first part is opened now, so that prefetching begins."""
    return chain(*islice(parts, 1), chain.from_iterable(parts))


def open_in_turn(reads: Iterator[NodeRead]) -> Iterator[Element]:
    return first_at_once(read.open() for read in reads)


def overlap(read: NodeRead, first: int, length: int) -> list[NodeRead]:
    """The part of `read` that falls on its node, if that occupies the `length` indexes from `first`."""
    low, high, start, stop = (min(max(edge - first, 0), length) for edge in (*read.scope, read.start, read.stop))
    return [read._replace(scope=(low, high), start=start, stop=stop)] if start < stop else []


def cycled(read: NodeRead, first_lap: int = 0) -> Iterator[NodeRead]:
    """What `read` takes of each lap, if its node is repeated without end."""
    length = by_index(read.node).length(read.context.session)
    if read.start >= read.stop:
        return
    for lap in range(read.start // length, -(-read.stop // length)):
        yield from overlap(read._replace(context=read.context.lap(first_lap + lap)), lap * length, length)


@dataclass(frozen=True, eq=False)
class Rearranged(Indexed):
    """A node whose reads are just its `input_reads`, one after another. A subclass writes those, and `length`."""

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return open_in_turn(self.input_reads(context, scope, start, stop))
