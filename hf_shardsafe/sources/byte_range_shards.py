"""The records of tar or TFRecord files that were never counted, divided by bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.byte_ranges import ByteRange
from hf_shardsafe.reader.by_bytes import PlacedRecords, read_byte_range
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import fetch_deferred
from hf_shardsafe.reader.prefetch import chain_spans
from hf_shardsafe.sources.range_cursors import T
from hf_shardsafe.sources.ranged import RangedSource
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.storage.session import Session

_MOST_PROBES = 256


@dataclass(frozen=True, eq=False)
class ByteRangeShards(ShardFiles, RangedSource):
    def sizes(self, session: Session, probe: bool = True) -> list[int]:
        """A long list of links is taken to hold shards of one size, since asking would cost a request each."""
        catalog = self.catalog

        def find() -> list[int]:
            shards = catalog.shards
            if probe and catalog.listed_bytes is None and len(shards) <= _MOST_PROBES:
                shards = list(session.each(lambda shard: session.probe(shard, catalog.storage), shards, parallel=True))
            return [catalog.typical_size if shard.size is None else shard.size for shard in shards]

        return session.once((catalog, "sizes", probe), find)

    @property
    def stays_whole(self) -> bool:
        return self.catalog.compressed or not self.catalog.cuttable

    def read_range(self, context: Context, byte_range: ByteRange) -> Iterator[PlacedRecords]:
        return read_byte_range(context, self.catalog, byte_range, self.parsing)

    def chained(self, context: Context, readers: Iterable[Iterator[T]]) -> Iterator[T]:
        return chain_spans(context, self.catalog, readers)

    def completed(self, context: Context, records: list[Element]) -> Iterator[Element]:
        return fetch_deferred(context, self.catalog, self.parsing, records)
