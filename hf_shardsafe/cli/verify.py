"""`hf-shardsafe verify`."""

from __future__ import annotations

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.source import chosen_splits, open_builder
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.errors import ShardError, ShardSafeError, redact
from hf_shardsafe.formats.base import CorruptRecord
from hf_shardsafe.formats.tar.names import scattered
from hf_shardsafe.index.catalog import Catalog, progress
from hf_shardsafe.index.discovery import Discovery
from hf_shardsafe.index.entry import ShardIndex, checksum_key
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import reading
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views.markup import count_text

_REINDEX = "Run `hf-shardsafe index --force`."


def _check(
    catalog: Catalog, decode: Decode, listed: dict[int, ShardIndex], number: int
) -> tuple[int, list[ShardError]]:
    shard, make = catalog.shards[number], decode.row_maker()
    problems: list[ShardError] = []
    layouts: dict[str, frozenset[str]] = {}
    places: list[tuple[int, int]] = []
    sound = True
    try:
        with reading() as context:
            for batch in read_shard(context, catalog, number, replace(catalog.parsing, unsorted=True)):
                for record in batch:
                    if isinstance(record, CorruptRecord):
                        problems.append(record.error)
                        sound = False
                        continue
                    key, fields, _, offset, _ = record
                    places.append((offset, checksum_key(key)))
                    if layouts.setdefault(key, frozenset(fields)) != set(fields):
                        problems.append(scattered(shard, key, offset))
                    try:
                        make(record)
                    except ShardSafeError as error:
                        plain = ShardError(str(error), shard=shard.url, key=key, offset=offset)
                        problems.append(error if isinstance(error, ShardError) else plain)
                    except ImportError as error:
                        catalog.once.warn("import", f"Some members were read but not decoded: {error}")
            if sound and (finding := _disagreement(context.session, catalog, listed.get(number), number, places)):
                problems.append(ShardError(finding, shard=shard.url))
    except ShardSafeError as error:
        problems.append(error if isinstance(error, ShardError) else ShardError(str(error), shard=shard.url))
    return len(places), problems


def _disagreement(
    session: Session, catalog: Catalog, entry: ShardIndex | None, number: int, places: list[tuple[int, int]]
) -> str | None:
    if (stated := catalog.stated(session, number)) not in (None, len(places)):
        return f"it has {len(places)} records, but {catalog.known.counts[number][1]} says {stated}. Correct that file."
    if entry is None:
        return None
    try:
        pages = [catalog.read_page(session, entry, page) for page in range(len(entry.page_ends))]
    except ValueError:
        return f"its offsets in the index are corrupt. {_REINDEX}"
    indexed = [
        place for page in pages for place in zip(page.offsets.tolist(), page.key_checksums.tolist(), strict=True)
    ]
    return (
        None
        if indexed == places and catalog.shards[number].size in (None, entry.size)
        else f"its index is stale. {_REINDEX}"
    )


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments, on_error="skip")
    resolver = builder.resolver
    decode = replace(builder.settled(builder.splits()), target="tensors")
    shards, records = 0, 0
    problems: list[ShardError] = []
    with ThreadPoolExecutor(arguments.jobs) as pool, Session() as session:
        for split, listed in chosen_splits(builder, arguments).items():
            catalog = resolver.open(listed)[0]
            place = None if resolver.index in ("auto", "build", "off") else resolver.index
            discovery = Discovery(session, resolver.storage, resolver.lister, listed, resolver.shard_format)
            entries = discovery.listed(place)
            counted = discovery.choose(resolver.index, catalog.typical_size, catalog.compressed, skipping=False)
            catalog = replace(catalog, known=counted)
            checks = pool.map(partial(_check, catalog, decode, entries), range(len(listed)))
            for count, found in progress(checks, len(listed), f"Verifying {split}"):
                shards, records, problems = shards + 1, records + count, problems + found
    described = [{"shard": p.shard, "key": p.key, "offset": p.offset, "problem": redact(p.cause)} for p in problems]
    summary = f"{records:,} records in {shards:,} shards: {count_text(len(problems), 'problem')}"
    data = {"shards": shards, "records": records, "problems": described}
    return Report(data, [*map(str, problems), summary], int(bool(problems)))
