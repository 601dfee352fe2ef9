"""Positions from states of version 1, which were nested lists that only the same consumer could continue."""

from __future__ import annotations

from dataclasses import replace
from functools import singledispatch
from typing import Any

from hf_shardsafe.checkpoint.legacy.rules_1 import UnreadMix1
from hf_shardsafe.checkpoint.progress import RankProgress
from hf_shardsafe.checkpoint.state import State, reading_a_state
from hf_shardsafe.pipeline.chunks import ChunkOrigin, ChunkStep, UnreadChunks
from hf_shardsafe.pipeline.concat import Concat, UnreadParts
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.indexed import IndexedStreamer, UnreadIndexes, after, by_index
from hf_shardsafe.pipeline.mix import Mix, UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import LapRun, OpenLap, Repeat, UnreadLaps
from hf_shardsafe.pipeline.slice.by_row import Landmark, RowNumbers, RowSlice, UnreadRows
from hf_shardsafe.pipeline.slice.rules import Ration, SkipPast
from hf_shardsafe.pipeline.step import Step, StepPosition
from hf_shardsafe.pipeline.streaming import Consumer, Position, damaged_state
from hf_shardsafe.plan.byte_ranges import Place
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.plan.shuffle import WHOLE_SHARD_LANES, group_edges
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.range_cursors import UnreadBytes


def migrated(node: Node, context: Context, consumer: Consumer, old: Any) -> Position | None:
    """The position that stands for the same rows. `node` must have the steps of version 1."""
    with reading_a_state():
        return _migrated(node, context, consumer, old)


