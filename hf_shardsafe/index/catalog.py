"""A split's shards, with their counts and offsets fetched or scanned on demand."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from tqdm.auto import tqdm

from hf_shardsafe.errors import Once, StaleIndexError, StorageError, printable, redact, warn
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.index.cache import CacheSlot, pack_entry, unpack_entry
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.entry import PAGE_RECORDS, Page, ShardIndex, decode_page
from hf_shardsafe.index.scan import Measure, from_offset_list, scan
from hf_shardsafe.index.sidecars import read_stats
from hf_shardsafe.plan.hashing import Integers, digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

T = TypeVar("T")

_RECORDS_IN_MEMORY = 1 << 20
_STATS_PER_TASK = 64


class SharedScan(Protocol):
    """Lets the ranks of a job divide work. No rank needs another to take part."""

    def claim(self, name: str) -> bool: ...

    def publish(self, name: str, value: bytes) -> None: ...

    def collect(self, name: str) -> bytes | None:
        """What the rank that claimed `name` published, or None if it failed or took too long."""


def progress(items: Iterable[T], total: int, what: str) -> Iterable[T]:
    """A bar on a terminal, once the work has proved slow."""
    quiet = os.environ.get("RANK", "0") != "0"
    return tqdm(items, desc=what, total=total, unit="shard", delay=2, leave=False, disable=quiet or None)


@dataclass(eq=False)
class Catalog:
    """`content` is a hash of sampled bytes; `cuttable` is False where the sample forbids cuts by byte."""

    shards: Sequence[Shard]
    shard_format: Format
    storage: StorageConfig
    parsing: ParseOptions
    known: IndexInfo
    content: str = ""
    compressed: bool = False
    cuttable: bool = True
    typical_size: int = 0
    record_bytes: int = 0
    measure: Measure | None = None
    once: Once = field(default_factory=Once)
    field_bytes: Mapping[str, int] = field(default_factory=dict)
    _scanned: dict[int, ShardIndex] = field(default_factory=dict, init=False)
    _counts: Integers | None = field(default=None, init=False)
    _ends: Integers | None = field(default=None, init=False)
    _pages: OrderedDict[tuple[int, int], Page] = field(default_factory=OrderedDict, init=False)
    _records_held: int = field(default=0, init=False)

    def __deepcopy__(self, _: dict[int, Any]) -> Catalog:
        return self

    @cached_property
    def identity(self) -> str:
        """Names the data wherever it lies, so that a checkpoint survives a copy or another mount point."""
        return digest(self.shard_format.name, [shard.name for shard in self.shards], self.content)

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
        return self._counts is not None or len(self.known.entries.keys() | self.known.counts) == len(self.shards)

    def has_offsets(self, number: int) -> bool:
        return self.known.level == "offsets" or number in self.known.entries

    def _scan_settings(self, number: int) -> list[object]:
        """All that shapes a scan's result, apart from the shard."""
        parsing, limits = self.parsing, self.parsing.limits
        skipping = parsing.skip and [sorted(parsing.usual or ()), limits.member_bytes, limits.header_bytes]
        source = self.measure.name if self.measure else number in self.known.offset_lists
        return [self.shard_format.name, skipping, parsing.ignore_zeros, source]

    def slot(self, session: Session, number: int) -> CacheSlot:
        return CacheSlot(self.storage, session.probe(self.shards[number], self.storage), self._scan_settings(number))

    def _build(self, session: Session, number: int) -> ShardIndex:
        shard = self.shards[number]
        if listing := self.known.offset_lists.get(number):
            data = session.read_if_present(listing, self.storage) or b""
            if entry := from_offset_list(session, self.storage, shard, self.shard_format, data):
                return entry
            self.once.warn(
                "list", f"{listing.url} does not match its file, or the file is compressed: scanning instead."
            )
        return scan(session, self.storage, shard, self.shard_format, self.parsing, self.measure)

    def _try_entry(self, session: Session, number: int, wait: bool) -> ShardIndex | None:
        if entry := self._scanned.get(number) or self.known.entries.get(number):
            return entry
        with session.lock(self, number):
            if number not in self._scanned:
                slot = self.slot(session, number)
                if entry := slot.get(lambda: self._build(session, number), wait=wait):
                    self._scanned[number] = entry
            return self._scanned.get(number)

    def adopt(self, number: int, entry: ShardIndex) -> None:
        """Take a scan that was made elsewhere."""
        self._scanned[number] = entry

    def entry(self, session: Session, number: int) -> ShardIndex:
        entry = self._try_entry(session, number, wait=True)
        if entry is None:
            raise StorageError(f"{redact(self.shards[number].url)} could not be indexed.")
        return entry

    def entry_with(self, session: Session, number: int, records: int) -> ShardIndex:
        """The entry of a shard that the plan takes to hold `records`."""
        entry = self.entry(session, number)
        if entry.records != records:
            raise self.stale(number, f"it has {entry.records} records, not {records}")
        return entry

    def count(self, session: Session, number: int) -> int:
        """One shard's count: published, stated by another tool, or scanned."""
        return self._count(session, number, None) if self._counts is None else int(self._counts[number])

    def counts(self, session: Session, exchange: SharedScan | None = None) -> Integers:
        if self._counts is None:
            self._each(session, lambda number: self._start_counting(session, number, exchange), "Indexing")
            found = self._each(session, lambda number: self._count(session, number, exchange), "Waiting for the index")
            self._counts = np.array(found, dtype=np.int64)
        return self._counts

    def ends(self, session: Session) -> Integers:
        """The running total of the counts."""
        if self._ends is None:
            self._ends = self.counts(session).cumsum()
        return self._ends

    def mean_record_bytes(self, session: Session) -> int:
        """From the shards' sizes where those tell, and else from the sample."""
        if self.known.level == "bytes" or self.compressed or self.listed_bytes is None:
            return self.record_bytes
        return self.listed_bytes // max(int(self.counts(session).sum()), 1)

    def share_stated_counts(self, session: Session, exchange: SharedScan | None) -> None:
        """Divide the reading of per-shard count files among the ranks that call this."""
        unread = [number for number in self.known.stats if number not in self.known.counts]
        if exchange is None or not unread:
            return
        numbers = sorted(self.known.stats)
        bundles = [numbers[first : first + _STATS_PER_TASK] for first in range(0, len(numbers), _STATS_PER_TASK)]
        listing = digest("stats", [self.known.stats[number][:3] for number in numbers])
        tasks = {f"{listing}-{bundle[0]}": bundle for bundle in bundles}
        for name, bundle in tasks.items():
            if exchange.claim(name):
                packed = b""
                try:
                    counts = session.each(lambda n: self.stated(session, n) or 0, bundle, parallel=self.remote)
                    packed = json.dumps(list(counts)).encode()
                finally:
                    exchange.publish(name, packed)
        for name, bundle in tasks.items():
            # What a rank failed to publish is left for `counts`, which reads it here.
            for number, count in zip(bundle, json.loads(exchange.collect(name) or b"[]"), strict=False):
                self.known.counts[number] = count, self.known.stats[number].url

    def _each(self, session: Session, call: Callable[[int], T], what: str) -> list[T]:
        numbers = range(len(self.shards))
        return list(
            progress(session.each(call, numbers, parallel=self.remote and not self.counted), len(numbers), what)
        )

    def stated(self, session: Session, number: int) -> int | None:
        """A count from another tool. Zero is not taken on trust, because no reader would ever check it."""
        if number in self.known.stats and number not in self.known.counts:
            file = self.known.stats[number]
            self.known.counts[number] = read_stats(session.read_if_present(file, self.storage)) or 0, file.url
        return self.known.counts.get(number, (0,))[0] or None

    def _start_counting(self, session: Session, number: int, exchange: SharedScan | None) -> None:
        """Take the shards that nobody else is working on, so that processes which start together share the scan."""
        if number in self.known.entries or self.stated(session, number):
            return
        if exchange is None:
            self._try_entry(session, number, wait=False)
        elif exchange.claim(name := self._task(number)):
            packed = b""
            try:
                packed = pack_entry(self.entry(session, number), self.all_pages(session, number))
            finally:
                exchange.publish(name, packed)

    def _task(self, number: int) -> str:
        shard = self.shards[number]
        return digest(self.identity, shard.url, shard.size, self._scan_settings(number))

    def _count(self, session: Session, number: int, exchange: SharedScan | None) -> int:
        if number not in self.known.entries:
            if count := self.stated(session, number):
                return count
            if exchange and number not in self._scanned and (packed := exchange.collect(self._task(number))):
                self._scanned[number] = self.slot(session, number).store(unpack_entry(packed))
        return self.entry(session, number).records

    def stored(self, session: Session, entry: ShardIndex, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        if isinstance(entry.pages, bytes):
            return entry.pages[start:stop]
        return session.read(entry.pages, self.storage, entry.base + start, entry.base + stop)

    def all_pages(self, session: Session, number: int) -> bytes:
        for page in range(len(self.entry(session, number).page_ends)):
            self.page(session, number, page)  # replaces the entry if it is damaged
        entry = self.entry(session, number)
        return self.stored(session, entry, 0, (entry.page_ends or [0])[-1])

    def page(self, session: Session, number: int, page: int) -> Page:
        with session.lock(self, number, "page"):
            if (found := self._pages.get((number, page))) is None:
                entry = self.entry(session, number)
                try:
                    found = self.read_page(session, entry, page)
                except (ValueError, FileNotFoundError) as error:
                    if isinstance(error, StorageError) and not isinstance(error, FileNotFoundError):
                        raise
                    found = self.read_page(session, self._rebuild(session, number, entry), page)
                with session.lock(self, "pages"):
                    self._pages[number, page] = found
                    self._records_held += len(found.offsets)
                    while self._records_held > _RECORDS_IN_MEMORY:
                        self._records_held -= len(self._pages.popitem(last=False)[1].offsets)
        return found

    def read_page(self, session: Session, entry: ShardIndex, page: int) -> Page:
        data = self.stored(session, entry, entry.page_ends[page - 1] if page else 0, entry.page_ends[page])
        return decode_page(data, min(PAGE_RECORDS, entry.records - page * PAGE_RECORDS))

    def _rebuild(self, session: Session, number: int, damaged: ShardIndex) -> ShardIndex:
        if number in self.known.entries and self.once.first("rebuild"):
            warn(f"The offsets of {self.shards[number].url} are missing or corrupt in the index: scanning instead.")
        slot = self.slot(session, number)
        slot.discard()
        entry = self._scanned[number] = slot.store(self._build(session, number))
        if entry.records != damaged.records:
            raise self.stale(number, f"it has {entry.records} records, not {damaged.records}")
        return entry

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

    def extents(self, session: Session, number: int, records: Integers) -> tuple[Integers, Integers, Integers]:
        """Where each of a shard's `records` starts and stops, and the checksum of its key."""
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
        stops[last] = starts[last] + self.record_bytes if entry.compression else entry.size
        return starts, stops, key_checksums[: len(records)]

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
