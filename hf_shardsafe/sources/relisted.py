"""Today's shards in the list and at the level that a saved run had, so that its positions mean the same records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, repeat
from typing import NamedTuple, TypeVar

import numpy as np

from hf_shardsafe.errors import StateError
from hf_shardsafe.index.discovery import IndexInfo, Level
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.indexed import first_at_once
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.streaming import Element, Position, Stream
from hf_shardsafe.plan.byte_ranges import ByteRange
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import WHOLE
from hf_shardsafe.plan.shuffle import LocalOrder
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.counted import CountedSource, Layout, ShardSpan
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.range_cursors import InOrderCursor, OpenWindow, Placed, ShuffledCursor, UnreadBytes
from hf_shardsafe.sources.ranged import RangedSource
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard

R = TypeVar("R", bound="Relisted")
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Relisted(Source):
    """The shards of `listing`. Without a `real` source it only lays out their order, and gives no records."""

    listing: Listing
    real: Source | None = None
    #: For each shard its number in `real`, or -1 for a hole.
    numbers: Integers = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.real,) if self.real else ()

    def with_inputs(self: R, *inputs: Node) -> R:
        return self if inputs == self.inputs else replace(self, real=inputs[0])  # type: ignore[arg-type]

    @cached_property
    def shards(self) -> Sequence[Shard]:
        real = self.real.shards if self.real else ()
        numbers = self.numbers.tolist() if self.real else repeat(-1)
        return [Shard(name) if at < 0 else real[at] for name, at in zip(self.listing.names, numbers, strict=False)]

    @property
    def limits(self) -> Limits:
        return self.real.limits if self.real else Limits()

    @property
    def row_bytes(self) -> int:
        return self.listing.row_bytes

    def held_bytes(self, session: Session) -> int:
        return self.real.held_bytes(session) if self.real else 1

    @property
    def level(self) -> Level:
        return self.listing.level

    @property
    def is_compressed(self) -> bool:
        return self.listing.is_compressed


class _Run(NamedTuple):
    """Indexes of the real source, and then so many records that are not there."""

    start: int
    stop: int
    missing: int


@dataclass(frozen=True, eq=False)
class RelistedCounts(Relisted, CountedSource):
    real: CountedSource | None = None
    #: Whether `real` has every record.
    is_whole: bool = True

    @property
    def is_dense(self) -> bool:
        return self.is_whole and super().is_dense

    def counts(self, session: Session) -> Integers:
        return self.listing.layout.counts

    def layout(self, session: Session) -> Layout:
        return self.listing.layout

    def read_spans(self, context: Context, spans: Iterable[ShardSpan]) -> Iterator[Element]:
        if (real := self.real) is None:
            return iter(())
        parts = (
            chain(real.open(context, WHOLE, start, stop) if start < stop else (), repeat(None, missing))
            for start, stop, missing in self._runs(real, context.session, spans)
        )
        return first_at_once(parts)

    def _runs(self, real: CountedSource, session: Session, spans: Iterable[ShardSpan]) -> Iterator[_Run]:
        """Neighbours are joined. A count from a sidecar may be higher than what damage has left of its shard."""
        counts, ends, run = real.counts(session), real.ends(session), None
        for span in spans:
            number = int(self.numbers[span.number])
            count = 0 if number < 0 else int(counts[number])
            first, stop = (int(ends[number]) - count + min(edge, count) for edge in (span.first, span.stop))
            missing = span.stop - span.first - (stop - first)
            if run and (run.stop, run.missing) == (first, 0):
                first = run.start
            elif run:
                yield run
            run = _Run(first, stop, missing)
        if run:
            yield run

    def read_shuffled(
        self, context: Context, order: LocalOrder, start: int, stop: int, seekable: bool
    ) -> Iterator[Element] | None:
        """Each block lies within a shard, so the real source can read the same order by its own means."""
        if self.real is None or not self.is_dense:
            return None
        ends, real_ends = self.ends(context.session), self.real.ends(context.session)

        def in_real(indexes: Integers) -> Integers:
            shards = ends.searchsorted(indexes, "right")
            moved: Integers = indexes - ends[shards] + real_ends[self.numbers[shards]]
            return moved

        return self.real.read_shuffled(context, order.moved(in_real), start, stop, seekable)


class _Missing(NamedTuple):
    """Keeps the place of a hole's record in an open window."""

    offset: int = -1


_MISSING = _Missing()


class _CursorWithHoles(ShuffledCursor):
    def _read_again(self, window: OpenWindow) -> list[Element]:
        assert isinstance(self._source, RelistedRanges)
        self._open(window.lanes)
        records: list[Element] = []
        for lane, count in zip(window.lanes, window.counts, strict=True):
            if self._source.numbers[lane.shard] < 0:
                records += [_MISSING] * count
            else:
                records += super()._read_again(window._replace(lanes=(lane,), counts=(count,)))
        return records


