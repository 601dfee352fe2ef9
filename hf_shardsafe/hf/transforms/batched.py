"""`map` and `filter` with a function of many rows, or of a table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import pyarrow as pa

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.lazy import LazyRow, Pending, lazy_like, resolved, skippable_cause, stored_values
from hf_shardsafe.decode.tables import rows_from, table_from
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.transforms.call import (
    AWAITED_BATCHES,
    AWAITED_ROWS,
    Call,
    await_all,
    copy_for_function,
    name_place,
    place_of,
    presented,
    skipped_as_damaged,
)
from hf_shardsafe.hf.transforms.functions import needs_of_call
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows
from hf_shardsafe.hf.transforms.seeds import known_by_content
from hf_shardsafe.pipeline.batch import to_columns
from hf_shardsafe.pipeline.chunks import Chunks, chunked
from hf_shardsafe.pipeline.indexed import numbering_of
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.origin import batch_origin, origin_of, row_like, traced
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import timed_function


class _Batch(NamedTuple):
    rows: list[Row]
    indices: list[int]

    def keeping(self, mask: list[bool]) -> _Batch:
        return _Batch(list(compress(self.rows, mask)), list(compress(self.indices, mask)))

    def singles(self) -> list[_Batch]:
        return [_Batch([row], [index]) for row, index in zip(self.rows, self.indices, strict=True)]


class _Attempt(NamedTuple):
    """One call. `shown` is the batch in its format, `given` the function's copy, `result` maybe an exception."""

    batch: _Batch
    shown: Any
    given: Any
    result: Any


def _lazy_columns(rows: list[Row]) -> Row:
    """A batch in which a column with pending values is itself pending."""
    columns = to_columns([dict(stored_values(row)) for row in rows])
    for name, values in columns.items():
        if any(type(value) is Pending for value in values):
            columns[name] = Pending(partial(_resolved_list, values))
    return lazy_like(rows[0], columns)


def _resolved_list(values: list[Any]) -> list[Any]:
    return list(map(resolved, values))


def _spare_copy(value: Any) -> Any:
    """A function that fails may have changed some values in place, and must not meet those again."""
    kind = type(value)
    if kind is Pending:
        return value.then(_spare_copy)
    if isinstance(value, dict):
        return row_like(value, {key: _spare_copy(item) for key, item in stored_values(value)})
    if kind is list:
        return [item if type(item) in (int, float, str) else _spare_copy(item) for item in value]
    if hasattr(value, "clone"):  # a tensor's `copy` would share its memory
        return value.clone()
    return copy(value) if hasattr(value, "__array_interface__") or hasattr(value, "getexif") else value


