"""The matching of a table to a dataset, done once on a machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hf_shardsafe.errors import ShardSafeError, printable, warn
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.tables.cache import cached_folder
from hf_shardsafe.tables.inputs import InputTable
from hf_shardsafe.tables.matching.records import NO_ROW, Match, Named, Records, fields_of, match
from hf_shardsafe.tables.matching.spellings import as_strings
from hf_shardsafe.tables.sources import Leaf


def release_memory() -> None:
    """Give back the memory that Arrow has freed and kept, which a forked worker would otherwise inherit."""
    pa.default_memory_pool().release_unused()


def named_by(table: InputTable, on: str) -> Named:
    names = table.schema.names
    if on not in names:
        raise ShardSafeError(
            printable(f"There is no column '{on}' in {table.name}, which has {names[:30]}. Name its keys with on=.")
        )
    has_urls = on != "__url__" and "__url__" in names
    columns = table.read([on, "__url__"] if has_urls else [on])
    urls = as_strings(columns["__url__"], "__url__") if has_urls else None
    return Named(as_strings(columns[on], on), urls, table.own_shards)


@dataclass(frozen=True)
class Prepared:
    """A cached folder that says which records of `sources` a table names."""

    folder: Path
    sources: Sequence[Leaf]

    @classmethod
    def of(
        cls,
        sources: Sequence[Leaf],
        table: InputTable,
        on: str,
        keep_rows: Callable[[Path, Records, Match], None] | None = None,
    ) -> Prepared:
        """Match the table to the records, unless the result is cached. Either way, warn of rows that name none.

        `keep_rows` adds what a join needs to the folder.
        """
        shard_sets = [leaf.shard_set for leaf in sources]

        def build(folder: Path) -> None:
            named = named_by(table, on)  # before the shards are read, since the table may be at fault
            records = Records(shard_sets)
            found = match(records, named, table.name, one_row_each=keep_rows is not None)
            for number, shard_set in enumerate(shard_sets):
                np.save(folder / f"matched-{number}.npy", records.by_position(found.rows != NO_ROW, shard_set))
            (folder / "unknown.txt").write_text(found.unknown, encoding="utf-8")
            if keep_rows:
                del named
                release_memory()
                keep_rows(folder, records, found)

        versions = [table.fingerprint(None if keep_rows else [on, "__url__"]), *(one.version for one in shard_sets)]
        inputs = digest(versions, on, table.own_shards, fields_of(shard_sets))
        name = f"{'join' if keep_rows else 'subset'}-{inputs}" if all(versions) else None
        folder = cached_folder(shard_sets[0].catalog.storage, name, build)
        if unknown := (folder / "unknown.txt").read_text(encoding="utf-8"):
            warn(unknown)
        return cls(folder, sources)

    def matched(self) -> list[NDArray[np.bool_]]:
        """For each source, a flag for each position of its shards."""
        return [np.load(self.folder / f"matched-{number}.npy") for number in range(len(self.sources))]
