"""The key of every record of a set of shards, by position."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.session import Session
from hf_shardsafe.tables.cache import cached_folder
from hf_shardsafe.tables.published import Rows
from hf_shardsafe.tables.shard_rows import ShardSet, shard_rows

_SCHEMA = pa.schema({"__key__": pa.large_string()})


class Keys(NamedTuple):
    """`keys` has None where a record is damaged. `counts` is the number of positions in each shard."""

    keys: pa.ChunkedArray
    counts: Integers


def _cache_name(shard_set: ShardSet) -> str | None:
    return shard_set.version and f"keys-{shard_set.version}"


def _save(by_shard: Sequence[Sequence[Rows]], folder: Path) -> None:
    np.save(folder / "counts.npy", np.array([sum(rows.records for rows in parts) for parts in by_shard], np.int64))
    with pa.ipc.new_stream(str(folder / "keys.arrow"), _SCHEMA) as writer:
        for parts in by_shard:
            for rows in parts:
                writer.write_table(rows.read().select(["__key__"]).cast(_SCHEMA))


def remember_keys(shard_set: ShardSet, by_shard: Sequence[Sequence[Rows]]) -> None:
    """Keep the keys of rows that were read for another purpose, so that the shards need not be read again."""
    if name := _cache_name(shard_set):
        cached_folder(shard_set.catalog.storage, name, partial(_save, by_shard))


def keys_of(shard_set: ShardSet) -> Keys:
    def build(folder: Path) -> None:
        with Session() as session, tempfile.TemporaryDirectory(dir=folder) as scratch:
            _save(shard_rows(session, shard_set, Path(scratch), keys_only=True), folder)

    folder = cached_folder(shard_set.catalog.storage, _cache_name(shard_set), build)
    keys = pa.ipc.open_stream(pa.memory_map(str(folder / "keys.arrow"))).read_all()["__key__"]
    counts = np.load(folder / "counts.npy")
    if shard_set.catalog.known.level != "bytes":
        _check_counts(shard_set.catalog, counts)
    return Keys(keys, counts)


def _check_counts(catalog: Catalog, counts: Integers) -> None:
    """A key's position is only of use if the readers count the same records."""
    with Session() as session:
        planned = catalog.counts(session)
    for number in np.flatnonzero(planned != counts).tolist():
        raise catalog.stale(number, f"it has {counts[number]} records, not {planned[number]}")
