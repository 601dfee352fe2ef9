"""`shuffle`: by the order of reading where the input is indexed, and else in memory.

`shuffled` puts a shuffle as low in the tree as each step's `on_shuffle` allows, so that it acts on reads and not on
rows. The shape of the tree decides the order of the records, so these rules are part of the state format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from hf_shardsafe.pipeline.batch import records_per_row
from hf_shardsafe.pipeline.chunks import ChunkOrigin, ChunkStep
from hf_shardsafe.pipeline.held_rows import brought_back, held_within
from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, by_index
from hf_shardsafe.pipeline.mix import BLEND, WITHOUT_REPLACEMENT, Mix
from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle, ShuffleOptions
from hf_shardsafe.pipeline.shuffle_windows import RowWindows
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.pipeline.streaming import Element, Position, Row, Stream
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.plan.runs import END, WHOLE, Runs, Span
from hf_shardsafe.plan.shuffle import LocalOrder, lane_count, scatter
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


class Scattered(NamedTuple):
    """The child's blocks in an epoch's order, and whether single records are cheap to seek to."""

    blocks: Runs
    seekable: bool


@dataclass
class _Latest:
    """The orders that were last asked for, each with what it was made for."""

    scattered: tuple[object, Scattered] | None = None
    order: tuple[object, LocalOrder] | None = None


@dataclass(frozen=True, eq=False)
class Shuffle(OneInput, Indexed):
    """An indexed child in the order of `plan.shuffle`.

    With `kept`, only those runs of the child, which is how a slice of a shuffle is shuffled anew each epoch.
    """

    label = "shuffle"
    on_shuffle = OnShuffle.ABSORB
    shuffle: ShuffleOptions = field(kw_only=True)
    kept: Runs | None = None
    _latest: _Latest = field(default_factory=_Latest, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size, *sorted({source.level for source in sources_of(self)})]

    def length(self, session: Session, limit: int = END) -> int:
        return by_index(self.child).length(session, limit) if self.kept is None else min(self.kept.total, limit)

    def scattered(self, context: Context) -> Scattered:
        made_for, latest = (context.epoch, context.ranks), self._latest.scattered
        if latest is None or latest[0] != made_for:
            blocks, seekable = by_index(self.child).blocks(context.session, context.ranks)
            blocks = blocks if self.kept is None else self.kept
            latest = self._latest.scattered = made_for, Scattered(scatter(blocks, context.epoch), seekable)
        return latest[1]

    def order(self, context: Context, scope: Span) -> LocalOrder:
        made_for, latest = (context.epoch, context.ranks, scope), self._latest.order
        if latest is None or latest[0] != made_for:
            blocks, seekable = self.scattered(context)
            key = derive_key(self.shuffle.seed, context.epoch, scope[0])
            order = LocalOrder(blocks.between(*scope), key, self.shuffle.buffer_size, lane_count(seekable))
            latest = self._latest.order = made_for, order
        return latest[1]

    def records(self, context: Context, scope: Span, start: int, stop: int) -> Runs:
        """The child's indexes that a read holds, in no particular order."""
        scope, stop = self.concrete(context.session, scope, stop)
        return self.order(context, scope).select(start - scope[0], stop - scope[0])

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        for first, end in self.records(context, scope, start, stop):
            yield NodeRead(self.child, context.frozen(), WHOLE, first, end)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        scope, stop = self.concrete(context.session, scope, stop)
        order, seekable = self.order(context, scope), self.scattered(context).seekable
        start, stop = start - scope[0], stop - scope[0]
        # What lies below was shuffled or sliced once and for all; only this step follows the epoch.
        below = context.frozen()
        if isinstance(self.child, Source) and (rows := self.child.read_shuffled(below, order, start, stop, seekable)):
            return rows
        return chain.from_iterable(RowWindows(by_index(self.child), order, start, stop, seekable).read(below))


