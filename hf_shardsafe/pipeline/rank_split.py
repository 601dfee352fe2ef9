"""One rank's share as a step of its own, for later steps that count the rank's rows. Also `shard` of a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, by_index
from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.streaming import Consumer, Position, Stream, Streamer
from hf_shardsafe.plan.runs import END, Span, even_part
from hf_shardsafe.plan.schedule import Remainder, padding, quota
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


@dataclass(frozen=True, eq=False)
class RankSplit(OneInput, Rearranged, Streamer):
    """Whoever reads this divides the rank's part further. `fixed`: it is the same part in every epoch."""

    label = "split"
    rank: int
    world_size: int
    remainder: Remainder
    fixed: bool = False

    @property
    def is_indexed(self) -> bool:
        return self.child.is_indexed

    @property
    def counts_rows(self) -> bool:
        return self.fixed

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE if self.fixed else OnShuffle.MOVE_BELOW

    def settings(self) -> list[object]:
        return [self.world_size, self.remainder, *([self.rank] if self.fixed else [])]

    def tied_to_topology(self) -> str:
        if self.fixed:
            return super().tied_to_topology()
        return "take(), skip(), shard() or with_indices after split_dataset_by_node"

    def context_below(self, context: Context) -> Context:
        return context.frozen() if self.fixed else replace(context, ranks=self.world_size)

    def consumer_below(self, consumer: Consumer) -> Consumer:
        """Whoever reads this part counts as the rank's workers."""
        return Consumer(
            self.rank, self.world_size, consumer.number, consumer.total, consumer.batch_size, self.remainder
        )

    def length(self, session: Session, limit: int = END) -> int:
        return min(quota(by_index(self.child).length(session), self.world_size, self.rank, self.remainder), limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        total, size = by_index(self.child).length(context.session), self.length(context.session)
        first, end = even_part(total, self.world_size, self.rank)
        (low, high), stop = scope, min(stop, size)
        share = first + low, end if high >= size else min(first + high, end)
        if first + start < min(first + stop, end):
            yield NodeRead(self.child, self.context_below(context), share, first + start, min(first + stop, end))
        if start < stop and first + stop > end:
            yield NodeRead(self.child, self.context_below(context), *padding(total, self.world_size, self.rank))

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self.child.streamer.start(self.context_below(context), self.consumer_below(consumer))

    def stream(self, context: Context, position: Position) -> Stream:
        return self.child.streamer.stream(self.context_below(context), position)

    def unread(self, context: Context, position: Position) -> float:
        return self.child.streamer.unread(self.context_below(context), position)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        return self.child.streamer.redistribute(self.context_below(context), positions, parts)


def is_rank_split(node: Node) -> bool:
    """Whether a step is the split among the ranks of a job, and not a fixed part from `shard`."""
    return isinstance(node, RankSplit) and not node.fixed


def split_below_maps(node: Node, rank: int, world_size: int, remainder: Remainder) -> Node:
    """`split(map(f))` becomes `split().map(f)`."""
    if node.maps_each_row:
        return node.with_inputs(split_below_maps(node.inputs[0], rank, world_size, remainder))
    return RankSplit(node, rank, world_size, remainder)


def lift_splits(node: Node) -> Node | None:
    """`split(ds).filter(f).batch(8)` becomes `ds.filter(f).batch(8)`, for a loader that then does the split itself.

    Its ranks can then take over each other's rows. None where a step such as `take` counts one rank's rows.
    """
    if any(step.counts_rows and has_split(step) for step in node.walk()):
        return None
    return _without_splits(node)


def has_split(node: Node) -> bool:
    return any(is_rank_split(step) for step in node.walk())


def _without_splits(node: Node) -> Node:
    inputs = [_without_splits(child) for child in node.inputs]
    return inputs[0] if is_rank_split(node) else node.with_inputs(*inputs)
