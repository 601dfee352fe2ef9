"""Reading a byte range of one shard, in the way that suits the pass.

A range is either streamed, in long requests, or skimmed: only its headers and small members are read, and large
members are passed over or deferred.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import BULK_RECORD_BYTES, FAR, Batch, CorruptRecord, ParseOptions, Record, no_field
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.formats.deferred import SMALLEST_DEFERRED, Deferred, Spill
from hf_shardsafe.formats.restart_points import RestartPoints
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.reader.context import Context, Window
from hf_shardsafe.reader.deferring import Demand, already_fetched, drained, fetch_range
from hf_shardsafe.reader.prefetch import collect
from hf_shardsafe.reader.sizes import (
    SLOW_ONE_BY_ONE_BYTES,
    WORTH_SKIPPING_BYTES,
    has_long_members,
    held_bytes,
    leaves_most_unread,
    mention_large_window,
    spill_notice,
)
from hf_shardsafe.storage.prefetch import ReadAhead
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import File
from hf_shardsafe.storage.skimming import SKIM_CHUNK_BYTES, SkimmedFile

_SKIMMED_AHEAD = 64
_HEADERS_BYTES = 1 << 15


def read_range(
    context: Context, catalog: Catalog, number: int, start: int, stop: int | None, parsing: ParseOptions
) -> Iterator[Batch]:
    """The records of shard `number` from offset `start` to exactly `stop`, or to its end. No index is needed."""
    return RangeReader(context, catalog, number, parsing).batches(start, stop)


class RangeReader:
    """Reads one range. `entry` is the shard's index, where the offsets came from one."""

    def __init__(
        self, context: Context, catalog: Catalog, number: int, parsing: ParseOptions, entry: ShardIndex | None = None
    ) -> None:
        self._context, self._catalog, self._number, self._entry = context, catalog, number, entry
        self._parsing = catalog.with_rule_of(number, parsing)
        self._shard, self._limits = catalog.shards[number], catalog.storage.limits
        self._raw: File | None = None
        #: How the shard is compressed. None if it is not, and until reading has begun.
        self.codec: str | None = None
        self._record_bytes = held_bytes(catalog, parsing, catalog.record_bytes)
        window = context.window
        self._overfull = window is not None and window.records * self._record_bytes > window.room(self._limits)
        # Skimming a remote shard is quick only if its jumps are long, or an index lets many places be skimmed at once.
        skims_quickly = self._shard.is_local or entry is not None or has_long_members(catalog)
        self._selective = skims_quickly and leaves_most_unread(catalog, parsing)
        self._demand = Demand.of(context, catalog) if parsing.deferred and not self._shard.is_local else None

    @property
    def _waits_for_demand(self) -> bool:
        return self._demand is None or self._demand.waiting_pays

    @property
    def file_size(self) -> int | None:
        """The stored size, as the storage gives it once reading has begun."""
        return None if self._raw is None else self._raw.size

    def batches(
        self,
        start: int,
        stop: int | None,
        likely_end: int | None = None,
        *,
        start_is_guess: bool = False,
        record_offsets: Callable[[], list[int]] = list,
    ) -> Iterator[Batch]:
        """The records from offset `start` to exactly `stop`, or to the shard's end.

        `likely_end` is where the caller expects to stop reading. Nothing past it is fetched ahead.
        `start_is_guess` says that `start` was found by a search for a header, and may lie inside a nested archive.
        `record_offsets` gives the start of each record in the range, if an index has them at hand.
        """
        context, catalog = self._context, self._catalog
        compressed = self._entry.compression if self._entry else catalog.compressed
        can_skim = catalog.serves_ranges and not compressed
        skims = can_skim and (self._overfull or (self._selective and self._waits_for_demand))
        restarts = self._restarts(start, stop)
        if restarts and stop is not None:
            likely_end = restarts.stored_end(stop + SKIM_CHUNK_BYTES)  # a parser looks a little past its last header
        limit = likely_end if compressed or stop is None else stop
        with ExitStack() as cleanup:
            read_ahead = self._read_ahead(start, limit)
            if can_skim and not skims and limit and self._fetches_whole_records and (offsets := record_offsets()):
                read_ahead = read_ahead.cut_at(offsets, limit)
            self._raw = raw = cleanup.enter_context(closing(self._open(read_ahead, limit, skims)))
            self.codec = codec = self._codec(raw, start)
            parsing, chunk = self._parsing, context.chunk(catalog.record_bytes, self._limits, remote=catalog.remote)
            defers = catalog.serves_ranges and not codec
            if defers and self._overfull:
                self._mention_slow_fetches()
            if defers and (context.window or (self._selective and parsing.deferred)):
                parsing = replace(parsing, defer_payload=partial(self._defer, raw))
            # An inflater refers to itself, so until it is closed only the garbage collector could free its buffers.
            file = cleanup.enter_context(closing(InflatedFile(raw, codec, restarts))) if codec else raw
            chunk = SKIM_CHUNK_BYTES if skims else chunk
            if read_ahead.cuts:
                batches = self._in_pieces(file, [start, *read_ahead.cuts], stop, parsing)
            else:
                batches = catalog.shard_format.read(file, start, stop, parsing, chunk)
            if start_is_guess:
                batches = self._after_a_check(file, start, batches, chunk)
            if context.window and not defers:
                batches = map(partial(self._within_room, context.window), batches)
            yield from self._a_turn_ahead(batches) if skims and context.window and catalog.remote else batches

    @property
    def _fetches_whole_records(self) -> bool:
        """Whether this is a lane of a remote shuffle, whose short ranges are best parsed just as they come."""
        catalog, entry = self._catalog, self._entry
        is_lane = catalog.remote and self._context.lane_records > 0
        in_bulk = catalog.shard_format.parses_joined and not self._parsing.skip
        return is_lane and in_bulk and entry is not None and entry.size < entry.records * BULK_RECORD_BYTES

    def _in_pieces(self, file: File, edges: list[int], stop: int | None, parsing: ParseOptions) -> Iterator[Batch]:
        """Parses each range between two edges at once, in the memory that it was fetched into."""
        for first, end in pairwise(edges):
            until = stop if end == edges[-1] else end  # None has the shard's end checked
            yield from self._catalog.shard_format.read(file, first, until, parsing, end - first)

    def _read_ahead(self, start: int, limit: int | None) -> ReadAhead:
        is_plain = self._entry is not None and not self._entry.compression
        span_bytes = limit - start if is_plain and limit else FAR
        return self._context.read_ahead(self._catalog.record_bytes, self._limits, span_bytes)

    def _after_a_check(self, file: File, start: int, batches: Iterator[Batch], chunk: int) -> Iterator[Batch]:
        """Gives no batch until the first `chunk` bytes are parsed, and raises if they lie in a nested archive.

        Seen from inside, such an archive's end looks like damage. The headers before `start` tell the two apart.
        """
        held: list[Batch] = []
        try:
            for batch in batches:
                held.append(batch)
                record_bytes = (batch[-1].offset - batch[0].offset) // max(len(batch) - 1, 1)
                if batch[-1].offset + 2 * max(record_bytes, self._catalog.record_bytes) >= start + chunk:
                    break  # the rest of the chunk holds no whole record
        except ShardError:
            self._confirm_start(file, start, chunk)
            yield from held
            raise
        if self._parsing.skip and CorruptRecord in map(type, chain.from_iterable(held)):
            self._confirm_start(file, start, chunk)
        batch = []  # or it would keep alive what has been handed out
        yield from chain(drained(held), batches)

    def _confirm_start(self, file: File, start: int, chunk: int) -> None:
        """Raises MisalignedError unless the records from the shard's beginning lead to `start`."""
        headers_only = replace(self._parsing, wanted=no_field, skip=True, unsorted=True)
        for _ in self._catalog.shard_format.read(file, 0, start, headers_only, chunk):
            pass

    def _restarts(self, start: int, stop: int | None) -> RestartPoints | None:
        if self._entry is None or not self._entry.restart_points or (not start and stop is None):
            return None
        return Offsets(self._catalog, self._context.session).restarts(self._number, start)

    def _open(self, read_ahead: ReadAhead, limit: int | None, skims: bool) -> File:
        session, catalog = self._context.session, self._catalog
        if skims and not self._shard.is_local and (self._entry or self._context.window):
            return SkimmedFile(session, self._shard, catalog.storage, limit)
        if skims:  # a whole shard's reader begins with jumps, and reads ahead if its members come to be needed
            read_ahead = replace(read_ahead, first=_HEADERS_BYTES)
        return session.open(self._shard, catalog.storage, read_ahead, limit)

    def _codec(self, raw: File, start: int) -> str | None:
        session, catalog = self._context.session, self._catalog
        if self._entry is not None:
            return self._entry.compression
        if not start:
            return catalog.shard_format.compression(raw)
        return codec_of(session, catalog, self._number)

    def _defer(self, raw: File, field: str, offset: int, size: int) -> Deferred | None:
        parsing, window = self._parsing, self._context.window
        if size < SMALLEST_DEFERRED or raw.size is None or not (parsing.wanted is None or parsing.wanted(field)):
            return None
        if self._selective and parsing.deferred and size >= WORTH_SKIPPING_BYTES and parsing.deferred(field):
            payload = replace(self._deferred(offset, size), on_demand=True)
            if self._demand is None:
                return payload
            if self._waits_for_demand:
                return self._demand.watched(payload)
            if window is None:  # still a `Deferred`, so that it shows when less comes to be read
                return self._demand.watched(already_fetched(offset, raw.read(offset, size)))
        if window is None:
            return None
        room = window.room(self._limits)
        # Where the window is known not to fit, a record keeps only what fits its part of it.
        # Elsewhere the estimate may prove wrong, and the window is filled until there is no room.
        if size > room // window.records // 4 if self._overfull else window.held + size > room:
            window.defers = True
            return self._deferred(offset, size)
        window.held += size
        return None

    def _deferred(self, offset: int, size: int) -> Deferred:
        return Deferred(offset, size, partial(fetch_range, self._context.session, self._shard, self._catalog.storage))

    def _a_turn_ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches, with the lane's part of the next window skimmed ahead on another thread.

        Each record takes a request, so a window would be slow to fill if the lanes took turns.
        """
        pool, count = self._context.session.pool("skim"), self._context.lane_records or _SKIMMED_AHEAD
        ready = collect(batches, count)
        while (first := next(ready, None)) is not None:
            following = pool.submit(collect, batches, count)
            yield from chain([first], ready)
            ready = following.result()

    def _within_room(self, window: Window, batch: Batch) -> Batch:
        """Moves a batch's payloads to a temporary file if the window is full. It is for shards that cannot seek."""
        payloads = chain.from_iterable([item.payloads for item in batch if type(item) is Record])
        size = sum(map(len, filter(None, payloads)))
        if window.held + size <= window.room(self._limits):
            window.held += size
            return batch
        self._catalog.once.warn("window", spill_notice(self._limits))
        window.defers = True
        spill = window.spill = window.spill or Spill(self._catalog.once)
        return [
            item._replace(payloads=list(map(spill.put, item.payloads))) if type(item) is Record else item
            for item in batch
        ]

    def _mention_slow_fetches(self) -> None:
        catalog, window = self._catalog, self._context.window
        if window and catalog.remote and self._record_bytes < SLOW_ONE_BY_ONE_BYTES:
            window_bytes = self._record_bytes * window.records
            mention_large_window(catalog, window_bytes, "So each record is fetched on its own, which is slow.")


def open_for_a_look(session: Session, catalog: Catalog, number: int, search_bytes: int = 0) -> File:
    """Opens a shard of which only a few headers will be read, after a search through about `search_bytes`."""
    shard = catalog.shards[number]
    if shard.is_local or not catalog.serves_ranges:
        return session.open(shard, catalog.storage)
    return SkimmedFile(session, shard, catalog.storage, search_bytes=search_bytes)


def codec_of(session: Session, catalog: Catalog, number: int) -> str | None:
    """How the shard is compressed, if at all. It is looked up once in a pass."""

    def look() -> str | None:
        with closing(open_for_a_look(session, catalog, number)) as file:
            return catalog.shard_format.compression(file)

    return session.once((catalog, number, "codec"), look)
