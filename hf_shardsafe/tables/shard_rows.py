"""Each shard's keys and rows of metadata: from a published table that is shown to be current, or from the shard."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_shardsafe.errors import ShardSafeError, StaleIndexError, warn
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.progress import progress
from hf_shardsafe.plan.hashing import Integers, digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.tables.cache import cached_folder
from hf_shardsafe.tables.files import version_of
from hf_shardsafe.tables.published import (
    METADATA,
    ListedShard,
    PublishedTable,
    Rows,
    indexed_checksums,
    reading_rules,
    sha256_of,
    stated_sha256,
)
from hf_shardsafe.tables.small_fields import Scanner, SmallFields

_REBUILD = "Run `hf-shardsafe index --metadata` again."
_UNPROVEN = (
    " The published table may be stale: the shards were copied or changed after it was made, and this storage states "
    "no hash. If you know that they are the same, read it with pandas: subset() and join() take its rows."
)
_KEYS_SCHEMA = pa.schema({"__key__": pa.large_string()})


class ScanLimitError(ShardSafeError):
    """The rows are not published, and reading them from the shards would cost more than the limits allow."""


@dataclass(frozen=True, eq=False)
class ShardSet:
    """The shards of one load. `may_scan` is the user's leave to read them whatever their size."""

    catalog: Catalog
    small: SmallFields
    may_scan: bool = False

    @cached_property
    def shards(self) -> list[Shard]:
        """The shards with their sizes and versions, which a list of links does not give."""
        catalog = self.catalog
        with Session() as session:
            probed = session.each(lambda s: session.probe(s, catalog.storage), catalog.shards, parallel=catalog.remote)
            return list(probed)

    @cached_property
    def version(self) -> str | None:
        """A digest that changes whenever a record or its position does. None where a change could not be told."""
        parsing = self.catalog.parsing
        described = [
            (
                shard.url,
                shard.alias,
                shard.size,
                version_of(shard),
                reading_rules(self.catalog.with_rule_of(number, parsing)),
            )
            for number, shard in enumerate(self.shards)
        ]
        skipping = parsing.skip and [sorted(parsing.usual or ()), sorted(self.catalog.known.entries)]
        versioned = all(shard.version for shard in self.shards)
        return digest(described, parsing.ignore_zeros, skipping) if versioned else None


def _beside(file: Shard, name: str) -> Shard:
    def renamed(url: str) -> str:
        return f"{url.rpartition('/')[0]}/{name}"

    return Shard(renamed(file.url), pinned=file.pinned and renamed(file.pinned))


class _Published:
    """Finds the tables that lie beside the indexes of a set of shards, and checks them against the shards."""

    def __init__(self, session: Session, shard_set: ShardSet, *, keys_only: bool) -> None:
        self._session, self._set, self._keys_only = session, shard_set, keys_only
        self._catalog = shard_set.catalog
        self._tables: dict[Shard, PublishedTable | None] = {}
        #: Why a sound table does not serve this stream.
        self.unsuited = ""

    def _table(self, file: Shard) -> PublishedTable | None:
        try:
            table = PublishedTable.at(self._session, self._catalog.storage, file, keys_only=self._keys_only)
        except StaleIndexError as error:
            warn(f"The table {file.url} is not used: {error}. {_REBUILD}")
            return None
        if table is None or table.rules != reading_rules(self._catalog.parsing):
            return None
        small = self._set.small
        theirs = {name: decoder for name, decoder in table.unusual.items() if small.is_delivered(name)}
        if not self._keys_only and theirs != small.unusual:
            fields = sorted({name for name, _ in theirs.items() ^ small.unusual.items()})
            self.unsuited = f" The published table reads {fields} as other types: load without features= to use it."
            return None
        return table

    def _listed(self, number: int) -> tuple[PublishedTable, ListedShard | None] | None:
        entry = self._catalog.known.entries.get(number)
        if entry is None or not isinstance(entry.pages, Shard):
            return None
        file = _beside(entry.pages, METADATA)
        if file not in self._tables:
            self._tables[file] = self._table(file)
        table = self._tables[file]
        return None if table is None else (table, table.listed_as(self._set.shards[number]))

    def _is_current(self, number: int, listed: ListedShard | None) -> bool | None:
        """Whether the shard is the one that its rows were made from. None where only its size can be compared."""
        shard, entry = self._set.shards[number], self._catalog.known.entries[number]
        if listed is None or (listed.size, listed.records) != (shard.size, entry.records):
            return False
        if shard.version and version_of(shard) == listed.version:
            return True
        if listed.sha256 and (shard.is_local or stated_sha256(shard)):
            return sha256_of(self._session, self._catalog.storage, shard) == listed.sha256
        return None

    def rows(self) -> dict[int, Sequence[Rows]]:
        """By the shard's number, the published rows that can be trusted."""
        found = {number: place for number in range(len(self._set.shards)) if (place := self._listed(number))}
        checks = self._session.each(
            lambda n: self._is_current(n, found[n][1]), found, parallel=not self._catalog.remote
        )
        current = dict(zip(found, progress(checks, len(found), "Checking the metadata"), strict=True))
        stale = [number for number, verdict in current.items() if verdict is False]
        if None in current.values() and not self._keys_only:
            self.unsuited = _UNPROVEN
        # Keys need no other proof than the index, which the readers check against each record.
        usable = [number for number, verdict in current.items() if verdict or (verdict is None and self._keys_only)]
        usable.sort(key=lambda number: self._set.shards[number].url)  # as the table and the index are
        rows: dict[int, Sequence[Rows]] = {}
        for number, checksums in zip(usable, indexed_checksums(self._session, self._catalog, usable), strict=True):
            table, listed = found[number]
            if listed and table.is_in_order(listed, checksums):
                rows[number] = table.rows_of(listed)
            else:
                stale.append(number)
        if stale:
            example = self._set.shards[stale[0]].url
            warn(
                f"The table of metadata is stale or reordered for {len(stale)} shard(s), such as {example}. {_REBUILD}"
            )
        return rows