@dataclass(frozen=True)
class _BatchedCall(TakesLazyRows):
    """Calls the function on `size` rows at a time. Without `as_lists`, it takes single rows or one-row tables."""

    call: Call
    size: int | None
    as_lists: bool = True
    drop_last: bool = False

    @abstractmethod
    def _outputs(self, attempt: _Attempt) -> Iterable[Row]: ...

    def __call__(self, context: Context, rows: list[Row], indices: Sequence[int]) -> Iterator[Row]:
        batches = list(map(_Batch, chunked(iter(rows), self.size), chunked(iter(indices), self.size)))
        batches = [batch for batch in batches if not self.drop_last or len(batch.rows) >= (self.size or 0)]
        for attempt in self._attempts(context, batches):
            sound = self._without_failures(context, attempt) if isinstance(attempt.result, Exception) else attempt
            if sound is not None:
                if self.call.skips:
                    self.call.budget(context).read += len(sound.batch.rows)
                yield from self._outputs(sound)

    def _shown(self, rows: list[Row]) -> Any:
        output_format = self.call.output_format
        if output_format.is_table:
            return output_format.for_batches()(rows)
        if self.call.skips:
            rows = list(map(_spare_copy, rows))
        if not self.as_lists:
            shown = rows[0]
        elif LazyRow in set(map(type, rows)):
            shown = _lazy_columns(rows)
        else:
            shown = dict(to_columns(rows))
        convert = output_format.for_rows()
        return presented(shown, convert) if convert else shown

    def _attempts(self, context: Context, batches: list[_Batch]) -> list[_Attempt]:
        call = self.call
        shown = [self._shown(batch.rows) for batch in batches]
        given = shown if call.output_format.is_table else list(map(copy_for_function, shown))
        arguments = [
            (context, inputs, batch.indices if self.as_lists else batch.indices[0], batch.rows)
            for batch, inputs in zip(batches, given, strict=True)
        ]
        stage = call.stage("filter" if isinstance(self, FilterBatches) else "map")
        if call.is_async:
            calls = [call.run_async(*one) for one in arguments]
            results = timed_function(stage, batches[0].rows[0] if batches else None, await_all, context, calls)
        else:
            results = [timed_function(stage, one[-1][0], self._outcome, *one) for one in arguments]
        return list(map(_Attempt, batches, shown, given, results))

    def _outcome(self, context: Context, given: Any, indices: int | list[int], rows: list[Row]) -> Any:
        try:
            return self.call.run(context, given, indices, rows)
        except Exception as error:
            return error

    def _without_failures(self, context: Context, failed: _Attempt) -> _Attempt | None:
        """Find the records at fault by calling the function on each alone, and then call it on the others together."""
        batch, error = failed.batch, failed.result
        if not skippable_cause(error) and not self.call.may_skip(error):
            raise _placed(error, batch)
        alone = [failed] if len(batch.rows) == 1 else self._attempts(context, batch.singles())
        for attempt in alone:
            if isinstance(error := attempt.result, Exception) and not skipped_as_damaged(error, context):
                if not self.call.may_skip(error):
                    raise _placed(error, attempt.batch)
                self.call.count_skipped(context, error, attempt.batch.rows[0])
        rest = batch.keeping([not isinstance(attempt.result, Exception) for attempt in alone])
        if not rest.rows:
            return None
        (again,) = self._attempts(context, [rest])
        if isinstance(again.result, Exception):  # then it is not the fault of any one record
            raise _placed(again.result, rest)
        return again


def _placed(error: Exception, batch: _Batch) -> Exception:
    first, last = batch.rows[0], batch.rows[-1]
    place = place_of(first)
    if place and first is not last:
        place = f"a batch of {len(batch.rows)} rows, from {place} to {place_of(last)}"
    name_place(error, place)
    return error


@dataclass(frozen=True)
class FilterBatches(_BatchedCall):
    """Keeps the rows for which the function gives a true value."""

    def needs(self, above: Needs) -> Needs:
        return needs_of_call(self.call, above, filters=True)

    def _outputs(self, attempt: _Attempt) -> Iterable[Row]:
        result, rows = attempt.result, attempt.batch.rows
        if isinstance(result, pa.Scalar):
            result = result.as_py()
        elif isinstance(result, pa.Array | pa.ChunkedArray):
            result = result.to_pylist()
        is_sequence = isinstance(result, Iterable) and getattr(result, "ndim", None) != 0
        mask = list(result) if is_sequence else [result]
        if len(mask) != len(rows):
            raise ShardSafeError(
                f"The filter returned {len(mask)} values for {len(rows)} rows. Return one for each row."
            )
        return compress(rows, mask)


