"""A split's shards, and finding the index entry of each: published, in this machine's cache, or by a scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from hf_shardsafe.errors import Once, StaleIndexError, StorageError, printable, redact
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.formats.gzip_blocks import can_find_blocks
from hf_shardsafe.index.cache import CacheSlot, PageCache
from hf_shardsafe.index.columns import compacted
from hf_shardsafe.index.discovery import IndexInfo, matches_fingerprint
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.scan import Measure, from_offset_list, scan
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_SMALLEST_SKIMMED_RECORD = 16 << 10  # below this, headers are a large part of a shard, and very many requests
_RECORDS_PER_SEGMENT = 64
_MOST_SEGMENTS = 32
_SCAN_WORTH_A_WARNING = 64 << 20


@dataclass(eq=False)
class ShardSet:
    """A split's shards, and what is known of them without reading any. A shard's number is its place in `shards`."""

    shards: Sequence[Shard]
    shard_format: Format
    storage: StorageConfig
    parsing: ParseOptions
    #: What is published beside the shards.
    known: IndexInfo
    #: A hash of the sample's bytes. The next four come from the sample too.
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

    def __post_init__(self) -> None:
        self.shards = compacted(self.shards)
        if self.parsing.keep_hidden:  # the rule of a version 1 state, which such entries do not follow
            entries = self.known.entries
            self.known = replace(self.known, entries=entries.only(~entries.having("hidden", "skipped")))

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
        """Whether a read can begin inside a shard. That is false once the server has ignored a Range."""
        return not self.remote or not self.storage.metadata_of(self.shards[0]).ignores_range

    def has_offsets(self, number: int) -> bool:
        return self.known.level == "offsets" or number in self.known.entries

    def with_rule_of(self, number: int, parsing: ParseOptions) -> ParseOptions:
        """`parsing`, with hidden members treated as they were when the shard's published entry was made."""
        entry = self.known.entries.get(number)
        return replace(parsing, keep_hidden=True) if entry and entry.hidden == "kept" else parsing


@dataclass(eq=False)
class EntryLookup(ShardSet):
    """Shards whose entries are found when they are first needed."""

    page_cache: PageCache = field(default_factory=PageCache, init=False)
    _scanned: dict[int, ShardIndex] = field(default_factory=dict, init=False)
    _fingerprinted: set[int] = field(default_factory=set, init=False)

    def _scan_settings(self, number: int) -> list[object]:
        """All that shapes a scan's result, apart from the shard."""
        parsing, limits = self.with_rule_of(number, self.parsing), self.parsing.limits
        skipping = parsing.skip and [sorted(parsing.usual or ()), limits.member_bytes, limits.header_bytes]
        source = self.measure.name if self.measure else number in self.known.offset_lists
        rule = [parsing.ignore_zeros, parsing.key_split, parsing.keep_hidden]
        return [self.shard_format.name, skipping, rule, source, can_find_blocks()]

    def slot(self, session: Session, number: int) -> CacheSlot:
        """Where this machine keeps its scan of the shard."""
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
        """A shard's entry: the published one, this machine's cached one, or else a new scan."""
        entry = self._try_entry(session, number, wait=True)
        if entry is None:
            raise StorageError(f"{redact(self.shards[number].url)} could not be indexed.")
        return entry

    def entry_with(self, session: Session, number: int, records: int) -> ShardIndex:
        """A shard's entry, checked to hold as many `records` as the plan expects. Raises StaleIndexError if not."""
        self.compare_fingerprint(session, number)
        entry = self.entry(session, number)
        if entry.records != records:
            raise self.stale(number, f"it has {entry.records} records, not {records}")
        return entry

    def compare_fingerprint(self, session: Session, number: int) -> None:
        """Replaces a shard's published entry by a scan if the shard has changed. Only the first call compares."""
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

    def rebuild(self, session: Session, number: int, damaged: ShardIndex) -> ShardIndex:
        """Scan anew a shard whose stored offsets are gone or unsound."""
        if number in self.known.entries:
            cause = f"The offsets of {self.shards[number].url} are missing or corrupt in the index"
            self.once.warn("rebuild", f"{cause}: scanning instead.")
        slot = self.slot(session, number)
        slot.discard()
        return self._replace(number, damaged, slot.store(self._build(session, number)))

    def _replace(self, number: int, old: ShardIndex, new: ShardIndex) -> ShardIndex:
        """Takes a new entry for a shard. The plan was made with the old count, so only the offsets may differ."""
        if new.records != old.records:
            raise self.stale(number, f"it has {new.records} records, not {old.records}")
        self._scanned[number] = new
        return new

    def stale(self, number: int, finding: str) -> StaleIndexError:
        """The error for a shard that is not as its index or count says. A cached scan of it is dropped."""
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

    def _is_at_hand(self, session: Session, number: int) -> bool:
        """Whether the shard's entry is published, or in this machine's cache."""
        if number in self._scanned or number in self.known.entries:
            return True
        if self.shards[number].size is not None and (entry := self.slot(session, number).load()):
            self._scanned[number] = entry
        return number in self._scanned
