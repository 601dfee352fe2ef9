"""A slice of rows that cannot be counted ahead: some rows of what a lone reader gets in the first epoch."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from hf_shardsafe.errors import warn
from hf_shardsafe.pipeline.rank_split import is_rank_split
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer, expect, storable
from hf_shardsafe.plan.runs import END, even_part
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.shard import traffic

_MOST_LANDMARKS = 2048
_WASTE_WORTH_A_WARNING = 64 << 20


@storable
class RowNumbers(NamedTuple):
    """The numbers of some rows, like `range(first, stop, step)`."""

    first: int
    stop: int
    step: int = 1

    def from_row(self, row: int) -> RowNumbers:
        passed = max(0, -(-(row - self.first) // self.step))
        return self._replace(first=self.first + passed * self.step)


@storable
class Landmark(NamedTuple):
    """The lone reader's position before the row with the number `row`."""

    row: int
    input: Position | None


@storable
class Landmarks(NamedTuple):
    """Evenly spaced, from the first row of a slice to where it really ends.

    `row_bytes` is how much was read for each row. It only decides how far a reader fetches ahead.
    """

    landmarks: tuple[Landmark, ...]
    seeds: tuple[int, ...]
    row_bytes: int


@storable
class UnreadRows(NamedTuple):
    """Read on from `reached`, and give the rows that are `wanted`."""

    reached: Landmark
    wanted: tuple[RowNumbers, ...]

    def has_passed(self, end: UnreadRows) -> bool:
        return self.reached.row >= end.reached.row


