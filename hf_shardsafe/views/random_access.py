"""Reading the rows of a streaming dataset by position or by key."""

from __future__ import annotations

import os
import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.formats.base import Record
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.index.entry import PAGE_RECORDS, checksum_key
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.pipeline.source import is_cut_by_bytes, reads_stock_stream
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import in_turn
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.parquet.source import ParquetFiles
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views.costs import INDEX_COMMAND
from hf_shardsafe.views.rows import with_encoded_images
from hf_shardsafe.views.sampling import Sample, draw_sample
from hf_shardsafe.views.unindexed import Unindexed

_FETCHES_AHEAD = 16


class RandomAccess:
    """The rows of one dataset, with connections that last as long as this object does in this process."""

    def __init__(self, spec: DatasetSpec) -> None:
        self.spec = spec
        self._sessions: dict[int, Session] = {}
        self._unindexed = [step for step in spec.node.walk() if isinstance(step, Unindexed)]
        if not self.node.is_indexed:
            raise _not_browsable(self.node)

    def __reduce__(self) -> tuple[type[RandomAccess], tuple[DatasetSpec]]:
        return type(self), (self.spec,)

    @cached_property
    def node(self) -> Node:
        return self.spec.decoded_for(self.spec.output_format).node

    @cached_property
    def encoded_node(self) -> Node:
        return with_encoded_images(self.spec)

    @property
    def session(self) -> Session:
        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = session = Session()
            weakref.finalize(self, session.close)
        return self._sessions[os.getpid()]

    @property
    def is_cheap_to_count(self) -> bool:
        return all(step.is_cheap_to_count for step in self._unindexed)

    @property
    def bias(self) -> str:
        """How these rows differ from an even sample, if they are an uneven one."""
        return next((step.bias for step in self.spec.node.walk() if isinstance(step, Sample)), "")

    def length(self, limit: int = END) -> int:
        """The number of rows, or `limit` if there are more."""
        return by_index(self.node).length(self.session, limit)

    def read(self, positions: Sequence[int], node: Node | None = None) -> Iterator[Row | None]:
        """The rows at these positions, with None for a skipped record. Only a range of step 1 may go past the end.

        Being a generator, it keeps this object, and so the connections, alive for as long as it is read.
        """
        node = node or self.node
        # With all offsets at hand, every read is a seek.
        length = END if self._unindexed else by_index(node).length(self.session)
        context = Context(self.session, lane_records=1)
        if isinstance(positions, range) and positions.step == 1:
            stop = min(positions.stop, length)
            if positions.start < stop:
                yield from by_index(node).open(context, WHOLE, positions.start, stop)
        else:
            yield from in_turn((by_index(node).open(context, WHOLE, at, at + 1) for at in positions), _FETCHES_AHEAD)

    def find(self, key: str) -> Row | None:
        stored = _in_stored_order(self.session, self.node)
        by_index(stored).length(self.session)
        context = Context(self.session, lane_records=1)
        position = _position_of(context, stored, key)
        row: Row | None = next(by_index(stored).open(context, WHOLE, position, position + 1))
        return row

    def sample_without_scan(self, count: int, chance: random.Random) -> RandomAccess | None:
        """Rows that are drawn by byte offset. None where an even sample is cheap, or is the only kind possible."""
        *steps, source = self.spec.node.walk()
        if not isinstance(source, Unindexed) or not source.holds_every_record or source.is_scanned:
            return None
        scan_is_welcome = self.spec.share_scan or (source.may_scan_quietly and not source.catalog.remote)
        if scan_is_welcome or not all(step.maps_each_row for step in steps):
            return None
        if (sample := draw_sample(self.session, source, count, chance)) is None:
            return None
        node = self.spec.node.map_tree(lambda step: sample if step is source else step)
        return RandomAccess(replace(self.spec, node=node))


def _not_browsable(node: Node) -> ShardSafeError:
    fix = "Call it before filter(), a batched map() or an endless repeat()."
    if reads_stock_stream(node):
        fix = "Those of a stock dataset cannot. Look at them with take()."
    elif is_cut_by_bytes(node):
        fix += f" To browse a repeat, or several datasets as one, run {INDEX_COMMAND}."
    return ShardSafeError(f"browse needs rows that can be counted. {fix}")


def _in_stored_order(session: Session, node: Node) -> Node:
    """The whole dataset with no shuffle, and with offsets for every record."""

    def plain(step: Node) -> Node:
        if isinstance(step, Unindexed):
            if step.holds_every_record and step.counted is not None:
                step.scan(session, "looking up a key")
                return step.counted
            step = step.records
        return step.child if isinstance(step, Shuffle) else step

    stored = node.map_tree(plain)
    if any(isinstance(step, ParquetFiles) for step in stored.walk()):
        raise ShardSafeError("The rows of Parquet files have no keys. Look them up by position.")
    if not all(isinstance(step, IndexedShards | Concat | Map) for step in stored.walk()):
        raise ShardSafeError("Keys are looked up in the whole dataset. Call browse before take, skip or a split.")
    return stored


def _position_of(context: Context, stored: Node, key: str) -> int:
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
