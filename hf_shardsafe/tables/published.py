"""The published table of metadata: `metadata.parquet`, beside an index. docs/tables.md describes the file."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hf_shardsafe.decode.inference import Shape
from hf_shardsafe.errors import MissingFileError, StaleIndexError, StorageError, printable, redact
from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import checksum_keys
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.storage.failures import RefusedError
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http
from hf_shardsafe.tables.files import open_parquet, version_of
from hf_shardsafe.tables.values import common_columns, reshaped, stored_shape, stored_type

METADATA = "metadata.parquet"
_VERSION = 1
_NAMES = ("__key__", "__url__")
_GROUP_ROWS = 1 << 17
_GROUP_BYTES = 32 << 20
_HASHED_AT_ONCE = 4 << 20
_INDEX_READ_AHEAD = 4 << 20
#: Marks a key that is not UTF-8, and so is spelled otherwise in the table than in the index.
_ESCAPE = "\\x"
_SHA256 = "sha256:"


class Rows(Protocol):
    """Some neighbouring records' rows. `shapes` is for the columns besides `__key__`."""

    @property
    def shapes(self) -> dict[str, Shape]: ...

    @property
    def records(self) -> int: ...

    def read(self) -> pa.Table: ...


@dataclass(frozen=True)
class ListedShard:
    """What the table says of a shard that it was made from. `sha256` lets a copy of the shard be recognised."""

    name: str
    size: int | None
    version: str | None
    sha256: str | None
    records: int

    @classmethod
    def of(cls, name: str, shard: Shard, sha256: str | None, records: int) -> ListedShard:
        return cls(name, shard.size, version_of(shard), sha256, records)


def stated_sha256(shard: Shard) -> str | None:
    """The SHA-256 that the storage states for the shard, as the Hub does."""
    version = shard.version or ""
    return version.removeprefix(_SHA256) if version.startswith(_SHA256) else None


def sha256_of(session: Session, storage: StorageConfig, shard: Shard) -> str | None:
    """The shard's SHA-256, or None where finding it would take a download."""
    if not shard.is_local:
        return stated_sha256(shard)
    hasher = hashlib.sha256()
    with closing(session.open(shard, storage)) as file:
        for offset in range(0, shard.size or 0, _HASHED_AT_ONCE):
            hasher.update(file.read(offset, _HASHED_AT_ONCE))
        file.check()
    return hasher.hexdigest()


def reading_rules(parsing: ParseOptions) -> dict[str, object]:
    """The options that decide which members form a record."""
    return {"key_split": parsing.key_split, "keep_hidden": parsing.keep_hidden}


def write_table(
    path: Path,
    shards: Sequence[tuple[ListedShard, Sequence[Rows]]],
    parsing: ParseOptions,
    unusual: Mapping[str, str],
) -> None:
    shapes = common_columns(rows.shapes for _, parts in shards for rows in parts)
    about = {
        "version": _VERSION,
        "rules": reading_rules(parsing),
        "unusual": unusual,
        "shapes": stored_shape(shapes),
        "shards": [asdict(listed) for listed, _ in shards],
    }
    types = {"__key__": pa.string(), "__url__": pa.string(), **{name: stored_type(s) for name, s in shapes.items()}}
    schema = pa.schema(types, {"hf_shardsafe": json.dumps(about)})

    def tables() -> Iterator[pa.Table]:
        for listed, parts in shards:
            for rows in parts:
                table = rows.read()
                urls = pa.repeat(listed.name, len(table))
                yield pa.table([table["__key__"], urls, *reshaped(table, rows.shapes, shapes).values()], schema=schema)

    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for group in _in_groups(tables()):
            writer.write_table(group, row_group_size=len(group))


