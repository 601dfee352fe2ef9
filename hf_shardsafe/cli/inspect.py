"""`hf-shardsafe inspect`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from dataclasses import asdict, dataclass, replace

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.source import chosen_splits, open_builder
from hf_shardsafe.hf.builder.json_lines import JsonLinesBuilder
from hf_shardsafe.hf.builder.parquet import Parquet
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.opening import Sample
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.views.markup import size_text


@dataclass(frozen=True)
class _Split:
    """The names are those of `--json`. What cannot be known without reading everything is None."""

    shards: int
    bytes: int | None
    records: int | None
    #: The fewest and the most.
    records_per_shard: list[int] | None
    compressed: bool
    index: str
    #: How many records have each field, of `fields_counted_in` records.
    fields: dict[str, int]
    fields_counted_in: int


def _index_state(catalog: Catalog) -> str:
    known = catalog.known
    if known.level == "bytes":
        return "none; shards are cut by bytes (run `hf-shardsafe index`)"
    if known.level == "counts":
        return "record counts from another tool"
    if len(known.entries) == len(catalog.shards):
        return "published"
    if known.offset_lists:
        return "offsets from another tool"
    if known.entries:
        return f"published for {len(known.entries)} shards; the rest are scanned"
    return "none; scanned on first use"


def _indexed_fields(catalog: Catalog, session: Session) -> Counter[str]:
    fields: Counter[str] = Counter()
    for number in range(len(catalog.shards)):
        for name, (records, _) in catalog.entry(session, number).coverage.items():
            fields[name] += records
    return fields


def _describe(catalog: Catalog, sample: Sample) -> _Split:
    with Session() as session:
        counts = None if catalog.known.level == "bytes" else catalog.counts(session).tolist()
        if counts and catalog.known.level == "offsets" and not catalog.known.offset_lists:
            fields, counted_in = _indexed_fields(catalog, session), sum(counts)
        else:
            fields = Counter(name for record in sample.records for name in record.fields)
            counted_in = len(sample.records)
    return _Split(
        shards=len(catalog.shards),
        bytes=catalog.listed_bytes,
        records=None if counts is None else sum(counts),
        records_per_shard=[min(counts), max(counts)] if counts else None,
        compressed=sample.compressed,
        index=_index_state(catalog),
        fields=dict(fields),
        fields_counted_in=counted_in,
    )


def _describe_parquet(builder: Parquet, shards: list[Shard]) -> _Split:
    published = builder.published(shards)
    source = builder.source(shards, builder.settled(builder.splits()), published)
    index = "published" if source.footers.counted else "none; counted from the footers"
    with Session() as session:
        counts = source.counts(session).tolist()
    spread = [min(counts), max(counts)] if counts else None
    return _Split(len(shards), source.stored_bytes, sum(counts), spread, False, index, {}, sum(counts))


def _percent(part: int, whole: int) -> str:
    """Only all is 100%, and only none is 0%."""
    text = f"{part / whole:.1%}"
    if text == "100.0%" and part < whole:
        return ">99.9%"
    return "<0.1%" if text == "0.0%" and part else text


def _lines(name: str, split: _Split) -> list[str]:
    size = "size not listed" if split.bytes is None else size_text(split.bytes)
    if split.compressed:
        size += ", compressed"
    records = "unknown" if split.records is None else f"{split.records:,}"
    if split.records_per_shard:
        fewest, most = split.records_per_shard
        records += f" ({fewest:,} to {most:,} a shard)"
    counted_in = split.fields_counted_in
    lines = [
        f"split {name}",
        f"  shards   {split.shards:,} ({size})",
        f"  records  {records}",
        f"  index    {split.index}",
    ]
    if split.fields:
        lines.append("  fields" if counted_in == split.records else f"  fields   in a sample of {counted_in:,} records")
    width = max(map(len, split.fields), default=0)
    for field, count in split.fields.items():
        lines.append(f"    {field:{width}}  {_percent(count, counted_in):>7}  {count:,}")
    return lines


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments)
    features = builder.settled(builder.splits()).features
    lines, splits = [], {}
    for name, shards in chosen_splits(builder, arguments).items():
        builder.as_streaming_dataset(name)  # for the warnings about its layout that a load gives
        if isinstance(builder, Parquet):
            split = _describe_parquet(builder, shards)
        else:
            split = _describe(*builder.resolver.open(shards))
        if isinstance(builder, JsonLinesBuilder):  # a line has no members, and the features name its keys
            split = replace(split, fields={})
        lines += _lines(name, split)
        splits[name] = asdict(split)
    lines += ["features", *(f"  {name}: {feature}" for name, feature in features.items())]
    format_name = "Parquet" if isinstance(builder, Parquet) else builder.FORMAT.name
    return Report({"format": format_name, "splits": splits, "features": features.to_dict()}, lines)
