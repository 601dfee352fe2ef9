"""`explain`: a dry run of who reads what."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import datasets

from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.indexed import NodeRead, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import ShuffleInMemory
from hf_shardsafe.pipeline.source import shard_count, sources_of
from hf_shardsafe.pipeline.streaming import Consumer
from hf_shardsafe.plan.byte_ranges import WHOLE_SHARD
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.plan.schedule import Schedule, Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.sources.ranged import RangedSource
from hf_shardsafe.views import markup
from hf_shardsafe.views.extents import Extent, extents
from hf_shardsafe.views.picture import Picture

_EXACT_BYTES_SHARDS = 256
_ROWS_LISTED = 16
_HEADS = ("rank", "records", "steps", "bytes", "padded", "dropped")


@dataclass(frozen=True)
class RankPlan:
    """What one rank would read. `records` includes the `padded` ones, and None stands for what is not known ahead."""

    rank: int
    records: int | None
    steps: int | None
    bytes: int
    padded: int | None
    dropped: int | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` gives. It prints as a table, and a notebook also draws who reads which part of which shard."""

    ranks: list[RankPlan]
    summary: str
    notes: list[str]
    _picture: Picture = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The summary, the notes and each rank's plan, as plain values for JSON."""
        return {"summary": self.summary, "notes": self.notes, "ranks": list(map(asdict, self.ranks))}

    def _lines(self) -> list[list[str]]:
        """The lines of the table, with one for each run of ranks that are alike where there are many."""

        def kind(plan: RankPlan) -> object:
            return (plan.records, plan.steps, plan.padded, plan.dropped) if len(self.ranks) > _ROWS_LISTED else plan

        return [_line(list(alike)) for _, alike in groupby(self.ranks, kind)]

    def __repr__(self) -> str:
        lines = [list(_HEADS), *self._lines()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
        return "\n".join([self.summary, *table, *self.notes])

    def _repr_html_(self) -> str:
        table = markup.table(_HEADS, [[markup.escaped(cell) for cell in line] for line in self._lines()])
        legend = markup.note(self._picture.legend())
        return markup.panel(self.summary, self._picture.svg(), legend, table, *map(markup.note, self.notes))


def _line(alike: list[RankPlan]) -> list[str]:
    """A cell for each of `_HEADS`, for ranks that differ only in their bytes."""

    def count(number: int | None) -> str:
        return "?" if number is None else f"{number:,}"

    first, last = alike[0], alike[-1]
    ranks = str(first.rank) if first is last else f"each of {first.rank}-{last.rank}"
    least = markup.size_text(min(plan.bytes for plan in alike))
    most = markup.size_text(max(plan.bytes for plan in alike))
    size = least if least == most else f"{least} to {most}"
    return [ranks, count(first.records), count(first.steps), size, count(first.padded), count(first.dropped)]


class _Share(NamedTuple):
    """A rank's plan, still without its bytes, and the parts of shards that it reads."""

    plan: RankPlan
    extents: list[Extent]


def _shares_by_record(node: Node, context: Context, topology: Topology) -> Iterator[_Share]:
    total = by_index(node).length(context.session)
    schedule = Schedule(total, topology)
    for rank in range(topology.world_size):
        reads = [read for worker in range(topology.num_workers) for read in schedule.reads(rank, worker)]
        found = [extent for read in reads for extent in extents(NodeRead(node, context, *read))]
        start, stop = even_part(total, topology.world_size, rank)
        own, records = stop - start, schedule.quota(rank)
        padded, dropped = max(records - own, 0), max(own - records, 0)
        yield _Share(RankPlan(rank, records, schedule.steps(rank), bytes=0, padded=padded, dropped=dropped), found)


def _shares_by_bytes(node: RangedSource, context: Context, topology: Topology) -> Iterator[_Share]:
    for rank in range(topology.world_size):
        ranges = node.share(context, Consumer(rank, topology.world_size))
        found = [Extent(node, one.shard, one.start, one.stop, WHOLE_SHARD) for one in ranges]
        yield _Share(RankPlan(rank, records=None, steps=None, bytes=0, padded=None, dropped=None), found)


def _shares(node: Node, context: Context, topology: Topology) -> Iterator[_Share]:
    if isinstance(node, RangedSource):
        return _shares_by_bytes(node, context, topology)
    return _shares_by_record(node, context, topology)


def _plannable(node: Node) -> Node:
    """The topmost step whose division is known ahead. Below a filter, say, that is its input."""
    while not node.is_indexed and (node.handles_rows or isinstance(node, Filter | ShuffleInMemory)):
        (node,) = node.inputs
    if not node.is_indexed and not isinstance(node, RangedSource):
        raise ShardSafeError(
            f"explain cannot plan {node.signature()} ahead. Give it the dataset from before that step."
        )
    return node


def _summary(shards: int, topology: Topology, num_workers: int) -> str:
    job = markup.count_text(topology.world_size, "rank")
    if num_workers:
        job += f" x {markup.count_text(num_workers, 'worker')}"
    settings = f'batches of {topology.batch_size}, remainder="{topology.remainder}"'
    return f"{markup.count_text(shards, 'shard')} on {job}, {settings}"


def explain(
    dataset: datasets.IterableDataset,
    world_size: int = 1,
    num_workers: int = 0,
    batch_size: int | None = None,
    drop_last: bool = False,
) -> Explanation:
    """What each rank of `hf_shardsafe.DataLoader` would read in the dataset's current epoch. It reads no record.

    Args:
        dataset: A dataset of ours with `streaming=True`, from before any split among ranks.
        world_size: The number of ranks.
        num_workers: The DataLoader workers of each rank.
        batch_size: The records in a step of one rank. By default the dataset's `batch_size` option, or 1.
        drop_last: Whether a last batch that is short is left out.

    Returns:
        A plan that prints as a table. Its `ranks` each have `records`, `steps`, `bytes`, `padded` and `dropped`.

    Example:
        >>> plan = hf_shardsafe.explain(ds.shuffle(seed=0), world_size=3, batch_size=32)
        >>> [rank.steps for rank in plan.ranks]
        [19, 19, 19]
    """
    spec = spec_of(dataset, "explain")
    if world_size < 1 or num_workers < 0 or (batch_size is not None and batch_size < 1):
        raise ShardSafeError("world_size and batch_size must be 1 or more, and num_workers 0 or more.")
    if spec.whole_split != UNSPLIT:
        raise ShardSafeError("explain does the splitting itself. Give it the dataset from before the split.")
    topology = Topology(world_size, num_workers or 1, batch_size or spec.batch_size or 1, spec.remainder, drop_last)
    node = _plannable(spec.node)
    sources = sources_of(node)
    shards = shard_count(node)
    has_plain_offsets = all(source.level == "offsets" and not source.is_compressed for source in sources)
    exact = has_plain_offsets and shards <= _EXACT_BYTES_SHARDS

    picture, ranks = Picture(sources, world_size), []
    with reading(dataset.epoch, world_size) as context:
        for plan, found in _shares(node, context, topology):
            picture.add(plan.rank, found)
            size = sum(extent.exact_bytes(context.session) if exact else extent.likely_bytes() for extent in found)
            ranks.append(replace(plan, bytes=size))

    notes = [] if exact else ["Bytes are estimated from the shards' sizes."]
    if isinstance(node, RangedSource):
        cause = "There is no index, so shards are cut by bytes" if node.storage else "A stock dataset has no counts,"
        notes.append(f"{cause} and the ranks agree on their steps at run time.")
    elif not spec.is_counted:
        notes.append("Counts are those before filtering or skipping. The ranks agree on their steps at run time.")
    return Explanation(ranks, _summary(shards, topology, num_workers), notes, picture)
