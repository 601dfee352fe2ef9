"""Long lists of shards, kept in columns.

A Python object for each shard would make a dataset slow to pickle, and a forked worker would copy every page
whose reference counts it touched.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa

from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import Shard

_FEW_SHARDS = 256
_ROWS_AT_A_TIME = 1024


class Columns:
    """An Arrow table that gives single rows, and that is compressed when it is pickled."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        self._by_name = dict(zip(self.table.column_names, self.table.columns, strict=True))

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def row(self, number: int) -> dict[str, Any]:
        return {name: column[number].as_py() for name, column in self._by_name.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, self.table.schema, options=options) as writer:
            writer.write_table(self.table)
        return _unpacked, (sink.getvalue().to_pybytes(),)


def _unpacked(packed: bytes) -> Columns:
    return Columns(pa.ipc.open_stream(packed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all())


def place_of(number: object, numbers: Integers) -> int | None:
    """Where `number` stands among the ascending `numbers`, if at all."""
    if not isinstance(number, int | np.integer):
        return None
    place = int(numbers.searchsorted(number))
    return place if place < len(numbers) and numbers[place] == number else None


def _encoded(text: str | None) -> bytes | None:
    return None if text is None else text.encode("utf-8", "surrogatepass")  # a path need not be valid Unicode


def _decoded(data: bytes | None) -> str | None:
    return None if data is None else data.decode("utf-8", "surrogatepass")


class ShardList(Sequence[Shard]):
    """Makes each `Shard` when it is asked for."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        columns = {
            "url": pa.array((_encoded(shard.url) for shard in shards), pa.binary(), size=len(shards)),
            "size": pa.array([shard.size for shard in shards], pa.int64()),
            "version": pa.array((_encoded(shard.version) for shard in shards), pa.binary(), size=len(shards)),
            "alias": pa.array((_encoded(shard.alias) for shard in shards), pa.binary(), size=len(shards)),
            "pinned": pa.array((_encoded(shard.pinned) for shard in shards), pa.binary(), size=len(shards)),
        }
        self._columns = Columns(pa.table(columns))
        self._parts = {number: shard.parts for number, shard in enumerate(shards) if shard.parts}

    def __len__(self) -> int:
        return len(self._columns)

    def _shard(self, number: int, row: dict[str, Any]) -> Shard:
        url, version, pinned = _decoded(row["url"]) or "", _decoded(row["version"]), _decoded(row["pinned"])
        return Shard(url, row["size"], version, pinned, self._parts.get(number, ()), _decoded(row["alias"]))

    @overload
    def __getitem__(self, number: int) -> Shard: ...

    @overload
    def __getitem__(self, number: slice) -> Sequence[Shard]: ...

    def __getitem__(self, number: int | slice) -> Shard | Sequence[Shard]:
        if isinstance(number, slice):
            return [self[one] for one in range(len(self))[number]]
        number = range(len(self))[number]
        return self._shard(number, self._columns.row(number))

    def __iter__(self) -> Iterator[Shard]:
        for first in range(0, len(self), _ROWS_AT_A_TIME):
            rows = self._columns.table.slice(first, _ROWS_AT_A_TIME).to_pylist()
            yield from (self._shard(number, row) for number, row in enumerate(rows, first))


def compacted(shards: Sequence[Shard]) -> Sequence[Shard]:
    return shards if isinstance(shards, ShardList) or len(shards) <= _FEW_SHARDS else ShardList(shards)


class FileOfEach(Mapping[int, Shard]):
    """The sidecar of each of some shards, by the shard's number."""

    def __init__(self, files: Mapping[int, Shard]) -> None:
        self._numbers = np.array(sorted(files), np.int64)
        self._files = compacted([files[number] for number in sorted(files)])

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._numbers)

    def __contains__(self, number: object) -> bool:
        return place_of(number, self._numbers) is not None

    def __getitem__(self, number: int) -> Shard:
        if (place := place_of(number, self._numbers)) is None:
            raise KeyError(number)
        return self._files[place]
