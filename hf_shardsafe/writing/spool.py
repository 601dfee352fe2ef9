"""Records on their way into shards.

Shards can only be even once the records are counted, so records first go into one file, which is then cut.
"""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.base import Format, Record
from hf_shardsafe.index.progress import progress
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import even_part

DEFAULT_SHARD_BYTES = 10**9
#: Rounding the number of shards alone can make one this many times the size that was asked for.
_MOST_EXCESS = 1.5
_COPY_BYTES = 8 << 20


@dataclass(frozen=True)
class ShardSizing:
    """How many shards a split gets: `shards`, or as many as make each about `shard_size` bytes."""

    shards: int | None = None
    shard_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("shards", self.shards), ("shard_size", self.shard_size)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ShardSafeError(f"{name} must be a whole number from 1 up, not {value!r}.")
        if self.shards and self.shard_size:
            raise ShardSafeError("Give either the number of shards or their size, since each decides the other.")

    def starts(self, sizes: Integers) -> list[int]:
        """The number of each shard's first record, given the size of every record.

        The shards get equal counts. Where that would make one far larger than asked for, they get equal sizes.
        """
        records, offsets = len(sizes), np.concatenate([[0], sizes.cumsum()])
        target = self.shard_size or DEFAULT_SHARD_BYTES
        count = min(records, self.shards or max(1, round(int(offsets[-1]) / target)))
        starts = [even_part(records, count, part)[0] for part in range(count)]
        largest = np.diff(offsets[[*starts, records]]).max(initial=0)
        if self.shards or largest <= _MOST_EXCESS * target:
            return starts
        by_size = offsets[:-1].searchsorted(np.linspace(0, offsets[-1], count, endpoint=False))
        return sorted(set(by_size.tolist()) - {records})


@dataclass
class Spool:
    """A file of encoded records. Record `n` lies between `edges[n]` and `edges[n + 1]`."""

    path: Path
    edges: Integers
    #: The numbers of the records that go into shards.
    kept: Integers
    #: Gives a record's final bytes, from its number and its spooled bytes, where they differ.
    rewrite: Callable[[int, bytes], Iterable[bytes]] | None = None

    @classmethod
    def of(cls, records: Iterable[Record], path: Path, shard_format: Format) -> Spool:
        edges = array("q", [0])
        with path.open("xb") as file:
            for record in records:
                edges.append(edges[-1] + sum(map(file.write, shard_format.encode(record))))
        return cls(path, np.asarray(edges), np.arange(len(edges) - 1))

    @property
    def sizes(self) -> Integers:
        return np.diff(self.edges)[self.kept]

    def leave_out(self, unwanted: NDArray[np.bool_]) -> None:
        self.kept = np.flatnonzero(~unwanted)

    def read(self, number: int) -> bytes:
        with self.path.open("rb") as file:
            return b"".join(self._pieces(file, number, number + 1))

    def _pieces(self, file: BinaryIO, first: int, stop: int) -> Iterator[bytes]:
        start, end = int(self.edges[first]), int(self.edges[stop])
        file.seek(start)
        for offset in range(start, end, _COPY_BYTES):
            size = min(_COPY_BYTES, end - offset)
            piece = file.read(size)
            if len(piece) < size:
                raise ShardSafeError(f"The temporary file {self.path} was cut short while in use. Write again.")
            yield piece

    def move_last(self, count: int, target: BinaryIO) -> None:
        """Move the last `count` kept records to `target`, and give their disk space back."""
        first_moved = len(self.kept) - count
        numbers, self.kept = self.kept[first_moved:], self.kept[:first_moved]
        with self.path.open("rb") as file:
            if self.rewrite:
                for number in numbers.tolist():
                    target.writelines(self.rewrite(number, b"".join(self._pieces(file, number, number + 1))))
            else:
                for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
                    target.writelines(self._pieces(file, run[0], run[-1] + 1))
        os.truncate(self.path, int(self.edges[numbers[0]]))


def cut_into_shards(spools: Sequence[Spool], paths: Sequence[Path], starts: Sequence[int], trailer: bytes) -> None:
    """Move the spools' records into shards, in order. The last shard is made first, so that the spools can shrink."""
    for path, start in progress(zip(paths[::-1], starts[::-1], strict=True), len(paths), "Writing shards"):
        with path.open("xb") as file:
            end = 0
            for spool in spools:
                end += len(spool.kept)
                count = min(end - start, len(spool.kept))
                if count > 0:
                    spool.move_last(count, file)
            file.write(trailer)
