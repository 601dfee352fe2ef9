"""From a list of shards to a source node, by way of a sample and a catalog."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.formats.base import CorruptRecord, Format, ParseOptions, Record
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.opening import Sample, open_catalog, with_further_fields
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig


@dataclass
class SourceResolver:
    """Opens each list of shards once. `decode` has the user's selection of fields, if any, but no features yet."""

    shard_format: Format
    storage: StorageConfig
    lister: Lister
    parsing: ParseOptions
    decode: Decode
    index: str
    #: If not, a published index may bring its own rule, so the one in force is in a catalog's `parsing`.
    key_split_is_explicit: bool = False
    _opened: dict[tuple[Shard, ...], tuple[Catalog, Sample]] = field(default_factory=dict)

    def open(self, shards: Sequence[Shard]) -> tuple[Catalog, Sample]:
        listed = tuple(shards)
        if listed not in self._opened:
            self._opened[listed] = open_catalog(
                listed,
                self.shard_format,
                self.storage,
                self.lister,
                self.parsing,
                index=self.index,
                sampled_fields=self.decode.wanted(sampling=True),
                key_split_is_explicit=self.key_split_is_explicit,
            )
        return self._opened[listed]

    def sampled(self, splits: Sequence[Sequence[Shard]]) -> list[Record]:
        """The sample of the first split that has records, and a record for each further field in its index."""
        for shards in splits:
            if records := with_further_fields(*self.open(shards), self.decode.wanted(sampling=True)):
                return records
        return []

    def everything(self, splits: Sequence[Sequence[Shard]]) -> Iterator[Record]:
        """All sound records, with the payloads that inference needs."""
        with Session() as session:
            for shards in splits:
                catalog, _ = self.open(shards)
                parsing = replace(catalog.parsing, wanted=self.decode.wanted(sampling=True))
                for number in range(len(shards)):
                    for batch in read_shard(Context(session), catalog, number, parsing):
                        yield from (record for record in batch if not isinstance(record, CorruptRecord))

    def node(self, shards: Sequence[Shard], decode: Decode) -> Node:
        catalog, _ = self.open(shards)
        source = ByteRangeShards if catalog.known.level == "bytes" else IndexedShards
        return mapped(source(catalog, replace(catalog.parsing, wanted=decode.wanted())), decode)
