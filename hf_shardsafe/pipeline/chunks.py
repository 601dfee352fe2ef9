"""Steps that turn a chunk of rows into any number of rows: a batched `map`, and the base of others like it."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from hf_shardsafe.pipeline.checksum import fingerprint, have_moved, sample_of
from hf_shardsafe.pipeline.in_flight import (
    UNKNOWN_END,
    Between,
    InputStream,
    deal_held,
    falls_short,
    holder_has_passed,
    note_other_rows,
    rows_until,
)
from hf_shardsafe.pipeline.indexed import Numbering, indexes_in
from hf_shardsafe.pipeline.node import AppliesWork, Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.starvation import StarvationWatch
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, Stream, Streamer, expect, storable
from hf_shardsafe.pipeline.token_packing import leaves_rest
from hf_shardsafe.reader.context import Context

T = TypeVar("T")


def chunked(items: Iterator[T], size: int | None) -> Iterator[list[T]]:
    while chunk := list(islice(items, size)):
        yield chunk


@storable
class ChunkOrigin(NamedTuple):
    """All that it takes to make a chunk again: where it begins, for which consumer, and after how many rows."""

    input: Position
    consumer: int = 0
    first: int = 0


@storable
class OpenChunk(NamedTuple):
    """The outputs `start` to `stop` of a chunk are still to be given. It had `total`, with this `fingerprint`.

    Its input ran up to the position `end`. A `total` of 0 stands for input that has not been made into a chunk yet.
    """

    origin: ChunkOrigin
    start: int
    stop: int
    total: int
    fingerprint: int
    end: Position | None = UNKNOWN_END
    #: Checksums of a few outputs, which show whether values have changed places under the same keys.
    sample: tuple[int, ...] = ()

    def is_same_as(self, again: OpenChunk, inputs: list[Row], outputs: list[Row]) -> bool:
        """Whether a new making, from these inputs, has given the same outputs in the same order."""
        has_same_rows = (again.total, again.fingerprint) == (self.total, self.fingerprint)
        return has_same_rows and not have_moved(self.sample, outputs)


@storable
class UnreadChunks(NamedTuple):
    """The open chunks come first, then all from `next` on, less the first `given` outputs of that one."""

    open: tuple[OpenChunk, ...] = ()
    next: ChunkOrigin | None = None
    given: int = 0

    @property
    def input(self) -> Position | None:
        return self.next.input if self.next else None

    @property
    def rows_held(self) -> int:
        return sum(chunk.stop - chunk.start for chunk in self.open)

    def held_from(self) -> list[Between]:
        return [Between(chunk.origin.input, chunk.end) for chunk in self.open]

    def only_held(self) -> UnreadChunks:
        return UnreadChunks(self.open)

    def has_passed(self, end: UnreadChunks) -> bool:
        return holder_has_passed(self, end)


@dataclass(frozen=True, eq=False)
class ChunkStep(OneInput, Streamer):
    """A subclass writes `outputs`. A resume makes the current chunk again, and passes over what was given."""

    #: Rows in a chunk, or None for all of a consumer's.
    size: int | None
    #: Whether a last chunk of fewer than `size` rows gives nothing.
    drops_short_chunk: bool = field(default=False, kw_only=True)

    @abstractmethod
    def outputs(self, context: Context, chunk: list[Row], origin: ChunkOrigin) -> Iterable[Row]:
        """Must give the same rows each time that it is called for the same chunk."""

    def gathered(self, context: Context, rows: Iterator[Row]) -> list[Row]:
        """One chunk's rows, as `outputs` gets them."""
        return list(rows)

    @property
    def handles_rows(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return "chunks"

    def settings(self) -> list[object]:
        return [self.size]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        position = self.child.streamer.start(context, consumer)
        return position and UnreadChunks(next=ChunkOrigin(position, consumer.number))

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self, context, expect(UnreadChunks, position))
        return Stream(cursor.rows(), cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        saved = expect(UnreadChunks, position)
        return saved.rows_held + self.child.streamer.total_unread(context, [saved.input])

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadChunks, position) for position in positions]
        open_chunks = [chunk for one in saved for chunk in one.open]
        origins = [one.next for one in saved if one.next]
        inputs = self.child.streamer.divide(context, [origin.input for origin in origins], parts)
        first = max((origin.first for origin in origins), default=0)
        lengths = [chunk.stop - chunk.start for chunk in open_chunks]
        rows_after = self.child.streamer.total_unread(context, [origin.input for origin in origins]) if lengths else 0
        result: list[Position | None] = []
        for number, cuts in enumerate(deal_held(lengths, parts, rows_after)):
            mine = []
            for cut in cuts:
                chunk = open_chunks[cut.item]
                mine.append(chunk._replace(start=chunk.start + cut.start, stop=chunk.start + cut.stop))
            rest = inputs[number]
            following = None if rest is None else ChunkOrigin(rest, number, first)
            result.append(UnreadChunks(tuple(mine), following) if mine or following else None)
        return result


def _opened(step: ChunkStep, origin: ChunkOrigin, outputs: list[Row], end: Position | None) -> OpenChunk:
    """A single output is never left open, so it needs no fingerprint."""
    total = len(outputs)
    if total <= 1:
        return OpenChunk(origin, 0, total, total, 0, end)
    may_move_values = isinstance(step, Chunks) and not step.row_by_row
    return OpenChunk(origin, 0, total, total, fingerprint(outputs), end, sample_of(outputs) if may_move_values else ())