def migrated_ranks(state: State, node: Node) -> list[str | None]:
    """The positions of each rank in a loader's state."""
    if state["order"] != "agreed" or not state["history"] or state["finished"]:
        return []
    with reading(state["epoch"]) as context, reading_a_state():
        stage = dict(state["history"][-1])
        world_size, workers = stage["world_size"], stage["num_workers"]
        texts: list[str | None] = []
        for rank, entry in enumerate(state["ranks"]):
            if entry is None:
                texts.append(None)
                continue
            olds, turn, padded = entry
            ranks_node = _as_rank(node, rank // world_size)
            first = Consumer(rank % world_size, world_size, 0, workers, stage["batch_size"])
            positions = tuple(
                _migrated(ranks_node, context, first._replace(worker=worker), old)
                for worker, old in enumerate(olds or [None] * workers)
            )
            texts.append(RankProgress(positions, turn, padded).dump())
    return texts


def _as_rank(node: Node, built_in_rank: int) -> Node:
    """The pipeline of another rank, where the split is part of it. An outer split is the lower digit of the rank."""
    if isinstance(node, RankSplit) and not node.fixed:
        built_in_rank, own = divmod(built_in_rank, node.world_size)
        node = replace(node, rank=own)
    return node.with_inputs(*(_as_rank(child, built_in_rank) for child in node.inputs))


def _migrated(node: Node, context: Context, consumer: Consumer, old: Any) -> Position | None:
    if old is None:
        return node.streamer.start(context, consumer)
    return _indexed(node, context, consumer, old) if node.is_indexed else _streamed(node, context, consumer, old)


def _indexed(node: Node, context: Context, consumer: Consumer, old: Any) -> Position | None:
    used, missing = old
    if (start := IndexedStreamer(by_index(node)).start(context, consumer)) is None:
        return None
    spare_used = max(0, used - sum(read.stop - read.start for read in start.reads))
    return UnreadIndexes(after(start.reads, used), after(start.spare, spare_used), missing if start.spare else 0)


@singledispatch
def _streamed(node: Node, context: Context, consumer: Consumer, old: Any) -> Position | None:
    raise damaged_state()


@_streamed.register
def _(node: Step, context: Context, consumer: Consumer, old: Any) -> Position | None:
    below, count = old if node.keeps_state or isinstance(node, Filter) else (old, 0)
    position = _migrated(node.child, context, consumer, below)
    if position is None or not node.keeps_state:
        return position
    if isinstance(node, Ration):
        start, stop = even_part(node.count, consumer.total, consumer.number)
        return StepPosition(position, (("left", stop - start - count),))
    return StepPosition(position, (("index", count),))


@_streamed.register
def _(node: ChunkStep, context: Context, consumer: Consumer, old: Any) -> Position | None:
    below, first, given = old
    position = _migrated(node.child, context, consumer, below)
    return position and UnreadChunks(next=ChunkOrigin(position, consumer.number, first), given=given)


@_streamed.register
def _(node: RankSplit, context: Context, consumer: Consumer, old: Any) -> Position | None:
    return _migrated(node.child, node.context_below(context), node.consumer_below(consumer), old)


@_streamed.register
def _(node: RowSlice, context: Context, consumer: Consumer, old: Any) -> Position | None:
    below, row = old
    reached = Landmark(row, _migrated(node.child, context.frozen(), Consumer(), below))
    return UnreadRows(reached, (RowNumbers(node.first + consumer.number, node.end, consumer.total).from_row(row),))


@_streamed.register
def _(node: SkipPast, context: Context, consumer: Consumer, old: Any) -> Position | None:
    if isinstance(node.child, ByteRangeShards):  # a filter left the skipped records out
        old, _ = old
    return _migrated(node.rest(context), context, consumer, old)


@_streamed.register
def _(node: Concat, context: Context, consumer: Consumer, old: Any) -> Position | None:
    current, below, _ = old
    inputs = [
        _migrated(child, context, consumer, below if number == current else None) if number >= current else None
        for number, child in enumerate(node.children)
    ]
    return UnreadParts(tuple(inputs))


@_streamed.register
def _(node: Repeat, context: Context, consumer: Consumer, old: Any) -> Position | None:
    lap, below, borrows = old
    if node.times is None:
        consumer = Consumer() if borrows else consumer._replace(batch_size=1)
    if below is None:
        return UnreadLaps(runs=(LapRun(consumer, lap),), latest=lap) if lap < node.laps else None
    position = _migrated(node.child, context.lap(lap), consumer, below)
    runs = (LapRun(consumer, lap + 1),) if lap + 1 < node.laps else ()
    return UnreadLaps((OpenLap(lap, position),) if position else (), runs, lap)


@_streamed.register
def _(node: Mix, context: Context, consumer: Consumer, old: Any) -> Position | None:
    drawn, laps, belows, has_given = old
    consumer = consumer._replace(batch_size=1)
    inputs = []
    for child, source, lap, below in zip(node.children, node.sources, laps, belows, strict=True):
        inputs.append(_migrated(source, context, consumer, below if source is child else [lap, below, False]))
    return UnreadMix1(UnreadMix(tuple(inputs), consumer.number, drawn), tuple(has_given))


@_streamed.register
def _(node: ByteRangeShards, context: Context, consumer: Consumer, old: Any) -> Position | None:
    if (start := node.start(context, consumer)) is None:
        return None
    ranges = node.share(context, consumer)

    def place(saved: list[int] | None) -> Place | None:
        return Place(saved[0], saved[1], shard_size=0) if saved else None  # 0: not recorded, and never cut again

    if node.shuffle is None:
        current, saved = old
        return start._replace(lanes=(ranges[current]._replace(after=place(saved)),), opened=current + 1)
    group, window, places, given = old
    edges = group_edges(len(ranges), WHOLE_SHARD_LANES, node.shuffle.buffer_size).tolist()
    if group + 1 >= len(edges):
        return None
    members = ranges[edges[group] : edges[group + 1]]
    saved_places = zip(members, places or [None] * len(members), strict=True)
    lanes = tuple(lane._replace(after=place(saved)) for lane, saved in saved_places if saved != "done")
    return UnreadBytes((), lanes, start.queue, edges[group + 1], start.key, window, given)
