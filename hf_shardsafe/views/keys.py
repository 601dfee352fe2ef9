"""Finding a record's position from its key."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.base import Record
from hf_shardsafe.index.entry import PAGE_RECORDS, checksum_key
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.plan.runs import WHOLE
from hf_shardsafe.reader.context import Context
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
    """Of the first record with that key. The index holds only checksums of keys, so each match is read to be sure."""
    first = 0
    for source in (step for step in stored.walk() if isinstance(step, IndexedShards)):
        for position in _with_checksum(context.session, source, checksum_key(key)):
            record = next(source.open(context, WHOLE, position, position + 1))
            if isinstance(record, Record) and record.key == key:
                return first + position
        first += source.length(context.session)
    raise KeyError(key)


def _with_checksum(session: Session, source: IndexedShards, checksum: int) -> Iterator[int]:
    catalog, first = source.catalog, 0
    for shard, count in enumerate(catalog.counts(session).tolist()):
        entry = catalog.entry(session, shard)
        for page in range(len(entry.page_ends) if entry.has_key_checksums else 0):
            matches = np.flatnonzero(Offsets(catalog, session).page(shard, page).key_checksums == checksum)
            yield from source.indexes_of(first + page * PAGE_RECORDS + matches).tolist()
        first += count
