"""Where `take`, `skip` and `shard` go in the tree, and the two small steps that only these rules make.

The shape of the tree decides the order of the records, so these rules are part of the state format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from hf_shardsafe.pipeline.filter import Filter, judges_each_row
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node, OnShuffle
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Cycle, Repeat
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory, inherited_shuffle, shuffled
from hf_shardsafe.pipeline.slice.by_index import Slice
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.cut import Cut, Uncut
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.step import Step, StepPosition, StepState
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Row, Stream, Streamer, expect
from hf_shardsafe.plan.runs import END, WHOLE, even_part
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget


@dataclass(frozen=True, eq=False)
class SkipPast(Cut, Streamer):
    """The child without its first `count` rows. `shuffle` is one that came after."""

    label = "skip"
    counts_rows = True
    on_shuffle = OnShuffle.ABSORB
    count: int
    _rest: list[Node] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.count, *([self.shuffle.buffer_size] if self.shuffle else [])]

    def rest(self, context: Context) -> Node:
        if not self._rest:
            # With the draws of epoch 0 too, or the rest would depend on the lap in which a resume first asks for it.
            first_look = replace(context.frozen(), visit=(0,), error_budget=ErrorBudget(quiet=True))
            rest = _rest_after(first_look, self.child, self.count + self.gaps)
            self._rest.append(shuffled(rest, self.shuffle) if self.shuffle else rest)
        return self._rest[0]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self.rest(context).streamer.start(context, consumer)

    def stream(self, context: Context, position: Position) -> Stream:
        return self.rest(context).streamer.stream(context, position)

    def unread(self, context: Context, position: Position) -> float:
        return self.rest(context).streamer.unread(context, position)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        return self.rest(context).streamer.redistribute(context, positions, parts)


@dataclass(frozen=True, eq=False)
class Ration(Step, Cut):
    """`count` rows in all: each consumer gives its part of that number from its own share."""

    label = "ration"
    is_endless = False
    handles_rows = False
    counts_rows = True
    count: int

    def settings(self) -> list[object]:
        return [self.count]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        start, stop = even_part(self.count, consumer.total, consumer.number)
        return self._wrap(self.child.streamer.start(context, consumer), {"left": stop - start})

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        left = int(state["left"] or 0)
        for row in islice(rows, left):
            state["left"] = left = left - 1
            yield row

    def unread(self, context: Context, position: Position) -> int:
        return int(dict(expect(StepPosition, position).state)["left"] or 0)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        left = sum(self.unread(context, position) for position in positions)
        if not left:
            return [None] * parts
        inputs = self.child.streamer.divide(context, [self._unwrap(one).input for one in positions], parts)
        rations = (even_part(left, parts, part) for part in range(parts))
        return [self._wrap(mine, {"left": stop - start}) for mine, (start, stop) in zip(inputs, rations, strict=True)]


_NO_MORE: Element = object()


def sliced(node: Node, start: int, stop: int) -> Node:
    """Rows `start` to `stop` of what one process gets in epoch 0: the same records in every epoch, on any topology."""
    result = placed(node, start, stop)
    return result if node.is_dense else _remembering(result, Uncut(node, start, stop))


def _remembering(node: Node, uncut: Uncut) -> Node:
    """The tree with `uncut` noted on its topmost cut."""
    if isinstance(node, Cut):
        return replace(node, uncut=uncut)
    return node.with_inputs(_remembering(node.inputs[0], uncut))


def placed(node: Node, start: int, stop: int) -> Node:
    """The tree with a cut from `start` to `stop`, in which a skipped record counts as a row."""
    for rule in (slice_below_map, slice_by_index, take_from_endless, skip_by_finding_the_rest):
        if result := rule(node, start, stop):
            return result
    return reshuffle_later_epochs(RowSlice(node, start, stop))


def slice_below_map(node: Node, start: int, stop: int) -> Node | None:
    """`map(f).take(5)` becomes `take(5).map(f)`, so that `f` only sees those five."""
    return node.with_inputs(placed(node.inputs[0], start, stop)) if node.maps_each_row else None


def slice_by_index(node: Node, start: int, stop: int) -> Node | None:
    """`skip(1000)` on indexed shards is a seek."""
    return Slice(node, start, stop) if node.is_indexed else None


def take_from_endless(node: Node, start: int, stop: int) -> Node | None:
    """`repeat(None).take(1000)` is indexed if what it repeats is. If not, 4 readers give 250 rows each."""
    if not node.is_endless or start or stop == END:
        return None
    if isinstance(node, Repeat) and node.child.is_indexed:
        return Cycle(node.child, stop)
    return Ration(node, stop)


def skip_by_finding_the_rest(node: Node, start: int, stop: int) -> Node | None:
    """`filter(f).skip(10)` becomes `skip(37).filter(f)`, once the tenth kept row has proved to be record 37."""
    if stop == END and isinstance(node, Source | Filter) and not node.counts_rows:
        return SkipPast(node, start)
    return None


def _rest_after(context: Context, node: Node, count: int) -> Node:
    if isinstance(node, Source):
        return node.without_first(context, count)
    assert isinstance(node, Filter)
    passed = kept = 0
    rows = with_gaps(context, node.child)
    while kept < count and (row := next(rows, _NO_MORE)) is not _NO_MORE:
        kept += row is not None and bool(node.keep(context, row, passed))
        passed += 1
    return node.with_inputs(placed(node.child, passed, END))


def with_gaps(context: Context, node: Node) -> Iterator[Element]:
    """All rows of a lone reader, with None for each skipped record that a cut placed on `node` would count."""
    if node.is_indexed:
        return by_index(node).open(context, WHOLE, 0, END)
    if isinstance(node, Map) and node.maps_each_row:
        return node.op(context, with_gaps(context, node.child), 0)
    return node.streamer.read_all(context).rows


def sharded(node: Node, parts: int, index: int) -> Node:
    """`filter(f).shard(4, 1)` becomes `shard(4, 1).filter(f)`. It holds the same records in every epoch."""
    if node.maps_each_row or judges_each_row(node):
        return node.with_inputs(sharded(node.inputs[0], parts, index))
    if node.is_indexed:
        return Slice(node, part=(parts, index))
    if any(isinstance(step, RankSplit) and not step.is_indexed for step in node.walk()):
        node = RowSlice(node, 0, END)  # or the parts would depend on the number of workers
    return reshuffle_later_epochs(RankSplit(node, index, parts, "keep", fixed=True))


def reshuffle_later_epochs(node: Node) -> Node:
    """`shuffle().filter(f).take(100)` gives the same 100 rows in every epoch, and must not give them in one order."""
    shuffle = None if node.is_endless else inherited_shuffle(node)
    if shuffle is None:
        return node
    return ShuffleInMemory(node, shuffle.buffer_size, later_epochs_only=True, shuffle=shuffle)


def fixed_part(node: Node) -> list[object] | None:
    """For a step that `shard` has made, which part it selects."""
    is_part = (isinstance(node, Slice) and node.part) or (isinstance(node, RankSplit) and node.fixed)
    return node.settings() if is_part else None


def selecting_seeds(node: Node) -> list[int]:
    """The seeds of a pipeline that decide which records it holds, and not just their order."""
    seeds = []
    for step in node.walk():
        if isinstance(step, Slice) and step.part and isinstance(step.child, Shuffle):
            continue  # a part of a shuffle is a whole scope, in which a seed only moves records about
        if isinstance(step, Slice | RowSlice | SkipPast | Shuffle):
            seeds += step.child.seeds()
    return seeds
