"""The builder of shards that hold one record after another. It streams them, or builds an Arrow dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any, ClassVar

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tables import Encoder
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, SchemaError, ShardSafeError, warn
from hf_shardsafe.formats.base import Format, ParseOptions, Record
from hf_shardsafe.formats.tar.layout import LayoutSurvey
from hf_shardsafe.hf.builder.features import settle, unmatched_features
from hf_shardsafe.hf.builder.resolver import SourceResolver
from hf_shardsafe.hf.builder.selection import ChoosesShards, Selection
from hf_shardsafe.hf.builder.streaming import Splits, StreamingBuilder, version_of
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.plan.schedule import Schedule, Topology
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

#: Part of the cache key of prepared datasets. Raise it when the same files would give other rows.
ROWS_VERSION = 2
_TABLE_BYTES = 16 << 20
_TABLE_ROWS = 1000
_FIRST_TABLE_ROWS = 8


class ShardBuilder(StreamingBuilder):
    """Lists the shards, settles their features, and streams them or builds an Arrow dataset of them.

    A subclass gives `FORMAT` and `decoder`. It may set `DATA_FILES`, for callers that give no `data_files`.
    """

    FORMAT: ClassVar[Format]

    def __init__(self, cache_dir: str | None = None, **options: Any) -> None:
        super().__init__(cache_dir, **options)
        self.resolver = self._make_resolver(self.storage, self._index)
        self.extend_cache_key(ROWS_VERSION, type(self).__qualname__, self.cache_key())

    def selection(self) -> ChoosesShards:
        return Selection(self.FORMAT, self._lister, self.storage)

    def node(self, shards: Sequence[Shard], decode: Decode) -> Node:
        return self.resolver.node(shards, decode)

    def decoder(self, **settings: Any) -> Decode:
        """The step that makes rows of this format's records. `settings` are fields of `Decode`."""
        raise NotImplementedError

    def cache_key(self) -> object:
        """Whatever shapes the rows, besides the files and the options."""
        return None

    def field_names(self, record: Record) -> Iterable[str]:
        """The names that `features=` can use for this record's values."""
        return record.fields

    def _make_resolver(self, storage: StorageConfig, index: str) -> SourceResolver:
        config = self.config
        decode = self.decoder(**self.decoder_settings())
        if (chosen := config.columns or self._given_features) is not None:
            decode = replace(decode, features=dict.fromkeys(chosen), selection="chosen")
        parsing = ParseOptions(storage.limits, decode.skips, config.ignore_zeros, key_split=config.key_split or "first")
        return SourceResolver(self.FORMAT, storage, self._lister, parsing, decode, index, config.key_split is not None)

    # Features, and whether the records look as they were meant

    def settled(self, splits: Splits) -> Decode:
        if self._decode is None:
            records = [] if self._given_features else self.resolver.sampled(list(splits.values()))
            self._decode = self._settle(records)
        return self._decode

    def _settle(self, records: Iterable[Record]) -> Decode:
        return settle(self.resolver.decode, records, self._given_features, self._card_features, self.config.columns)

    def check_samples(self, loaded: Iterable[Sequence[Shard]], splits: Splits) -> None:
        decode = self.settled(splits)
        if self.config.key_split:  # whoever chose a rule has thought about the dots
            decode.once.first("dots")
        fields: set[str] = set()
        for shards in loaded:
            catalog, sample = self.resolver.open(shards)
            survey = LayoutSurvey(catalog.parsing.key_split)
            for record in sample.records:
                survey.add(record)
            records = _about_how_many_records(catalog)
            if not self._dots_are_meant(survey.fields) and (dots := survey.clear_dots(records)):
                raise ShardSafeError(f'{dots} If they belong to the fields, pass key_split="first".')
            for finding in survey.findings(records):
                if finding.kind != "dots" or decode.once.first("dots"):
                    self._report([finding])
            if decode.declared:
                fields |= self._sampled_fields(shards)
        if fields and unmatched_features(decode, fields, complete=False):  # a test split may well lack the labels
            fields.update(*map(self._sampled_fields, splits.values()))
            if unmatched := unmatched_features(decode, fields, complete=False):
                decode.once.first("dots")  # or every record would seem a stray one, for lacking the declared fields
                self._report([unmatched])

    def _dots_are_meant(self, fields: Iterable[str]) -> bool:
        """Whether the user or the card has chosen where keys end, or has named one of these fields."""
        named = self.config.columns or self._given_features or self._card_features or ()
        return bool(self.config.key_split) or any(name in named for name in fields if "." in name)

    def _sampled_fields(self, shards: Sequence[Shard]) -> set[str]:
        catalog, sample = self.resolver.open(shards)
        fields = {name for record in sample.records for name in self.field_names(record)}
        if any(record.key for record in sample.records):  # an index knows a tar's members, but no Example's features
            fields.update(*(entry.coverage for entry in catalog.known.entries.values()))
        return fields

    # Building an Arrow dataset

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """Reads the shards where they lie. If the sample missed a field or a type, all records are looked at."""
        if self.config.decode_size:
            warn("decode_size has no effect here: a built dataset keeps its images encoded. Pass streaming=True.")
        splits = self.splits()
        decode = self.settled(splits)
        self.check_samples(splits.values(), splits)
        key_splits = [self.resolver.open(shards)[0].parsing.key_split for shards in splits.values()]
        self.extend_cache_key(self._versions(splits), key_splits)
        try:
            self.info.features = decode.features or datasets.Features()
            super().download_and_prepare(*args, **kwargs)
        except SchemaError:
            if decode.declared:
                raise
            self._card_features = None
            self._decode = self._settle(self.resolver.everything(list(splits.values())))
            self.info.features = self._decode.features
            super().download_and_prepare(*args, **kwargs)

    def _versions(self, splits: Splits) -> list[str]:
        """Tells apart the contents that the shards have had. A list of links has to be asked for them."""
        shards = [shard for listed in splits.values() for shard in listed]
        unversioned = [shard for shard in shards if shard.size is None]
        with Session() as session:
            probed = session.each(lambda shard: session.probe(shard, self.resolver.storage), unversioned, parallel=True)
            return [version_of(shard) for shard in (*shards, *probed)]

    def _generate_tables(self, shards: Sequence[Shard] | Sequence[str]) -> Iterator[tuple[object, pa.Table]]:
        """Tables of about `_TABLE_BYTES` each. With `num_proc`, `shards` is a part of one split."""
        splits, listed = self.splits(), self._resolved(shards)
        decode = replace(self.settled(splits), target="arrow", decode_size=None)
        if not decode.selection:
            decode.once.first("late")  # here a late field leads to a second build, not to a warning
        whole_split = next((split for split in splits.values() if listed and listed[0] in split), listed)
        parsing = replace(self.resolver.open(whole_split)[0].parsing, wanted=decode.wanted())
        catalog = Catalog(listed, self.FORMAT, self.resolver.storage, parsing, IndexInfo("offsets"))
        encoder = Encoder(decode.features)
        with reading() as context:
            records = IndexedShards(catalog, parsing).open(context, WHOLE, 0, END)
            rows = filter(None, decode(context, records, 0))
            size = _FIRST_TABLE_ROWS
            for number in count():
                chunk = list(islice(rows, size))
                # The writer needs one table, even an empty one, to learn that there are no columns.
                if not chunk and (number or decode.features):
                    return
                table = encoder.table(chunk)
                yield compat.table_key(0, number), table
                rows_that_fit = _TABLE_BYTES * len(chunk) // max(table.nbytes, 1)
                size = max(1, min(_TABLE_ROWS, 4 * size, rows_that_fit))

    def as_dataset(self, split: Any = None, *args: Any, **kwargs: Any) -> Any:
        if borrowed := self._borrow(self.splits(), split, self.info.features):
            with suppress(JobError):  # under main_process_first, the others may be waiting for this rank
                self.info.features = borrowed.fetch() or self.info.features
        return super().as_dataset(split, *args, **kwargs)

    def finish_split(self, dataset: datasets.Dataset | None, split: str) -> datasets.Dataset:
        if dataset is None:
            return datasets.Dataset(self.info.features.arrow_schema.empty_table(), info=self.info.copy(), split=split)
        rank, world_size = job.live()
        if not self.config.pool_ranks or world_size == 1:
            return dataset
        schedule = Schedule(len(dataset), Topology(world_size, remainder=self.config.remainder or "pad"))
        rows = [row for read in schedule.reads(rank, 0) for row in range(read.start, read.stop)]
        return dataset.select(rows, keep_in_memory=True)


def _about_how_many_records(catalog: Catalog) -> int:
    """Going by the size of the first records. 0 if the sample does not tell."""
    return catalog.typical_size * len(catalog.shards) // catalog.record_bytes if catalog.record_bytes else 0
