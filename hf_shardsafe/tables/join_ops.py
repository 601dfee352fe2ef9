"""The step that adds joined columns to each row, and the two places that their values come from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.decode.lazy import LazyRow, Pending, lazy_like, stored_values
from hf_shardsafe.decode.media import MediaCodec
from hf_shardsafe.errors import ShardSafeError, printable, raise_if_machine_fault
from hf_shardsafe.hf.transforms.decoders import DecodesValues, Target, decoders_in, retargeted
from hf_shardsafe.hf.transforms.late_decoding import Columns, Needs, TakesLazyRows, decoding_for
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Element, Row
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.tables.matching.records import NO_ROW
from hf_shardsafe.tables.row_store import Slots, open_pages, open_slots
from hf_shardsafe.tables.small_fields import table_key

_FETCHED_TOGETHER = 64


def clash(columns: Sequence[str]) -> ShardSafeError:
    return ShardSafeError(
        printable(f"Both sides of the join have the column(s) {list(columns)}. Rename or remove them on one side.")
    )


@dataclass(frozen=True, eq=False)
class _Join(RowOp, TakesLazyRows, DecodesValues):
    """Adds the columns `features` to each row, by the match that was prepared in `folder`.

    `shard_numbers` gives each shard's number by its URL. It is None where keys are unique without it.
    """

    ignores_values = True
    folder: Path
    features: datasets.Features
    shard_numbers: Mapping[str, int] | None = field(repr=False)

    def needs(self, above: Needs) -> Needs:
        return replace(above, columns=above.columns.without(self.features).adding(ORIGIN_COLUMNS))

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


def _extended(row: Row, values: Row, *, pending: bool) -> Row:
    """A copy of the row with `values` added, which keeps its origin and its fields that are not yet decoded.

    `pending` says that some of the values are not yet decoded either.
    """
    if not row.keys().isdisjoint(values):
        raise clash([name for name in values if name in row])
    if pending:
        return lazy_like(row, dict(stored_values(row)) | values)
    extended = row.copy()
    extended.update(values)
    return extended


@dataclass(frozen=True, eq=False)
class JoinTable(_Join):
    """A join that takes its values from the pages in `folder`."""

    codec: MediaCodec
    target: Target = "python"
    #: What the later steps need.
    above: Needs = field(default_factory=Needs)

    def tuned(self, above: Needs, *, meets_damage: bool) -> JoinTable:
        return replace(self, above=above)

    def retargeted(self, target: Target) -> JoinTable:
        return replace(self, target=target)

    def _decoded(self, column: str, stored: Any, key: str) -> Any:
        feature = self.features[column]
        try:
            if isinstance(feature, compat.MEDIA):
                return self.codec.decode(feature, stored)
            return datasets.Features({column: feature}).decode_example({column: stored})[column]
        except Exception as error:
            raise_if_machine_fault(error)
            raise ShardSafeError(
                printable(
                    f"Cannot decode the joined column '{column}' for the key '{key[:100]}' ({str(error)[:200]}). "
                    "Mend that row of the table, or remove it."
                )
            ) from error

    def _is_encoded(self, column: str) -> bool:
        """Whether the column's values must be decoded. Media that goes into an Arrow table stays as it is stored."""
        feature = self.features[column]
        is_media = isinstance(feature, compat.MEDIA)
        return compat.require_decoding(feature) and not (is_media and self.target == "arrow")

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        missing = dict.fromkeys(self.features)
        wanted = [column for column in self.features if column in self.above.columns]
        encoded = list(filter(self._is_encoded, wanted))
        put_off = [column for column in encoded if self.above.lazy and isinstance(self.features[column], compat.MEDIA)]
        pages_context = open_pages(self.folder, wanted, as_arrays=self.target == "tensors")
        with open_slots(self.folder) as slots, pages_context as pages:
            for row in rows:
                if row is None:
                    yield None
                    continue
                number = self._row_number(slots, row)
                values = missing if number == NO_ROW or not wanted else missing | pages.values(number)
                for column in encoded:
                    if (stored := values[column]) is not None:
                        decode = partial(self._decoded, column, stored, row["__key__"])
                        values[column] = Pending(decode, stored.copy) if column in put_off else decode()
                yield _extended(row, values, pending=bool(put_off))


@dataclass(frozen=True, eq=False)
class JoinShards(_Join):
    """A join that takes its values from the records of other shards, which are never copied.

    `other` is a chain of `Map` steps over indexed shards. A row's number is its index in those shards.
    """

    reads_ahead = True
    other: Node

    def tuned(self, above: Needs, *, meets_damage: bool) -> JoinShards:
        wanted = Columns.only(column for column in self.features if column in above.columns)
        # A damaged record of the other shards gives None, which is only possible if it is decoded here.
        lazy = above.lazy and not any(decoder.skips for decoder in decoders_in(self.other))
        return replace(self, other=decoding_for(self.other, Needs(wanted, lazy=lazy)))

    def retargeted(self, target: Target) -> JoinShards:
        return replace(self, other=retargeted(self.other, target))

    def _fetched(self, context: Context, numbers: Sequence[int]) -> dict[int, Element]:
        wanted = np.unique(np.array(numbers, np.int64))  # in stored order, so that neighbours share a request
        wanted = wanted[wanted != NO_ROW]
        if not len(wanted):
            return {}
        *steps, source = self.other.walk()
        others = cast(IndexedShards, source).select(context, [wanted])
        for step in reversed(steps):
            if isinstance(step, Map):
                others = step.op(context, others, 0)
        return dict(zip(wanted.tolist(), others, strict=True))

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        missing, size = dict.fromkeys(self.features), 1
        with open_slots(self.folder) as slots:
            while chunk := list(islice(rows, size)):
                numbers = [NO_ROW if row is None else self._row_number(slots, row) for row in chunk]
                others = self._fetched(context, numbers)
                for row, number in zip(chunk, numbers, strict=True):
                    other = others.get(number) or {}
                    values = {name: value for name, value in stored_values(other) if name not in ORIGIN_COLUMNS}
                    yield None if row is None else _extended(row, missing | values, pending=type(other) is LazyRow)
                size = min(4 * size, _FETCHED_TOGETHER)
