"""Measures where a loader's worker spends its time, and counts what it skips.

The loader sets `current.stopwatch` while a worker makes a batch. Without one, as on the threads that fetch ahead,
nothing is measured. A clock for each record would show in the rate of small ones, so reading is timed for many records
at once, and a quick function on a sample of its calls.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from operator import length_hint
from sys import maxsize
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

READ = "read"
#: It also gets whatever time no other stage has taken.
DECODE = "decode"
COLLATE = "collate"

#: Timing a call that takes this long adds about 1% to it.
_WORTH_TIMING_SECONDS = 50e-6
#: A prime, so that a sample does not fall in step with batches or with the sources of a mix.
_SAMPLED_PERIOD = 127
_MOST_CREDIT = 10_000


@dataclass(slots=True)
class Stage:
    """A kind of work, and the time spent in it, less that of the stages that it has called.

    A loop over single rows sets `row` during each call of the user's function. It calls `start` for every `period`th
    row, and `stop` after any call that has `began`.
    """

    name: str
    seconds: float = 0.0
    row: Any = None
    period: int = 1
    began: float | None = None
    #: How many more quick calls are all timed. Slow calls add to it.
    _credit: float = 100
    #: The row of a call whose clock `notice` has started.
    _noticed: Any = None

    def start(self) -> None:
        self.began, self._noticed = perf_counter(), None

    def notice(self) -> None:
        """Start the clock of a call that is under way without one. Another thread does so, to catch a rare stall."""
        if (row := self.row) is not None and self.began is None:
            self._noticed, self.began = row, perf_counter()

    def stop(self) -> None:
        seconds = perf_counter() - (self.began or 0)
        noticed, self._noticed, self.began = self._noticed, None, None
        if noticed is not None and noticed is not self.row:  # that call had just ended
            return
        is_sample = noticed is None and seconds < _WORTH_TIMING_SECONDS
        self.seconds += seconds * self.period if is_sample else seconds
        self._credit = min(max(self._credit + seconds / _WORTH_TIMING_SECONDS - 1, 0), _MOST_CREDIT)
        self.period = 1 if self._credit else _SAMPLED_PERIOD


class Tally:
    """Counts the items that are taken from `ticks`. With `itertools.compress`, that runs no Python for an item."""

    def __init__(self) -> None:
        self.ticks = repeat(True, maxsize)
        self._left = maxsize

    def take(self) -> int:
        """The count since the last call."""
        before, self._left = self._left, length_hint(self.ticks)
        return before - self._left


class Stopwatch:
    def __init__(self) -> None:
        self.stages: dict[str, Stage] = {}
        self.skipped = 0
        self.rows_by_source: defaultdict[str, Tally] = defaultdict(Tally)
        #: The innermost stage that is running, unless that is a user's function.
        self.entered: Stage | None = None

    def stage(self, name: str) -> Stage:
        return self.stages.get(name) or self.stages.setdefault(name, Stage(name))

    def function(self) -> Stage | None:
        """The user's function that is running, if any."""
        for stage in tuple(self.stages.values()):  # a copy, since another thread may ask
            if stage.row is not None:
                return stage
        return None


class _Current(threading.local):
    stopwatch: Stopwatch | None = None


current = _Current()


def stage_named(name: str) -> Stage | None:
    """This thread's stage of that name, for a loop that times itself. None where no stopwatch runs."""
    stopwatch = current.stopwatch
    return stopwatch.stage(name) if stopwatch else None


def timed(name: str, work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)`, whose time goes to the stage `name` and not to the one that calls it."""
    if (stopwatch := current.stopwatch) is None:
        return work(*arguments)
    outer, stage = stopwatch.entered, stopwatch.stage(name)
    stopwatch.entered, began = stage, perf_counter()
    try:
        return work(*arguments)
    finally:
        stopwatch.entered, seconds = outer, perf_counter() - began
        stage.seconds += seconds
        if outer:
            outer.seconds -= seconds
        elif (function := stopwatch.function()) and function.began is not None:
            function.began = min(function.began + seconds, began + seconds)


def timed_function(name: str, row: object, work: Callable[..., T], *arguments: Any) -> T:
    """Like `timed`, for a user's function on several rows that begin with `row`."""
    if (stage := stage_named(name)) is None:
        return work(*arguments)
    stage.row, stage.period = row, 1
    stage.start()
    try:
        return work(*arguments)
    finally:
        stage.stop()
        stage.row = None


def timed_reading(batches: Iterable[T]) -> Iterator[T]:
    """The same batches of records. The time until each has come is time spent reading."""
    return _read_in_turn(iter(batches)) if current.stopwatch else iter(batches)


def _read_in_turn(batches: Iterator[T]) -> Iterator[T]:
    while found := timed(READ, _next_in_a_list, batches):
        yield found.pop()  # no name holds it, so that it is freed as soon as its consumer is done


def _next_in_a_list(items: Iterator[T]) -> list[T]:
    for item in items:
        return [item]
    return []


def count_skipped() -> None:
    if stopwatch := current.stopwatch:
        stopwatch.skipped += 1
