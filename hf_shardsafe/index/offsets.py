"""Where records lie: reading the pages and restart points that follow a shard's entry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from hf_shardsafe.errors import StorageError
from hf_shardsafe.formats.restart_points import RestartPoints, decode_points
from hf_shardsafe.index.entry import PAGE_RECORDS, Page, ShardIndex, decode_page
from hf_shardsafe.index.lookup import EntryLookup
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.session import Session

T = TypeVar("T")

_MOST_RESTART_TABLES = 32


class Extents(NamedTuple):
    """Where each of some records starts and stops, and the checksum of its key."""

    starts: Integers
    stops: Integers
    key_checksums: Integers


@dataclass(frozen=True)
class Offsets:
    """The offsets of a catalog's shards, read through one session. `number` is always a shard's."""

    catalog: EntryLookup
    session: Session

    def stored(self, entry: ShardIndex, start: int, stop: int) -> bytes:
        """A part of what follows an entry: its pages, and then its restart points."""
        if start == stop:
            return b""
        if isinstance(entry.pages, bytes):
            return entry.pages[start:stop]
        return self.session.read(entry.pages, self.catalog.storage, entry.base + start, entry.base + stop)

    def _intact(self, number: int, read: Callable[[ShardIndex], T]) -> T:
        """What `read` makes of the entry, which is scanned anew if its stored bytes are gone or damaged."""
        entry = self.catalog.entry(self.session, number)
        try:
            return read(entry)
        except (ValueError, FileNotFoundError) as error:
            if isinstance(error, StorageError) and not isinstance(error, FileNotFoundError):
                raise
            return read(self.catalog.rebuild(self.session, number, entry))

    def all_pages(self, number: int) -> bytes:
        """All that follows the shard's entry. Take the entry after this, since a damaged one is replaced."""

        def checked(entry: ShardIndex) -> bytes:
            stored = self.stored(entry, 0, entry.stored_bytes)
            in_memory = replace(entry, pages=stored)
            for page in range(len(entry.page_ends)):
                self.read_page(in_memory, page)
            if restarts := self._read_restarts(in_memory):
                for point in range(1, len(restarts.points)):
                    restarts.window(point)
            return stored

        return self._intact(number, checked)

    def page(self, number: int, page: int) -> Page:
        """One of a shard's pages, which is kept for a while."""
        if (found := self.catalog.page_cache.get(number, page)) is not None:
            return found
        self.catalog.compare_fingerprint(self.session, number)
        with self.session.lock(self.catalog, number, "page"):
            if (found := self.catalog.page_cache.get(number, page)) is None:
                found = self._intact(number, lambda entry: self.read_page(entry, page))
                with self.session.lock(self.catalog, "pages"):
                    self.catalog.page_cache.add(number, page, found)
        return found

    def read_page(self, entry: ShardIndex, page: int) -> Page:
        """One of an entry's pages, read past the cache. Raises ValueError if it is damaged."""
        data = self.stored(entry, entry.page_ends[page - 1] if page else 0, entry.page_ends[page])
        return decode_page(data, min(PAGE_RECORDS, entry.records - page * PAGE_RECORDS))

    def _read_restarts(self, entry: ShardIndex) -> RestartPoints | None:
        if not entry.restart_points:
            return None
        windows = entry.page_bytes + entry.restart_table_bytes
        points = decode_points(self.stored(entry, entry.page_bytes, windows), entry.restart_points)
        return RestartPoints(points, entry.size, lambda a, b: self.stored(entry, windows + a, windows + b))

    def restarts(self, number: int, offset: int) -> RestartPoints | None:
        """A compressed shard's restart points, if it has any, ready to inflate from `offset`."""

        recent: dict[int, RestartPoints | None] = self.session.once((self.catalog, "restarts"), dict)

        def read(entry: ShardIndex) -> RestartPoints | None:
            # A table that fails here is not put back, so the entry that replaces this one is read afresh.
            restarts = recent.pop(number, None) or self._read_restarts(entry)
            ready = restarts and restarts.ready_for(offset)
            if len(recent) >= _MOST_RESTART_TABLES:
                recent.clear()
            recent[number] = restarts
            return ready

        return self._intact(number, read)

    def locate(self, number: int, record: int) -> tuple[int, int]:
        """A record's offset, and the checksum of its key."""
        offsets, key_checksums = self.page(number, record // PAGE_RECORDS)
        return int(offsets[record % PAGE_RECORDS]), int(key_checksums[record % PAGE_RECORDS])

    def locate_all(self, number: int, first: int, stop: int) -> Iterator[Page]:
        """The offsets and key checksums of the records `first` to `stop`, a page at a time."""
        for page in range(first // PAGE_RECORDS, -(-stop // PAGE_RECORDS)):
            offsets, key_checksums = self.page(number, page)
            part = slice(max(first - page * PAGE_RECORDS, 0), stop - page * PAGE_RECORDS)
            yield Page(offsets[part], key_checksums[part])

    def extents(self, number: int, records: Integers, total: int) -> Extents:
        """Where these records lie. They may come in any order, and the plan takes their shard to hold `total`."""
        entry = self.catalog.entry_with(self.session, number, total)
        edges = np.concatenate([records, np.minimum(records + 1, entry.records - 1)])
        offsets, key_checksums = np.empty((2, len(edges)), np.int64)
        pages = edges // PAGE_RECORDS
        for page in np.unique(pages).tolist():
            found, inside = self.page(number, page), pages == page
            places = edges[inside] % PAGE_RECORDS
            offsets[inside], key_checksums[inside] = found.offsets[places], found.key_checksums[places]
        starts, stops = offsets.reshape(2, -1)
        last = records == entry.records - 1
        if entry.compression:  # version 1 does not say where the inflated shard ends
            stops[last] = entry.inflated_size or starts[last] + self.catalog.record_bytes
        else:
            stops[last] = entry.size
        return Extents(starts, stops, key_checksums[: len(records)])
