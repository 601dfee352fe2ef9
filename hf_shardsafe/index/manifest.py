"""The published index: a Parquet table of shards, and one file that holds all their pages."""

from __future__ import annotations

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hf_shardsafe.errors import StaleIndexError
from hf_shardsafe.formats.base import KeySplit
from hf_shardsafe.index.columns import Columns, place_of
from hf_shardsafe.index.entry import INDEX_VERSION, PAGE_RECORDS, Hidden, ShardIndex
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import Shard

FOLDER = ".shardsafe"
MANIFEST = "index.parquet"
PACK_NAME = re.compile(r"offsets-[0-9a-f]{16}\.bin")

_MOST_ENTRIES_KEPT = 1024
_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("size", pa.int64()),
        ("version", pa.string()),
        ("fingerprint", pa.string()),
        ("records", pa.int64()),
        ("compression", pa.string()),
        ("coverage", pa.string()),
        ("page_ends", pa.list_(pa.int64())),
        ("base", pa.int64()),
        ("key_split", pa.string()),
        ("hidden", pa.string()),
        ("inflated_size", pa.int64()),
        ("restart_points", pa.int64()),
        ("restart_table_bytes", pa.int64()),
        ("restart_window_bytes", pa.int64()),
    ]
)
#: The columns that version 1 lacks, with what it means by that.
_IMPLIED_BY_VERSION_1 = {
    "key_split": "first",
    "hidden": "kept",
    "inflated_size": None,
    "restart_points": 0,
    "restart_table_bytes": 0,
    "restart_window_bytes": 0,
}
_NULLABLE = ("version", "fingerprint", "compression", "inflated_size")


def _coverage(text: str) -> dict[str, list[int]]:
    return {name: [int(records), int(first)] for name, (records, first) in json.loads(text).items()}


def _entry(row: dict[str, Any], pack: Shard) -> ShardIndex:
    return ShardIndex(**{**row, "coverage": _coverage(row["coverage"])}, pages=pack)


class Manifest(Mapping[str, ShardIndex]):
    """One index's entries, by the names of their shards."""

    def __init__(self, table: pa.Table, pack: Shard) -> None:
        self.pack, self.columns = pack, Columns(table.drop_columns("name"))
        self.rows: dict[str, int] = {name: row for row, name in enumerate(table["name"].to_pylist())}

    @staticmethod
    def empty() -> Manifest:
        return Manifest(_SCHEMA.empty_table(), Shard(""))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> ShardIndex:
        return _entry(self.columns.row(self.rows[name]), self.pack)


class Entries(Mapping[int, ShardIndex]):
    """Published entries, by the numbers of their shards. Each is made from its row when it is asked for."""

    def __init__(self, columns: Columns, packs: list[Shard]) -> None:
        """`columns` are a manifest's, with the shard's `number`, which ascends, and a place in `packs`."""
        self._columns, self._packs = columns, packs
        self.numbers: Integers = self.column("number")
        self._made: dict[int, ShardIndex] = {}

    @staticmethod
    def of(found: Sequence[tuple[Manifest, Mapping[int, int]]] = ()) -> Entries:
        """From manifests, each with the row of each shard that it serves."""
        found = found or [(Manifest.empty(), {})]
        tables = []
        for pack, (manifest, rows) in enumerate(found):
            table = manifest.columns.table.take(pa.array(rows.values(), pa.int64()))
            table = table.append_column("number", pa.array(rows.keys(), pa.int64()))
            tables.append(table.append_column("pack", pa.array(np.full(len(rows), pack, np.int32))))
        table = pa.concat_tables(tables)
        if (np.diff(table["number"].to_numpy()) < 0).any():
            table = table.sort_by("number")
        return Entries(Columns(table), [manifest.pack for manifest, _ in found])

    def __reduce__(self) -> tuple[Any, ...]:
        return Entries, (self._columns, self._packs)

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.numbers)

    def __contains__(self, number: object) -> bool:
        return number in self._made or place_of(number, self.numbers) is not None

    def __getitem__(self, number: int) -> ShardIndex:
        if (entry := self._made.get(number)) is None:
            if (place := place_of(number, self.numbers)) is None:
                raise KeyError(number)
            if len(self._made) >= _MOST_ENTRIES_KEPT:
                self._made.clear()
            row = self._columns.row(place)
            pack = self._packs[row.pop("pack")]
            del row["number"]
            entry = self._made[number] = _entry(row, pack)
        return entry

    def column(self, name: str) -> NDArray[Any]:
        """One field of every entry, in the order of `numbers`."""
        values: NDArray[Any] = self._columns.table[name].to_numpy()
        return values

    def having(self, name: str, value: str | None) -> NDArray[np.bool_]:
        """For each entry, whether a field has this value."""
        column = self._columns.table[name]
        matches = column.is_null() if value is None else pc.equal(column, value).fill_null(False)
        return np.asarray(matches.to_numpy(), bool)

    def only(self, kept: Sequence[bool] | NDArray[np.bool_]) -> Entries:
        mask = np.asarray(kept, bool)
        return self if mask.all() else Entries(Columns(self._columns.table.filter(mask)), self._packs)

    def first_with_each_field(self) -> dict[str, int]:
        """For each field, the number of the first shard that has it."""
        found: dict[str, int] = {}
        column = self._columns.table["coverage"]
        texts = column.unique()
        for text, place in zip(texts.to_pylist(), pc.index_in(texts, column).to_pylist(), strict=True):
            found |= {name: int(self.numbers[place]) for name in json.loads(text) if name not in found}
        return found


