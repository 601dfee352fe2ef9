"""Streaming an indexed node: a position is a list of ranges of its indexes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, storable
from hf_shardsafe.plan.runs import END, WHOLE, cut_evenly
from hf_shardsafe.plan.schedule import Read, Schedule, Topology
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget

if TYPE_CHECKING:
    from hf_shardsafe.pipeline.node import Node


@storable
class UnreadIndexes(NamedTuple):
    """To keep ranks level under `remainder="pad"`, records of `spare` stand in for the `missing` skipped ones."""

    reads: tuple[Read, ...]
    spare: tuple[Read, ...] = ()
    missing: int = 0


def after(reads: Sequence[Read], used: int) -> tuple[Read, ...]:
    """What is left of `reads` once the first `used` indexes are gone."""
    for number, read in enumerate(reads):
        if used < read.stop - read.start:
            return read._replace(start=read.start + used), *reads[number + 1 :]
        used -= read.stop - read.start
    return ()


@dataclass(frozen=True)
class IndexedStreamer(Streamer):
    node: Node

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
        padding = sum(read.stop - read.start for read in reads) - (share[1] - share[0])
        return UnreadIndexes(reads[: len(reads) - padding], spare, missing=padding)  # a stand-in pads as well

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self.node, context, expect(UnreadIndexes, position))
        return Stream(cursor.rows(), cursor.position, lambda: cursor.stand_ins)

    def _bounded(self, context: Context, position: Position) -> list[Read]:
        length = self.node.length(context.session)
        reads = expect(UnreadIndexes, position).reads
        return [read._replace(stop=min(read.stop, length)) for read in reads if read.start < length]

    def unread(self, context: Context, position: Position) -> float:
        return sum(read.stop - read.start for read in self._bounded(context, position))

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
    def __init__(self, node: Node, context: Context, start: UnreadIndexes) -> None:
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
