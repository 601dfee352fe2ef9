"""The records of shards that were never counted, split by bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.node import Consumer, Node, ShuffleOptions, Stream
from hf_shardsafe.plan.byte_ranges import ByteRange, cut_ranges, widen
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.plan.shuffle import WHOLE_SHARD_LANES, group_edges
from hf_shardsafe.reader.by_bytes import Place, read_byte_range
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import prefetched
from hf_shardsafe.storage.session import Session

_MOST_PROBES = 256
_DONE = "done"


@dataclass(frozen=True, eq=False)
class ByteRangeShards(Node):
    label = "bytes"
    catalog: Catalog
    parsing: ParseOptions
    shuffle: ShuffleOptions | None = None

    def settings(self) -> list[object]:
        return [self.shuffle.buffer_size] if self.shuffle else []

    def sizes(self, session: Session, probe: bool) -> list[int]:
        """A long list of links is taken to hold shards of one size, since asking would cost a request each."""
        catalog, shards = self.catalog, self.catalog.shards
        if probe and catalog.listed_bytes is None and len(shards) <= _MOST_PROBES:
            shards = list(session.each(lambda shard: session.probe(shard, catalog.storage), shards, parallel=True))
        return [catalog.typical_size if shard.size is None else shard.size for shard in shards]

    def pieces(self, context: Context, consumer: Consumer) -> list[ByteRange]:
        sizes, rank = self.sizes(context.session, consumer.count > 1), consumer.rank
        pieces = [ByteRange(number) for number in range(len(sizes))]
        whole = self.catalog.compressed or not self.catalog.cuttable
        if self.shuffle:
            key = derive_key("scatter", context.epoch)
            pieces = [pieces[number] for number in permutation(len(pieces), key).tolist()]
            rank = (rank + key) % consumer.world_size  # records change rank even when there is one shard
        for parts, index in ((consumer.world_size, rank), (consumer.num_workers, consumer.worker)):
            pieces = cut_ranges(pieces, sizes, parts, index, whole=whole) if parts > 1 else pieces
        return (
            widen(pieces, sizes, WHOLE_SHARD_LANES, self.catalog.record_bytes) if self.shuffle and not whole else pieces
        )

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        pieces = self.pieces(context, consumer)
        if self.shuffle is None:
            return self._in_order(context, pieces, position)
        key = derive_key(self.shuffle.seed, context.epoch, consumer.index)
        pieces = [pieces[number] for number in permutation(len(pieces), key).tolist()]
        context = replace(context, lane_records=-(-self.shuffle.buffer_size // WHOLE_SHARD_LANES))
        return self._shuffled(context, pieces, key, self.shuffle.buffer_size, position)

    def _batches(self, context: Context, piece: ByteRange, after: Place | None) -> Iterator[list[Any]]:
        return read_byte_range(context, self.catalog, piece, after, self.parsing)

    def _in_order(self, context: Context, pieces: list[ByteRange], position: Any) -> Stream:
        first, after = current, place = position or (0, None)

        def numbered(number: int) -> Iterator[tuple[int, list[Any]]]:
            for batch in self._batches(context, pieces[number], after if number == first else None):
                yield number, batch

        def rows() -> Iterator[Any]:
            nonlocal current, place
            for number, batch in prefetched(context, map(numbered, range(first, len(pieces))), self.catalog.remote):
                for reached, item in batch:
                    current, place = number, reached
                    yield item

        return Stream(rows(), lambda: [current, place and list(place)])

    def _shuffled(self, context: Context, pieces: list[ByteRange], key: int, buffer_size: int, position: Any) -> Stream:
        """The position holds where each lane stood when the current window began."""
        group, window, places, given = position or (0, 0, None, 0)
        groups = [pieces[a:b] for a, b in pairwise(group_edges(len(pieces), WHOLE_SHARD_LANES, buffer_size).tolist())]

        def open_lanes(number: int, starts: list[Any] | None) -> list[Iterator[Any]]:
            lanes = zip(groups[number], starts or [None] * len(groups[number]), strict=True)
            batches = ([self._batches(context, piece, start)] if start != _DONE else [] for piece, start in lanes)
            return [chain.from_iterable(prefetched(context, one, self.catalog.remote)) for one in batches]

        def rows() -> Iterator[Any]:
            nonlocal group, window, places, given
            following: list[Iterator[Any]] = []
            while group < len(groups):
                lanes, following = following or open_lanes(group, places), []
                places = places or [None] * len(lanes)
                while live := [lane for lane, place in enumerate(places) if place != _DONE]:
                    items: list[Any] = []
                    reached, width = list(places), max(1, buffer_size // len(live))
                    for lane in live:
                        taken = list(islice(lanes[lane], width))
                        reached[lane] = list(taken[-1][0]) if len(taken) == width else _DONE
                        items += taken
                    if not following and _DONE in reached and group + 1 < len(groups):
                        following = open_lanes(group + 1, None)  # its requests run while this group ends
                    for pick in permutation(len(items), derive_key(key, group, window))[given:].tolist():
                        given += 1
                        yield items[pick][1]
                    window, places, given = window + 1, reached, 0
                group, window, places = group + 1, 0, None

        return Stream(rows(), lambda: [group, window, places, given])
