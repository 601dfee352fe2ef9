"""A first look at a few shards: enough for features, whatever their number."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import CorruptRecord, Format, ParseOptions, Record
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_SHARDS = 4
_RECORDS = 32
_FEWEST_RECORDS = 5
_BYTES = 1 << 17
_HEAD_BYTES = 4096


@dataclass
class Sample:
    records: list[Record] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    compressed: bool = False
    error: ShardError | None = None

    @property
    def content(self) -> str:
        return digest(self.heads)

    @property
    def record_bytes(self) -> int:
        """The mean size of the first shard's first records."""
        offsets = [record.offset for record in self.records[:_FEWEST_RECORDS] if record.shard == self.records[0].shard]
        return (offsets[-1] - offsets[0]) // (len(offsets) - 1) if len(offsets) > 1 else 0

    @property
    def usual_fields(self) -> frozenset[str] | None:
        common = Counter(frozenset(record.fields) for record in self.records).most_common(1)
        return common[0][0] if common else None


def _look(
    session: Session, storage: StorageConfig, shard: Shard, shard_format: Format, parsing: ParseOptions, fewest: int
) -> Sample:
    sample, raw = Sample(), session.open(shard, storage)
    with shard_format.opened(raw) as file:
        sample.heads = [hashlib.blake2b(raw.read(0, _HEAD_BYTES)).hexdigest()]
        sample.compressed = isinstance(file, InflatedFile)
        try:
            for batch in shard_format.read(file, 0, None, parsing, 1 << 13):
                sample.records += [item for item in batch if not isinstance(item, CorruptRecord)]
                count = len(sample.records)
                if count >= _RECORDS or (count >= fewest and sample.records[-1].offset >= _BYTES):
                    break
        except ShardError as error:
            sample.error = error
        # A server that states no length may hold any amount.
        sample.sizes = [storage.limits.remote_scan_bytes + 1 if raw.size is None else raw.size]
    del sample.records[_RECORDS:]
    return sample


def take_sample(
    session: Session, storage: StorageConfig, shards: Sequence[Shard], shard_format: Format, parsing: ParseOptions
) -> Sample:
    """Damage is left for the reader that owns it to report, unless there is nothing else to go by."""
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
    records = [record for one in looks for record in one.records]
    return Sample(records, heads, [size for one in looks for size in one.sizes], any(one.compressed for one in looks))
