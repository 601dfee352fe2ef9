"""Finding a record's position from its key."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.formats.base import Record
from hf_shardsafe.index.entry import PAGE_RECORDS, checksum_key
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.plan.runs import WHOLE
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views.unindexed import Unindexed


def in_stored_order(session: Session, node: Node) -> Node:
    """The whole dataset with no shuffle, and with offsets for every record."""

    def plain(step: Node) -> Node:
        if isinstance(step, Unindexed):
            if step.holds_every_record and step.counted is not None:
                step.scan(session, "looking up a key")
                return step.counted
            step = step.records
        return step.child if isinstance(step, Shuffle) else step

    stored = node.map_tree(plain)
    if not all(isinstance(step, IndexedShards | Concat | Map) for step in stored.walk()):
        raise ShardSafeError("Keys are looked up in the whole dataset. Call browse before take, skip or a split.")
    return stored


def position_of(context: Context, stored: Node, key: str) -> int:
    """The position of the one record that has this key. A shard that is named twice counts once."""
    places: dict[tuple[str, int], int] = {}
    for position, record in _records_with(context, stored, key):
        places.setdefault((record.shard.url, record.offset), position)
        if len(places) > 1:
            (one, _), (other, _) = places
            rows = " and ".join(map(str, places.values()))
            cause = f"The key {key[:200]!r} is in {one} and in {other}, as the rows {rows} of the stored order."
            raise ShardSafeError(printable(redact(f"{cause} Look it up by position, or browse one shard.")))
    if not places:
        raise KeyError(key)
    return next(iter(places.values()))


def _records_with(context: Context, stored: Node, key: str) -> Iterator[tuple[int, Record]]:
    """The records with this key, and their positions. The index holds only checksums of keys, so each is read."""
    first = 0
    for source in (step for step in stored.walk() if isinstance(step, IndexedShards)):
        for position in _with_checksum(context.session, source, checksum_key(key)):
            record = next(source.open(context, WHOLE, position, position + 1))
            if isinstance(record, Record) and record.key == key:
                yield first + position, record
        first += source.length(context.session)


def _with_checksum(session: Session, source: IndexedShards, checksum: int) -> Iterator[int]:
    catalog, first = source.catalog, 0
    for shard, count in enumerate(catalog.counts(session).tolist()):
        entry = catalog.entry(session, shard)
        for page in range(len(entry.page_ends) if entry.has_key_checksums else 0):
            matches = np.flatnonzero(Offsets(catalog, session).page(shard, page).key_checksums == checksum)
            yield from source.indexes_of(first + page * PAGE_RECORDS + matches).tolist()
        first += count
