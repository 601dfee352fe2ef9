"""Records that hold a value for each of some named columns, as Parquet rows and JSON objects do."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from operator import itemgetter, setitem
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature, Row
from hf_shardsafe.decode.base import Decode, RowMaker
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.convert import converter
from hf_shardsafe.decode.lazy import LazyRow, Pending
from hf_shardsafe.decode.tables import misfit
from hf_shardsafe.errors import ShardSafeError, raise_if_machine_fault, redact
from hf_shardsafe.formats.base import AlikeRecords, Batch, BatchedRecords, Record
from hf_shardsafe.pipeline.origin import TracedRow, Visit
from hf_shardsafe.reader.context import Context


def fill_column(rows: list[Row], column: str, values: Iterable[Any]) -> None:
    deque(map(setitem, rows, repeat(column), values), maxlen=0)


def holds_numbers(feature: Feature) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    element = compat.element_of(feature)
    if isinstance(element, datasets.Value):
        return bool(element.dtype.startswith(("int", "uint", "float")))
    return element is not None and holds_numbers(element)


def _array_maker(feature: Feature) -> Convert | None:
    """Makes an array of each list of numbers in a value. None if the feature has no such list."""
    if holds_numbers(feature) or getattr(feature, "shape", None):
        return _as_array
    members = feature.items() if isinstance(feature, dict) else ()
    makers = {name: make for name, member in members if (make := _array_maker(member))}
    return partial(_with_arrays, makers) if makers else None


def _with_arrays(makers: dict[str, Convert], value: Any) -> Any:
    if type(value) is not dict:
        return value
    return value | {name: make(value[name]) for name, make in makers.items() if name in value}


def _as_array(value: Any) -> Any:
    with suppress(ValueError):  # for lists of uneven lengths
        if (array := np.asarray(value)).size and array.dtype.kind in "iuf":
            return array
    return value


def _has_media(feature: Feature) -> bool:
    found: list[bool] = []
    compat.visit_features(feature, lambda inner: found.append(isinstance(inner, compat.MEDIA)))
    return any(found)


@dataclass(frozen=True)
class DecodeNamedValues(Decode):
    """A subclass gives the stored values. This decodes and converts those that need it, when they are needed."""

    @abstractmethod
    def values_reader(self) -> RowMaker:
        """Gives a record's stored values, with None for each feature that it lacks."""

    @abstractmethod
    def values_at_once(self, batch: AlikeRecords) -> list[Row] | None:
        """What `values_reader` gives for each record, but quicker. None where a record needs a closer look."""

    @abstractmethod
    def place_of(self, record: Record) -> str:
        """Where the record lies in its file, such as "row 7"."""

    def finisher(self, column: str) -> Convert | None:
        """What makes a column's value of the stored one. None if they are the same."""
        if column not in self.declared:
            return None
        return converter(self.features[column], None if self.target == "arrow" else self.codec)

    def damage_in(self, record: Record, cause: str) -> ShardSafeError:
        return self.damage(f"{self.place_of(record)}: {cause}", record.shard.url, None, None)

    def handle_late_columns(self, row: Row, record: Record) -> None:
        for column in [column for column in row if column not in self.features]:
            self.mention_late(column, record)
            if self.selection:
                del row[column]

    def _finishers(self) -> dict[str, Convert]:
        used = (column for column in self.features if column not in self.unused)
        return {column: finish for column in used if (finish := self._finisher_for_target(column))}

    def _finisher_for_target(self, column: str) -> Convert | None:
        """A format would make a tensor of each number in a list, and stack those."""
        finish = self.finisher(column)
        if self.target != "tensors" or (as_arrays := _array_maker(self.features[column])) is None:
            return finish
        return as_arrays if finish is None else lambda value: as_arrays(finish(value))

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        if not isinstance(rows, BatchedRecords) or self.row_kind != "plain" or self.threads or self.skips:
            return super().__call__(context, rows, first)
        finishers, make = self._finishers(), self.row_maker(context.visit)
        if any(_has_media(self.features[column]) for column in finishers):  # too large to decode ahead
            return map(make, rows)
        return chain.from_iterable(self._rows_at_once(batch, finishers) or map(make, batch) for batch in rows.batches)

    def _rows_at_once(self, batch: Batch, finishers: dict[str, Convert]) -> list[Row] | None:
        """A fast path. It declines at any failure, so that the row maker names the record at its turn."""
        if type(batch) is not AlikeRecords:
            return None
        with suppress(Exception):
            rows = self.values_at_once(batch) or []
            for column in self.unused & self.features.keys():
                fill_column(rows, column, repeat(None))
            for column, finish in finishers.items():
                values = map(itemgetter(column), rows)
                fill_column(rows, column, [value if value is None else finish(value) for value in values])
            return rows
        return None

    def row_maker(self, visit: Visit = ()) -> RowMaker:
        values = self.values_reader()
        unused = dict.fromkeys(self.unused & self.features.keys())
        finishers = self._finishers()
        media = {column for column in finishers if compat.require_decoding(self.features[column])}
        lazy = media if self.row_kind == "lazy" else set()
        is_plain, new_row = self.row_kind == "plain", LazyRow if lazy else TracedRow
        if is_plain and not finishers and not unused:
            return values

        def make(record: Record) -> Row:
            row = values(record)
            if unused:
                row.update(unused)
            for column, finish in finishers.items():
                if (value := row[column]) is None:
                    continue
                if column in lazy:
                    row[column] = Pending(partial(self._finished, finish, value, column, record))
                else:
                    row[column] = self._finished(finish, value, column, record)
            if is_plain:
                return row
            traced = new_row(row)
            traced.origin = record.shard, record.key, record.offset, visit
            return traced

        return make

    def _finished(self, finish: Convert, value: Any, column: str, record: Record) -> Any:
        try:
            return finish(value)
        except MisfitError as error:
            if self.skips:
                raise self.damage_in(record, f"'{column}' does not fit its feature: {error}.") from None
            raise misfit({}, column, error, f"{redact(record.shard.url)}, {self.place_of(record)}") from None
        except Exception as error:
            raise_if_machine_fault(error)
            cause = f"cannot decode '{column}': {str(error)[:200]}. decode(False) leaves media as it is stored."
            raise self.damage_in(record, f'{cause} Or check the file, or pass on_error="skip".') from error
