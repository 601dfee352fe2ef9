"""`map` and `filter` with a function of one row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.lazy import LazyRow, decode_all
from hf_shardsafe.decode.output_format import row_converter
from hf_shardsafe.hf.transforms.call import (
    AWAITED_ROWS,
    Call,
    await_all,
    copy_for_function,
    name_place,
    place_of,
    presented,
    skipped_as_damaged,
)
from hf_shardsafe.hf.transforms.late_decoding import ALL_COLUMNS, Needs, TakesLazyRows
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import plain_copy
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import DECODE, stage_named, timed, timed_function


def needs_of_call(call: Call, above: Needs, *, filters: bool = False) -> Needs:
    """A function may look at any column, unless `input_columns` names those that it gets."""
    columns = ALL_COLUMNS
    if call.input_columns is not None:
        columns = above.columns.without(call.remove_columns).adding(call.input_columns)
    seeded = above.seeded or call.seeds is not None
    return Needs(columns, lazy=True, traced=True, seeded=seeded, filtered=filters or above.filtered)


@dataclass(frozen=True)
class MapRows(RowOp, TakesLazyRows):
    """Updates each row with what the function returns."""

    call: Call
    indexed: bool
    reads_ahead: bool
    skips: bool

    @classmethod
    def of(cls, call: Call) -> MapRows:
        return cls(call, indexed=call.with_indices, reads_ahead=call.is_async, skips=call.skips)

    def needs(self, above: Needs) -> Needs:
        return needs_of_call(self.call, above)

    def tuned(self, above: Needs, *, meets_damage: bool) -> MapRows:
        return replace(self, skips=self.skips or meets_damage)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        if convert := self.call.output_format.for_rows():
            rows = (row if row is None else presented(row, convert) for row in rows)
        results = self._awaited(context, rows, first) if self.reads_ahead else self._called(context, rows, first)
        return self._counted(context, results) if self.call.skips else results

    def _called(self, context: Context, rows: Iterator[Row | None], first: int) -> Iterator[Row | None]:
        """The loop is hot, so it spells out `copy_for_function`, `run` and `merged` for the commonest case."""
        call = self.call
        function, removes = call.function if call.is_bare else None, bool(call.remove_columns)
        stage = stage_named(call.stage("map"))
        for index, row in enumerate(rows, first):
            if row is None:
                yield None
                continue
            is_lazy = type(row) is LazyRow
            given = row.copy() if is_lazy else plain_copy(row)
            if stage is not None:
                stage.row = row
                if not index % stage.period:
                    stage.start()
            try:
                try:
                    result = function(given) if function else call.run(context, given, index, (row,))
                finally:
                    if stage is not None:
                        if stage.began is not None:
                            stage.stop()
                        stage.row = None
            except Exception as error:
                if not self._dropped(context, error, row):
                    raise
                yield None
                continue
            if is_lazy or removes or result is None:
                call.merged(row, given, result)
            else:
                row.update(result)
            yield row

    def _awaited(self, context: Context, rows: Iterator[Row | None], first: int) -> Iterator[Row | None]:
        call = self.call
        for chunk in chunked(enumerate(rows, first), AWAITED_ROWS):
            present = {index: row for index, row in chunk if row is not None}
            given = {index: copy_for_function(row) for index, row in present.items()}
            calls = [call.run_async(context, given[index], index, (row,)) for index, row in present.items()]
            results = timed_function(call.stage("map"), next(iter(present.values()), None), await_all, context, calls)
            outcomes = dict(zip(present, results, strict=True))
            for index, row in chunk:
                outcome = outcomes.get(index)
                if row is None:
                    yield None
                elif not isinstance(outcome, Exception):
                    yield call.merged(row, given[index], outcome)
                elif self._dropped(context, outcome, row):
                    yield None
                else:
                    raise outcome

    def _counted(self, context: Context, results: Iterator[Row | None]) -> Iterator[Row | None]:
        budget = self.call.budget(context)
        for row in results:
            budget.read += row is not None
            yield row

    def _dropped(self, context: Context, error: Exception, row: Row) -> bool:
        """Whether a policy drops the row. If not, the error now names its record."""
        if skipped_as_damaged(error, context):
            return True
        if self.call.may_skip(error):
            self.call.count_skipped(context, error, row)
            return True
        name_place(error, place_of(row))
        return False


@dataclass(frozen=True)
class KeepRow(TakesLazyRows):
    """Judges one row for a `Filter` step."""

    call: Call
    #: Decode the rest of a kept row at once, so that a damaged one is gone before a later step counts it.
    finishes: bool = False
    #: Whether judging is just `function(row)`, which is worth a path of its own.
    takes_plain_row: bool = False

    @property
    def stage(self) -> str:
        return self.call.stage("filter")

    def needs(self, above: Needs) -> Needs:
        return needs_of_call(self.call, above, filters=True)

    def gives_lazy_rows(self, below: Needs) -> bool:
        return False  # it `finishes` them itself, where that is needed

    def tuned(self, above: Needs, *, meets_damage: bool) -> KeepRow:
        takes_plain_row = self.call.is_bare and self.call.output_format.name is None
        return replace(self, finishes=not above.lazy, takes_plain_row=takes_plain_row)

    def __call__(self, context: Context, row: Row, index: int) -> bool:
        is_lazy = type(row) is LazyRow
        try:
            if self.takes_plain_row and not is_lazy:
                return bool(self.call.function(plain_copy(row)))
            name = self.call.output_format.name
            convert = row_converter(name) if name else None
            given = copy_for_function(presented(row, convert) if convert else row)
            keep = bool(self.call.run(context, given, index, (row,)))
            if keep and is_lazy and self.finishes:
                timed(DECODE, decode_all, row)
        except Exception as error:
            if skipped_as_damaged(error, context):
                return False
            name_place(error, place_of(row))
            raise
        return keep
