"""The functions that users hand to `map` and `filter`, and the steps on columns."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.convert import as_lists, converter
from hf_shardsafe.decode.media import MediaCodec
from hf_shardsafe.decode.output_format import OutputFormat, row_converter
from hf_shardsafe.decode.tables import Row, misfit, rows_from, table_from
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.row_op import RowOp
from hf_shardsafe.reader.context import Context

AWAITED_ROWS = 256
AWAITED_BATCHES = 16


def _gather(context: Context, pending: Sequence[Awaitable[Any]]) -> list[Any]:
    async def together() -> list[Any]:
        return await asyncio.gather(*pending)

    return context.session.run_async(together())


@dataclass(frozen=True)
class Call:
    """A user's function, with the arguments that `map` and `filter` share."""

    function: Callable[..., Any]
    with_indices: bool
    input_columns: list[str] | None
    keywords: dict[str, Any]
    output_format: OutputFormat
    remove_columns: Sequence[str] = ()

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def __call__(self, inputs: Any, indices: Any) -> Any:
        arguments = [inputs] if self.input_columns is None else [inputs[column] for column in self.input_columns]
        if self.with_indices:
            arguments.append(indices)
        return self.function(*arguments, **self.keywords)

    def merged(self, original: Row, given: Row, result: Any) -> Row:
        """As in datasets: a removed column stays only if the function returned it in a dict of its own."""
        result = given if result is None else result
        for column in self.remove_columns:
            original.pop(column, None)
            if result is given:
                given.pop(column, None)
        original.update(result)
        return original


@dataclass(frozen=True)
class Map(RowOp):
    call: Call
    indexed: bool
    reads_ahead: bool

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]:
        call, present = self.call, self.call.output_format.for_rows()
        if self.reads_ahead:
            for chunk in chunked(rows, AWAITED_ROWS):
                shown = [row if row is None or not present else present(row) for row in chunk]
                given = {index: dict(row) for index, row in enumerate(shown) if row is not None}
                results = iter(_gather(context, [call(row, first + index) for index, row in given.items()]))
                yield from (
                    row if row is None else call.merged(row, given[i], next(results)) for i, row in enumerate(shown)
                )
                first += len(chunk)
            return
        for index, row in enumerate(rows, first):
            if row is not None:
                row = present(row) if present else row
                row = call.merged(dict(row), row, call(row, index))
            yield row


@dataclass(frozen=True)
class Keep:
    call: Call

    def __call__(self, row: Row, index: int) -> Any:
        name = self.call.output_format.name
        present = row_converter(name) if name else None
        return self.call(present(row) if present else dict(row), index)


@dataclass(frozen=True)
class Batched:
    """Calls the function on `size` rows at a time. Without `as_lists`, it takes single rows or one-row tables."""

    call: Call
    size: int | None
    drop_last: bool = False
    filters: bool = False
    as_lists: bool = True
    #: Whether the results have features, which give JSON values a column to return to.
    typed: bool = False

    def __call__(self, context: Context, rows: list[Row], first: int) -> Iterator[Row]:
        call, output_format = self.call, self.call.output_format
        table = output_format.is_table
        batches = [b for b in chunked(iter(rows), self.size) if not (self.drop_last and len(b) < (self.size or 0))]
        if self.as_lists or table:
            inputs = list(map(output_format.for_batches(), batches))
        else:
            inputs = list(output_format.rows(dict(batch[0]) for batch in batches))
        originals, results = [shown if table else dict(shown) for shown in inputs], []
        for batch, shown in zip(batches, inputs, strict=True):
            results.append(call(shown, list(range(first, first + len(batch))) if self.as_lists else first))
            first += len(batch)
        results = _gather(context, results) if call.is_async else results
        for batch, original, shown, result in zip(batches, originals, inputs, results, strict=True):
            if self.filters:
                yield from compress(batch, _mask(result, len(batch)))
            elif table:
                output = table_from(result)
                output = output.drop_columns([c for c in call.remove_columns if c in output.column_names])
                yield from rows_from(output) if self.typed else output.to_pylist()
            else:
                yield from _rows_of(call.merged(original, shown, result))


