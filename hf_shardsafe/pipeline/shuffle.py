"""`shuffle`: by the order of reading where the input is indexed, and else in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from hf_shardsafe.pipeline.chunks import ChunkOrigin, ChunkStep
from hf_shardsafe.pipeline.held_rows import brought_back, held_within
from hf_shardsafe.pipeline.node import NodeRead, OneInput, OnShuffle, ShuffleOptions, catalogs
from hf_shardsafe.pipeline.position import Position
from hf_shardsafe.pipeline.shuffle_windows import WindowReader
from hf_shardsafe.pipeline.streaming import Element, Row, Stream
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
class Shuffle(OneInput):
    """An indexed child in the order of `plan.shuffle`.

    With `kept`, only those runs of the child, which is how a slice of a shuffle is shuffled anew each epoch.
    """

    label = "shuffle"
    is_indexed = True
    on_shuffle = OnShuffle.ABSORB
    shuffle: ShuffleOptions = field(kw_only=True)
    kept: Runs | None = None
    _latest: _Latest = field(default_factory=_Latest, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size, *sorted({catalog.known.level for catalog in catalogs(self)})]

    def selecting_seeds(self) -> list[int]:
        return self.child.seeds()

    def length(self, session: Session, limit: int = END) -> int:
        return self.child.length(session, limit) if self.kept is None else min(self.kept.total, limit)

    def scattered(self, context: Context) -> Scattered:
        made_for, latest = (context.epoch, context.ranks), self._latest.scattered
        if latest is None or latest[0] != made_for:
            blocks, seekable = self.child.blocks(context.session, context.ranks)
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
        reader = WindowReader(self.child, self.shuffle.buffer_size, self.scattered(context).seekable)
        return chain.from_iterable(reader.read(context, self.order(context, scope), start - scope[0], stop - scope[0]))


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
        limits = min((catalog.storage.limits for catalog in catalogs(self)), key=context.buffer_bytes)
        return held_within(context, limits, context.buffer_bytes(limits), rows)

    def outputs(self, context: Context, chunk: list[Row], origin: ChunkOrigin) -> Iterable[Row]:
        if self.later_epochs_only and context.epoch == (0,):
            return chunk
        key = derive_key(self.shuffle.seed, context.epoch, origin.consumer, origin.first)
        return map(chunk.__getitem__, permutation(len(chunk), key).tolist())
