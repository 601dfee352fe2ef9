"""A user's function: how it is called, and what becomes of an error that it raises."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from hf_shardsafe.decode.aliases import Convert, Row
from hf_shardsafe.decode.lazy import LazyRow, Pending, skippable_cause, stored_values
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.errors import ShardError, ShardSafeError, is_machine_fault, printable, redact
from hf_shardsafe.hf.transforms.seeds import SeededGenerators, Seeds, namesakes_among, origin_or_content
from hf_shardsafe.pipeline.node import Node, work_of
from hf_shardsafe.pipeline.origin import origin_of, plain_copy, row_like
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget


def place_of(row: Row) -> str:
    origin = origin_of(row)
    return origin.describe() if origin else ""


def name_place(error: Exception, place: str) -> None:
    """Add the shard and the record to an error, which keeps its type and its traceback."""
    if not place or isinstance(error, ShardError):  # that one names its own
        return
    note = f"while processing {place}"
    has_plain_message = type(error).__str__ is BaseException.__str__ and [type(arg) for arg in error.args] == [str]
    if has_plain_message:
        error.args = (f"{error.args[0]} ({note})",)
    elif hasattr(error, "add_note"):
        error.add_note(note)
    elif error.__cause__ is None:  # before Python 3.11, a traceback shows no notes
        error.__cause__ = ShardSafeError(note)
        error.__cause__.__context__ = error.__context__


def skipped_as_damaged(error: Exception, context: Context) -> bool:
    """Count the record as skipped, if the error came from decoding it and its dataset skips such records."""
    if damage := skippable_cause(error):
        context.error_budget.skip_late(damage, damage.max_error_rate)
    return damage is not None


def is_fault_of_the_record(error: BaseException | None) -> bool:
    """A server that is down, a missing package or a lack of memory says nothing about the record in hand."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if is_machine_fault(error):
            return False
        if isinstance(error, ShardSafeError):
            return isinstance(error, ShardError)
        seen.add(id(error))
        error = error.__cause__
    return True


def as_shard_error(error: Exception, row: Row) -> ShardError:
    """A function's error as one that names the row's record, for the warning that the row is skipped."""
    if isinstance(error, ShardError):
        return error
    cause = f"the function given to map() raised {type(error).__name__}: {redact(str(error))[:200]}"
    return ShardError(printable(f"{place_of(row) or 'a row'}: {cause}"))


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

    def stage(self, step: str) -> str:
        """What `loader.stats()` calls this function as the work of a step, such as "map(tokenize)"."""
        function = self.function
        while isinstance(function, partial):
            function = function.func
        name = getattr(function, "__name__", type(function).__name__)
        if name == "<lambda>":
            code = function.__code__
            name = f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return f"{step}({name})"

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


def count_seeded_maps(node: Node) -> int:
    calls = (getattr(work_of(step), "call", None) for step in node.walk())
    return sum(isinstance(call, Call) and call.seeds is not None for call in calls)


def seeds_for_map(seed: int | None, node: Node) -> Seeds | None:
    """What makes each row's seed for a `map(seed=...)` on top of `node`. None if no seed is given."""
    if seed is None:
        return None
    if not isinstance(seed, Integral) or isinstance(seed, bool):
        raise ShardSafeError(f"seed must be an integer, not {seed!r}.")
    shards = (shard for source in sources_of(node) for shard in source.shards)
    return Seeds(int(seed), count_seeded_maps(node), namesakes_among(shards))