def _following(origin: ChunkOrigin, inputs: list[Row], end: Position | None) -> ChunkOrigin | None:
    return ChunkOrigin(end, origin.consumer, origin.first + len(inputs)) if end and inputs else None


class _Cursor:
    def __init__(self, step: ChunkStep, context: Context, start: UnreadChunks) -> None:
        self._step, self._context = step, context
        self._open, self._next, self._given = deque(start.open), start.next, start.given
        self._handed_out = 0  # of the first open chunk
        self._below = InputStream(step.child, context)

    def _make(self, origin: ChunkOrigin, end: Position | None = UNKNOWN_END) -> tuple[list[Row], list[Row], Stream]:
        """A chunk that stops at `end` at the latest, its outputs, and the input."""
        below = self._below.at(origin.input)
        rows = rows_until(below, end) if end else below.rows
        chunk = self._step.gathered(self._context, islice(rows, self._step.size))
        outputs = list(self._step.outputs(self._context, chunk, origin)) if chunk else []
        return chunk, outputs, below

    def _hand_out(self, outputs: list[Row]) -> Iterator[Row]:
        chunk = self._open[0]
        for index in range(chunk.start, chunk.stop - 1):
            self._handed_out += 1
            yield outputs[index]
        self._open.popleft()
        self._handed_out = 0
        yield outputs[chunk.stop - 1]

    def _finish_open_chunk(self) -> Iterator[Row]:
        """After a change of a filter below, the same number of rows may end before or after the chunk's old end."""
        saved = self._open[0]
        leads_to_next = len(self._open) == 1 and self._next is not None and self._next.input == saved.end
        inputs, outputs, below = self._make(saved.origin, UNKNOWN_END if leads_to_next else saved.end)
        following = _following(saved.origin, inputs, below.position())
        if leads_to_next:
            self._next = following
        elif following and len(inputs) == self._step.size and falls_short(below, saved.end):
            self._open.insert(1, OpenChunk(following, start=0, stop=1, total=0, fingerprint=0, end=saved.end))
        again = _opened(self._step, saved.origin, outputs, below.position())
        if saved.total and saved.is_same_as(again, inputs, outputs):
            again = again._replace(start=saved.start, stop=saved.stop, sample=saved.sample)
        elif saved.total:
            note_other_rows(self._context, "A batched function", saved.total - (saved.stop - saved.start))
        if outputs:
            self._open[0] = again
            yield from self._hand_out(outputs)
        else:
            self._open.popleft()

    def rows(self) -> Iterator[Row]:
        while self._open:
            yield from self._finish_open_chunk()
        watch = StarvationWatch.over(self._step.child, self._context, "A batched function")
        while origin := self._next:
            chunk, outputs, below = self._make(origin)
            if chunk and not outputs and len(chunk) != self._step.size and self._step.drops_short_chunk:
                return  # it stays unread, so that rebalancing can unite it with those of other consumers
            if not chunk and leaves_rest(self._step) and (rest := below.position()):
                self._next = origin._replace(input=rest)
                return
            first, self._given = self._given, 0
            self._next = _following(origin, chunk, end := below.position())
            if first < len(outputs):
                watch = None
                self._open.append(_opened(self._step, origin, outputs, end)._replace(start=first))
                yield from self._hand_out(outputs)
            elif watch:
                watch.nothing_yet()
            del chunk, outputs  # or two chunks would be held while the next is made

    def position(self) -> UnreadChunks | None:
        chunks = list(self._open)
        if chunks:
            chunks[0] = chunks[0]._replace(start=chunks[0].start + self._handed_out)
        return UnreadChunks(tuple(chunks), self._next, self._given) if chunks or self._next else None


@dataclass(frozen=True, eq=False)
class Chunks(ChunkStep, AppliesWork):
    """Calls `convert` with each chunk and the indices of its rows."""

    convert: Callable[[Context, list[Row], Sequence[int]], Iterable[Row]]
    numbering: Numbering = None
    #: Whether the outputs are just (some of) the inputs, so that shuffling the inputs is enough.
    row_by_row: bool = False

    @property
    def counts_rows(self) -> bool:
        return self.numbering is not None

    @property
    def on_shuffle(self) -> OnShuffle:
        if self.numbering:
            return OnShuffle.STAY_ABOVE
        return OnShuffle.MOVE_BELOW if self.row_by_row else OnShuffle.BELOW_AND_ABOVE

    @property
    def work(self) -> object:
        return self.convert

    def with_work(self, work: Any) -> Node:
        return self if work is self.convert else replace(self, convert=work)

    def tied_to_topology(self) -> str:
        is_tied = self.numbering == "reader"
        return "a batched or async function with indices, on uncounted rows" if is_tied else super().tied_to_topology()

    def outputs(self, context: Context, chunk: list[Row], origin: ChunkOrigin) -> Iterable[Row]:
        if self.numbering == "dataset":
            return self.convert(context, chunk, list(islice(indexes_in(origin.input), len(chunk))))
        return self.convert(context, chunk, range(origin.first, origin.first + len(chunk)))