@dataclass(frozen=True, eq=False)
class RelistedRanges(Relisted, RangedSource):
    real: RangedSource | None = None

    def sizes(self, session: Session, probe: bool = True) -> list[int]:
        return self.listing.weights if probe else self.listing.lone_weights

    @property
    def stays_whole(self) -> bool:
        return self.listing.stays_whole

    @cached_property
    def _has_holes(self) -> bool:
        return bool((self.numbers < 0).any())

    def read_range(self, context: Context, byte_range: ByteRange) -> Iterator[Placed]:
        if self.real is None or (number := int(self.numbers[byte_range.shard])) < 0:
            return iter(())
        return self.real.read_range(context, byte_range._replace(shard=number))

    def chained(self, context: Context, readers: Iterable[Iterator[T]]) -> Iterator[T]:
        return self.real.chained(context, readers) if self.real else iter(())

    def completed(self, context: Context, records: list[Element]) -> Iterator[Element]:
        assert self.real
        if not self._has_holes:
            return self.real.completed(context, records)
        are_missing = [record is _MISSING for record in records]
        present = self.real.completed(context, [record for record in records if record is not _MISSING])
        records.clear()
        return (_MISSING if is_missing else next(present) for is_missing in are_missing)

    def _cursor(self, context: Context, start: UnreadBytes) -> InOrderCursor | ShuffledCursor:
        if self.shuffle is None or not self._has_holes:
            return super()._cursor(context, start)
        ranges = [one for queued in start.queue for one in self.expand(context, queued)]
        return _CursorWithHoles(context, self, start, ranges, self.left_out, self.shuffle.buffer_size)

    def stream(self, context: Context, position: Position) -> Stream:
        stream = super().stream(context, position)
        if not self._has_holes:
            return stream
        return stream._replace(rows=(record for record in stream.rows if record is not _MISSING))


@dataclass(frozen=True, eq=False)
class _CountedFromTheStart(IndexedShards):
    """For counts from a sidecar while damage is skipped. A record's number counts the sound ones before it."""

    is_dense = False

    def open(self, context: Context, scope: tuple[int, int], start: int, stop: int) -> Iterator[Element]:
        return CountedSource.open(self, context, scope, start, stop)

    def read_spans(self, context: Context, spans: Iterable[ShardSpan]) -> Iterator[Element]:
        for span in spans:
            records = self._records(context, [read_shard(context, self.catalog, span.number, self.parsing)])
            yield from islice(chain(records, repeat(None)), span.first, span.stop)


def relisted(listing: Listing, place: int) -> Relisted:
    return (RelistedRanges if listing.level == "bytes" else RelistedCounts)(listing, place=place)


def uncounted(source: ShardFiles) -> ByteRangeShards:
    """The source as it would be with no index."""
    known = IndexInfo("bytes", key_split=source.catalog.known.key_split)
    return ByteRangeShards(replace(source.catalog, known=known), source.parsing)


def _counted(source: ShardFiles, listing: Listing, numbers: Integers) -> IndexedShards:
    """A source that is no longer counted, with the counts that the state has. Its other shards count as empty."""
    counts, known = np.zeros(len(source.shards), np.int64), source.catalog.known
    counts[numbers[numbers >= 0]] = listing.layout.counts[numbers >= 0]
    listed = known.listed
    entries = listed.only((listed.column("records") == counts[listed.numbers]) & (listing.level == "offsets"))
    catalog = source.catalog.with_counts(replace(known, level="counts", entries=entries), counts)
    reads_from_the_start = source.parsing.skip and listing.level == "counts"
    return (_CountedFromTheStart if reads_from_the_start else IndexedShards)(catalog, source.parsing)


def bound(old: Relisted, source: Source, now: Listing, numbers: Integers) -> Source:
    """`old`, reading from `source`. `now` is the listing of that, and `numbers` has the place there of each shard."""
    listing, numbers = old.listing, numbers.copy()
    if listing.orders_like(now) and np.array_equal(numbers, np.arange(len(now))):
        return replace(source, shuffle=old.shuffle)
    numbers[listing.holes] = -1
    if old.is_indexed != source.is_indexed:
        if not isinstance(source, ShardFiles):
            raise StateError("Cannot resume: the state has these shards in a source of another kind.")
        source = _counted(source, listing, numbers) if old.is_indexed else uncounted(source)
    relisted = replace(old, real=replace(source, shuffle=None), numbers=numbers)
    if not isinstance(relisted, RelistedCounts):
        return relisted
    has_its_counts = not now.counts or np.array_equal(now.layout.counts[numbers], listing.layout.counts)
    return replace(relisted, is_whole=bool((numbers >= 0).all()) and has_its_counts)
