"""Opening a list of shards as a catalog: a sample of their first records, and whatever index there is.

The sample gives the features. Its size does not grow with the number of shards or the size of their records.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from hf_shardsafe.errors import ShardError, StaleIndexError, warn
from hf_shardsafe.formats.base import CorruptRecord, Format, ParseOptions, Record
from hf_shardsafe.formats.compression import InflatedFile, zstd_window_bytes
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Discovery, IndexInfo
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.reader.by_index import read_span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import fetch_range
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import File, Shard, StorageConfig

_MOST_FIELD_LOOKUPS = 32

_SHARDS = 4
_RECORDS = 32
_FEWEST_RECORDS = 5
_BYTES = 1 << 17
_HEAD_BYTES = 4096
_CHUNK_BYTES = 1 << 13
_LARGE_MEMBER_BYTES = 1 << 20
_MOST_INFLATED_BYTES = 64 << 20


def open_catalog(
    shards: Sequence[Shard],
    shard_format: Format,
    storage: StorageConfig,
    lister: Lister,
    parsing: ParseOptions,
    *,
    index: str,
    sampled_fields: Callable[[str], bool] | None,
    key_split_is_explicit: bool,
) -> tuple[Catalog, Sample]:
    """The catalog of some shards, and the sample that it was made from.

    `index` is the option of that name. Unless the user chose a key rule, that of a published index is taken.
    """
    with Session() as session:
        sample = take_sample(session, storage, shards, shard_format, replace(parsing, wanted=sampled_fields))
        discovery = Discovery(session, storage, lister, shards, shard_format)
        key_split = parsing.key_split if key_split_is_explicit else None
        option = index if shards else "auto"
        known = discovery.choose(option, sample.typical_size, sample.compressed, parsing.skip, key_split)
        if known.key_split != parsing.key_split:
            parsing = replace(parsing, key_split=known.key_split)
            sample = take_sample(session, storage, shards, shard_format, replace(parsing, wanted=sampled_fields))
    return sample.catalog(shards, shard_format, storage, parsing, known), sample


def with_further_fields(catalog: Catalog, sample: Sample, sampled_fields: Callable[[str], bool] | None) -> list[Record]:
    """The sample, and a record for each further field that a published index names."""
    records = list(sample.records)
    seen = {name for record in records for name in record.fields}
    parsing = replace(catalog.parsing, wanted=sampled_fields)
    with Session() as session:
        context = Context(session, lane_records=1)
        for name, number in catalog.known.entries.first_with_each_field().items():
            if name in seen or len(records) >= len(sample.records) + _MOST_FIELD_LOOKUPS:
                continue
            entry = catalog.known.entries[number]
            _, first = entry.coverage[name]
            try:
                found = next(read_span(context, catalog, number, first, first + 1, entry.records, parsing))[0]
            except (ShardError, StaleIndexError, IndexError):  # the reader that owns it reports it
                continue
            if not isinstance(found, CorruptRecord):
                records.append(found)
                seen.update(found.fields)
    return records


@dataclass
class Sample:
    """The first records of a few shards, and what they show of the rest.

    A payload of more than 1 MiB is `Deferred` here, and can be read at any time.
    """

    records: list[Record] = field(default_factory=list)
    #: A hash of each shard's first bytes, and each shard's size.
    heads: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    compressed: bool = False
    error: ShardError | None = None
    #: The total size of each field's members, read or not.
    member_bytes: Counter[str] = field(default_factory=Counter)
    #: How much had to be inflated to get past the records of compressed shards.
    inflated_bytes: int = 0
    #: The memory that inflating one of these shards may take, where its header says.
    inflater_bytes: int = 0

    @property
    def content(self) -> str:
        return digest(self.heads)

    @property
    def typical_size(self) -> int:
        return sum(self.sizes) // max(len(self.sizes), 1)

    @property
    def record_bytes(self) -> int:
        """The mean size of the first shard's first records. It shapes the order of unindexed, uncompressed shards."""
        offsets = [record.offset for record in self.records[:_FEWEST_RECORDS] if record.shard == self.records[0].shard]
        if len(offsets) > 1:
            return (offsets[-1] - offsets[0]) // (len(offsets) - 1)
        return self.inflated_bytes // max(len(self.records), 1)

    @property
    def field_bytes(self) -> dict[str, int]:
        """How many bytes each field adds to the average record. Empty where records have no members of their own."""
        return {name: size // len(self.records) for name, size in self.member_bytes.items()}

    @property
    def usual_fields(self) -> frozenset[str] | None:
        common = Counter(frozenset(record.fields) for record in self.records).most_common(1)
        return common[0][0] if common else None

    def catalog(
        self,
        shards: Sequence[Shard],
        shard_format: Format,
        storage: StorageConfig,
        parsing: ParseOptions,
        known: IndexInfo,
    ) -> Catalog:
        """The catalog of the shards that were sampled."""
        return Catalog(
            shards,
            shard_format,
            storage,
            replace(parsing, usual=self.usual_fields),
            known,
            content=self.content,
            compressed=self.compressed,
            cuttable=not any(map(shard_format.nests, self.records)),
            typical_size=self.typical_size,
            record_bytes=self.record_bytes,
            field_bytes=self.field_bytes,
        )


def _look(
    session: Session, storage: StorageConfig, shard: Shard, shard_format: Format, parsing: ParseOptions, fewest: int
) -> Sample:
    sample, raw = Sample(), session.open(shard, storage)

    def defer(_: str, offset: int, size: int) -> Deferred | None:
        if size <= _LARGE_MEMBER_BYTES:
            return None
        can_seek = not sample.compressed and raw.size is not None and not storage.metadata_of(shard).ignores_range
        return Deferred(offset, size, partial(fetch_range, session, shard, storage)) if can_seek else None

    parsing = replace(parsing, defer_payload=defer, sizes=True)
    with shard_format.opened(raw) as file:
        head = raw.read(0, _HEAD_BYTES)
        sample.heads, sample.inflater_bytes = [hashlib.blake2b(head).hexdigest()], zstd_window_bytes(head)
        sample.compressed = isinstance(file, InflatedFile)
        try:
            for batch in shard_format.read(file, 0, None, parsing, _CHUNK_BYTES):
                sample.records += [item for item in batch if not isinstance(item, CorruptRecord)]
                if _is_enough(sample.records, fewest, file):
                    break
        except ShardError as error:
            sample.error = error
        if _inflated(file) > _MOST_INFLATED_BYTES:
            sample.inflated_bytes = _inflated(file)
        # A server that states no length may hold any amount.
        sample.sizes = [storage.limits.remote_scan_bytes + 1 if raw.size is None else raw.size]
    sample.records = [_measured(record, sample.member_bytes) for record in sample.records[:_RECORDS]]
    return sample


def _measured(record: Record, member_bytes: Counter[str]) -> Record:
    """Add the sizes of the record's members to `member_bytes`. Those that were not read come back as None."""
    if not record.key:
        return record
    for name, payload in zip(record.fields, record.payloads, strict=True):
        member_bytes[name] += payload if isinstance(payload, int) else len(payload or b"")
    return record._replace(payloads=[None if isinstance(payload, int) else payload for payload in record.payloads])


def _inflated(file: File) -> int:
    return file.reached if isinstance(file, InflatedFile) else 0


def _is_enough(records: list[Record], fewest: int, file: File) -> bool:
    if len(records) >= _RECORDS or (records and _inflated(file) > _MOST_INFLATED_BYTES):
        return True
    return len(records) >= fewest and records[-1].offset >= _BYTES


def take_sample(
    session: Session, storage: StorageConfig, shards: Sequence[Shard], shard_format: Format, parsing: ParseOptions
) -> Sample:
    """Reads the first records of up to four shards that are spread over the list.

    Damage is left for the reader that owns it to report, unless there is nothing else to go by.
    """
    parsing = replace(parsing, unsorted=True)
    spread = sorted({turn * (len(shards) - 1) // (_SHARDS - 1) for turn in range(_SHARDS)}) if shards else []

    def look(number: int) -> Sample:
        return _look(session, storage, shards[number], shard_format, parsing, 1 if number else _FEWEST_RECORDS)

    looks = list(session.each(look, spread, parallel=not all(shards[number].is_local for number in spread)))
    heads = [head for one in looks for head in one.heads]
    for number in range(len(shards)):
        if any(one.records for one in looks):
            break
        if errors := [one.error for one in looks if one.error]:
            raise errors[0]
        if number not in spread:
            looks.append(look(number))
    sample = Sample(heads=heads)
    for one in looks:
        sample.records += one.records
        sample.sizes += one.sizes
        sample.compressed |= one.compressed
        sample.member_bytes.update(one.member_bytes)
        sample.inflated_bytes += one.inflated_bytes
        sample.inflater_bytes = max(sample.inflater_bytes, one.inflater_bytes)
    _mention_costs(sample, shards, storage)
    return sample


def _mention_costs(sample: Sample, shards: Sequence[Shard], storage: StorageConfig) -> None:
    """Warns where a compressed shard takes much memory or much inflating, which no reader can avoid."""
    if sample.inflater_bytes > storage.limits.buffer_bytes // 2:
        warn(
            f"Shards such as {shards[0].url} were compressed with a zstd window of {sample.inflater_bytes >> 20:,} "
            "MiB. Each one that is open can take that much memory on top of buffer_bytes, and a shuffle opens about "
            "16. `hf-shardsafe repack` writes shards that need none."
        )
    if sample.inflated_bytes:
        warn(
            f"Looking at the first records took {sample.inflated_bytes / 2**20:,.0f} MiB of inflating, because large "
            f"members of a compressed shard such as {shards[0].url} cannot be passed over. "
            "`hf-shardsafe repack` writes uncompressed shards, of which only headers are read."
        )
