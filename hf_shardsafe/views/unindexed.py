"""Records by position where there is no index: found by streaming as far as is asked, or by a scan where that pays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from hf_shardsafe.errors import Once
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.pipeline.indexed import Indexed, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.rules import sliced
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.subset import Subset
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views import costs
from hf_shardsafe.views.markup import size_text
from hf_shardsafe.views.places import Places

#: Within either, a record counts as a leading one: it is streamed to, whatever the limits on scans.
_NEAR_BYTES = 8 << 20
_NEAR_RECORDS = 12
_INSTANT_SCAN_BYTES = 32 << 20
#: A stream is opened again, with larger buffers, once it has gone this many times as far as it was meant to.
_GROWTH = 4


class _Checkpoint(NamedTuple):
    passed: int
    position: Position | None


class _Walk:
    """One lone pass over `node`, which goes only as far as it is asked to, and notes where each record lies."""

    def __init__(self, node: Node, source: ShardFiles) -> None:
        self._node, self._catalog = node, source.catalog
        self.places = Places(source.catalog, source.parsing, are_neighbours=not node.shuffles())
        self.has_ended = False
        self._checkpoint: _Checkpoint | None = None
        self._stream: Stream | None = None
        self._session: Session | None = None
        self._meant_for = 0

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_stream": None, "_session": None}

    def bytes_until(self, count: int) -> int:
        """About how much there is to read before `count` records are known."""
        if self.has_ended or count <= len(self.places):
            return 0
        size = min((count - len(self.places)) * self._catalog.record_bytes, costs.stored_bytes(self._catalog))
        ends = [step.end for step in self._node.walk() if isinstance(step, RowSlice)]
        return min(size, min(ends, default=END) * self._catalog.record_bytes)

    def step(self, session: Session, goal: int) -> None:
        """Note one more record, of about `goal` that are wanted."""
        stream, self._stream = self._stream_for(session, goal), None  # a stream that has raised is of no more use
        if (record := next(stream.rows, None)) is None:
            self.has_ended = True
        else:
            self.places.add_record(record)
            self._stream = stream

    def _stream_for(self, session: Session, goal: int) -> Stream:
        is_shuffled = not self.places.are_neighbours
        if self._stream and self._session is session:
            if is_shuffled or goal <= _GROWTH * self._meant_for:
                return self._stream
            self._checkpoint = _Checkpoint(len(self.places), self._stream.position())
        # A shuffle needs its buffers however few records are wanted.
        context = (
            Context(session)
            if is_shuffled
            else costs.frugal(Context(session), self._catalog.record_bytes, self._catalog.storage.limits, goal)
        )
        streamer = self._node.streamer
        passed, position = self._checkpoint or _Checkpoint(0, streamer.start(context, Consumer()))
        stream = streamer.resume(context, position)
        for _ in islice(stream.rows, len(self.places) - passed):
            pass
        self._session, self._meant_for = session, goal
        return stream


@dataclass(frozen=True, eq=False)
class Unindexed(ShardFiles, Indexed):
    """Stands in for `records`: a source that lacks offsets, with the steps above it that only choose and order.

    `counted` holds the same records, and can count them or seek to one after a scan. It is None if there is no such
    node, as after `take` or `skip` on shards that are cut by bytes.
    """

    records: Node
    counted: Node | None
    walk_so_far: _Walk
    once: Once

    @classmethod
    def of(cls, records: Node, source: ShardFiles) -> Unindexed:
        counted = records if records.is_indexed else None
        if isinstance(records, ByteRangeShards) and not records.left_out:
            known = IndexInfo("offsets", key_split=source.parsing.key_split)
            counted = IndexedShards(replace(source.catalog, known=known), source.parsing)
        return cls(source.catalog, source.parsing, records, counted, _Walk(records, source), Once())

    @property
    def holds_every_record(self) -> bool:
        return isinstance(self.counted, IndexedShards)

    @property
    def _scanned_catalog(self) -> Catalog:
        return self.counted.catalog if isinstance(self.counted, IndexedShards) else self.catalog

    @property
    def is_scanned(self) -> bool:
        return self._scanned_catalog.known.level == "offsets" and self._scanned_catalog.counted

    @property
    def may_scan_quietly(self) -> bool:
        """Whether a scan is within the limits, or was asked for with `index="build"`."""
        return self.catalog.known.level == "offsets" or not costs.is_costly(
            self.catalog, costs.stored_bytes(self.catalog)
        )

    @property
    def is_cheap_to_count(self) -> bool:
        if self.walk_so_far.has_ended or self._has_counts:
            return True
        return not self.catalog.remote and costs.stored_bytes(self.catalog) <= _INSTANT_SCAN_BYTES

    @property
    def _has_counts(self) -> bool:
        return self.counted is not None and (self.is_scanned or self.catalog.known.level == "counts")

    def _is_far(self, count: int) -> bool:
        return self.walk_so_far.bytes_until(count) > max(_NEAR_BYTES, _NEAR_RECORDS * self.catalog.record_bytes)

    def scan(self, session: Session, purpose: str) -> None:
        """Find the offsets of all records, in the user's sight where that is costly."""
        catalog = self._scanned_catalog
        if self.may_scan_quietly or catalog.leading_counts(session, END, may_scan=False) is not None:
            return

        def scanned_bytes(number: int) -> int:
            return catalog.entry(session, number).size

        with costs.announce(catalog, costs.stored_bytes(catalog), purpose) as progress:
            for size in session.each(scanned_bytes, range(len(catalog.shards)), parallel=catalog.remote):
                progress.update(size)

    def length(self, session: Session, limit: int = END) -> int:
        walk = self.walk_so_far
        if self.counted is not None and not walk.has_ended:
            if self._has_counts or (self.may_scan_quietly and self._is_far(limit)):
                return by_index(self.counted).length(session, limit)
            if limit == END:
                self.scan(session, "counting the rows")
                return by_index(self.counted).length(session)
        self._walk_to(session, limit)
        return min(len(walk.places), limit)

    def _walk_to(self, session: Session, count: int) -> None:
        walk, record_bytes = self.walk_so_far, self.catalog.record_bytes
        size = walk.bytes_until(count)
        goal = len(walk.places) + size // max(record_bytes, 1)
        purpose = "counting the rows" if count == END else f"finding row {count - 1:,}"
        with costs.announce(self.catalog, size if self._is_far(count) else 0, purpose) as progress:
            while len(walk.places) < count and not walk.has_ended:
                walk.step(session, max(goal, len(walk.places) + 1))
                progress.update(record_bytes)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        if self.counted is not None and self._seeks(start):
            return by_index(self.counted).open(context, scope, start, stop)
        self._walk_to(context.session, start)
        if stop <= len(self.walk_so_far.places):
            return self.walk_so_far.places.read(context, start, stop)
        return self._walking_on(context, start, stop)

    def _seeks(self, start: int) -> bool:
        """Whether to go to a record by the offsets of a scan."""
        if self.records.shuffles():  # `counted` has another order, or takes a window for each record
            return False
        if self.is_scanned:
            return True
        if not self._is_far(start):
            return False
        if self.catalog.known.level == "counts" and not self.may_scan_quietly:
            self.once.warn(
                "shard",
                "These shards have counts but no index, so going to a row in the middle of one scans that shard, "
                f"about {size_text(self.catalog.typical_size)}. To do that only once, run {costs.INDEX_COMMAND}.",
            )
            return True
        return self.may_scan_quietly

    def _walking_on(self, context: Context, start: int, stop: int) -> Iterator[Element]:
        walk = self.walk_so_far
        while start < stop:
            if start >= len(walk.places) and not walk.has_ended:
                walk.step(context.session, start + 1 if stop >= END else stop)
            if start >= (known := min(len(walk.places), stop)):
                return
            yield from walk.places.read(context, start, known)
            start = known


def by_position(node: Node) -> Node:
    """The same rows in the same order, from a pipeline that is indexed wherever an index is all that it lacks."""
    if not any(step.handles_rows for step in node.walk()):
        sources = [step for step in node.walk() if isinstance(step, ShardFiles)]
        return Unindexed.of(node, sources[0]) if len(sources) == 1 and _is_walked(node, sources[0].catalog) else node
    if isinstance(node, RowSlice):
        return sliced(by_position(node.child), node.first, node.end)
    return node.with_inputs(*map(by_position, node.inputs)) if node.handles_rows else node


def _is_walked(records: Node, catalog: Catalog) -> bool:
    if records.is_endless or not catalog.shards or any(isinstance(step, Subset) for step in records.walk()):
        return False
    if catalog.known.level != "offsets":
        return True
    # The order of a shuffle follows from the counts, so there the scan has to come first.
    return records.is_indexed and not catalog.counted and not records.shuffles()
