"""`concatenate_datasets`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from hf_shardsafe.pipeline.indexed import NodeRead, Rearranged, by_index, overlap
from hf_shardsafe.pipeline.node import ManyInputs, OnShuffle
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.plan.runs import END, WHOLE, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


@storable
class UnreadParts(NamedTuple):
    inputs: tuple[Position | None, ...]

    def has_passed(self, end: UnreadParts) -> bool:
        return all(map(has_passed, self.inputs, end.inputs))


def _unread_parts(inputs: Sequence[Position | None]) -> UnreadParts | None:
    return UnreadParts(tuple(inputs)) if any(inputs) else None


@dataclass(frozen=True, eq=False)
class Concat(ManyInputs, Rearranged, Streamer):
    """If one input is not indexed, each consumer reads its share of the first, then of the second, and so on."""

    @property
    def is_indexed(self) -> bool:
        return all(child.is_indexed for child in self.children)

    @property
    def label(self) -> str:
        return "concatenate" if self.is_indexed else "laps"

    def settings(self) -> list[object]:
        return [] if self.is_indexed else [1]

    @property
    def on_shuffle(self) -> OnShuffle:
        if len(self.children) == 1 and not self.is_indexed:
            return OnShuffle.EACH_INPUT
        return OnShuffle.BLEND_INPUTS if self.children else OnShuffle.STAY_ABOVE

    def length(self, session: Session, limit: int = END) -> int:
        total = 0
        for child in self.children:
            if total < limit:
                total += by_index(child).length(session, limit if limit == END else limit - total)
        return total

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        if scope == WHOLE and not start:  # needs no lengths, and so no scan
            return islice(
                chain.from_iterable(by_index(child).open(context, WHOLE, 0, stop) for child in self.children), stop
            )
        return super().open(context, scope, start, stop)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        first = 0
        for child in self.children:
            if first < stop:
                length = by_index(child).length(context.session)
                yield from overlap(NodeRead(child, context, scope, start, stop), first, length)
                first += length

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return _unread_parts([child.streamer.start(context, consumer) for child in self.children])

    def stream(self, context: Context, position: Position) -> Stream:
        inputs = list(expect(UnreadParts, position).inputs)
        streams: dict[int, Stream] = {}

        def rows() -> Iterator[Element]:
            for number, child in enumerate(self.children):
                streams[number] = child.streamer.resume(context, inputs[number])
                yield from streams[number].rows
                inputs[number] = streams.pop(number).position()

        def unread() -> Position | None:
            return _unread_parts([streams[n].position() if n in streams else saved for n, saved in enumerate(inputs)])

        return Stream(rows(), unread)

    def unread(self, context: Context, position: Position) -> float:
        inputs = zip(self.children, expect(UnreadParts, position).inputs, strict=True)
        return sum(child.streamer.total_unread(context, [saved]) for child, saved in inputs)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadParts, position).inputs for position in positions]
        by_input = [
            child.streamer.divide(context, [inputs[number] for inputs in saved], parts)
            for number, child in enumerate(self.children)
        ]
        return [_unread_parts(inputs) for inputs in zip(*by_input, strict=True)]
