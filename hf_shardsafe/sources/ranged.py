"""The base of a source whose shards are not counted, so that readers are given ranges of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.pipeline.in_flight import deal_held
from hf_shardsafe.pipeline.node import OnShuffle
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.streaming import Consumer, Position, Stream, Streamer, expect
from hf_shardsafe.plan.byte_ranges import ByteRange, RangeCutter, cut_blocks, widen
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.plan.shuffle import WHOLE_SHARD_LANES
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import (
    InOrderCursor,
    OpenWindow,
    Queued,
    ReadsRanges,
    ShareRun,
    ShuffledCursor,
    UnreadBytes,
)
from hf_shardsafe.storage.session import Session

_GUESSED_RECORD_BYTES = 4096


@dataclass
class _EpochOrder:
    """Keeps the parts that were asked for, since rebalancing needs those of the whole job, more than once."""

    whole: RangeCutter
    of_rank: dict[tuple[int, int], RangeCutter] = field(default_factory=dict)
    of_consumer: dict[Consumer, list[ByteRange]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class RangedSource(Source, ReadsRanges, Streamer):
    """A subclass writes `shards` and `read_range`. Splitting, shuffling and resuming follow from those.

    `left_out` holds the shard number and the offset of each record that `skip` has passed.
    """

    label = "bytes"
    on_shuffle = OnShuffle.ABSORB
    left_out: frozenset[tuple[int, int]] = field(default=frozenset(), kw_only=True)

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size] if self.shuffle else []

    def sizes(self, session: Session, probe: bool = True) -> list[int]:
        """Each shard's weight in the division. Without `probe`, no server is asked."""
        return session.once((self, "sizes"), lambda: [self.shard_bytes(n) or 1 for n in range(len(self.shards))])

    @property
    def stays_whole(self) -> bool:
        """Whether a shard can only be read from its start. It is then only shared if there are too few."""
        return True

    def prepare(self, session: Session, exchange: SharedScan | None) -> None:
        self.sizes(session)

    def _cutter(self, ranges: Sequence[ByteRange], sizes: Sequence[int]) -> RangeCutter:
        return RangeCutter(ranges, sizes, whole=self.stays_whole)

    def _epoch_order(self, context: Context, sizes: Sequence[int]) -> _EpochOrder:
        """All shards in a row. A shuffle scatters blocks of them, which evens out the ranks and mixes their batches."""
        made_for = context.epoch if self.shuffle else None, context.ranks
        latest: dict[object, _EpochOrder] = context.session.once((self, "order", id(sizes)), dict)
        if made_for not in latest:
            if self.shuffle and context.ranks > 1 and not self.stays_whole:
                ranges = cut_blocks(sizes, context.ranks, self.row_bytes)
            else:
                ranges = [ByteRange(number) for number in range(len(sizes))]
            if self.shuffle:
                ranges = _permuted(ranges, derive_key("scatter", context.epoch))
            latest.clear()
            latest[made_for] = _EpochOrder(self._cutter(ranges, sizes))
        return latest[made_for]

    def share(self, context: Context, consumer: Consumer) -> list[ByteRange]:
        """What a consumer reads, in the order that it opens them."""
        sizes = self.sizes(context.session, probe=consumer.total > 1)
        order = self._epoch_order(context, sizes)
        if consumer not in order.of_consumer:
            order.of_consumer[consumer] = self._cut_share(context, consumer, order, sizes)
        return order.of_consumer[consumer]

    def _cut_share(
        self, context: Context, consumer: Consumer, order: _EpochOrder, sizes: Sequence[int]
    ) -> list[ByteRange]:
        rank, world_size = consumer.rank, consumer.world_size
        if (rank, world_size) not in order.of_rank:
            turn = derive_key("scatter", context.epoch) if self.shuffle else 0  # even one shard then changes rank
            ranges = order.whole.part(world_size, (rank + turn) % world_size)
            order.of_rank[rank, world_size] = self._cutter(ranges, sizes)
        ranges = order.of_rank[rank, world_size].part(consumer.num_workers, consumer.worker)
        if not self.shuffle:
            return ranges
        if not self.stays_whole:
            ranges = widen(ranges, sizes, WHOLE_SHARD_LANES, self.row_bytes)
        return _permuted(ranges, self._key(context, consumer.number))

    def _key(self, context: Context, *consumer: object) -> int:
        return derive_key(self.shuffle.seed, context.epoch, *consumer) if self.shuffle else 0

    def expand(self, context: Context, queued: Queued) -> list[ByteRange]:
        if isinstance(queued, ByteRange):
            return [queued]
        return self.share(context, queued.consumer)[queued.first : queued.stop]

    def start(self, context: Context, consumer: Consumer) -> UnreadBytes | None:
        consumer = Consumer(consumer.rank, consumer.world_size, consumer.worker, consumer.num_workers)
        if not (count := len(self.share(context, consumer))):
            return None
        return UnreadBytes(queue=(ShareRun(consumer, 0, count),), key=self._key(context, consumer.number))

    def _cursor(self, context: Context, start: UnreadBytes) -> InOrderCursor | ShuffledCursor:
        ranges = [one for queued in start.queue for one in self.expand(context, queued)]
        if self.shuffle is None:
            return InOrderCursor(context, self, start, ranges, self.left_out)
        return ShuffledCursor(context, self, start, ranges, self.left_out, self.shuffle.buffer_size)

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = self._cursor(context, expect(UnreadBytes, position))
        return Stream(cursor.records(), cursor.position)

    def without_first(self, context: Context, count: int) -> RangedSource:
        """Without the first `count` records that a lone reader gets. A shard may be listed twice, so numbers count."""
        if (start := self.start(context, Consumer())) is None:
            return self
        cursor = self._cursor(context, start)
        passed = {(cursor.latest_shard, record.offset) for record in islice(cursor.records(), count)}
        return replace(self, left_out=self.left_out | passed)

    def unread(self, context: Context, position: Position) -> float:
        saved = expect(UnreadBytes, position)
        queued = [one for entry in saved.queue for one in self.expand(context, entry)]
        ranges = [*saved.lanes, *queued[saved.opened :]]
        in_windows = sum(window.stop - window.start for window in saved.windows)
        return in_windows + self._rows_in(self._cutter(ranges, self.sizes(context.session)))

    def _rows_in(self, ranges: RangeCutter) -> float:
        return ranges.total_bytes / (self.row_bytes or _GUESSED_RECORD_BYTES)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        saved = [expect(UnreadBytes, position) for position in positions]
        windows = [window for one in saved for window in one.windows]
        ranges: list[ByteRange] = []
        origins: dict[ByteRange, ShareRun] = {}
        for one in saved:
            ranges += one.lanes
            for byte_range, origin in self._unopened(context, one):
                ranges.append(byte_range)
                if origin:
                    origins[byte_range] = origin
        sizes = self.sizes(context.session)
        cutter = self._cutter(ranges, sizes)
        result: list[Position | None] = []
        lengths = [window.stop - window.start for window in windows]
        for part, cuts in enumerate(deal_held(lengths, parts, self._rows_in(cutter))):
            my_windows = tuple(_part_of(windows[cut.item], cut.start, cut.stop) for cut in cuts)
            my_ranges = cutter.part(parts, part)
            if self.shuffle and not self.stays_whole:
                my_ranges = widen(my_ranges, sizes, WHOLE_SHARD_LANES, self.row_bytes)
            queue = _compacted([origins.get(one, one) for one in my_ranges])
            key = self._key(context, part, saved[0].key)
            result.append(UnreadBytes(my_windows, queue=queue, key=key) if my_windows or queue else None)
        return result

    def _unopened(self, context: Context, saved: UnreadBytes) -> list[tuple[ByteRange, ShareRun | None]]:
        """The rest of the queue, each range with its place in a first share, if it has one."""
        found: list[tuple[ByteRange, ShareRun | None]] = []
        for queued in saved.queue:
            if isinstance(queued, ByteRange):
                found.append((queued, None))
            else:
                for index, one in enumerate(self.expand(context, queued), queued.first):
                    found.append((one, ShareRun(queued.consumer, index, index + 1)))
        return found[saved.opened :]


def _permuted(ranges: Sequence[ByteRange], key: int) -> list[ByteRange]:
    return [ranges[number] for number in permutation(len(ranges), key).tolist()]


def _part_of(window: OpenWindow, start: int, stop: int) -> OpenWindow:
    return window._replace(start=window.start + start, stop=window.start + stop)


def _compacted(queue: Sequence[Queued]) -> tuple[Queued, ...]:
    """Neighbours in a first share become one entry, which keeps a position small however many shards there are."""
    result: list[Queued] = []
    for queued in queue:
        last = result[-1] if result else None
        if (
            isinstance(last, ShareRun)
            and isinstance(queued, ShareRun)
            and (last.consumer, last.stop) == (queued.consumer, queued.first)
        ):
            result[-1] = last._replace(stop=queued.stop)
        else:
            result.append(queued)
    return tuple(result)
