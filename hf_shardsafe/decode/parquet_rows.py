"""A row of a Parquet file as a row of the dataset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Features, Row
from hf_shardsafe.decode.base import RowMaker
from hf_shardsafe.decode.convert import stored_decoder
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.named_values import DecodeNamedValues, fill_column, holds_numbers
from hf_shardsafe.errors import SchemaError
from hf_shardsafe.formats.base import AlikeRecords, Record

_LONG_LIST = 16
_CAST_FAILURES = (pa.ArrowException, TypeError, ValueError)


@dataclass(frozen=True)
class _Chosen:
    """Whether a column is read: one of `names`, or with `others`, any but those."""

    names: frozenset[str]
    others: bool

    def __call__(self, column: str) -> bool:
        return (column in self.names) != self.others


@dataclass(frozen=True)
class DecodeParquet(DecodeNamedValues):
    """A record's fields are the columns that were read, and its offset is its row's number."""

    #: The features that the source gives its values. Later casts make `features` differ from them.
    stored: Features = field(default_factory=datasets.Features)

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        if self.selection == "chosen":
            return _Chosen(frozenset(self.features) - self.unused, others=False)
        return _Chosen(self.unused, others=True) if self.unused else None

    def place_of(self, record: Record) -> str:
        return f"row {record.offset}"

    def shapes(self, record: Record, fetched: set[str]) -> dict[str, Shape]:
        return dict(zip(record.fields, map(shape_of, record.payloads), strict=True))

    def values_reader(self) -> RowMaker:
        template, columns = dict.fromkeys(self.features), tuple(self.features)

        def values(record: Record) -> Row:
            _, fields, payloads, _, _ = record
            row = dict(zip(fields, payloads))  # noqa: B905 (the keyword would cost a tenth of the time)
            if fields != columns:
                row = template | row
                if len(row) > len(template):
                    self.handle_late_columns(row, record)
            return row

        return values

    def values_at_once(self, batch: AlikeRecords) -> list[Row] | None:
        if not self.features.keys() >= set(batch.fields):
            return None
        rows: list[Row] = list(map(dict.copy, repeat(dict.fromkeys(self.features), len(batch))))
        for column, values in zip(batch.fields, batch.columns, strict=True):
            fill_column(rows, column, values)
        return rows

    def finisher(self, column: str) -> Convert | None:
        stored, codec = self.stored.get(column), None if self.target == "arrow" else self.codec
        if (declared := super().finisher(column)) is None:
            return _as_list if self.target == "python" and holds_numbers(stored) else stored_decoder(stored, codec)
        unpacked = _as_list if holds_numbers(stored) else stored_decoder(stored, None)
        return declared if unpacked is None else lambda value: declared(unpacked(value))


def _as_list(value: Any) -> Any:
    return value.tolist() if type(value) is np.ndarray else value


@dataclass(frozen=True)
class ColumnValues:
    """Gives the values of each file's columns, with the types of `features`, which may come from another file.

    Unless the user `declared` them, a column stays as it is stored where a cast would change its values.
    """

    features: Features
    declared: bool

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return {column.name: column.type for column in self.features.arrow_schema}

    def __call__(self, name: str, column: pa.Array) -> list[Any]:
        """Long lists of numbers, such as tokens, come as arrays, which are quick to make and small to hold."""
        column = self._cast(name, column)
        if holds_numbers(self.features.get(name)) and (arrays := _as_arrays(column)):
            return arrays
        values: list[Any] = column.to_pylist()
        return values

    def _cast(self, name: str, column: pa.Array) -> pa.Array:
        if self._types.get(name, column.type) == column.type:
            return column
        try:
            cast = compat.cast_array(column, self.features[name])
        except _CAST_FAILURES as error:
            if self.declared:
                raise SchemaError(f"the column '{name}' does not fit its feature: {str(error)[:200]}") from None
            return column
        return cast if self.declared or _holds_the_same(cast, column) else column


def _as_arrays(column: pa.Array) -> list[Any] | None:
    """None unless each row is a list of numbers without nulls, and the lists are long enough to gain by it."""
    if column.null_count or not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return None
    numbers = column.flatten()
    is_numeric = pa.types.is_integer(numbers.type) or pa.types.is_floating(numbers.type)
    if not is_numeric or numbers.null_count or len(numbers) < _LONG_LIST * len(column):
        return None
    flat, ends = numbers.to_numpy(), pc.list_value_length(column).to_numpy().cumsum().tolist()
    return [flat[start:stop].copy() for start, stop in pairwise([0, *ends])]


def _holds_the_same(cast: pa.Array, column: pa.Array) -> bool:
    try:
        return bool(column.null_count == len(column) or cast.cast(column.type).equals(column))
    except _CAST_FAILURES:
        return False
