"""A user's function, and how it is called."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hf_shardsafe.decode.aliases import Convert, Row
from hf_shardsafe.decode.lazy import LazyRow, Pending, stored_values
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.hf.transforms.failures import as_shard_error, is_fault_of_the_record
from hf_shardsafe.hf.transforms.generators import SeededGenerators
from hf_shardsafe.hf.transforms.seeds import Seeds, origin_or_content
from hf_shardsafe.pipeline.origin import plain_copy, row_like
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget

T = TypeVar("T")

#: How many calls of an async function are awaited together.
AWAITED_ROWS = 256
AWAITED_BATCHES = 16


def await_all(context: Context, calls: Sequence[Awaitable[T]]) -> list[T | Exception]:
    """Each call's result, or the error that it raised."""

    async def outcome(call: Awaitable[T]) -> T | Exception:
        try:
            return await call
        except Exception as error:
            return error

    async def together() -> list[T | Exception]:
        return await asyncio.gather(*map(outcome, calls))

    return context.session.run_async(together())


def presented(row: Row, convert: Convert) -> Row:
    """The row in a tensor format. What is pending is converted when it is read."""
    if type(row) is not LazyRow:
        return row_like(row, convert(dict(row)))
    return row_like(row, {k: v.then(convert) if type(v) is Pending else convert(v) for k, v in stored_values(row)})


def copy_for_function(row: Row) -> Row:
    """A function may change the dict that it is given. It gets a plain one wherever nothing is pending."""
    return row.copy() if type(row) is LazyRow else plain_copy(row)


@dataclass(frozen=True)
class Call:
    """A user's function, with the arguments of `map` or `filter`."""

    function: Callable[..., Any]
    with_indices: bool
    input_columns: list[str] | None
    keywords: dict[str, Any]
    output_format: OutputFormat
    remove_columns: Sequence[str] = ()
    seeds: Seeds | None = None
    #: Whether a record on which the function raises is dropped.
    skips: bool = False
    max_error_rate: float | None = None

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @property
    def is_bare(self) -> bool:
        """Whether calling it is just `function(row)`."""
        return not (self.with_indices or self.keywords or self.seeds) and self.input_columns is None

    def _unseeded(self, given: Any, indices: int | list[int]) -> Any:
        arguments = [given] if self.input_columns is None else [given[column] for column in self.input_columns]
        if self.with_indices:
            arguments.append(indices)
        return self.function(*arguments, **self.keywords)

    def _generators(self, seeds: Seeds, context: Context, rows: Iterable[Row]) -> SeededGenerators:
        return SeededGenerators(seeds.of(origin_or_content(row, context) for row in rows))

    def run(self, context: Context, given: Any, indices: int | list[int], rows: Iterable[Row]) -> Any:
        """Call the function on `given`, which is what it sees of `rows`."""
        if self.seeds is None:
            return self._unseeded(given, indices)
        with self._generators(self.seeds, context, rows):
            return self._unseeded(given, indices)

    async def run_async(self, context: Context, given: Any, indices: int | list[int], rows: Iterable[Row]) -> Any:
        work = self._unseeded(given, indices)
        return await (work if self.seeds is None else self._generators(self.seeds, context, rows).awaited(work))

    def merged(self, row: Row, given: Row, result: Row | None) -> Row:
        """Update `row`. As in datasets, a removed column stays only if the function returns it in a new dict."""
        result = given if result is None else result
        for column in self.remove_columns:
            dict.pop(row, column, None)  # a lazy row's own `pop` would decode the value
            if result is given:
                dict.pop(given, column, None)
        both_lazy = type(result) is type(row) is LazyRow
        row.update(stored_values(result) if both_lazy else result)
        return row

    def budget(self, context: Context) -> ErrorBudget:
        return context.error_budget.of_step(id(self))

    def may_skip(self, error: Exception) -> bool:
        return self.skips and is_fault_of_the_record(error)

    def count_skipped(self, context: Context, error: Exception, row: Row) -> None:
        self.budget(context).skip(as_shard_error(error, row), self.max_error_rate)
