"""A split's shards with their counts, which are published, stated by another tool, or scanned.

`ShardSet` has what is known without reading, and `EntryLookup` finds one shard's entry. `Offsets` locates records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.index.cache import PageCache, pack_entry, unpack_entry
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.lookup import EntryLookup
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.index.progress import progress
from hf_shardsafe.index.sharing import SharedScan, offer, shared_counts
from hf_shardsafe.index.sidecars import read_stated_count
from hf_shardsafe.plan.hashing import Integers, digest
from hf_shardsafe.storage.session import Session

T = TypeVar("T")

_MOST_SCANS_KEPT = 1024


class Seeking(NamedTuple):
    """How cheaply records can be sought, with a value for each shard.

    A shard whose offsets would take a scan of its own counts as not plain, and has no size.
    """

    #: Whether it is uncompressed, so that any record can be read on its own.
    plain: NDArray[np.bool_]
    sizes: Integers
    #: Whether it is plain, or has a restart point for at least every other record.
    cheap: NDArray[np.bool_]


@dataclass(eq=False)
class Catalog(EntryLookup):
    """A split's shards and their counts, shared by its readers. Counts are found once, and travel to the workers."""

    #: Set once a reader that does not depend on another tool's counts has read past a wrong one.
    wrong_count: str | None = field(default=None, init=False)
    _counts: Integers | None = field(default=None, init=False)
    _ends: Integers | None = field(default=None, init=False)
    _seeking: Seeking | None = field(default=None, init=False)

    def __deepcopy__(self, _: dict[int, object]) -> Catalog:
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_ends": None, "page_cache": PageCache()}

    def with_counts(self, known: IndexInfo, counts: Integers) -> Catalog:
        """The same shards, taken to hold so many records without a scan."""
        catalog = replace(self, known=known)
        catalog._counts = counts
        return catalog

    @property
    def counted(self) -> bool:
        """Whether the counts can be had without reading a shard."""
        entries, stated = self.known.entries, self.known.counts
        if self._counts is not None or len(entries) == len(self.shards):
            return True
        return len(entries) + len(stated) >= len(self.shards) and len({*entries, *stated}) == len(self.shards)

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
        """The stored size of the average record, from the shards' sizes where those tell, or else the sample."""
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
            stored = Offsets(self, session).all_pages(number)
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
