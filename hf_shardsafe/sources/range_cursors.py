"""Reading byte ranges, in order or shuffled, while keeping track of what is unread."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, TypeVar

from hf_shardsafe.errors import StateError, printable, redact
from hf_shardsafe.pipeline.streaming import Consumer, Element, storable
from hf_shardsafe.plan.byte_ranges import ByteRange, Place
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.plan.shuffle import WHOLE_SHARD_LANES, group_edges
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import drained
from hf_shardsafe.stopwatch import timed_reading
from hf_shardsafe.storage.shard import Shard

T = TypeVar("T")
#: A reader that expects so many slices reads a little over one at a time.
_SLICES_EXPECTED = 36
#: The fields of a `Place`. Naming them for every record would cost a tenth of the time.
PlaceFields = tuple[Any, ...]
#: Records, each after its place.
Placed = Iterable[tuple[PlaceFields, Element]]


@storable
class ShareRun(NamedTuple):
    """The ranges `first` to `stop` of the share that `consumer` got at the start of the epoch."""

    consumer: Consumer
    first: int
    stop: int


Queued = ByteRange | ShareRun


@storable
class OpenWindow(NamedTuple):
    """The first `counts` records of the `lanes`, permuted by `key`. Those from `start` to `stop` are still to come."""

    lanes: tuple[ByteRange, ...]
    counts: tuple[int, ...]
    key: int
    start: int
    stop: int


@storable
class UnreadBytes(NamedTuple):
    """The open windows come first, then the rest of the open `lanes`, then the `queue` less its first `opened` ranges.

    `key` and the number of the next `window` fix the permutations. `given` records of that one are done.
    """

    windows: tuple[OpenWindow, ...] = ()
    lanes: tuple[ByteRange, ...] = ()
    queue: tuple[Queued, ...] = ()
    opened: int = 0
    key: int = 0
    window: int = 0
    given: int = 0

    @property
    def progress(self) -> tuple[int, ...]:
        """Grows with every record that is given."""
        last = self.lanes[0].after if self.lanes else None
        in_windows = sum(window.stop - window.start for window in self.windows)
        return self.opened, self.window, last.offset if last else -1, -in_windows

    def has_passed(self, end: UnreadBytes) -> bool:
        return self.progress >= end.progress


class ReadsRanges(ABC):
    """How the cursors get at a source's records. Each record has an `offset`, which tells it apart in its shard."""

    @property
    @abstractmethod
    def shards(self) -> Sequence[Shard]: ...

    @property
    @abstractmethod
    def row_bytes(self) -> int: ...

    @abstractmethod
    def read_range(self, context: Context, byte_range: ByteRange) -> Iterator[Placed]:
        """The range's records with their places, in lists of any length."""

    def chained(self, context: Context, readers: Iterable[Iterator[T]]) -> Iterator[T]:
        """The readers' items in order. A remote source opens them ahead of their turn."""
        return timed_reading(chain.from_iterable(readers))

    def completed(self, context: Context, records: list[Element]) -> Iterator[Element]:
        """Hand out a window's records, with any payloads that were left for later. It empties the list."""
        return drained(records)


class _Cursor:
    """`ranges` is the queue, spelled out. `latest_shard` is the number of the shard of the last record given."""

    def __init__(
        self,
        context: Context,
        source: ReadsRanges,
        start: UnreadBytes,
        ranges: Sequence[ByteRange],
        left_out: frozenset[tuple[int, int]],
    ) -> None:
        self._context, self._source, self._start = context, source, start
        self._ranges, self._left_out = ranges, left_out
        self._opened = start.opened
        self.latest_shard = -1


class InOrderCursor(_Cursor):
    _lane: ByteRange | None = None
    _place: PlaceFields | None = None
    _ended = False

    def _numbered(self, byte_range: ByteRange, opened: int) -> Iterator[tuple[ByteRange, int, Placed]]:
        for batch in self._source.read_range(self._context, byte_range):
            yield byte_range, opened, batch

    def records(self) -> Iterator[Element]:
        first = self._start.opened
        resumed = (self._numbered(lane, first) for lane in self._start.lanes)
        queued = (self._numbered(one, number + 1) for number, one in enumerate(self._ranges[first:], first))
        left_out = self._left_out
        for lane, opened, batch in self._source.chained(self._context, chain(resumed, queued)):
            for self._place, record in batch:
                self._lane, self._opened, self.latest_shard = lane, opened, lane.shard
                if not left_out or (lane.shard, record.offset) not in left_out:
                    yield record
        self._ended = True

    def position(self) -> UnreadBytes | None:
        if self._ended:
            return None
        if self._lane is None or self._place is None:
            return self._start
        return self._start._replace(lanes=(self._lane._replace(after=Place(*self._place)),), opened=self._opened)


