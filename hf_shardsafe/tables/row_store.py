"""A table on disk in which a worker finds a record's row by its key.

Files are read a few hundred bytes at a time and are not mapped, so a worker's memory does not grow with the table.

- `slots` is a hash table. Each slot has 8 bytes of a key's hash, and the number of its row.
- `pages` holds the rows in small Arrow batches, and `edges` says where each of those starts.

The hash table is built in a few NumPy passes. SQLite is slower to build and to ask. LMDB is quicker to ask, but slower
to build, maps its file into each worker's memory, and is not made for the network file systems that caches may be on.
"""

from __future__ import annotations

import json
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from hf_shardsafe.errors import MissingFileError
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.tables.matching.spellings import Strings

_SLOT = struct.Struct("<8sq")
_EDGES = struct.Struct("<qq")
_SLOTS_PER_KEY = 1.5
_HASHED_TOGETHER = 1 << 16
_PAGE_BYTES = 8 << 10
_MOST_PAGE_ROWS = 128


def write_slots(folder: Path, keys: Strings, seeds: NDArray[np.int32] | None, rows: Integers) -> None:
    """Write the hash table from `keys` to `rows`. `seeds` tell equal keys apart, and a key of None is left out."""
    hashes = np.empty((len(keys), 2), "<u8")
    for start in range(0, len(keys), _HASHED_TOGETHER):
        stop = start + _HASHED_TOGETHER
        some_keys = keys[start:stop].cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
        some_seeds = repeat(0) if seeds is None else seeds[start:stop].tolist()
        hashes[start:stop] = np.frombuffer(b"".join(map(xxh3_128_digest, some_keys, some_seeds)), "<u8").reshape(-1, 2)
    if keys.null_count:
        has_key = keys.is_valid().to_numpy(zero_copy_only=False)
        hashes, rows = hashes[has_key], rows[has_key]
    homes_in_all = int(len(rows) * _SLOTS_PER_KEY) + 1
    homes = (hashes[:, 0] % np.uint64(homes_in_all)).astype(np.int64)
    order = homes.argsort()
    homes, turns = homes[order], np.arange(len(order))
    # In order of their homes, each key takes its home slot, or else the one after the previous key's.
    places = np.maximum.accumulate(homes - turns) + turns
    slots = np.zeros((places[-1] + 1, 2), "<u8")
    slots[places, 0], slots[places, 1] = hashes[order, 1], rows[order]
    slots.tofile(folder / "slots")
    (folder / "slots.json").write_text(json.dumps({"homes": homes_in_all, "reach": int((places - homes).max()) + 1}))


class Slots:
    def __init__(self, folder: Path, descriptor: int) -> None:
        about = json.loads((folder / "slots.json").read_text())
        self._homes, self._reach, self._descriptor = about["homes"], about["reach"], descriptor

    def row(self, key: str, seed: int) -> int | None:
        """The number that is stored for a key and its seed, or None if the table lacks them."""
        hashed = xxh3_128_digest(key.encode(), seed)
        home = int.from_bytes(hashed[:8], "little") % self._homes
        nearby = os.pread(self._descriptor, self._reach * _SLOT.size, home * _SLOT.size)
        place = nearby.find(hashed[8:])
        return None if place < 0 else int(_SLOT.unpack_from(nearby, place)[1])


def write_pages(folder: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    edges = array("q", [0])
    page_rows = 0
    waiting = pa.Table.from_batches([], schema)
    with (folder / "pages").open("wb") as file:

        def write(table: pa.Table) -> None:
            for page in table.combine_chunks().to_batches(page_rows):
                edges.append(edges[-1] + file.write(page.serialize()))

        for table in filter(len, tables):
            page_rows = page_rows or min(max(_PAGE_BYTES * len(table) // max(table.nbytes, 1), 1), _MOST_PAGE_ROWS)
            waiting = pa.concat_tables([waiting, table])
            whole_pages = len(waiting) - len(waiting) % page_rows
            write(waiting[:whole_pages])
            waiting = waiting[whole_pages:]
        write(waiting)
    np.asarray(edges, "<i8").tofile(folder / "edges")
    (folder / "pages.json").write_text(json.dumps({"page_rows": page_rows}))
    (folder / "schema").write_bytes(schema.serialize())


def stored_schema(folder: Path) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer((folder / "schema").read_bytes()))


def _as_python(value: pa.Scalar) -> Any:
    return value.as_py()


def _as_numbers(value: pa.ListScalar, *, as_array: bool) -> Any:
    """A list of numbers by way of NumPy, which is far quicker than `as_py` for a long embedding."""
    numbers = value.values
    if numbers is None or numbers.null_count:
        return value.as_py()
    array = numbers.to_numpy()
    return array.copy() if as_array else array.tolist()


def _converter(kind: pa.DataType, *, as_array: bool) -> Callable[[pa.Scalar], Any]:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)):
        return partial(_as_numbers, as_array=as_array)
    return _as_python


class Pages:
    """Gives the values of some `columns`. With `as_arrays`, a list of numbers is a NumPy array."""

    def __init__(self, folder: Path, pages: int, edges: int, columns: Sequence[str], *, as_arrays: bool) -> None:
        self._schema = stored_schema(folder)
        self._converters = {name: _converter(self._schema.field(name).type, as_array=as_arrays) for name in columns}
        self._page_rows = json.loads((folder / "pages.json").read_text())["page_rows"]
        self._pages, self._edges = pages, edges
        self._latest_page = -1
        self._latest_columns: dict[str, pa.Array] = {}

    def values(self, row: int) -> dict[str, Any]:
        page, place = divmod(row, self._page_rows)
        if page != self._latest_page:
            start, stop = _EDGES.unpack(os.pread(self._edges, _EDGES.size, page * 8))
            stored = pa.py_buffer(os.pread(self._pages, stop - start, start))
            batch = pa.ipc.read_record_batch(stored, self._schema)
            self._latest_page, self._latest_columns = page, {name: batch.column(name) for name in self._converters}
        return {name: convert(self._latest_columns[name][place]) for name, convert in self._converters.items()}


@contextmanager
def open_slots(folder: Path) -> Iterator[Slots]:
    if not folder.is_dir():
        raise MissingFileError(
            f"The join that was prepared in {folder} is gone. Call join() on the machine that reads the dataset, "
            "and keep its cache while the job runs."
        )
    with (folder / "slots").open("rb", buffering=0) as slots:
        yield Slots(folder, slots.fileno())


@contextmanager
def open_pages(folder: Path, columns: Sequence[str], *, as_arrays: bool) -> Iterator[Pages]:
    with (folder / "pages").open("rb", buffering=0) as pages, (folder / "edges").open("rb", buffering=0) as edges:
        yield Pages(folder, pages.fileno(), edges.fileno(), columns, as_arrays=as_arrays)
