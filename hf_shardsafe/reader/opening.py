"""From a list of shards to their catalog: a sample, and whatever index there is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hf_shardsafe.errors import ShardError, StaleIndexError
from hf_shardsafe.formats.base import CorruptRecord, Format, ParseOptions, Record
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Discovery
from hf_shardsafe.reader.by_index import read_span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.sample import Sample, take_sample
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_MOST_FIELD_LOOKUPS = 32


def open_catalog(
    shards: Sequence[Shard],
    shard_format: Format,
    storage: StorageConfig,
    lister: Lister,
    parsing: ParseOptions,
    *,
    index: str,
    sampled_fields: Callable[[str], bool] | None,
    key_split_is_explicit: bool,
) -> tuple[Catalog, Sample]:
    """`index` is the option of that name. Unless the user chose a key rule, that of a published index is taken."""
    with Session() as session:
        sample = take_sample(session, storage, shards, shard_format, replace(parsing, wanted=sampled_fields))
        discovery = Discovery(session, storage, lister, shards, shard_format)
        key_split = parsing.key_split if key_split_is_explicit else None
        option = index if shards else "auto"
        known = discovery.choose(option, sample.typical_size, sample.compressed, parsing.skip, key_split)
        if known.key_split != parsing.key_split:
            parsing = replace(parsing, key_split=known.key_split)
            sample = take_sample(session, storage, shards, shard_format, replace(parsing, wanted=sampled_fields))
    return sample.catalog(shards, shard_format, storage, parsing, known), sample


def with_further_fields(catalog: Catalog, sample: Sample, sampled_fields: Callable[[str], bool] | None) -> list[Record]:
    """The sample, and a record for each further field that a published index names."""
    records = list(sample.records)
    seen = {name for record in records for name in record.fields}
    parsing = replace(catalog.parsing, wanted=sampled_fields)
    with Session() as session:
        context = Context(session, lane_records=1)
        for name, number in catalog.known.entries.first_with_each_field().items():
            if name in seen or len(records) >= len(sample.records) + _MOST_FIELD_LOOKUPS:
                continue
            entry = catalog.known.entries[number]
            _, first = entry.coverage[name]
            try:
                found = next(read_span(context, catalog, number, first, first + 1, entry.records, parsing))[0]
            except (ShardError, StaleIndexError, IndexError):  # the reader that owns it reports it
                continue
            if not isinstance(found, CorruptRecord):
                records.append(found)
                seen.update(found.fields)
    return records