@dataclass(frozen=True)
class MapBatches(_BatchedCall):
    """Gives the rows of the batch that the function returns, however many they are."""

    needs_sound_rows = True  # its function is promised whole batches
    #: Whether the results have features, which give JSON values a column to return to.
    typed: bool = False
    #: What later steps need. Unless they ask for origins, the results get none.
    above: Needs = Needs()  # noqa: RUF009 - it is frozen

    def needs(self, above: Needs) -> Needs:
        return needs_of_call(self.call, above)

    def tuned(self, above: Needs, *, meets_damage: bool) -> MapBatches:
        return replace(self, above=above)

    def _outputs(self, attempt: _Attempt) -> Iterable[Row]:
        inputs = attempt.batch.rows
        if self.call.output_format.is_table:
            rows, aligned = self._rows_of_table(attempt.result), False
        else:
            before = dict(stored_values(attempt.shown))
            columns = self.call.merged(attempt.shown, attempt.given, attempt.result)
            passed_on = [name for name, values in stored_values(columns) if values is before.get(name)]
            rows = _rows_of(columns, passed_on, attempt.batch.rows)
            # Rows that are made again are known by their records' keys, or else by their origins.
            has_keys = bool(rows) and _have_same_keys(rows[:1], inputs[:1])
            needs_origins = self.above.traced or not has_keys
            aligned = needs_origins and len(rows) == len(inputs) and _keeps_order(columns, before, inputs)
        if aligned or (self.above.traced and len(rows) == len(inputs) and _have_same_keys(rows, inputs)):
            return map(_with_origin_of, rows, inputs)
        if not self.above.traced:
            return rows
        origin = batch_origin(inputs)
        rows = [traced(row, origin and origin._replace(part=number)) for number, row in enumerate(rows)]
        return known_by_content(rows) if self.above.seeded else rows

    def _rows_of_table(self, result: Any) -> list[Row]:
        table = table_from(result)
        table = table.drop_columns([name for name in self.call.remove_columns if name in table.column_names])
        return rows_from(table) if self.typed else table.to_pylist()


def in_chunks(node: Node, work: FilterBatches | MapBatches) -> Node:
    """The step for `work`. For an async function, a chunk holds all the batches that are awaited together."""
    calls = 1
    if work.call.is_async:
        calls = AWAITED_BATCHES if work.as_lists else AWAITED_ROWS
    size = work.size and work.size * calls
    row_by_row = isinstance(work, FilterBatches)
    numbering = numbering_of(node, work.call.with_indices)
    return Chunks(node, size, work, numbering, row_by_row, drops_short_chunk=work.drop_last)


def _keeps_order(columns: Row, shown: Row, inputs: list[Row]) -> bool:
    """Whether output i stands for input i: a column is passed on, under any name, and none is put in another order."""
    shown_lists = {id(_value_so_far(values)) for values in shown.values()}
    returned = {name: _value_so_far(values) for name, values in stored_values(columns)}
    if shown_lists.isdisjoint(map(id, returned.values())):
        return False
    for name, values in returned.items():
        if type(values) is list and name in shown:
            before = [id(_value_so_far(dict.get(row, name))) for row in inputs]
            if (after := list(map(id, values))) != before and sorted(after) == sorted(before):
                return False
    return True


def _value_so_far(value: Any) -> Any:
    """A pending value stays as it is until it has been read."""
    return value if _is_unread(value) else resolved(value)


def _have_same_keys(outputs: list[Row], inputs: list[Row]) -> bool:
    pairs = zip(outputs, map(origin_of, inputs), strict=True)
    return all(origin and isinstance(key := row.get("__key__"), str) and key == origin.key for row, origin in pairs)


def _with_origin_of(row: Row, source: Row) -> Row:
    return lazy_like(source, dict(stored_values(row))) if type(row) is LazyRow else traced(row, origin_of(source))


def _rows_of(batch: Row, passed_on: list[str], inputs: list[Row]) -> list[Row]:
    """A pending column that the function never read stays pending, row by row."""
    unread = [name for name in passed_on if _is_unread(dict.__getitem__(batch, name))]
    columns = {name: [dict.get(row, name) for row in inputs] if name in unread else batch[name] for name in batch}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ShardSafeError(
            f"Column lengths mismatch after map: {lengths}. Return columns of one length, "
            "and drop the input columns of another length with remove_columns."
        )
    new_row = _lazy_row if unread else dict
    values_by_row = zip(*columns.values(), strict=True)
    return list(map(new_row, map(zip, repeat(tuple(columns)), values_by_row)))


def _lazy_row(values: Iterable[tuple[str, Any]]) -> Row:
    row = LazyRow(values)
    row.origin = None
    return row


def _is_unread(column: object) -> bool:
    return type(column) is Pending and not column.is_done
