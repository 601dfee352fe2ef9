"""`interleave_datasets`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, starmap
from typing import NamedTuple

from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, by_index, cycled
from hf_shardsafe.pipeline.node import ManyInputs, Node, OnShuffle
from hf_shardsafe.pipeline.repeat import Repeat, UnreadLaps
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.mixture import Mixture, endless_draws
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session

FIRST_EXHAUSTED = "first_exhausted"
ALL_EXHAUSTED = "all_exhausted"
WITHOUT_REPLACEMENT = "all_exhausted_without_replacement"
#: Every record of every indexed source once, at rates in proportion to their lengths.
BLEND = "blend"


@storable
class UnreadMix(NamedTuple):
    """A mix's position: that of each source, with the `consumer` and the count `drawn` that fix the coming draws."""

    inputs: tuple[Position | None, ...]
    consumer: int = 0
    drawn: int = 0

    def has_passed(self, end: UnreadMix) -> bool:
        return all(map(has_passed, self.inputs, end.inputs))


@dataclass(frozen=True, eq=False)
class Mix(ManyInputs, Indexed, Streamer):
    """Interleaves its sources, in turns if it has no `shuffle`. Unless all are indexed, each consumer mixes its own."""

    on_shuffle = OnShuffle.EACH_INPUT
    probabilities: tuple[float, ...] | None
    strategy: str

    @property
    def is_indexed(self) -> bool:
        return all(child.is_indexed for child in self.children)

    @property
    def label(self) -> str:
        return "interleave" if self.is_indexed else "alternate"

    def settings(self) -> list[object]:
        return [self.probabilities, self.strategy]

    @property
    def is_endless(self) -> bool:
        endless = [child.is_endless for child in self.owed]
        return all(endless) if self.strategy == FIRST_EXHAUSTED else any(endless)

    @property
    def owed(self) -> tuple[Node, ...]:
        """For each source, the rows after which it has run out."""
        return self.children

    # Indexed sources.

    def lengths(self, session: Session) -> list[int]:
        return [by_index(child).length(session) for child in self.owed]

    def _mixture(self, session: Session) -> Mixture:
        def plan() -> Mixture:
            lengths = self.lengths(session)
            if self.strategy == BLEND:
                return Mixture([lengths])
            return Mixture.of(lengths, self.probabilities, self.strategy)

        return session.once((self, "mixture"), plan)

    def _key(self, context: Context) -> int | None:
        return derive_key(self.shuffle.seed, context.epoch) if self.shuffle else None

    def length(self, session: Session, limit: int = END) -> int:
        return min(self._mixture(session).total, limit)

    def run_out_at(self, session: Session) -> list[int]:
        """The index at which each source has given all that it owes, and the mix's own end."""
        mixture = self._mixture(session)

        def end_of(source: int, length: int) -> int:
            return bisect_left(range(mixture.total), length, key=lambda index: mixture.counts(index)[source])

        return [*starmap(end_of, enumerate(self.lengths(session))), mixture.total]

    def taken(self, context: Context, scope: Span, start: int, stop: int) -> list[NodeRead]:
        """What a read takes of each source. Indexes past a source's end stand for its later laps."""
        scope, stop = self.concrete(context.session, scope, stop)
        mixture, key = self._mixture(context.session), self._key(context)
        edges = [mixture.taken(scope, edge, key) for edge in (*scope, min(start, stop), stop)]
        return [
            NodeRead(child, context, (low, high), first, end)
            for child, low, high, first, end in zip(self.owed, *edges, strict=True)
        ]

    def in_laps(self, source: int, read: NodeRead) -> Iterator[NodeRead]:
        return cycled(read)

    def supplies(self, context: Context, scope: Span, start: int, stop: int) -> list[Iterator[NodeRead]]:
        """What each source contributes to a read."""
        return [self.in_laps(source, read) for source, read in enumerate(self.taken(context, scope, start, stop))]

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        return chain.from_iterable(self.supplies(context, scope, start, stop))

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        supplies = self.supplies(context.shared_by(len(self.children)), scope, start, stop)
        sources = [chain.from_iterable(map(NodeRead.open, supply)) for supply in supplies]
        scope, stop = self.concrete(context.session, scope, stop)
        draws = self._mixture(context.session).draws(scope, start, stop, self._key(context))
        return (next(sources[source]) for source in draws)

    # Streams.

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        """The children as they are drawn from: under "all_exhausted", one that ends begins again."""
        if self.strategy != ALL_EXHAUSTED:
            return self.children
        return tuple(child if child.is_endless else self.repeated(child) for child in self.children)

    def repeated(self, child: Node) -> Repeat:
        return Repeat(child, None)

    @property
    def wanted(self) -> list[int]:
        """The sources that are ever drawn."""
        return [n for n in range(len(self.children)) if not self.probabilities or self.probabilities[n]]

    def has_run_out(self, source: int, position: Position | None) -> bool:
        repeated = self.sources[source] is not self.owed[source]
        return position is None or (repeated and not expect(UnreadLaps, position).in_first_lap)

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        # Shares of whole batches would leave most readers none, and padding a small source would change its weight.
        consumer = consumer._replace(batch_size=1, remainder="keep")
        inputs = tuple(source.streamer.start(context, consumer) for source in self.sources)
        return UnreadMix(inputs, consumer.number)

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = MixCursor(self, context.shared_by(len(self.children)), expect(UnreadMix, position))
        return Stream(cursor.rows(), cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        inputs = expect(UnreadMix, position).inputs
        rows = 0.0
        for source in self.wanted:
            child, saved = self.owed[source], inputs[source]
            if saved is None or (child.is_endless and not self.is_endless):
                continue
            source_node = self.sources[source]
            if isinstance(source_node, Repeat) and source_node is not child:  # only the first lap is owed
                saved = source_node.first_lap(context, expect(UnreadLaps, saved))
            rows += child.streamer.total_unread(context, [saved])
        return rows

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        """The stopping strategy is applied to the job as a whole here."""
        saved = [expect(UnreadMix, position) for position in positions]
        ran_out = [all(self.has_run_out(n, one.inputs[n]) for one in saved) for n in self.wanted]
        if any(ran_out) if self.strategy == FIRST_EXHAUSTED else all(ran_out):
            return [None] * parts
        by_source = [
            source.streamer.divide(context, [one.inputs[number] for one in saved], parts)
            for number, source in enumerate(self.sources)
        ]
        drawn = max(one.drawn for one in saved)
        return [UnreadMix(inputs, number, drawn) for number, inputs in enumerate(zip(*by_source, strict=True))]


class _Lookahead:
    """Holds a stream's next row, since as in `datasets` a source runs out with its last row, and not after it."""

    def __init__(self, stream: Stream, peeks: bool) -> None:
        self._stream, self._peeks = stream, peeks
        self._row: Element = None
        self._before_row: Position | None = None
        self.ended = False

    def peek(self) -> None:
        if self._peeks and self._row is None and not self.ended:
            self._before_row = self._stream.position()  # which also holds if the next line raises
            self._row = next(self._stream.rows, None)
            if self._row is None:
                self.ended, self._before_row = True, None

    def take(self) -> Element:
        """The next row, or None at the end."""
        row, self._row, self._before_row = self._row, None, None
        if row is None and not self.ended:
            row = next(self._stream.rows, None)
            self.ended = row is None
        return row

    def position(self) -> Position | None:
        return self._before_row or self._stream.position()

    def lap(self) -> int:
        """For a repeated source: the lap of the row that is held."""
        after = self._stream.position()
        return END if after is None else expect(UnreadLaps, after).latest


class MixCursor:
    """Draws the rows of a mix. `latest_source` is the number of the source of the last row given."""

    def __init__(self, mix: Mix, context: Context, start: UnreadMix) -> None:
        self._mix, self._context, self._start = mix, context, start
        self._drawn, self.latest_source = start.drawn, 0
        self._wanted = mix.wanted
        self._streams = []
        for child, source, saved in zip(mix.owed, mix.sources, start.inputs, strict=True):
            peeks = mix.strategy != WITHOUT_REPLACEMENT and not child.is_endless
            self._streams.append(_Lookahead(source.streamer.resume(context, saved), peeks))
        self._repeated = [source is not child for source, child in zip(mix.sources, mix.owed, strict=True)]
        self._ran_out: set[int] = set()

    def _look_ahead(self, source: int) -> bool:
        """Returns whether the source has just run out."""
        stream = self._streams[source]
        if source in self._ran_out:
            return False
        stream.peek()
        if stream.ended or (self._repeated[source] and stream.lap() > 0):
            self._ran_out.add(source)
        return source in self._ran_out

    def _finished(self) -> bool:
        if self._mix.strategy == FIRST_EXHAUSTED:
            return bool(self._ran_out)
        return self._ran_out.issuperset(self._wanted)

    def rows(self) -> Iterator[Element]:
        mix = self._mix
        for source in self._wanted:
            self._look_ahead(source)
        if self._finished():
            return
        key = (mix.shuffle.seed, self._context.epoch, self._start.consumer) if mix.shuffle else None
        for source in endless_draws(mix.probabilities, len(mix.children), key, self._drawn):
            row = self._streams[source].take()
            self._drawn += 1
            if row is not None:
                self.latest_source = source
                yield row
            if self._look_ahead(source) and self._finished():
                return

    def position(self) -> UnreadMix | None:
        inputs = tuple(stream.position() for stream in self._streams)
        return UnreadMix(inputs, self._start.consumer, self._drawn) if any(inputs) else None
