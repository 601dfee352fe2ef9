"""The step that adds joined columns to each row, and the two places that their values come from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.row_op import RowOp
from hf_shardsafe.pipeline.streaming import Element, Row
from hf_shardsafe.reader.context import Context
from hf_shardsafe.tables.matching import NO_ROW
from hf_shardsafe.tables.row_store import Slots, open_pages, open_slots
from hf_shardsafe.tables.small_fields import table_key

_FETCHED_TOGETHER = 64


def clash(columns: Sequence[str]) -> ShardSafeError:
    return ShardSafeError(
        printable(f"Both sides of the join have the column(s) {list(columns)}. Rename or remove them on one side.")
    )


@dataclass(frozen=True, eq=False)
class _Join(RowOp):
    """`shard_numbers` goes by URL, and is None where keys are unique without it."""

    ignores_values = True
    folder: Path
    features: datasets.Features
    shard_numbers: Mapping[str, int] | None = field(repr=False)

    def _row_number(self, slots: Slots, row: Row) -> int:
        key = row.get("__key__")
        shard = 0 if self.shard_numbers is None else self.shard_numbers.get(row.get("__url__", ""))
        number = slots.row(table_key(key), shard) if isinstance(key, str) and shard is not None else None
        if number is None:
            needed = "__key__" if self.shard_numbers is None else "__key__ and __url__"
            raise ShardSafeError(
                printable(
                    f"join() needs each row's {needed} as stored, and a row has the key {str(key)[:100]!r}. "
                    "Call it before the steps that batch rows, or change or remove those columns."
                )
            )
        return number

    def _extended(self, row: Row, values: Row) -> Row:
        if any(name in row for name in values):
            raise clash([name for name in values if name in row])
        extended = row.copy()  # keeps what a row knows of its origin, and its fields that are not yet decoded
        extended.update(values)
        return extended


@dataclass(frozen=True, eq=False)
class JoinTable(_Join):
    """Takes the values from the pages in `folder`."""

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        missing = dict.fromkeys(self.features)
        needs_decoding = any(map(compat.require_decoding, self.features.values()))
        with open_slots(self.folder) as slots, open_pages(self.folder) as pages:
            for row in rows:
                if row is None:
                    yield None
                    continue
                number = self._row_number(slots, row)
                values = missing if number == NO_ROW else pages.values(number)
                yield self._extended(row, self.features.decode_example(values) if needs_decoding else values)


@dataclass(frozen=True, eq=False)
class JoinShards(_Join):
    """Takes the values from the records of other shards, which are never copied. `ops` make rows of them."""

    reads_ahead = True
    source: IndexedShards
    ops: tuple[RowOp, ...]

    def _fetched(self, context: Context, numbers: Sequence[int]) -> dict[int, Element]:
        wanted = np.unique(np.array(numbers, np.int64))  # in stored order, so that neighbours share a request
        wanted = wanted[wanted != NO_ROW]
        others: Iterator[Any] = self.source.select(context, [wanted]) if len(wanted) else iter(())
        for op in self.ops:
            others = op(context, others, 0)
        return dict(zip(wanted.tolist(), others, strict=True))

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        missing, size = dict.fromkeys(self.features), 1
        with open_slots(self.folder) as slots:
            while chunk := list(islice(rows, size)):
                numbers = [NO_ROW if row is None else self._row_number(slots, row) for row in chunk]
                others = self._fetched(context, numbers)
                for row, number in zip(chunk, numbers, strict=True):
                    other = others.get(number) or {}
                    values = missing | {name: value for name, value in other.items() if name not in ORIGIN_COLUMNS}
                    yield None if row is None else self._extended(row, values)
                size = min(4 * size, _FETCHED_TOGETHER)
