"""Makes `take` and `skip` count rows, and not the records that `on_error="skip"` leaves out.

A skipped record is a gap, which only reading can find. So the rows before a cut are read once, when a consumer is about
to begin, and the tree is rewritten with what was found.

A function may fail on a record in one process and not in the next, as a download does. That must cost no other record,
so what was found never changes the order: `take` appends the rows that it lacks, and `skip` hides those that it has
too many. Only where rows cannot be told apart by their record does `skip` move its cut instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from hf_shardsafe.hf.dataset.preparing import found_by_one_rank
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows, decoding_for
from hf_shardsafe.pipeline.batch import records_per_row
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.mix import ALL_EXHAUSTED, Mix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Cycle, Repeat
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory
from hf_shardsafe.pipeline.slice.cut import Cut, Uncut
from hf_shardsafe.pipeline.slice.rules import Ration, placed, with_gaps
from hf_shardsafe.pipeline.source import shard_count, sources_of
from hf_shardsafe.pipeline.streaming import Row, storable
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

#: A later cut counts records, skipped or not, so that it stays a seek.
_MOST_RECORDS = 100_000
_MOST_BYTES = 1 << 30

#: The number of a row's shard, and its offset there. It is the same on every rank.
RowId = tuple[int, int]


@storable
class Look(NamedTuple):
    """What lies before a cut. `rows` is None where the rows cannot be told apart."""

    gaps: int
    #: For `take` all its rows, and for `skip` those that lie beyond as many records.
    rows: tuple[RowId, ...] | None


def counted_past_gaps(node: Node) -> Node:
    """The pipeline with cuts that count only the rows that are delivered. Its signature stays the same."""
    if not any(isinstance(step, Cut) and step.uncut for step in node.walk()):
        return node
    maps, below = _peeled(node)
    layers: list[list[RowOp]] = [[], *([step.op] for step in maps)]
    return _applied(layers, _resolved(below, layers))


def with_settled_cuts(node: Node) -> Node:
    """Like `counted_past_gaps`, and the cuts then stay as they are, whatever steps are put around them."""
    node = counted_past_gaps(node)
    return node.map_tree(lambda step: replace(step, uncut=None) if isinstance(step, Cut) and step.uncut else step)


def _peeled(node: Node) -> tuple[list[Map], Node]:
    """The maps that a cut moves below, the lowest first, and their input."""
    maps: list[Map] = []
    while isinstance(node, Map) and node.maps_each_row:
        maps.insert(0, node)
        node = node.child
    return maps, node


def _applied(layers: list[list[RowOp]], node: Node) -> Node:
    for layer in layers:
        for op in layer:
            node = Map(node, op)
    return node


def _resolved(node: Node, layers: list[list[RowOp]]) -> Node:
    """Resolve the cuts that have moved below some maps. `layers[n]` is map n, and what is added here to follow it."""
    moves_below_maps = isinstance(node, Cut | RankSplit | Shuffle | ShuffleInMemory) and not isinstance(node, Cycle)
    if moves_below_maps and not node.inputs[0].maps_each_row:
        node = node.with_inputs(_resolved(node.inputs[0], layers))
    else:
        node = node.with_inputs(*map(counted_past_gaps, node.inputs))
    if not isinstance(node, Cut) or (uncut := node.uncut) is None:
        return node

    earlier_maps, _ = _peeled(uncut.pipeline)
    if not any(step.op.skips for step in earlier_maps) and (node.is_dense or not node.is_indexed):
        return node  # a stream has no gaps, so the cut already counts rows
    depth = len(earlier_maps)
    if isinstance(node, Ration):  # each reader counts its own rows, so the maps can simply come first
        node = node.with_inputs(_applied(layers[: depth + 1], node.child))
        layers[: depth + 1] = [[] for _ in range(depth + 1)]
        return node

    look = _look(node, uncut)
    if not look.gaps:
        return node
    is_take = uncut.stop != END
    if look.rows is not None:
        layers[depth].append(Choose(_shard_numbers(node), frozenset(look.rows), keeps=is_take))
    return replace(node, gaps=look.gaps) if is_take or look.rows is None else node


def _look(cut: Cut, uncut: Uncut) -> Look:
    count = uncut.start if uncut.stop == END else uncut.stop
    records = count * records_per_row(cut)
    stored = max((min(records * source.row_bytes, source.stored_bytes or END) for source in sources_of(cut)), default=0)
    if not 0 < records <= _MOST_RECORDS or stored > _MOST_BYTES:
        return Look(0, None)
    seeds = tuple(cut.child.seeds())
    if seeds not in uncut.looks:
        pipeline = counted_past_gaps(uncut.pipeline.with_seeds(seeds))
        if isinstance(cut, Cycle):  # only by index does an endless repeat show its gaps
            pipeline = placed(pipeline, 0, END - 1)
        search = partial(_read_up_to_cut, pipeline, count, uncut.start)
        uncut.looks[seeds] = found_by_one_rank(Look, search, pipeline, count, uncut.start)
    look: Look = uncut.looks[seeds]
    return look


def _read_up_to_cut(pipeline: Node, count: int, start: int) -> Look:
    """Read `count` rows, as one process gets them in epoch 0."""
    shards = _shard_numbers(pipeline)
    rows = gaps = 0
    found: list[RowId | None] = []
    with Session() as session:
        context = Context(session, error_budget=ErrorBudget(warns=False))
        for row in with_gaps(context, decoding_for(pipeline, Needs(traced=True))):
            if row is None:
                gaps += 1
                continue
            if rows + gaps >= start:
                found.append(_row_id(row, shards))
            rows += 1
            if rows == count:
                break
    known = tuple(filter(None, found))
    can_tell_apart = _has_one_row_per_record(pipeline) and len(set(known)) == len(found)
    return Look(gaps, known if gaps and can_tell_apart else None)


def _shard_numbers(node: Node) -> dict[str, int]:
    urls = (shard.url for source in sources_of(node) for shard in source.shards)
    return {url: number for number, url in enumerate(urls)}


def _has_one_row_per_record(node: Node) -> bool:
    for step in node.walk():
        regroups = step.handles_rows and not isinstance(step, Map | Filter)
        repeats = isinstance(step, Repeat | Cycle) or (isinstance(step, Mix) and step.strategy == ALL_EXHAUSTED)
        if regroups or repeats:
            return False
    return len(_shard_numbers(node)) == shard_count(node)


def _row_id(row: Row, shards: dict[str, int]) -> RowId | None:
    origin = origin_of(row)
    if origin is None or origin.shard.url not in shards:
        return None
    return shards[origin.shard.url], origin.offset


@dataclass(frozen=True)
class Choose(RowOp, TakesLazyRows):
    """Keeps just the `rows`, or all but those. Each other row becomes a gap."""

    skips = True
    ignores_values = True
    shards: dict[str, int]
    rows: frozenset[RowId]
    keeps: bool

    def needs(self, above: Needs) -> Needs:
        return replace(above, traced=True)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        for row in rows:
            is_listed = row is not None and _row_id(row, self.shards) in self.rows
            yield row if is_listed == self.keeps else None
