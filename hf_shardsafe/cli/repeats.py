"""What `verify` finds more than once: keys, and the bytes of media. Neither need be a fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION
from hf_shardsafe.decode.members import content_type
from hf_shardsafe.errors import redact
from hf_shardsafe.formats.base import Record
from hf_shardsafe.tables.small_fields import key_array


@dataclass
class Sightings:
    """What is seen in one shard. `tables` packs it, at about 20 bytes a key."""

    hashes_media: bool
    keys: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    def add(self, record: Record) -> None:
        self.keys.append(record.key)
        for name, data in zip(record.fields, record.payloads, strict=True) if self.hashes_media else ():
            if content_type(name)[0] in MEDIA_BY_EXTENSION:
                self.members.append(f"{record.key}.{name}")
                self.hashes.append(xxh3_128_digest(data))

    def tables(self) -> tuple[pa.Table, pa.Table]:
        """The keys and the media. Each has a `name` to show, and a `value` that may repeat."""
        keys, members = key_array(self.keys).cast(pa.large_string()), key_array(self.members).cast(pa.large_string())
        hashes = pa.array(self.hashes, pa.binary(16))
        return pa.table({"name": keys, "value": keys}), pa.table({"name": members, "value": hashes})


@dataclass
class Repeats:
    """Groups the equal values of many shards' tables."""

    urls: list[str] = field(default_factory=list)
    tables: list[pa.Table] = field(default_factory=list)

    def add(self, url: str, table: pa.Table) -> None:
        self.urls.append(redact(url))
        self.tables.append(table)

    def groups(self) -> tuple[int, Iterator[list[dict[str, str]]]]:
        """How many values repeat, and for each the `name` and the `shard` of every place that has it."""
        if not sum(map(len, self.tables)):
            return 0, iter(())
        table = pa.concat_tables(self.tables)
        codes = np.concatenate([chunk.indices for chunk in pc.dictionary_encode(table["value"]).chunks])
        counts = np.bincount(codes)
        rows = np.flatnonzero(counts[codes] > 1)
        rows = rows[codes[rows].argsort(kind="stable")]
        sizes = counts[counts > 1]
        shard_ends = np.cumsum(list(map(len, self.tables)))

        def place(row: int) -> dict[str, str]:
            return {"name": table["name"][row].as_py(), "shard": self.urls[shard_ends.searchsorted(row, "right")]}

        spans = zip(sizes.cumsum() - sizes, sizes.cumsum(), strict=True)
        return len(sizes), (list(map(place, rows[start:stop].tolist())) for start, stop in spans)


def places_text(group: Sequence[dict[str, str]]) -> str:
    shown = ", ".join(f"'{place['name']}' in {place['shard']}" for place in group[:3])
    return shown + (f" and {len(group) - 3:,} more" if len(group) > 3 else "")
