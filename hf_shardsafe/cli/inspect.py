"""`hf-shardsafe inspect`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from typing import Any

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.source import chosen_splits, open_builder
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.sample import Sample
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views.markup import size_text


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
    return (
        f"published for {len(known.entries)} shards; the rest are scanned"
        if known.entries
        else "none; scanned on first use"
    )


def _describe(catalog: Catalog, sample: Sample) -> dict[str, Any]:
    level = catalog.known.level
    coverage = Counter(name for record in sample.records for name in record.fields)
    counts, basis = None, len(sample.records)
    with Session() as session:
        if level != "bytes":
            counts = catalog.counts(session).tolist()
        if level == "offsets" and counts and not catalog.known.offset_lists:
            coverage, basis = Counter(), sum(counts)
            for number in range(len(counts)):
                coverage.update({name: found[0] for name, found in catalog.entry(session, number).coverage.items()})
    return {
        "shards": len(catalog.shards),
        "bytes": catalog.listed_bytes,
        "records": None if counts is None else sum(counts),
        "records_per_shard": [min(counts), max(counts)] if counts else None,
        "compressed": sample.compressed,
        "index": _index_state(catalog),
        "fields": dict(coverage),
        "fields_counted_in": basis,
    }


def _lines(name: str, split: dict[str, Any]) -> list[str]:
    size = "size not listed" if split["bytes"] is None else size_text(split["bytes"])
    records = "unknown" if split["records"] is None else f"{split['records']:,}"
    spread = " ({:,} to {:,} a shard)".format(*split["records_per_shard"]) if split["records_per_shard"] else ""
    basis = split["fields_counted_in"]
    lines = [
        f"split {name}",
        f"  shards   {split['shards']:,} ({size}{', compressed' * split['compressed']})",
        f"  records  {records}{spread}",
        f"  index    {split['index']}",
        "  fields" + f"   in a sample of {basis:,} records" * (basis != split["records"]),
    ]
    width = max(map(len, split["fields"]), default=0)
    return lines + [f"    {field:{width}}  {n / basis:7.1%}  {n:,}" for field, n in split["fields"].items()]


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments)
    features = builder.settled(builder.splits()).features
    splits = {
        name: _describe(*builder.resolver.open(shards)) for name, shards in chosen_splits(builder, arguments).items()
    }
    lines = [line for name, split in splits.items() for line in _lines(name, split)]
    lines += ["features", *(f"  {name}: {feature}" for name, feature in features.items())]
    return Report({"format": builder.FORMAT.name, "splits": splits, "features": features.to_dict()}, lines)
