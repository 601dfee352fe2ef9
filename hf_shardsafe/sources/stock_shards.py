"""The rows of a stream that another library reads, as shards that cannot seek."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, Protocol

from hf_shardsafe.errors import Once, ShardSafeError, StateError, printable
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.plan.byte_ranges import ByteRange
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import Placed
from hf_shardsafe.sources.ranged import RangedSource
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, traffic

_GUESSED_SHARD_BYTES = 1 << 20
_ROWS_COMPARED = 32
_MARKED_COLUMNS = 8
_MARKED_ITEMS = 64
_MAKE_IT_REPEATABLE = (
    "Give its generator and its functions a fixed seed, or apply random steps after hf_shardsafe.from_stock()."
)


class StockPart(Protocol):
    """One shard of the stream."""

    @property
    def shard(self) -> Shard: ...

    @property
    def may_vary(self) -> bool:
        """Whether the user's own code decides which rows it has."""

    @property
    def is_endless(self) -> bool: ...

    def rows(self) -> Iterator[Row]:
        """This part's rows, from the first on. Several such iterators may be open at once."""


class StockRecord(NamedTuple):
    """A row, with its number in the shard as the `offset`."""

    part: StockPart
    offset: int
    row: Row


@dataclass(frozen=True, eq=False)
class StockShards(RangedSource):
    """A reader that begins inside a shard passes over the rows before. Readers that share one each read all of it."""

    parts: tuple[StockPart, ...]
    _once: Once = field(default_factory=Once, repr=False)

    @cached_property
    def shards(self) -> Sequence[Shard]:
        return [part.shard for part in self.parts]

    @property
    def is_endless(self) -> bool:
        return any(part.is_endless for part in self.parts)

    def shard_bytes(self, number: int) -> int:
        return self.shards[number].size or _GUESSED_SHARD_BYTES

    @cached_property
    def _is_repeatable(self) -> bool:
        def first_rows() -> list[tuple[int, ...]]:
            rows = chain.from_iterable(part.rows() for part in self.parts if part.may_vary)
            return list(map(_marks, islice(rows, _ROWS_COMPARED)))

        first, second = first_rows(), first_rows()
        return len(first) == len(second) and all(map(_may_be_same_row, first, second))

    def prepare(self, session: Session, exchange: SharedScan | None) -> None:
        """Refuse a stream whose rows are others each time, since a row's number would then mean nothing."""
        if not self._is_repeatable:
            raise ShardSafeError(
                f"The stock dataset that begins with {printable(self.shards[0].name)} gives other rows each time that "
                f"it is read, so it can be neither divided nor resumed. {_MAKE_IT_REPEATABLE}"
            )

    def read_range(self, context: Context, byte_range: ByteRange) -> Iterator[Placed]:
        part = self.parts[byte_range.shard]
        traffic.latest = part.shard
        rows = enumerate(part.rows())
        if last := byte_range.after:
            _, row = next(islice(rows, last.number, None), (0, None))
            self._check_same_row(part, last.number, last.marks, row)
        for number, row in rows:
            if byte_range.holds(number):
                yield [((number, number, None, _marks(row)), StockRecord(part, number, row))]

    def _check_same_row(self, part: StockPart, number: int, marks: tuple[int, ...], row: Row | None) -> None:
        if row is not None and _marks(row) == marks:
            return
        place = f"row {number} of {printable(part.shard.name)}"
        if row is None or not _may_be_same_row(_marks(row), marks):
            raise StateError(
                f"Cannot continue after {place}: that row is another than before, so rows would be lost or repeated. "
                f"Use the same data and the same steps on the stock dataset. {_MAKE_IT_REPEATABLE}"
            )
        self._once.warn(
            "differs",
            f"Some columns in {place} are not as they were. That does no harm if a map of the stock dataset is random "
            "or has changed. If its data or a filter has changed, rows are lost or repeated.",
        )


def _marks(row: Row) -> tuple[int, ...]:
    """A short checksum for each column of text or integers. Augmentation mostly changes the other kinds."""
    marks = []
    for value in row.values():
        if isinstance(value, str):
            marks.append(zlib.crc32(value[-_MARKED_ITEMS:].encode(errors="replace"), len(value)) & 0xFFFF)
        elif isinstance(value, int):
            marks.append(zlib.crc32(b"%d" % value) & 0xFFFF)
        elif isinstance(value, list) and value and isinstance(value[0], str | int):
            marks.append(zlib.crc32(ascii(value[-_MARKED_ITEMS:]).encode(), len(value)) & 0xFFFF)
    return tuple(marks[:_MARKED_COLUMNS])


def _may_be_same_row(marks: Sequence[int], others: Sequence[int]) -> bool:
    return not marks or not set(marks).isdisjoint(others)