def encode_index(entries: Iterable[tuple[str, ShardIndex, bytes]], shard_format: str) -> dict[str, bytes]:
    """File names and contents, in the order to write them: the manifest names a pack that is already there."""
    rows, pack = [], io.BytesIO()
    for name, entry, pages in entries:
        rows.append({**entry.described(), "name": name, "coverage": json.dumps(entry.coverage), "base": pack.tell()})
        pack.write(pages)
    pack_name = f"offsets-{hashlib.blake2b(pack.getbuffer(), digest_size=8).hexdigest()}.bin"
    about = {"version": INDEX_VERSION, "format": shard_format, "pack": pack_name, "pack_size": pack.tell()}
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({"hf_shardsafe": json.dumps(about)}))
    manifest = io.BytesIO()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, manifest, compression="zstd", **options)
    return {pack_name: pack.getvalue(), MANIFEST: manifest.getvalue()}


def decode_index(data: bytes, shard_format: str, find: Callable[[str], Shard | None]) -> Manifest:
    """Parse a manifest, or raise StaleIndexError with the cause alone. `find` gives a file that lies beside it."""
    try:
        stored = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        about = json.loads(stored.schema_arrow.metadata[b"hf_shardsafe"])
        if about["version"] not in range(1, INDEX_VERSION + 1):
            raise StaleIndexError(
                f"it has format version {about['version']}, and this release reads up to {INDEX_VERSION} "
                "(upgrade hf_shardsafe to use it)"
            )
        if about["format"] != shard_format:
            return Manifest.empty()
        pack = find(about["pack"]) if PACK_NAME.fullmatch(about["pack"]) else None
        if pack is None or pack.size not in (None, about["pack_size"]):
            raise StaleIndexError("its offsets file is missing or cut")
        table = stored.read(use_threads=False)
        for name, value in _IMPLIED_BY_VERSION_1.items() if about["version"] == 1 else ():
            table = table.append_column(name, pa.repeat(pa.scalar(value, _SCHEMA.field(name).type), len(table)))
        table = table.cast(_SCHEMA).combine_chunks()
        _check_values(table)
        _check_places(table, about["pack_size"])
        return Manifest(table, pack)
    except StaleIndexError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        if isinstance(error, OSError) and isinstance(error, ValueError):  # a storage failure inside `find`
            raise
        raise StaleIndexError("it is cut or corrupt") from None


def _check_values(table: pa.Table) -> None:
    if any(table[name].null_count for name in table.column_names if name not in _NULLABLE):
        raise ValueError("a value is missing")
    for name, allowed in (("key_split", KeySplit), ("hidden", Hidden)):
        if not set(table[name].unique().to_pylist()) <= set(get_args(allowed)):
            raise ValueError(f"unknown {name}")
    for text in table["coverage"].unique().to_pylist():
        _coverage(text)


def _check_places(table: pa.Table, pack_size: int) -> None:
    """Each shard must have a page for every `PAGE_RECORDS` records, in order and inside the pack."""
    names = ("records", "base", "restart_points", "restart_table_bytes", "restart_window_bytes")
    records, base, _, table_bytes, window_bytes = numbers = np.array([table[name].to_numpy() for name in names])
    pages = pc.list_value_length(table["page_ends"]).to_numpy()
    page_ends = pc.list_flatten(table["page_ends"]).to_numpy()
    rows = np.repeat(np.arange(len(table)), pages)
    rising = (np.diff(page_ends) >= 0) | (np.diff(rows) != 0)
    inside = (page_ends >= 0) & (page_ends <= (pack_size - base - table_bytes - window_bytes)[rows])
    if not ((numbers >= 0).all() and (pages == -(-records // PAGE_RECORDS)).all() and rising.all() and inside.all()):
        raise ValueError("the pages do not fit")
