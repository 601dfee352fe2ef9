"""From a list of shards to a source node: sampling, choosing the index, and settling the features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.errors import ShardError, ShardSafeError, StaleIndexError, printable
from hf_shardsafe.formats.base import CorruptRecord, Format, ParseOptions, Record
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Discovery
from hf_shardsafe.pipeline import compose
from hf_shardsafe.pipeline.byte_range_shards import ByteRangeShards
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.reader.by_index import read_shard, read_span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.sample import Sample, take_sample
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_MOST_FIELD_LOOKUPS = 32
_STOCK_SAMPLE = 5


@dataclass
class SourceResolver:
    """`decode` starts with the user's selection, if any, and gets its features in `settle`."""

    shard_format: Format
    storage: StorageConfig
    lister: Lister
    parsing: ParseOptions
    decode: Decode
    index: str
    _opened: dict[tuple[Shard, ...], tuple[Catalog, Sample]] = field(default_factory=dict)

    @property
    def _sampling(self) -> ParseOptions:
        return replace(self.parsing, wanted=self.decode.wanted(sampling=True))

    def open(self, shards: Sequence[Shard]) -> tuple[Catalog, Sample]:
        if (key := tuple(shards)) not in self._opened:
            with Session() as session:
                sample = take_sample(session, self.storage, key, self.shard_format, self._sampling)
                typical = sum(sample.sizes) // max(len(sample.sizes), 1)
                discovery = Discovery(session, self.storage, self.lister, key, self.shard_format)
                known = discovery.choose(self.index if key else "auto", typical, sample.compressed, self.parsing.skip)
            parsing = replace(self.parsing, usual=sample.usual_fields)
            cuttable = not any(map(self.shard_format.nests, sample.records))
            about = sample.content, sample.compressed, cuttable, typical, sample.record_bytes
            self._opened[key] = Catalog(key, self.shard_format, self.storage, parsing, known, *about), sample
        return self._opened[key]

    def _examples(self, shards: Sequence[Shard]) -> list[Record]:
        """The sample, and a record for each further field that a published index names."""
        catalog, sample = self.open(shards)
        records, seen = list(sample.records), {name for record in sample.records for name in record.fields}
        with Session() as session:
            for number, entry in sorted(catalog.known.entries.items()):
                for name, (_, first) in entry.coverage.items():
                    if name not in seen and len(records) < len(sample.records) + _MOST_FIELD_LOOKUPS:
                        seen.add(name)
                        span = number, first, first + 1, entry.records
                        try:
                            found = next(read_span(Context(session, lane_records=1), catalog, *span, self._sampling))
                        except (ShardError, StaleIndexError, IndexError):  # the reader that owns it reports it
                            continue
                        records += [record for record in found if not isinstance(record, CorruptRecord)]
                        seen.update(name for record in records[-1:] for name in record.fields)
        return records

    def everything(self, splits: Sequence[Sequence[Shard]]) -> Iterator[Record]:
        with Session() as session:
            for shards in splits:
                catalog = self.open(shards)[0]
                parsing = replace(self._sampling, usual=catalog.parsing.usual)
                for number in range(len(shards)):
                    for batch in read_shard(Context(session), catalog, number, parsing):
                        yield from (record for record in batch if not isinstance(record, CorruptRecord))

    def sampled(self, splits: Sequence[Sequence[Shard]]) -> list[Record]:
        return next((records for shards in splits if (records := self._examples(shards))), [])

    def settle(self, records: Any, given: Any, card: Any, columns: Sequence[str] | None) -> Decode:
        """`given` features select and convert. A card's do too, unless they only repeat what inference finds."""
        decode = self.decode
        inferred = given or decode.infer(records)
        # The Hub's own features are the stock builder's guess from the first records.
        if card and _as_encoded(card) in map(_as_encoded, (inferred, decode.infer(records[:_STOCK_SAMPLE]))):
            inferred = datasets.Features(
                {k: card[k] if isinstance(card.get(k), compat.MEDIA) else v for k, v in inferred.items()}
            )
            card = None
        features = given or card or inferred
        declared = frozenset(features) if given or card else frozenset()
        if columns is not None and features:
            if missing := [column for column in columns if column not in features]:
                raise ShardSafeError(
                    printable(
                        f"columns= names {missing}, but the fields found are {list(features)}. "
                        "For a field that only appears late, give its type in features=."
                    )
                )
            kept = [*columns, *(name for name in ("__key__", "__url__") if name in features)]
            features = datasets.Features({name: features[name] for name in kept})
        selection: Any = "chosen" if given or columns is not None else "card" if card else ""
        return replace(decode, features=features, declared=declared, selection=selection)

    def node(self, shards: Sequence[Shard], decode: Decode) -> Node:
        catalog = self.open(shards)[0]
        parsing = replace(catalog.parsing, wanted=decode.wanted())
        return compose.mapped(
            (ByteRangeShards if catalog.known.level == "bytes" else IndexedShards)(catalog, parsing), decode
        )


def _as_encoded(features: Any) -> Any:
    return {name: type(feature) if isinstance(feature, compat.MEDIA) else feature for name, feature in features.items()}