def _check_scan_limit(shard_set: ShardSet, numbers: Sequence[int], remark: str) -> None:
    catalog = shard_set.catalog
    size = sum(shard_set.shards[number].size or catalog.typical_size for number in numbers)
    name = "remote_scan_bytes" if catalog.remote else "local_scan_bytes"
    limit = getattr(catalog.storage.limits, name)
    if size > limit and not shard_set.may_scan:
        raise ScanLimitError(
            f"No current table of metadata is published for {len(numbers):,} shard(s), and reading their {size:,} "
            f"bytes is past the limit {name}={limit:,}.{remark} Run `hf-shardsafe index SOURCE --metadata` once (with "
            '--output PLACE and index=PLACE if you cannot write there), or load with index="build" to read them now.'
        )


def shard_rows(session: Session, shard_set: ShardSet, scratch: Path, *, keys_only: bool) -> list[Sequence[Rows]]:
    """For each shard, its rows in order. They can be read while `session` and `scratch` last."""
    published = _Published(session, shard_set, keys_only=keys_only)
    found = published.rows()
    numbers = range(len(shard_set.shards))
    if rest := [number for number in numbers if number not in found]:
        _check_scan_limit(shard_set, rest, published.unsuited)
        found.update(Scanner(shard_set.catalog, None if keys_only else shard_set.small, scratch).scan(rest))
    return [found[number] for number in numbers]


class Keys(NamedTuple):
    """The key at each position of some shards (None for a damaged record), and each shard's number of positions."""

    keys: pa.ChunkedArray
    counts: Integers


def _keys_cache_name(shard_set: ShardSet) -> str | None:
    return shard_set.version and f"keys-{shard_set.version}"


def _save_keys(by_shard: Sequence[Sequence[Rows]], folder: Path) -> None:
    np.save(folder / "counts.npy", np.array([sum(rows.records for rows in parts) for parts in by_shard], np.int64))
    with pa.ipc.new_stream(str(folder / "keys.arrow"), _KEYS_SCHEMA) as writer:
        for parts in by_shard:
            for rows in parts:
                writer.write_table(rows.read().select(["__key__"]).cast(_KEYS_SCHEMA))


def remember_keys(shard_set: ShardSet, by_shard: Sequence[Sequence[Rows]]) -> None:
    """Keep the keys of rows that were read for another purpose, so that the shards need not be read again."""
    if name := _keys_cache_name(shard_set):
        cached_folder(shard_set.catalog.storage, name, partial(_save_keys, by_shard))


def keys_of(shard_set: ShardSet) -> Keys:
    def build(folder: Path) -> None:
        with Session() as session, tempfile.TemporaryDirectory(dir=folder) as scratch:
            _save_keys(shard_rows(session, shard_set, Path(scratch), keys_only=True), folder)

    folder = cached_folder(shard_set.catalog.storage, _keys_cache_name(shard_set), build)
    keys = pa.ipc.open_stream(pa.memory_map(str(folder / "keys.arrow"))).read_all()["__key__"]
    counts = np.load(folder / "counts.npy")
    if shard_set.catalog.known.level != "bytes":
        _check_counts(shard_set.catalog, counts)
    return Keys(keys, counts)


def _check_counts(catalog: Catalog, counts: Integers) -> None:
    """Raise unless the readers count as many records in each shard, since a key's position would mislead them."""
    with Session() as session:
        planned = catalog.counts(session)
    for number in np.flatnonzero(planned != counts).tolist():
        raise catalog.stale(number, f"it has {counts[number]} records, not {planned[number]}")
