"""Building the tables of metadata that `hf-shardsafe index --metadata` publishes."""

from __future__ import annotations

import posixpath
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hf_shardsafe.errors import StaleIndexError
from hf_shardsafe.index.progress import progress
from hf_shardsafe.tables.files import version_of
from hf_shardsafe.tables.indexer import Indexer
from hf_shardsafe.tables.published import (
    METADATA,
    ListedShard,
    PublishedTable,
    Rows,
    indexed_checksums,
    reading_rules,
    sha256_of,
    write_table,
)
from hf_shardsafe.tables.small_fields import Scanner, SmallFields

_Described = tuple[ListedShard, Sequence[Rows]]


def _still_current(indexer: Indexer, small: SmallFields, place: str, named: Mapping[str, int]) -> dict[str, _Described]:
    """The rows of an earlier table for shards that have not changed, and for those that this run leaves alone."""
    file, table = indexer.lister.find(place, METADATA), None
    with suppress(StaleIndexError):
        table = file and PublishedTable.at(indexer.session, indexer.storage, file, keys_only=False)
    if not table or (table.rules, table.unusual) != (reading_rules(indexer.catalog.parsing), small.unusual):
        return {}
    checksums = indexed_checksums(indexer.session, indexer.catalog, [named[n] for n in table.shards if n in named])
    kept: dict[str, _Described] = {}
    for name, listed in table.shards.items():
        if name in named:
            shard, of_keys = indexer.shards[named[name]], next(checksums)
            unchanged = (shard.size, version_of(shard), len(of_keys)) == (listed.size, listed.version, listed.records)
            current = bool(shard.version) and unchanged and table.is_in_order(listed, of_keys)
        else:
            is_there = bool(indexer.output or indexer.lister.find(posixpath.dirname(place), name))
            current = is_there and table.is_in_order(listed)
        if current:
            kept[name] = listed, table.rows_of(listed)
    return kept


def table_files(indexer: Indexer, small: SmallFields, scratch: Path, jobs: int, *, force: bool) -> dict[str, Path]:
    """Where each table belongs, and the file in `scratch` that holds it."""
    session, storage, shards = indexer.session, indexer.storage, indexer.shards
    places = indexer.places()
    described = {place: _still_current(indexer, small, place, named) for place, named in places.items()}
    numbers = [
        n for place, named in places.items() for name, n in named.items() if force or name not in described[place]
    ]
    pieces = Scanner(indexer.catalog, small, scratch).scan(numbers, jobs)
    hashing = session.each(lambda number: sha256_of(session, storage, shards[number]), numbers, parallel=True)
    hashes = dict(zip(numbers, progress(hashing, len(numbers), "Hashing"), strict=True))
    files = {}
    for place, named in places.items():
        for name, number in named.items():
            if number in pieces:
                records = sum(piece.records for piece in pieces[number])
                described[place][name] = ListedShard.of(name, shards[number], hashes[number], records), pieces[number]
        in_order = [described[place][name] for name in sorted(described[place])]
        path = files[f"{place}/{METADATA}"] = scratch / f"{uuid.uuid4().hex}.parquet"
        write_table(path, in_order, indexer.catalog.parsing, small.unusual)
    return files
