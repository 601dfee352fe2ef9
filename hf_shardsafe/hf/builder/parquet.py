"""The builder behind `hf_shardsafe.load_dataset("parquet", ..., streaming=True)`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.parquet_rows import ColumnValues, DecodeParquet
from hf_shardsafe.errors import SchemaError, ShardError, ShardSafeError, printable, redact, warn
from hf_shardsafe.hf.builder import streaming
from hf_shardsafe.hf.builder.data_files import DataFileConfig, DataFileSelection, without_stock_options
from hf_shardsafe.hf.builder.selection import ChoosesShards, some_of
from hf_shardsafe.index.row_groups import IndexedFile, listed_row_groups
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.sources.parquet.chunks import chunks_of
from hf_shardsafe.sources.parquet.filters import Condition, matching
from hf_shardsafe.sources.parquet.footers import Footer, Footers, read_footer
from hf_shardsafe.sources.parquet.source import ParquetFiles
from hf_shardsafe.sources.parquet.spans import ReadOptions
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard

PARQUET_NAMES = re.compile(r"\.(parquet|geoparquet|gpq|parq|pq)$", re.IGNORECASE)


@dataclass(eq=False)
class ParquetConfig(DataFileConfig):
    filters: Any = None


class Parquet(streaming.StreamingBuilder):
    """Streams Parquet files. Building an Arrow dataset of them is left to `datasets`."""

    BUILDER_CONFIG_CLASS = ParquetConfig

    def __init__(self, cache_dir: str | None = None, **options: Any) -> None:
        super().__init__(cache_dir, **without_stock_options(options, compat.ParquetConfig, ParquetConfig))
        self._firsts: dict[tuple[Shard, ...], Footer | None] = {}
        self._values = ColumnValues(datasets.Features(), declared=False)

    def selection(self) -> ChoosesShards:
        return DataFileSelection(PARQUET_NAMES, self._lister)

    def _first_footer(self, shards: Sequence[Shard]) -> Footer | None:
        if (listed := tuple(shards)) not in self._firsts:
            self._firsts[listed] = self._first_with_rows(listed)
        return self._firsts[listed]

    def _first_with_rows(self, shards: Sequence[Shard]) -> Footer | None:
        """An empty file often has no true types. Damage is for its reader to report, unless no file is sound."""
        empty, damage = None, None
        with Session() as session:
            for shard in shards:
                try:
                    footer = read_footer(session, self.storage, shard)
                except ShardError as error:
                    damage = damage or error
                    continue
                if footer.rows:
                    return footer
                empty = empty or footer
        if damage and not empty:
            raise damage
        return empty

    def settled(self, splits: streaming.Splits) -> Decode:
        first = next(filter(None, map(self._first_footer, splits.values())), None)
        given, card, columns = self._given_features, self._card_features, self.config.columns
        stored = _features_of(first.schema) if first else {}
        inferred = datasets.Features({name: feature for name, feature in stored.items() if feature is not None})
        features = given or card or stored
        if columns is not None and features:
            if missing := [column for column in columns if column not in features]:
                raise ShardSafeError(printable(f"columns= names {missing}, but the columns are {list(features)}."))
            features = {name: features[name] for name in features if name in columns}
        for name, feature in features.items():
            if first and feature is None:
                cause = f"the column '{name}' is {first.schema.field(name).type}, for which datasets has no feature"
                raise SchemaError(printable(f"{redact(first.shard.url)}: {cause}. Choose the others with columns=."))
        features = datasets.Features(features)
        card_differs = bool(card) and card != inferred
        self._values = ColumnValues(features, declared=bool(given) or card_differs)
        decode = DecodeParquet(features=features, stored=features, **self.decoder_settings())
        if given or columns is not None:
            return replace(decode, selection="chosen")
        return replace(decode, selection="card") if card_differs else decode

    def node(self, shards: Sequence[Shard], decode: Decode) -> Node:
        source = self.source(shards, decode, self.published(shards))
        return mapped(matching(source) if source.options.condition else source, decode)

    def published(self, shards: Sequence[Shard]) -> dict[int, IndexedFile]:
        """What an index holds of these files, by their numbers, even if it is stale."""
        return listed_row_groups(self.storage, self._lister, shards, self._index if shards else "off")

    def source(self, shards: Sequence[Shard], decode: Decode, published: Mapping[int, IndexedFile]) -> ParquetFiles:
        filters, first = self.config.filters, self._first_footer(shards)
        condition = None if filters is None else Condition.of(filters)
        if condition and first and first.rows:
            condition.columns(first)  # so that a wrong name is refused at once
        options = ReadOptions(self._values, decode.wanted(), condition, decode.skips)
        footers, stale = Footers(shards, self.storage, decode.skips), []
        for number, entry in published.items():
            if entry.fits(shards[number]):
                footers.adopt(number, entry.group_rows)
            else:
                stale.append(shards[number].url)
        if stale:
            warn(f"The index is stale for {some_of(stale)}, and is not used there. Run `hf-shardsafe index` again.")
        return ParquetFiles(footers, options, *_row_sizes(first))


def _features_of(schema: pa.Schema) -> dict[str, Feature | None]:
    """None for a column whose type has no feature, such as a map."""

    def has_feature(column: pa.Field) -> bool:
        with suppress(ValueError):
            return bool(datasets.Features.from_arrow_schema(pa.schema([column])))
        return False

    known = datasets.Features.from_arrow_schema(pa.schema(filter(has_feature, schema), schema.metadata))
    return {name: known.get(name) for name in schema.names}


def _row_sizes(footer: Footer | None) -> tuple[int, dict[str, int]]:
    """The stored size of a file's average row, and each column's size in a row of its largest group once it is read."""
    if footer is None or not footer.rows:
        return 0, {}
    rows, columns = max(footer.group_rows), footer.columns_of_leaves
    sizes: Counter[str] = Counter()
    for chunk in chunks_of(footer, footer.group_rows.index(rows), range(len(columns))):
        sizes[columns[chunk.leaf]] += chunk.plain_bytes // rows
    return max((footer.shard.size or 0) // footer.rows, 1), dict(sizes)