@dataclass(frozen=True, eq=False)
class ShuffleInMemory(ChunkStep):
    """Permutes finished rows `size` at a time, where the order of reading cannot do it."""

    label = "windows"
    handles_rows = False
    on_shuffle = OnShuffle.BELOW_AND_ABOVE
    shuffle: ShuffleOptions = field(kw_only=True)
    #: For rows that a shuffle has already ordered for the first epoch.
    later_epochs_only: bool = False

    def stream(self, context: Context, position: Position) -> Stream:
        """The window gets one half of `buffer_bytes`, and the steps below share the other."""
        stream = super().stream(context.shared_by(2), position)
        return Stream(map(brought_back, stream.rows), stream.position)

    def gathered(self, context: Context, rows: Iterator[Row]) -> list[Row]:
        limits = min((source.limits for source in sources_of(self)), key=context.buffer_bytes)
        return held_within(context, limits, context.buffer_bytes(limits), rows)

    def outputs(self, context: Context, chunk: list[Row], origin: ChunkOrigin) -> Iterable[Row]:
        if self.later_epochs_only and context.epoch == (0,):
            return chunk
        key = derive_key(self.shuffle.seed, context.epoch, origin.consumer, origin.first)
        return map(chunk.__getitem__, permutation(len(chunk), key).tolist())


def shuffled(node: Node, options: ShuffleOptions) -> Node:
    return _RULES[node.on_shuffle](node, options)


def stay_above(node: Node, options: ShuffleOptions) -> Node:
    """`map(f, with_indices=True).shuffle()` stays as it is, since the indices must be those from before."""
    if node.is_indexed:
        return Shuffle(node, shuffle=options)
    return ShuffleInMemory(node, options.buffer_size, shuffle=options)


def move_below(node: Node, options: ShuffleOptions) -> Node:
    """`map(f).shuffle()` becomes `shuffle().map(f)`, so that the buffer holds records as they are stored."""
    return node.with_inputs(shuffled(node.inputs[0], options))


def below_and_above(node: Node, options: ShuffleOptions) -> Node:
    """`map(pack, batched=True).shuffle()` becomes `shuffle().map(pack, batched=True).shuffle()`.

    The lower one mixes the shards, and the upper one parts the rows that came out of one chunk.
    """
    return stay_above(move_below(node, options), options)


def absorb(node: Node, options: ShuffleOptions) -> Node:
    """`shuffle(seed=1).shuffle(seed=2)` becomes `shuffle(seed=2)`. Slices and unindexed shards shuffle themselves."""
    return replace(node, shuffle=options)


def each_input(node: Node, options: ShuffleOptions) -> Node:
    """`interleave([a, b]).shuffle()` becomes `interleave([a.shuffle(), b.shuffle()])`, with half a buffer each."""
    size = max(1, options.buffer_size // len(node.inputs))
    inputs = []
    for number, child in enumerate(node.inputs):
        seed = derive_key(options.seed, number) >> 11  # JSON holds 53 bits
        inputs.append(shuffled(child, replace(options, seed=seed, buffer_size=size)))
    return node.with_inputs(*inputs)


def blend_inputs(node: Node, options: ShuffleOptions) -> Node:
    """`concatenate([a, b]).shuffle()` becomes a random interleave of `a.shuffle()` and `b.shuffle()`, each row once."""
    strategy = BLEND if node.is_indexed else WITHOUT_REPLACEMENT
    return Mix(each_input(node, options).inputs, None, strategy, shuffle=options)


_RULES: dict[OnShuffle, Callable[[Node, ShuffleOptions], Node]] = {
    OnShuffle.STAY_ABOVE: stay_above,
    OnShuffle.MOVE_BELOW: move_below,
    OnShuffle.BELOW_AND_ABOVE: below_and_above,
    OnShuffle.ABSORB: absorb,
    OnShuffle.EACH_INPUT: each_input,
    OnShuffle.BLEND_INPUTS: blend_inputs,
}


def inherited_shuffle(node: Node) -> ShuffleOptions | None:
    """The shuffle below a step that fixes its order, with a buffer of about as many records."""
    if not (shuffles := node.shuffles()):
        return None
    return replace(shuffles[0], buffer_size=max(2, shuffles[0].buffer_size // records_per_row(node)))