class ShuffledCursor(_Cursor):
    """Reads a group of ranges side by side. Each window takes as many records of each of these lanes."""

    def __init__(
        self,
        context: Context,
        source: ReadsRanges,
        start: UnreadBytes,
        ranges: Sequence[ByteRange],
        left_out: frozenset[tuple[int, int]],
        buffer_size: int,
    ) -> None:
        self._edges: list[int] = group_edges(len(ranges), WHOLE_SHARD_LANES, buffer_size).tolist()
        group_sizes = [end - first for first, end in pairwise(self._edges)]
        lanes = max(1, *group_sizes, *(len(window.lanes) for window in start.windows))
        super().__init__(context.for_lanes(lanes, buffer_size, may_defer=True), source, start, ranges, left_out)
        self._buffer_size = buffer_size
        self._windows, self._lanes = deque(start.windows), start.lanes
        self._window, self._given = start.window, start.given
        self._handed_out = 0  # of the first open window
        self._readers: dict[ByteRange, Iterator[tuple[PlaceFields, Element]]] = {}

    def _open(self, lanes: Sequence[ByteRange], context: Context | None = None) -> None:
        """Remote lanes begin their requests here."""
        context = context or self._context
        for lane in lanes:
            if lane not in self._readers:
                batches = self._source.chained(context, [self._source.read_range(context, lane)])
                self._readers[lane] = chain.from_iterable(batches)

    def _take(self, lane: ByteRange, count: int) -> tuple[list[Element], ByteRange | None]:
        """A lane's next records, and its rest, whose reader stays open."""
        reader = self._readers.pop(lane)
        taken = list(islice(reader, count))
        rest = None
        if len(taken) == count:
            last_place, _ = taken[-1]
            rest = lane._replace(after=Place(*last_place))
            self._readers[rest] = reader
        return [record for _, record in taken], rest

    def _read_again(self, window: OpenWindow) -> list[Element]:
        going_on = {lane._replace(after=None) for lane in self._lanes}
        for lane, count in zip(window.lanes, window.counts, strict=True):
            # Of a lane that has changed hands, little is fetched beyond the window's slice.
            short = replace(self._context, expected_bytes=_SLICES_EXPECTED * count * self._source.row_bytes or None)
            self._open([lane], None if lane._replace(after=None) in going_on else short)
        records = []
        for lane, count in zip(window.lanes, window.counts, strict=True):
            taken, rest = self._take(lane, count)
            if rest is None:
                url = printable(redact(self._source.shards[lane.shard].url))
                raise StateError(f"Cannot resume: {url} has changed, and holds fewer records than were read from it.")
            if rest not in self._lanes:
                del self._readers[rest]
            records += taken
        return records

    def _next_group(self) -> tuple[ByteRange, ...]:
        if self._opened == len(self._ranges):
            return ()
        return tuple(self._ranges[self._opened : self._edges[bisect_left(self._edges, self._opened) + 1]])

    def _read_window(self) -> tuple[OpenWindow, list[Element]]:
        self._open(self._lanes)
        width = max(1, self._buffer_size // len(self._lanes))
        records: list[Element] = []
        counts: dict[ByteRange, int] = {}
        rests = []
        for lane in self._lanes:
            taken, rest = self._take(lane, width)
            records += taken
            if taken:
                counts[lane] = len(taken)
            if rest:
                rests.append(rest)
        if len(rests) < len(self._lanes):
            self._open(self._next_group())  # its requests run while this group ends
        key = derive_key(self._start.key, bisect_left(self._edges, self._opened) - 1, self._window)
        window = OpenWindow(tuple(counts), tuple(counts.values()), key, self._given, len(records))
        self._lanes, self._window, self._given = tuple(rests), self._window + 1, 0
        return window, records

    def _hand_out(self, records: list[Element]) -> Iterator[Element]:
        window = self._windows[0]
        picks = permutation(len(records), window.key)[window.start : window.stop].tolist()
        shards = [lane.shard for lane, count in zip(window.lanes, window.counts, strict=True) for _ in range(count)]
        left_out, in_order = self._left_out, [records[pick] for pick in picks]
        records.clear()  # so that what has been handed out can be freed
        complete = self._source.completed(self._context, in_order)
        for pick, record in zip(picks, complete, strict=True):
            self._handed_out += 1
            self.latest_shard = shards[pick]
            if not left_out or (shards[pick], record.offset) not in left_out:
                yield record
        self._windows.popleft()
        self._handed_out = 0

    def records(self) -> Iterator[Element]:
        while self._windows:
            yield from self._hand_out(self._read_again(self._windows[0]))
        while self._lanes or self._opened < len(self._ranges):
            if not self._lanes:
                self._lanes, self._window = self._next_group(), 0
                self._opened += len(self._lanes)
            window, records = self._read_window()
            self._windows.append(window)
            yield from self._hand_out(records)

    def position(self) -> UnreadBytes | None:
        windows = list(self._windows)
        if windows:
            windows[0] = windows[0]._replace(start=windows[0].start + self._handed_out)
        unfinished = tuple(window for window in windows if window.start < window.stop)
        if not unfinished and not self._lanes and self._opened == len(self._ranges):
            return None
        start = self._start
        return UnreadBytes(unfinished, self._lanes, start.queue, self._opened, start.key, self._window, self._given)