@dataclass(frozen=True, eq=False)
class RowSlice(Cut, Streamer):
    """The rows `first` to `end`.

    Each consumer reads them all and keeps those whose turn is its own. With landmarks, which one rank has `found`
    for the whole job, each goes straight to a part of its own.
    """

    label = "slice"
    counts_rows = True
    first: int
    end: int
    found: Landmarks | None = None

    @property
    def landmarks(self) -> tuple[Landmark, ...]:
        """A resume may bring other seeds than those that they were found with."""
        usable = self.found and self.found.seeds == tuple(self.child.seeds())
        return self.found.landmarks if self.found and usable else ()

    def settings(self) -> list[object]:
        return [self.first, None if self.end == END else self.end]

    @property
    def is_endless(self) -> bool:
        return self.end == END and self.child.is_endless

    def tied_to_topology(self) -> str:
        """Below, there is only a lone reader, unless each rank has its own."""
        return next((node.tied_to_topology() for node in self.child.walk() if is_rank_split(node)), "")

    def find_landmarks(self, context: Context) -> Landmarks:
        """Read the slice once."""
        read_before = traffic.total
        below = self.child.streamer.read_all(context.frozen())
        row = sum(1 for _ in islice(below.rows, self.first))
        landmarks, spacing = [Landmark(row, below.position())], 1
        while passed := sum(1 for _ in islice(below.rows, min(spacing, self.end - row))):
            row += passed
            landmarks.append(Landmark(row, below.position()))
            if len(landmarks) > _MOST_LANDMARKS:
                landmarks, spacing = landmarks[::2], 2 * spacing
        row_bytes = (traffic.total - read_before) // max(row, 1)
        return Landmarks(tuple(landmarks), tuple(self.child.seeds()), row_bytes)

    def _landmark_before(self, row: int) -> Landmark:
        return self.landmarks[bisect_right(self.landmarks, row, key=lambda landmark: landmark.row) - 1]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        if self.landmarks:
            first, last = self.landmarks[0].row, self.landmarks[-1].row
            if not consumer.number:
                self._mention_windows(consumer, last - first)
            start, stop = even_part(last + self.gaps - first, consumer.total, consumer.number)
            return _unread_rows(self._landmark_before(first + start), [RowNumbers(first + start, first + stop)])
        if consumer.total > 1 and not consumer.number:
            self._mention_cost(consumer)
        beginning = Landmark(0, self.child.streamer.start(context.frozen(), Consumer()))
        first, end = (self.first + self.gaps, END) if self.end == END else (self.first, self.end + self.gaps)
        return _unread_rows(beginning, [RowNumbers(first + consumer.number, end, consumer.total)])

    def _mention_windows(self, consumer: Consumer, rows: int) -> None:
        """Even with landmarks, a reader reads the whole shuffle window that its part begins in."""
        window = max((node.shuffle.buffer_size for node in self.child.walk() if node.shuffle), default=0)
        extra_rows = consumer.total * window
        extra_bytes = extra_rows * max(source.row_bytes for source in sources_of(self))
        if extra_rows > rows and extra_bytes > _WASTE_WORTH_A_WARNING:
            warn(
                f"For the {rows:,} rows of take(), each of the {consumer.total} readers reads a whole shuffle window "
                f"of up to {window:,} records: about {extra_bytes / 1e6:,.0f} MB in all. Lower the shuffle's "
                "buffer_size, or index the shards and call take() before filter()."
            )

    def _mention_cost(self, consumer: Consumer) -> None:
        if self.end == END:
            warn("Here skip() or shard() makes every reader read everything. Index the shards, and call it earlier.")
        elif consumer.world_size > 1:
            warn(
                f"These rows are not counted ahead, so each of the {consumer.total} readers of take() reads all "
                f"{self.end:,} of them. Split the dataset after the process group has started, which lets one rank "
                "find them for all, or index the shards and call take() before filter()."
            )

    def stream(self, context: Context, position: Position) -> Stream:
        saved = expect(UnreadRows, position)
        if self.found and self.landmarks:
            rows_to_read = max(numbers.stop for numbers in saved.wanted) - saved.reached.row
            context = replace(context, expected_bytes=rows_to_read * self.found.row_bytes)
        below = self.child.streamer.resume(context.frozen(), saved.reached.input)
        reached = saved.reached.row

        def rows() -> Iterator[Element]:
            nonlocal reached
            for wanted in heapq.merge(*(range(*numbers) for numbers in saved.wanted)):
                row = next(islice(below.rows, wanted - reached, None), None)
                if row is None:
                    reached = END
                    return
                reached = wanted + 1
                yield row

        def unread() -> Position | None:
            wanted = [numbers.from_row(reached) for numbers in saved.wanted]
            return _unread_rows(Landmark(reached, below.position()), wanted)

        return Stream(rows(), unread)

    def unread(self, context: Context, position: Position) -> float:
        saved = expect(UnreadRows, position)
        available = self.child.streamer.total_unread(context.frozen(), [saved.reached.input])
        return sum(min(len(range(*numbers)), available / numbers.step) for numbers in saved.wanted)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadRows, position) for position in positions]
        wanted = [numbers for one in saved for numbers in one.wanted]
        dealt: list[list[RowNumbers]] = [[] for _ in range(parts)]

        # Consumers that take turns up to the end want, between them, every row after the foremost.
        tails = [numbers for numbers in wanted if numbers.stop == self.end]
        if tails and all(numbers.step == len(tails) for numbers in tails) and not self.landmarks:
            foremost = max(numbers.first for numbers in tails)
            wanted = [numbers._replace(stop=foremost) if numbers in tails else numbers for numbers in wanted]
            for part in range(parts):
                dealt[part].append(RowNumbers(foremost + part, self.end, parts))

        wanted = [numbers for numbers in wanted if numbers.first < numbers.stop]
        ways = -(-parts // max(len(wanted), 1))
        finer = [
            RowNumbers(numbers.first + way * numbers.step, numbers.stop, numbers.step * ways)
            for numbers in wanted
            for way in range(min(ways, len(range(*numbers))))
        ]
        for part in range(parts):
            dealt[part] += finer[part::parts]

        known = sorted([*(one.reached for one in saved), *self.landmarks], key=lambda landmark: landmark.row)
        result: list[Position | None] = []
        for mine in dealt:
            earliest = min((numbers.first for numbers in mine), default=END)
            nearest = known[bisect_right(known, earliest, key=lambda landmark: landmark.row) - 1]
            result.append(_unread_rows(nearest, mine))
        return result


def _unread_rows(reached: Landmark, wanted: Sequence[RowNumbers]) -> UnreadRows | None:
    left = tuple(numbers for numbers in wanted if numbers.first < numbers.stop)
    return UnreadRows(reached, left) if left and reached.input is not None else None