def _in_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The tables joined into row groups. Those span shards, so that small shards do not cost a request each."""
    waiting: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        waiting.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting, rows, size = [], 0, 0
    if rows:
        yield pa.concat_tables(waiting)


def indexed_checksums(session: Session, catalog: Catalog, numbers: Sequence[int]) -> Iterator[NDArray[np.uint32]]:
    """For each of these shards, the checksums that the index has of its keys. Neighbours share a request."""
    offsets, entries = Offsets(catalog, session), [catalog.entry(session, number) for number in numbers]
    ends = {entry.pages: entry.base + entry.page_bytes for entry in sorted(entries, key=lambda entry: entry.base)}
    pack, start, data = None, 0, b""
    for number, entry in zip(numbers, entries, strict=True):
        try:
            if entry.pages != pack or not start <= entry.base <= start + len(data) - entry.page_bytes:
                ahead = 0 if entry.restart_points else min(_INDEX_READ_AHEAD, ends[entry.pages] - entry.base)
                pack, start, data = entry.pages, entry.base, offsets.stored(entry, 0, max(entry.page_bytes, ahead))
            fetched = replace(entry, pages=data[entry.base - start : entry.base - start + entry.page_bytes])
            pages = [offsets.read_page(fetched, page) for page in range(len(entry.page_ends))]
        except ValueError:  # the reader's own way mends a damaged index, or raises
            pages = list(offsets.locate_all(number, 0, entry.records))
        yield np.concatenate([np.empty(0, np.uint32), *(page.key_checksums for page in pages)])


class PublishedTable:
    """An open `metadata.parquet`. One that cannot be used raises a StaleIndexError that holds only the cause."""

    def __init__(self, session: Session, storage: StorageConfig, file: Shard, *, keys_only: bool) -> None:
        self.url = file.url
        try:
            self._parquet = open_parquet(session, storage, file)
            about = json.loads(self._parquet.schema_arrow.metadata[b"hf_shardsafe"])
            if about["version"] != _VERSION:
                raise StaleIndexError(f"it has format version {about['version']}, which needs a later hf_shardsafe")
            self.rules: dict[str, object] = about["rules"]
            self.unusual: dict[str, str] = dict(about["unusual"])
            self.shapes: dict[str, Shape] = {} if keys_only else dict(about["shapes"])
            self.shards = {listed["name"]: ListedShard(**listed) for listed in about["shards"]}
            counts = [listed.records for listed in self.shards.values()]
            self._first_rows = dict(zip(self.shards, accumulate(counts, initial=0), strict=False))
            footer = self._parquet.metadata
            sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
            self._group_edges = list(accumulate(sizes, initial=0))
            if sum(counts) != footer.num_rows or not {*_NAMES, *self.shapes} <= {*self._parquet.schema_arrow.names}:
                raise ValueError("its rows or columns are not those that the footer lists")
        except (StaleIndexError, StorageError):
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            raise StaleIndexError("it is cut or corrupt") from None
        self._latest: tuple[tuple[int, Sequence[str]], pa.Table] | None = None

    @classmethod
    def at(cls, session: Session, storage: StorageConfig, file: Shard, *, keys_only: bool) -> PublishedTable | None:
        """The table in `file`, or None if there is no such file."""
        try:
            return cls(session, storage, file, keys_only=keys_only)
        except MissingFileError:
            return None
        except RefusedError:
            if is_http(file.location):  # how buckets answer for a name that is not there
                return None
            raise

    def listed_as(self, shard: Shard) -> ListedShard | None:
        """What the table says of a shard: the entry whose name is the longest end of the shard's path."""
        parts = shard.url.partition("?")[0].split("/")[:-1] if is_http(shard.url) else shard.url.split("/")[:-1]
        names = ("/".join([*parts[depth:], shard.name]) for depth in range(len(parts) + 1))
        return next((self.shards[name] for name in names if name in self.shards), None)

    def rows_of(self, listed: ListedShard) -> list[_GroupRows]:
        start = self._first_rows[listed.name]
        stop, edges = start + listed.records, self._group_edges
        parts = []
        while start < stop:
            group = bisect_right(edges, start) - 1
            end = min(stop, edges[group + 1])
            parts.append(_GroupRows(self, group, start - edges[group], end - start))
            start = end
        return parts

    def is_in_order(self, listed: ListedShard, checksums: NDArray[np.uint32] | None = None) -> bool:
        """Whether a shard's rows lie where the footer says, and their keys have the `checksums` of its index.

        A table that was sorted and saved again keeps its footer.
        """
        first = 0
        for part in self.rows_of(listed):
            rows = self.group(part.group, _NAMES).slice(part.start, part.records)
            if not pc.all(pc.equal(rows["__url__"], listed.name)).as_py():
                return False
            if checksums is not None:
                keys = rows["__key__"].fill_null(_ESCAPE).to_numpy().tolist()
                differing = np.flatnonzero(checksum_keys(keys) != checksums[first : first + len(keys)])
                if not all(_ESCAPE in keys[row] for row in differing):
                    return False
            first += part.records
        return True

    def group(self, number: int, columns: Sequence[str]) -> pa.Table:
        """Some columns of a row group. The latest is kept, since a group holds the rows of many shards."""
        if self._latest is None or self._latest[0] != (number, columns):
            try:
                table = self._parquet.read_row_group(number, columns, use_threads=False)
            except StorageError:
                raise
            except (pa.ArrowException, OSError):
                fix = "Run `hf-shardsafe index --metadata --force`, or remove the file."
                raise StaleIndexError(printable(redact(f"{self.url} is corrupt. {fix}"))) from None
            self._latest = (number, columns), table
        return self._latest[1]


class _GroupRows(NamedTuple):
    table: PublishedTable
    group: int
    start: int
    records: int

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.table.shapes

    def read(self) -> pa.Table:
        return self.table.group(self.group, ["__key__", *self.shapes]).slice(self.start, self.records)
