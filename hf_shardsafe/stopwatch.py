"""Measures where a loader's worker spends its time, and counts what it skips.

The loader sets a `Stopwatch` while a worker makes a batch. Without one, and on the threads that fetch ahead, everything
here does nothing. Reading is timed once for many records, since a clock for each would show in the rate of small ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

READ = "read"
#: It also gets whatever time no other stage has taken.
DECODE = "decode"
COLLATE = "collate"


@dataclass(slots=True)
class Stage:
    """A kind of work, and the time spent in it, less that of the stages that it has called."""

    name: str
    seconds: float = 0.0
    #: While a user's function runs, its row or the first of its rows. A loop that times itself must set this.
    row: Any = None


class Stopwatch:
    def __init__(self) -> None:
        self.stages: dict[str, Stage] = {}
        self.skipped = 0
        self.rows_by_source: Counter[str] = Counter()
        self._entered: Stage | None = None

    def stage(self, name: str) -> Stage:
        return self.stages.get(name) or self.stages.setdefault(name, Stage(name))

    @property
    def function(self) -> Stage | None:
        """The user's function that is running, if any."""
        for stage in tuple(self.stages.values()):  # a copy, since another thread may ask
            if stage.row is not None:
                return stage
        return None

    @property
    def innermost(self) -> Stage | None:
        return self._entered or self.function

    def run(self, stage: Stage, work: Callable[..., T], *arguments: Any) -> T:
        entered, caller = self._entered, self.innermost
        self._entered, began = stage, perf_counter()
        try:
            return work(*arguments)
        finally:
            self._entered, seconds = entered, perf_counter() - began
            stage.seconds += seconds
            if caller:
                caller.seconds -= seconds


running: ContextVar[Stopwatch | None] = ContextVar("hf_shardsafe stopwatch", default=None)


def stage_named(name: str) -> Stage | None:
    """For a loop over single rows, which reads the clock itself."""
    stopwatch = running.get()
    return stopwatch.stage(name) if stopwatch else None


def timed(name: str, work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)`, whose time goes to the stage `name`."""
    stopwatch = running.get()
    return stopwatch.run(stopwatch.stage(name), work, *arguments) if stopwatch else work(*arguments)


def timed_function(name: str, row: object, work: Callable[..., T], *arguments: Any) -> T:
    """Like `timed`, for a user's function on rows that begin with `row`."""
    if (stage := stage_named(name)) is None:
        return work(*arguments)
    stage.row, began = row, perf_counter()
    try:
        return work(*arguments)
    finally:
        stage.seconds += perf_counter() - began
        stage.row = None


def timed_reading(batches: Iterable[T]) -> Iterator[T]:
    """The same batches of records. The time until each has come is time spent reading."""
    return _read_in_turn(iter(batches)) if running.get() else iter(batches)


def _read_in_turn(batches: Iterator[T]) -> Iterator[T]:
    while found := timed(READ, _next_in_a_list, batches):
        yield found.pop()  # no name holds it, so that it is freed as soon as its consumer is done


def _next_in_a_list(items: Iterator[T]) -> list[T]:
    for item in items:
        return [item]
    return []


def count_skipped() -> None:
    if stopwatch := running.get():
        stopwatch.skipped += 1