def _mask(result: Any, size: int) -> list[Any]:
    if isinstance(result, pa.Scalar):
        result = result.as_py()
    elif isinstance(result, pa.Array | pa.ChunkedArray):
        result = result.to_pylist()
    mask = list(result) if isinstance(result, Iterable) and getattr(result, "ndim", None) != 0 else [result]
    if len(mask) != size:
        raise ShardSafeError(f"The filter returned {len(mask)} values for {size} rows. Return one for each row.")
    return mask


def _rows_of(batch: Row) -> Iterator[Row]:
    lengths = {name: len(values) for name, values in batch.items()}
    if len(set(lengths.values())) > 1:
        raise ShardSafeError(
            f"Column lengths mismatch after map: {lengths}. Return columns of one length, "
            "and drop the input columns of another length with remove_columns."
        )
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


class _PerRow(RowOp):
    ignores_values = True

    def edit(self, row: Row, index: int) -> Row:
        raise NotImplementedError

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]:
        return (row if row is None else self.edit(row, index) for index, row in enumerate(rows, first))


@dataclass(frozen=True)
class Select(_PerRow):
    columns: tuple[str, ...]

    def edit(self, row: Row, index: int) -> Row:
        return {column: row[column] for column in self.columns}


@dataclass(frozen=True)
class Remove(_PerRow):
    columns: frozenset[str]

    def edit(self, row: Row, index: int) -> Row:
        return {column: value for column, value in row.items() if column not in self.columns}


@dataclass(frozen=True)
class Fill(_PerRow):
    columns: tuple[str, ...]

    def edit(self, row: Row, index: int) -> Row:
        return {**dict.fromkeys(self.columns), **row}


@dataclass(frozen=True)
class Rename(_PerRow):
    names: dict[str, str]

    def edit(self, row: Row, index: int) -> Row:
        renamed = {self.names.get(column, column): value for column, value in row.items()}
        if len(renamed) < len(row) or not row.keys() >= self.names.keys():
            raise ShardSafeError(f"Cannot rename with {self.names}: the row's columns are {list(row)}.")
        return renamed


@dataclass(frozen=True)
class Add(_PerRow):
    indexed, ignores_values = True, False
    name: str
    values: Any

    def edit(self, row: Row, index: int) -> Row:
        if self.name in row:
            raise ShardSafeError(f"Cannot add the column '{self.name}': it is already in the dataset.")
        return {**row, self.name: self.values[index]}


@dataclass(frozen=True)
class Unpack(RowOp):
    """Finishes the decoding that was left undone for a table format, which has since been taken off."""

    features: Any
    token_per_repo_id: Any

    def _value(self, value: Any, feature: Any) -> Any:
        if isinstance(feature, compat.MEDIA):
            encoded = feature.decode and isinstance(value, dict) and "bytes" in value
            return feature.decode_example(value, token_per_repo_id=self.token_per_repo_id) if encoded else value
        if isinstance(feature, dict) and isinstance(value, dict):
            return {key: self._value(item, feature.get(key)) for key, item in value.items()}
        if isinstance(value, list) and (element := compat.element_of(feature)) is not None:
            return [self._value(item, element) for item in value]
        return value if hasattr(feature, "shape") else as_lists(value)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]:
        return (self._value(row, self.features) for row in rows)


@dataclass(frozen=True)
class Cast(RowOp):
    """Converts only the columns whose feature changed, so that no other value passes through an encoding."""

    changed: dict[str, Any]
    kept: tuple[str, ...] | None
    token_per_repo_id: Any

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]:
        converters = {
            name: converter(feature, MediaCodec(None, self.token_per_repo_id)) for name, feature in self.changed.items()
        }
        for row in rows:
            if row is not None:
                row = dict(row) if self.kept is None else {column: row.get(column) for column in self.kept}
                for column, convert in converters.items():
                    try:
                        value = convert(row.get(column))
                    except MisfitError as error:
                        raise misfit(row, column, error) from None
                    row[column] = value if hasattr(self.changed[column], "shape") else as_lists(value)
            yield row
