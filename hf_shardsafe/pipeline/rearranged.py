"""Helpers for indexed nodes that only put ranges of their inputs in another order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from hf_shardsafe.pipeline.node import NodeRead, OneInput
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.runs import Span
from hf_shardsafe.reader.context import Context


def open_in_turn(reads: Iterator[NodeRead]) -> Iterator[Element]:
    opened = [read.open() for read in islice(reads, 1)]  # at once, so that prefetching begins
    return chain(*opened, chain.from_iterable(read.open() for read in reads))


def overlap(read: NodeRead, first: int, length: int) -> list[NodeRead]:
    """The part of `read` that falls on its node, if that occupies the `length` indexes from `first`."""
    low, high, start, stop = (min(max(edge - first, 0), length) for edge in (*read.scope, read.start, read.stop))
    return [read._replace(scope=(low, high), start=start, stop=stop)] if start < stop else []


def cycled(read: NodeRead) -> Iterator[NodeRead]:
    """What `read` takes of each lap, if its node is repeated without end."""
    length = read.node.length(read.context.session)
    if read.start >= read.stop:
        return
    for lap in range(read.start // length, -(-read.stop // length)):
        yield from overlap(read._replace(context=read.context.lap(lap)), lap * length, length)


@dataclass(frozen=True, eq=False)
class Rearranged(OneInput):
    """A subclass writes `length` and `input_reads`."""

    only_rearranges = True

    @property
    def is_indexed(self) -> bool:
        return True

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return open_in_turn(self.input_reads(context, scope, start, stop))
