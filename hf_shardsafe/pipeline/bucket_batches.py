"""Batches of alike rows. `plan/buckets.py` chooses them; this step remembers where the waiting rows came from.

The input is thought of in stretches of up to 128 rows. A position names each stretch that still has a waiting row:
where it begins and ends, and which of its rows wait. A resume reads those again, on this consumer or on any other.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from hf_shardsafe.errors import Once, warn
from hf_shardsafe.formats.deferred import Spill
from hf_shardsafe.pipeline.batch import MakesBatches, to_columns
from hf_shardsafe.pipeline.checksum import row_checksum
from hf_shardsafe.pipeline.held_rows import brought_back, spilled, weighed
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
from hf_shardsafe.pipeline.node import OneInput, OnShuffle
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, Stream, Streamer, expect, storable
from hf_shardsafe.plan.buckets import BucketLimits, Buckets, Choice, Waiting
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
    """`rows` rows from `input` up to `end`. Bit i of the hex number `waiting` is set if row i has not been given out.

    `checksum` covers the rows' keys, and `contents` the values of those that are not one record each.
    """

    input: Position
    rows: int
    checksum: int
    waiting: str
    end: Position | None = UNKNOWN_END
    contents: int = 0

    def waiting_rows(self) -> list[int]:
        mask = int(self.waiting, 16)
        return [index for index in range(self.rows) if mask >> index & 1]

    def with_only(self, indexes: Sequence[int]) -> Stretch:
        return self._replace(waiting=f"{sum(1 << index for index in indexes):x}")


@storable
class UnreadBuckets(NamedTuple):
    stretches: tuple[Stretch, ...] = ()
    input: Position | None = None

    @property
    def rows_held(self) -> int:
        return sum(int(stretch.waiting, 16).bit_count() for stretch in self.stretches)

    def held_from(self) -> list[Between]:
        return [Between(stretch.input, stretch.end) for stretch in self.stretches]

    def only_held(self) -> UnreadBuckets:
        return UnreadBuckets(self.stretches)

    def has_passed(self, end: UnreadBuckets) -> bool:
        return holder_has_passed(self, end)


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
        return (saved.rows_held + self.child.streamer.total_unread(context, [saved.input])) / self.rows_per_batch

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadBuckets, position) for position in positions]
        stretches = [stretch for one in saved for stretch in one.stretches]
        waiting = [stretch.waiting_rows() for stretch in stretches]
        inputs = self.child.streamer.divide(context, [one.input for one in saved], parts)
        rows_after = self.child.streamer.total_unread(context, [one.input for one in saved])
        result: list[Position | None] = []
        for cuts, rest in zip(deal_held(list(map(len, waiting)), parts, rows_after), inputs, strict=True):
            mine = tuple(stretches[cut.item].with_only(waiting[cut.item][cut.start : cut.stop]) for cut in cuts)
            result.append(UnreadBuckets(mine, rest) if mine or rest else None)
        return result


#: The checksum of a stretch that stands for input which has not been read yet.
_UNREAD = -1


@dataclass(eq=False)
class _OpenStretch:
    """A `Stretch` that can change."""

    input: Position
    rows: int = 0
    checksum: int = 0
    waiting: int = 0
    end: Position | None = None
    contents: int = 0

    @classmethod
    def of(cls, saved: Stretch) -> _OpenStretch:
        return cls(saved.input, saved.rows, saved.checksum, int(saved.waiting, 16), saved.end, saved.contents)

    @property
    def is_open(self) -> bool:
        """Whether the next row may be added to it."""
        return bool(self.waiting) and self.rows < _STRETCH_ROWS

    def frozen(self) -> Stretch:
        return Stretch(self.input, self.rows, self.checksum, f"{self.waiting:x}", self.end, self.contents)

    def add(self, given: Row) -> _Held:
        """Count a row that waits."""
        bit, traits = 1 << self.rows, given.pop(TRAITS)
        self.rows += 1
        self.waiting |= bit
        self.checksum = zlib.crc32(traits.record_key.encode(errors="replace"), self.checksum)
        if (origin := origin_of(given)) is None or origin.part is not None:
            self.contents = row_checksum(given, self.contents)
        row, nbytes = weighed(given)
        return _Held(row, nbytes, traits, self, bit)

    def is_same_as(self, again: _OpenStretch) -> bool:
        return (self.rows, self.checksum) == (again.rows, again.checksum) and self.contents in (0, again.contents)


class _Held(NamedTuple):
    row: Row
    nbytes: int
    traits: Traits
    stretch: _OpenStretch
    bit: int


class _Cursor:
    def __init__(self, step: BucketBatches, context: Context, start: UnreadBuckets) -> None:
        self._step, self._context = step, context
        self._stretches = dict.fromkeys(map(_OpenStretch.of, start.stretches))  # a set that keeps its order
        self._to_read_again = deque(self._stretches)
        self._resumed_rows = start.rows_held
        self._input = start.input
        self._below = InputStream(step.child, context)
        #: The stretch that new rows are added to, once the saved ones have been read again.
        self._latest: _OpenStretch | None = None
        self._buckets = Buckets(step.limits)
        self._held: dict[int, _Held] = {}
        self._bytes_in_memory = 0

    def _read_again(self, saved: _OpenStretch) -> list[_Held]:
        """The rows that waited. If the stretch now has other rows, it is read once more, and all of them wait."""
        below, again = self._below.at(saved.input), _OpenStretch(saved.input)
        rows = map(again.add, islice(rows_until(below, saved.end), saved.rows))
        kept = [held._replace(stretch=saved) for held in rows if saved.waiting & held.bit]
        if saved.is_same_as(again):
            saved.end, saved.contents = below.position(), again.contents
            return kept
        note_other_rows(self._context, "bucket_batches()", saved.rows - saved.waiting.bit_count())
        saved.checksum = _UNREAD
        return self._read_unread(saved)

    def _read_unread(self, unread: _OpenStretch) -> list[_Held]:
        """Make a stretch of its first rows. After a change of a filter below, more may follow before its end."""
        below, stretch = self._below.at(unread.input), _OpenStretch(unread.input)
        rows = list(map(stretch.add, islice(rows_until(below, unread.end), unread.rows)))
        stretch.end = below.position()
        if rows:
            self._stretches[stretch] = None
        if stretch.end and len(rows) == unread.rows and falls_short(below, unread.end):
            unread.input, unread.waiting = stretch.end, 1
            self._to_read_again.appendleft(unread)
        else:
            del self._stretches[unread]
        return rows

    def _read_input(self, position: Position | None) -> Iterator[_Held]:
        """A resume goes on with the last stretch, so that it reaches the same positions as an unbroken run."""
        stretch = next(reversed(self._stretches), None)
        while position is not None:
            below = self._below.at(position)
            if not (stretch and stretch.end == position and stretch.is_open):
                stretch = _OpenStretch(position)
            self._latest = stretch
            for row in below.rows:
                self._stretches[stretch] = None  # it is dropped when its last waiting row leaves
                yield stretch.add(row)
                if not stretch.is_open:
                    break
            else:
                stretch.end = below.position()
                return
            position = stretch.end = below.position()

    def _rows(self) -> Iterator[_Held]:
        read_again = sum(stretch.rows for stretch in self._stretches)
        if read_again > _BUFFERS_READ_QUIETLY * self._step.limits.buffer_size:
            warn(
                f"bucket_batches() reads {read_again:,} rows again to find the {self._resumed_rows} that were waiting. "
                "Records with rare keys wait long: give those the key of a common one."
            )
        while self._to_read_again:
            stretch = self._to_read_again.popleft()
            yield from self._read_unread(stretch) if stretch.checksum == _UNREAD else self._read_again(stretch)
        yield from self._read_input(self._input)

    def batches(self) -> Iterator[Row]:
        for arrival, held in enumerate(self._rows()):
            self._held[arrival] = self._within_share(arrival, held)
            self._buckets.add(Waiting(held.traits.length, arrival, held.traits.key, held.nbytes))
            while choice := self._buckets.take():
                yield self._collated(choice)
        while choice := self._buckets.take(input_has_ended=True):
            yield self._collated(choice)

    def _within_share(self, arrival: int, held: _Held) -> _Held:
        """The batches must not depend on how many streams share `buffer_bytes`, so rows past a share wait in a file."""
        limits = self._step.limits
        if not arrival % limits.buffer_size:  # a file only shrinks by being dropped
            self._spill = Spill(self._context.session.once("bucket warnings", Once))
        sharers = self._context.sharers
        if sharers > 1 and self._bytes_in_memory + held.nbytes > limits.buffer_bytes // sharers:
            return held._replace(row=spilled(held.row, self._spill), nbytes=0)
        self._bytes_in_memory += held.nbytes
        return held

    def _collated(self, choice: Choice) -> Row:
        if choice.was_forced:
            self._mention_short_batch(choice)
        chosen = [self._held.pop(one.arrival) for one in choice.rows]
        for held in chosen:
            self._bytes_in_memory -= held.nbytes
            held.stretch.waiting &= ~held.bit
            if not held.stretch.waiting:
                del self._stretches[held.stretch]
        return to_columns([brought_back(held.row) for held in chosen])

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
        rest = self._input
        if self._below.latest and self._latest:
            self._latest.end = rest = self._below.latest.position()
        stretches = tuple(stretch.frozen() for stretch in self._stretches if stretch.waiting)
        return UnreadBuckets(stretches, rest) if stretches or rest else None
