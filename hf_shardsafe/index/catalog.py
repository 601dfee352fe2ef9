"""A split's shards, with their counts and offsets fetched or scanned on demand."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from hf_shardsafe.errors import Once, StaleIndexError, StorageError, printable, redact
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.formats.gzip_blocks import can_find_blocks
from hf_shardsafe.formats.restart_points import RestartPoints, decode_points
from hf_shardsafe.index.cache import CacheSlot, PageCache, pack_entry, unpack_entry
from hf_shardsafe.index.columns import compacted
from hf_shardsafe.index.discovery import IndexInfo, matches_fingerprint
from hf_shardsafe.index.entry import PAGE_RECORDS, Page, ShardIndex, decode_page
from hf_shardsafe.index.scan import Measure, from_offset_list, scan
from hf_shardsafe.index.sharing import SharedScan, offer, shared_counts
from hf_shardsafe.index.sidecars import read_stated_count
from hf_shardsafe.plan.hashing import Integers, digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

__all__ = ["Catalog", "SharedScan", "progress"]

T = TypeVar("T")

_MOST_SCANS_KEPT = 1024
_MOST_RESTART_TABLES = 32
_SMALLEST_SKIMMED_RECORD = 16 << 10  # below this, headers are a large part of a shard, and very many requests
_RECORDS_PER_SEGMENT = 64
_MOST_SEGMENTS = 32
_SCAN_WORTH_A_WARNING = 64 << 20


def progress(items: Iterable[T], total: int, what: str) -> Iterable[T]:
    """A bar on a terminal, once the work has proved slow."""
    quiet = os.environ.get("RANK", "0") != "0"
    return tqdm(items, desc=what, total=total, unit="shard", delay=2, leave=False, disable=quiet or None)


class Seeking(NamedTuple):
    """For each shard. One whose offsets would take a scan of its own counts as not plain, and has no size."""

    #: Whether it is uncompressed, so that any record can be read on its own.
    plain: NDArray[np.bool_]
    sizes: Integers
    #: Whether it is plain, or has a restart point for at least every other record.
    cheap: NDArray[np.bool_]


class Extents(NamedTuple):
    """Where each of some records starts and stops, and the checksum of its key."""

    starts: Integers
    stops: Integers
    key_checksums: Integers


@dataclass(eq=False)
class Catalog:
    """A shard is known by its number: its place in `shards`."""

    shards: Sequence[Shard]
    shard_format: Format
    storage: StorageConfig
    parsing: ParseOptions
    known: IndexInfo
    #: These five come from the sample. `content` is a hash of its bytes.
    content: str = ""
    compressed: bool = False
    #: False where the sample forbids cuts by byte.
    cuttable: bool = True
    typical_size: int = 0
    record_bytes: int = 0
    measure: Measure | None = None
    once: Once = field(default_factory=Once)
    #: How many bytes each field adds to the average record of the sample.
    field_bytes: Mapping[str, int] = field(default_factory=dict)
    #: Set once a reader that does not depend on another tool's counts has read past a wrong one.
    wrong_count: str | None = field(default=None, init=False)
    _scanned: dict[int, ShardIndex] = field(default_factory=dict, init=False)
    _fingerprinted: set[int] = field(default_factory=set, init=False)
    _counts: Integers | None = field(default=None, init=False)
    _ends: Integers | None = field(default=None, init=False)
    _seeking: Seeking | None = field(default=None, init=False)
    _pages: PageCache = field(default_factory=PageCache, init=False)

    def __post_init__(self) -> None:
        self.shards = compacted(self.shards)
        if self.parsing.keep_hidden:  # the rule of a version 1 state, which such entries do not follow
            entries = self.known.entries
            self.known = replace(self.known, entries=entries.only(~entries.having("hidden", "skipped")))

    def __deepcopy__(self, _: dict[int, Any]) -> Catalog:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ends": None, "_pages": PageCache()}

    # What is known without reading

    @cached_property
    def identity(self) -> str:
        """Names the data wherever it lies, so that a checkpoint survives a copy or another mount point."""
        rule = [] if self.parsing.key_split == "first" else [self.parsing.key_split]
        return digest(self.shard_format.name, [shard.name for shard in self.shards], self.content, *rule)

    @cached_property
    def listed_bytes(self) -> int | None:
        sizes = [shard.size for shard in self.shards]
        return None if None in sizes else sum(filter(None, sizes))

    @cached_property
    def remote(self) -> bool:
        return not all(shard.is_local for shard in self.shards)

    @property
    def serves_ranges(self) -> bool:
        """False once the server has ignored a Range, so that every read begins at the start of its file."""
        return not self.remote or not self.storage.metadata_of(self.shards[0]).ignores_range

    @property
    def counted(self) -> bool:
        """Whether the counts can be had without reading a shard."""
        entries, stated = self.known.entries, self.known.counts
        if self._counts is not None or len(entries) == len(self.shards):
            return True
        return len(entries) + len(stated) >= len(self.shards) and len({*entries, *stated}) == len(self.shards)

    def has_offsets(self, number: int) -> bool:
        return self.known.level == "offsets" or number in self.known.entries

    def with_rule_of(self, number: int, parsing: ParseOptions) -> ParseOptions:
        """A shard is read by the rule that its published entry was made with."""
        entry = self.known.entries.get(number)
        return replace(parsing, keep_hidden=True) if entry and entry.hidden == "kept" else parsing

    # Entries

    def _scan_settings(self, number: int) -> list[object]:
        """All that shapes a scan's result, apart from the shard."""
        parsing, limits = self.with_rule_of(number, self.parsing), self.parsing.limits
        skipping = parsing.skip and [sorted(parsing.usual or ()), limits.member_bytes, limits.header_bytes]
        source = self.measure.name if self.measure else number in self.known.offset_lists
        rule = [parsing.ignore_zeros, parsing.key_split, parsing.keep_hidden]
        return [self.shard_format.name, skipping, rule, source, can_find_blocks()]

    def slot(self, session: Session, number: int) -> CacheSlot:
        return CacheSlot(self.storage, session.probe(self.shards[number], self.storage), self._scan_settings(number))

    def _segments(self, shard: Shard) -> int:
        """In how many places at once to fetch only the headers of a shard. 0 to read it through."""
        members_can_be_skipped = self.field_bytes and not (self.compressed or self.measure or self.parsing.skip)
        if shard.is_local or not (members_can_be_skipped and self.cuttable and self.serves_ranges):
            return 0
        if self.record_bytes < _SMALLEST_SKIMMED_RECORD:
            return 0
        records = (shard.size or self.typical_size) // self.record_bytes
        return min(records // _RECORDS_PER_SEGMENT + 1, _MOST_SEGMENTS)

    def _build(self, session: Session, number: int) -> ShardIndex:
        shard = self.shards[number]
        if listing := self.known.offset_lists.get(number):
            data = session.read_if_present(listing, self.storage) or b""
            if entry := from_offset_list(session, self.storage, shard, self.shard_format, data):
                return entry
            cause = f"{listing.url} does not match its file, or the file is compressed"
            self.once.warn("list", f"{cause}: scanning instead.")
        parsing, segments = self.with_rule_of(number, self.parsing), self._segments(shard)
        if self.known.level == "counts" and not (segments or shard.is_local):
            self._mention_full_scan(shard)
        return scan(session, self.storage, shard, self.shard_format, parsing, self.measure, segments)

    def _mention_full_scan(self, shard: Shard) -> None:
        if (size := shard.size or self.typical_size) > _SCAN_WORTH_A_WARNING:
            self.once.warn(
                "full scan",
                f"Only the count of {shard.url} is known, so to begin inside it this machine first fetches all "
                f"{size / 1e6:,.0f} MB of it, and likewise for each shard that its readers share. "
                'Run `hf-shardsafe index`, or pass index="off" to cut the shards by bytes.',
            )

    def _try_entry(self, session: Session, number: int, wait: bool) -> ShardIndex | None:
        if entry := self._scanned.get(number) or self.known.entries.get(number):
            return entry
        with session.lock(self, number):
            if number not in self._scanned:
                slot = self.slot(session, number)
                if entry := slot.get(partial(self._build, session, number), wait=wait):
                    self._scanned[number] = entry
            return self._scanned.get(number)

    def adopt(self, number: int, entry: ShardIndex) -> None:
        """Take a scan that was made elsewhere."""
        self._scanned[number] = entry

    def entry(self, session: Session, number: int) -> ShardIndex:
        """Published, cached or scanned."""
        entry = self._try_entry(session, number, wait=True)
        if entry is None:
            raise StorageError(f"{redact(self.shards[number].url)} could not be indexed.")
        return entry

    def entry_with(self, session: Session, number: int, records: int) -> ShardIndex:
        """The entry to read a shard by, which the plan takes to hold `records`."""
        self._compare_fingerprint(session, number)
        entry = self.entry(session, number)
        if entry.records != records:
            raise self.stale(number, f"it has {entry.records} records, not {records}")
        return entry

    def _compare_fingerprint(self, session: Session, number: int) -> None:
        """Once, when a shard with a published entry is first opened."""
        if number in self._fingerprinted or number in self.known.fingerprinted or number not in self.known.entries:
            return
        shard, entry = self.shards[number], self.known.entries[number]
        with session.lock(self, number, "fingerprint"):
            if number not in self._fingerprinted and not matches_fingerprint(session, self.storage, shard, entry):
                scanned = self.slot(session, number).get(partial(self._build, session, number))
                self._replace(number, entry, scanned or entry)
                cause = f"The index is stale for {shard.url}, which has changed, and is not used for it."
                self.once.warn("fingerprint", f"{cause} Run `hf-shardsafe index` again.")
            self._fingerprinted.add(number)

    def _rebuild(self, session: Session, number: int, damaged: ShardIndex) -> ShardIndex:
        if number in self.known.entries:
            cause = f"The offsets of {self.shards[number].url} are missing or corrupt in the index"
            self.once.warn("rebuild", f"{cause}: scanning instead.")
        slot = self.slot(session, number)
        slot.discard()
        return self._replace(number, damaged, slot.store(self._build(session, number)))

    def _replace(self, number: int, old: ShardIndex, new: ShardIndex) -> ShardIndex:
        """The plan was made with the old count, so only the offsets may differ."""
        if new.records != old.records:
            raise self.stale(number, f"it has {new.records} records, not {old.records}")
        self._scanned[number] = new
        return new

    def stale(self, number: int, finding: str) -> StaleIndexError:
        url = self.shards[number].url
        if number in self.known.counts and number not in self.known.entries:
            source = f"the count in {self.known.counts[number][1]}"
        else:
            source = "its index"
            if number not in self.known.entries:
                with Session() as session:
                    self.slot(session, number).discard()
        fix = 'Run `hf-shardsafe index --force`, or pass index="off".'
        return StaleIndexError(printable(redact(f"{url} does not match {source}, which is stale: {finding}. {fix}")))

    # Counts

    def count(self, session: Session, number: int) -> int:
        """One shard's count: published, stated by another tool, or scanned."""
        return self._count(session, None, number) if self._counts is None else int(self._counts[number])

    def leading_counts(self, session: Session, records: int, *, may_scan: bool) -> Integers | None:
        """The counts of as many leading shards as hold `records`. None if that takes a scan that may not be made."""
        counts: list[int] = []
        while records > 0 and (number := len(counts)) < len(self.shards):
            if not (may_scan or self._is_at_hand(session, number)):
                return None
            counts.append(self.count(session, number))
            records -= counts[-1]
        return np.array(counts, np.int64)

    def _is_at_hand(self, session: Session, number: int) -> bool:
        """Whether the shard's entry is published, or in this machine's cache."""
        if number in self._scanned or number in self.known.entries:
            return True
        if self.shards[number].size is not None and (entry := self.slot(session, number).load()):
            self._scanned[number] = entry
        return number in self._scanned

    def counts(self, session: Session, exchange: SharedScan | None = None) -> Integers:
        """Every shard's count. With `exchange`, the ranks that call this share the scans."""
        if self._counts is None:
            entries, counts = self.known.entries, np.zeros(len(self.shards), np.int64)
            counts[entries.numbers] = entries.column("records")
            rest = self._unpublished()
            self._each(session, partial(self._start_counting, session, exchange), rest, "Indexing")
            counts[rest] = self._each(session, partial(self._count, session, exchange), rest, "Waiting for the index")
            self._counts = counts
            if len(self._scanned) > _MOST_SCANS_KEPT:
                self.seeking(session)
                # Those on disk are read again when needed, and so do not weigh on every worker.
                self._scanned = {n: entry for n, entry in self._scanned.items() if isinstance(entry.pages, bytes)}
        return self._counts

    def ends(self, session: Session) -> Integers:
        """The running total of the counts."""
        if self._ends is None:
            self._ends = self.counts(session).cumsum()
        return self._ends

    def seeking(self, session: Session) -> Seeking:
        if self._seeking is None:
            counts, entries = self.counts(session), self.known.entries
            plain, (sizes, points) = np.zeros(len(counts), bool), np.zeros((2, len(counts)), np.int64)
            plain[entries.numbers] = entries.having("compression", None)
            sizes[entries.numbers], points[entries.numbers] = entries.column("size"), entries.column("restart_points")
            for number in self._unpublished() if self.known.level == "offsets" else ():
                entry = self.entry(session, number)
                plain[number], sizes[number], points[number] = not entry.compression, entry.size, entry.restart_points
            self._seeking = Seeking(plain, sizes, plain | (2 * points >= counts))
        return self._seeking

    def mean_record_bytes(self, session: Session) -> int:
        """From the shards' sizes where those tell, and else from the sample."""
        if self.known.level != "offsets" or self.compressed:
            return self.record_bytes
        return int(self.seeking(session).sizes.sum()) // max(int(self.counts(session).sum()), 1)

    def _unpublished(self) -> list[int]:
        numbers: list[int] = np.delete(np.arange(len(self.shards)), self.known.entries.numbers).tolist()
        return numbers

    def _each(self, session: Session, call: Callable[[int], T], numbers: list[int], what: str) -> list[T]:
        results = session.each(call, numbers, parallel=bool(numbers) and self.remote and not self.counted)
        return list(progress(results, len(numbers), what))

    def stated(self, session: Session, number: int) -> int | None:
        """A count from another tool. Zero is not taken on trust, because no reader would ever check it."""
        if number not in self.known.counts and (file := self.known.stats.get(number)):
            self.known.counts[number] = read_stated_count(session, self.storage, file) or 0, file.url
        return self.known.counts.get(number, (0,))[0] or None

    def share_stated_counts(self, session: Session, exchange: SharedScan | None) -> None:
        """Divide the reading of per-shard count files among the ranks that call this."""
        stats = self.known.stats
        if exchange is None or self._counts is not None or all(number in self.known.counts for number in stats):
            return

        def read(numbers: Sequence[int]) -> Iterable[int]:
            return session.each(lambda number: self.stated(session, number) or 0, numbers, parallel=self.remote)

        name = digest("stats", [(file.url, file.size, file.version) for file in stats.values()])
        for number, count in shared_counts(exchange, name, list(stats), read).items():
            self.known.counts[number] = count, stats[number].url

    def _start_counting(self, session: Session, exchange: SharedScan | None, number: int) -> None:
        """Take the shards that nobody else is working on, so that processes which start together share the scan."""

        def packed() -> bytes:
            stored = self.all_pages(session, number)
            return pack_entry(self.entry(session, number), stored)

        if self.stated(session, number):
            return
        if exchange is None:
            self._try_entry(session, number, wait=False)
        else:
            offer(exchange, self._task(number), packed)

    def _task(self, number: int) -> str:
        shard = self.shards[number]
        return digest(self.identity, shard.url, shard.size, self._scan_settings(number))

    def _count(self, session: Session, exchange: SharedScan | None, number: int) -> int:
        if number not in self.known.entries:
            if count := self.stated(session, number):
                return count
            if exchange and number not in self._scanned and (packed := exchange.collect(self._task(number))):
                self._scanned[number] = self.slot(session, number).store(unpack_entry(packed))
        return self.entry(session, number).records

    # Offsets

    def stored(self, session: Session, entry: ShardIndex, start: int, stop: int) -> bytes:
        """A part of what follows an entry: its pages, and then its restart points."""
        if start == stop:
            return b""
        if isinstance(entry.pages, bytes):
            return entry.pages[start:stop]
        return session.read(entry.pages, self.storage, entry.base + start, entry.base + stop)

    def _intact(self, session: Session, number: int, read: Callable[[ShardIndex], T]) -> T:
        """What `read` makes of the entry, which is scanned anew if its stored bytes are gone or damaged."""
        entry = self.entry(session, number)
        try:
            return read(entry)
        except (ValueError, FileNotFoundError) as error:
            if isinstance(error, StorageError) and not isinstance(error, FileNotFoundError):
                raise
            return read(self._rebuild(session, number, entry))

    def all_pages(self, session: Session, number: int) -> bytes:
        """All that follows the shard's entry. Take the entry after this, since a damaged one is replaced."""

        def checked(entry: ShardIndex) -> bytes:
            stored = self.stored(session, entry, 0, entry.stored_bytes)
            in_memory = replace(entry, pages=stored)
            for page in range(len(entry.page_ends)):
                self.read_page(session, in_memory, page)
            if restarts := self._read_restarts(session, in_memory):
                for point in range(1, len(restarts.points)):
                    restarts.window(point)
            return stored

        return self._intact(session, number, checked)

    def page(self, session: Session, number: int, page: int) -> Page:
        if (found := self._pages.get(number, page)) is not None:
            return found
        self._compare_fingerprint(session, number)
        with session.lock(self, number, "page"):
            if (found := self._pages.get(number, page)) is None:
                found = self._intact(session, number, lambda entry: self.read_page(session, entry, page))
                with session.lock(self, "pages"):
                    self._pages.add(number, page, found)
        return found

    def read_page(self, session: Session, entry: ShardIndex, page: int) -> Page:
        data = self.stored(session, entry, entry.page_ends[page - 1] if page else 0, entry.page_ends[page])
        return decode_page(data, min(PAGE_RECORDS, entry.records - page * PAGE_RECORDS))

    def _read_restarts(self, session: Session, entry: ShardIndex) -> RestartPoints | None:
        if not entry.restart_points:
            return None
        windows = entry.page_bytes + entry.restart_table_bytes
        points = decode_points(self.stored(session, entry, entry.page_bytes, windows), entry.restart_points)
        return RestartPoints(points, entry.size, lambda a, b: self.stored(session, entry, windows + a, windows + b))

    def restarts(self, session: Session, number: int, offset: int) -> RestartPoints | None:
        """A compressed shard's restart points, if it has any, ready to inflate from `offset`."""

        recent: dict[int, RestartPoints | None] = session.once((self, "restarts"), dict)

        def read(entry: ShardIndex) -> RestartPoints | None:
            # A table that fails here is not put back, so the entry that replaces this one is read afresh.
            restarts = recent.pop(number, None) or self._read_restarts(session, entry)
            ready = restarts and restarts.ready_for(offset)
            if len(recent) >= _MOST_RESTART_TABLES:
                recent.clear()
            recent[number] = restarts
            return ready

        return self._intact(session, number, read)

    def locate(self, session: Session, number: int, record: int) -> tuple[int, int]:
        """A record's offset, and the checksum of its key."""
        offsets, key_checksums = self.page(session, number, record // PAGE_RECORDS)
        return int(offsets[record % PAGE_RECORDS]), int(key_checksums[record % PAGE_RECORDS])

    def locate_all(self, session: Session, number: int, first: int, stop: int) -> Iterator[Page]:
        """The same for a range of records, in pieces."""
        for page in range(first // PAGE_RECORDS, -(-stop // PAGE_RECORDS)):
            offsets, key_checksums = self.page(session, number, page)
            part = slice(max(first - page * PAGE_RECORDS, 0), stop - page * PAGE_RECORDS)
            yield Page(offsets[part], key_checksums[part])

    def extents(self, session: Session, number: int, records: Integers) -> Extents:
        """For any of a shard's records, in any order."""
        entry = self.entry_with(session, number, self.count(session, number))
        edges = np.concatenate([records, np.minimum(records + 1, entry.records - 1)])
        offsets, key_checksums = np.empty((2, len(edges)), np.int64)
        pages = edges // PAGE_RECORDS
        for page in np.unique(pages).tolist():
            found, inside = self.page(session, number, page), pages == page
            places = edges[inside] % PAGE_RECORDS
            offsets[inside], key_checksums[inside] = found.offsets[places], found.key_checksums[places]
        starts, stops = offsets.reshape(2, -1)
        last = records == entry.records - 1
        stops[last] = (entry.inflated_size or starts[last] + self.record_bytes) if entry.compression else entry.size
        return Extents(starts, stops, key_checksums[: len(records)])
