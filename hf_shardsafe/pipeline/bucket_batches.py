"""Batches of alike rows. `plan/buckets.py` chooses them; this step remembers where the waiting rows came from.

The input is thought of in stretches of up to 128 rows. A position names each stretch that still has a waiting row:
where it begins, and which of its rows wait. A resume reads those stretches again, on this consumer or on any other.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from hf_shardsafe.errors import Once, warn
from hf_shardsafe.pipeline.batch import MakesBatches, to_columns
from hf_shardsafe.pipeline.checksum import note_unrepeatable
from hf_shardsafe.pipeline.held_rows import weighed
from hf_shardsafe.pipeline.node import OneInput, OnShuffle
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, Stream, Streamer, expect, storable
from hf_shardsafe.plan.buckets import BucketLimits, Buckets, Choice, Waiting
from hf_shardsafe.plan.runs import cut_evenly
from hf_shardsafe.reader.context import Context

#: The column in which the step below hands over each row's `Traits`.
TRAITS = "__bucket__"
_STRETCH_ROWS = 128
_ROWS_IN_A_USUAL_BATCH = 16
_BUFFERS_READ_QUIETLY = 10


class Traits(NamedTuple):
    key: Hashable
    length: float
    record_key: str


@storable
class Stretch(NamedTuple):
    """`rows` rows from `input` on. Bit i of the hex number `waiting` is set if row i has not been given out."""

    input: Position
    rows: int
    checksum: int
    waiting: str

    def waiting_rows(self) -> list[int]:
        mask = int(self.waiting, 16)
        return [index for index in range(self.rows) if mask >> index & 1]

    def with_only(self, indexes: Sequence[int]) -> Stretch:
        return self._replace(waiting=f"{sum(1 << index for index in indexes):x}")


@storable
class UnreadBuckets(NamedTuple):
    stretches: tuple[Stretch, ...] = ()
    input: Position | None = None


@dataclass(frozen=True, eq=False)
class BucketBatches(OneInput, Streamer, MakesBatches):
    label = "buckets"
    handles_rows = True
    on_shuffle = OnShuffle.MOVE_BELOW

    limits: BucketLimits

    @property
    def rows_per_batch(self) -> int:
        return self.limits.batch_size or _ROWS_IN_A_USUAL_BATCH

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        position = self.child.streamer.start(context, consumer)
        return position and UnreadBuckets(input=position)

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self, context, expect(UnreadBuckets, position))
        return Stream(cursor.batches(), cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        saved = expect(UnreadBuckets, position)
        waiting = sum(len(stretch.waiting_rows()) for stretch in saved.stretches)
        return (waiting + self.child.streamer.total_unread(context, [saved.input])) / self.rows_per_batch

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadBuckets, position) for position in positions]
        stretches = [stretch for one in saved for stretch in one.stretches]
        waiting = [stretch.waiting_rows() for stretch in stretches]
        inputs = self.child.streamer.divide(context, [one.input for one in saved], parts)
        result: list[Position | None] = []
        for cuts, rest in zip(cut_evenly(list(map(len, waiting)), parts), inputs, strict=True):
            mine = tuple(stretches[cut.item].with_only(waiting[cut.item][cut.start : cut.stop]) for cut in cuts)
            result.append(UnreadBuckets(mine, rest) if mine or rest else None)
        return result


@dataclass(eq=False)
class _OpenStretch:
    """A `Stretch` that can change."""

    input: Position
    rows: int = 0
    checksum: int = 0
    waiting: int = 0

    def frozen(self) -> Stretch:
        return Stretch(self.input, self.rows, self.checksum, f"{self.waiting:x}")


class _Held(NamedTuple):
    row: Row
    stretch: _OpenStretch
    bit: int


def _checksum(row: Row, so_far: int) -> int:
    return zlib.crc32(row[TRAITS].record_key.encode(errors="replace"), so_far)


class _Cursor:
    def __init__(self, step: BucketBatches, context: Context, start: UnreadBuckets) -> None:
        self._step, self._context = step, context
        resumed = (_OpenStretch(s.input, s.rows, s.checksum, int(s.waiting, 16)) for s in start.stretches)
        self._stretches = dict.fromkeys(resumed)  # a set that keeps its order
        self._resumed_rows = sum(stretch.waiting.bit_count() for stretch in self._stretches)
        self._input = start.input
        self._below: Stream | None = None
        self._is_reading_input = False
        self._buckets = Buckets(step.limits)
        self._held: dict[int, _Held] = {}

    def _stream_at(self, position: Position) -> Stream:
        if self._below is None or self._below.position() != position:
            self._below = self._step.child.streamer.stream(self._context, position)
        return self._below

    def _read_again(self, stretch: _OpenStretch) -> Iterator[_Held]:
        kept, checksum, count = [], 0, 0
        for count, row in enumerate(islice(self._stream_at(stretch.input).rows, stretch.rows), 1):
            checksum = _checksum(row, checksum)
            if stretch.waiting & (bit := 1 << (count - 1)):
                kept.append(_Held(weighed(row)[0], stretch, bit))
        if (count, checksum) != (stretch.rows, stretch.checksum):
            effect = f"So the {self._resumed_rows} rows that waited for this reader are replaced by others"
            note_unrepeatable(self._context, "bucket_batches()", effect)
            stretch.rows, stretch.checksum, stretch.waiting = count, checksum, sum(held.bit for held in kept)
        yield from kept

    def _read_input(self, position: Position | None) -> Iterator[_Held]:
        while position is not None:
            below, stretch = self._stream_at(position), _OpenStretch(position)
            self._is_reading_input = True
            for row in islice(below.rows, _STRETCH_ROWS):
                bit = 1 << stretch.rows
                if not stretch.waiting:  # it is new, or was dropped when its last waiting row left
                    self._stretches[stretch] = None
                stretch.rows += 1
                stretch.checksum = _checksum(row, stretch.checksum)
                stretch.waiting |= bit
                yield _Held(row, stretch, bit)
            position = below.position() if stretch.rows == _STRETCH_ROWS else None

    def _rows(self) -> Iterator[_Held]:
        read_again = sum(stretch.rows for stretch in self._stretches)
        if read_again > _BUFFERS_READ_QUIETLY * self._step.limits.buffer_size:
            warn(
                f"bucket_batches() reads {read_again:,} rows again to find the {self._resumed_rows} that were waiting. "
                "Records with rare keys wait long: give those the key of a common one."
            )
        for stretch in list(self._stretches):
            yield from self._read_again(stretch)
        yield from self._read_input(self._input)

    def batches(self) -> Iterator[Row]:
        for arrival, held in enumerate(self._rows()):
            traits: Traits = held.row.pop(TRAITS)
            row, nbytes = weighed(held.row)
            self._held[arrival] = _Held(row, held.stretch, held.bit)
            self._buckets.add(Waiting(traits.length, arrival, traits.key, nbytes))
            while choice := self._buckets.take():
                yield self._collated(choice)
        while choice := self._buckets.take(input_has_ended=True):
            yield self._collated(choice)

    def _collated(self, choice: Choice) -> Row:
        if choice.was_forced:
            self._mention_short_batch(choice)
        chosen = [self._held.pop(one.arrival) for one in choice.rows]
        for held in chosen:
            held.stretch.waiting &= ~held.bit
            if not held.stretch.waiting:
                del self._stretches[held.stretch]
        return to_columns([held.row for held in chosen])

    def _mention_short_batch(self, choice: Choice) -> None:
        rows = len(self._buckets) + len(choice.rows)
        megabytes = (self._buckets.nbytes + sum(row.nbytes for row in choice.rows)) / 1e6
        limit = "buffer_size=" if rows >= self._step.limits.buffer_size else 'limits={"buffer_bytes": ...}'
        self._context.session.once("bucket warnings", Once).warn(
            "short",
            f"bucket_batches() holds {rows} waiting rows ({megabytes:.0f} MB), and they fill no batch. So it gives "
            f"short ones, the first of {len(choice.rows)} row(s). Use fewer keys or smaller batches, or raise {limit}.",
        )

    def position(self) -> UnreadBuckets | None:
        rest = self._below.position() if self._below and self._is_reading_input else self._input
        stretches = tuple(stretch.frozen() for stretch in self._stretches if stretch.waiting)
        return UnreadBuckets(stretches, rest) if stretches or rest else None
