"""`explain`: a dry run of who reads what."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.spec import UNSPLIT
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.pipeline.byte_range_shards import ByteRangeShards
from hf_shardsafe.pipeline.node import Node, NodeRead, catalogs
from hf_shardsafe.pipeline.position import Consumer
from hf_shardsafe.pipeline.shuffle import ShuffleInMemory
from hf_shardsafe.plan.byte_ranges import WHOLE_SHARD
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.plan.schedule import Schedule, Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.views import markup
from hf_shardsafe.views.extents import Extent, extents
from hf_shardsafe.views.picture import Picture

_EXACT_BYTES_SHARDS = 256
_ROWS_LISTED = 16
_HEADS = ("rank", "records", "steps", "bytes", "padded", "dropped")


@dataclass(frozen=True)
class RankPlan:
    """`records` includes the `padded` ones. None stands for what cannot be known ahead."""

    rank: int
    records: int | None
    steps: int | None
    bytes: int
    padded: int | None
    dropped: int | None


@dataclass(frozen=True, repr=False)
class Explanation:
    ranks: list[RankPlan]
    summary: str
    notes: list[str]
    _picture: Picture = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"summary": self.summary, "notes": self.notes, "ranks": list(map(asdict, self.ranks))}

    def _lines(self) -> list[list[str]]:
        """Many ranks are listed as runs that are alike."""

        def kind(plan: RankPlan) -> object:
            return (plan.records, plan.steps, plan.padded, plan.dropped) if len(self.ranks) > _ROWS_LISTED else plan

        lines = []
        for _, alike in groupby(self.ranks, kind):
            first, *_ = run = list(alike)
            sizes = dict.fromkeys(markup.size_text(pick(plan.bytes for plan in run)) for pick in (min, max))
            records, steps, padded, dropped = (
                "?" if n is None else f"{n:,}" for n in (first.records, first.steps, first.padded, first.dropped)
            )
            ranks = f"each of {first.rank}-{run[-1].rank}" if len(run) > 1 else str(first.rank)
            lines.append([ranks, records, steps, " to ".join(sizes), padded, dropped])
        return lines

    def __repr__(self) -> str:
        lines = [list(_HEADS), *self._lines()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
        return "\n".join([self.summary, *table, *self.notes])

    def _repr_html_(self) -> str:
        table = markup.table(_HEADS, [[markup.escaped(cell) for cell in line] for line in self._lines()])
        legend = markup.note(self._picture.legend())
        return markup.panel(self.summary, self._picture.svg(), legend, table, *map(markup.note, self.notes))


def _bytes(context: Context, extent: Extent, exact: bool) -> int:
    catalog, shard, first, stop, total, chosen = extent
    known = catalog.known.entries.get(shard)
    size = catalog.shards[shard].size or (known.size if known else catalog.typical_size)
    if exact and catalog.has_offsets(shard) and not catalog.entry(context.session, shard).compression:
        if chosen is not None:
            found = catalog.extents(context.session, shard, chosen)
            return int((found.stops - found.starts).sum())
        start, end = (
            size if at == total else at and catalog.locate(context.session, shard, at)[0] for at in (first, stop)
        )
        return end - start
    if catalog.compressed:  # what comes before a part has to be inflated too
        return size if catalog.known.level == "bytes" else size * stop // total
    return size * (stop - first if chosen is None else len(chosen)) // total


def _planned(line: Node, context: Context, topology: Topology) -> Iterator[tuple[RankPlan, list[Extent]]]:
    schedule = Schedule(total := line.length(context.session), topology)
    for rank in range(topology.world_size):
        reads = (read for worker in range(topology.num_workers) for read in schedule.reads(rank, worker))
        found = [extent for read in reads for extent in extents(NodeRead(line, context, *read))]
        start, stop = even_part(total, topology.world_size, rank)
        records, spare = schedule.quota(rank), stop - start - schedule.quota(rank)
        yield RankPlan(rank, records, schedule.steps(rank), 0, max(-spare, 0), max(spare, 0)), found


def _by_bytes(node: ByteRangeShards, context: Context, topology: Topology) -> Iterator[tuple[RankPlan, list[Extent]]]:
    for rank in range(topology.world_size):
        pieces = node.share(context, Consumer(rank, topology.world_size))
        yield (
            RankPlan(rank, None, None, 0, None, None),
            [Extent(node.catalog, piece.shard, piece.start, piece.stop, WHOLE_SHARD) for piece in pieces],
        )


def explain(
    dataset: Any, world_size: int = 1, num_workers: int = 0, batch_size: int | None = None, drop_last: bool = False
) -> Explanation:
    """What each rank of `hf_shardsafe.DataLoader` would read in the dataset's current epoch. Reads no record."""
    spec = spec_of(dataset, "explain")
    topology = Topology(world_size, num_workers or 1, batch_size or spec.batch_size or 1, spec.remainder, drop_last)
    if min(world_size, num_workers + 1, 1 if batch_size is None else batch_size) < 1:
        raise ShardSafeError("world_size and batch_size must be 1 or more, and num_workers 0 or more.")
    if spec.whole_split != UNSPLIT:
        raise ShardSafeError("explain does the splitting itself. Give it the dataset from before the split.")
    node: Node = spec.node
    while not node.is_indexed and (node.handles_rows or isinstance(node, ShuffleInMemory)):
        (node,) = node.inputs
    if not node.is_indexed and not isinstance(node, ByteRangeShards):
        raise ShardSafeError(
            f"explain cannot plan {node.signature()} ahead. Give it the dataset from before that step."
        )
    sources = catalogs(node)
    shards = sum(len(catalog.shards) for catalog in sources)
    exact = shards <= _EXACT_BYTES_SHARDS and all(c.known.level == "offsets" and not c.compressed for c in sources)
    picture, ranks = Picture(sources, world_size), []
    with reading(dataset.epoch, world_size) as context:
        plans = (
            _by_bytes(node, context, topology)
            if isinstance(node, ByteRangeShards)
            else _planned(node, context, topology)
        )
        for plan, found in plans:
            picture.add(plan.rank, found)
            ranks.append(replace(plan, bytes=sum(_bytes(context, extent, exact) for extent in found)))
    notes = [] if exact else ["Bytes are estimated from the shards' sizes."]
    if isinstance(node, ByteRangeShards):
        notes.append("There is no index, so shards are cut by bytes and the ranks agree on their steps at run time.")
    elif not spec.is_counted:
        notes.append("Counts are those before filtering or skipping. The ranks agree on their steps at run time.")
    workers = f" x {markup.count_text(num_workers, 'worker')}" if num_workers else ""
    summary = (
        f"{markup.count_text(shards, 'shard')} on {markup.count_text(world_size, 'rank')}{workers}, "
        f'batches of {topology.batch_size}, remainder="{topology.remainder}"'
    )
    return Explanation(ranks, summary, notes, picture)
