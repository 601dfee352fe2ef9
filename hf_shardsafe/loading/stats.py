"""The figures of `loader.stats()`, and the log of a slow batch."""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import compress
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from hf_shardsafe.errors import printable, redact
from hf_shardsafe.loading.barrier import StepBarrier
from hf_shardsafe.loading.epochs import Epochs
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.pipeline.resumed.joins import Refill
from hf_shardsafe.pipeline.source import Source, sources_of, wait_seconds
from hf_shardsafe.pipeline.streaming import Element, Row
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.relisted import Relisted
from hf_shardsafe.stopwatch import COLLATE, DECODE, READ, Stopwatch, current
from hf_shardsafe.storage.shard import traffic

logger = logging.getLogger("hf_shardsafe")
T = TypeVar("T")

_WATCH_SECONDS = 0.05


class Work(NamedTuple):
    """What a worker has done since it last reported."""

    stage_seconds: dict[str, float]
    rows_by_source: dict[str, int]
    bytes_read: int
    skipped: int


class WorkerMeter:
    """Measures the batches that one process makes for one loader."""

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._busy_seconds, self._bytes_read = 0.0, 0
        #: When the batch that is being made was begun.
        self._began: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def collated(
        self, items: Iterator[tuple[T, list[Row]] | None], collate: Callable[[list[Row]], object], node: Node, rank: int
    ) -> Generator[tuple[T | None, object], None, None]:
        """Each item with its rows collated. The loop is hot where batches are small, so it spells out `timed`."""
        stopwatch = self._stopwatch
        collating = stopwatch.stage(COLLATE)
        traffic.claimed = traffic.total  # what came before is not this loader's
        with self._watched(_patience(node), rank):
            try:
                current.stopwatch = stopwatch
                self._began = began = perf_counter()
                for item in items:
                    report, rows = item or (None, None)
                    stopwatch.entered = collating
                    gathered = perf_counter()
                    batch = collate(rows) if rows else None
                    ended = perf_counter()
                    current.stopwatch = stopwatch.entered = self._began = None
                    collating.seconds += ended - gathered
                    self._busy_seconds += ended - began
                    if traffic.total != traffic.claimed:
                        self._claim_bytes()
                    yield report, batch
                    del batch  # so that it can be freed while the next is made
                    current.stopwatch = stopwatch
                    self._began = began = perf_counter()
            finally:
                if self._began is not None:
                    self._busy_seconds += perf_counter() - self._began
                    self._claim_bytes()
                    current.stopwatch = stopwatch.entered = self._began = None

    def _claim_bytes(self) -> None:
        """Count what the process has read since any loader last did, so that no two count the same bytes."""
        before, traffic.claimed = traffic.claimed, traffic.total
        self._bytes_read += traffic.claimed - before

    def take(self) -> Work:
        """The work since the last call."""
        stopwatch, seconds = self._stopwatch, {}
        for name, stage in stopwatch.stages.items():
            seconds[name], stage.seconds = stage.seconds, 0.0
        seconds[DECODE] = seconds.get(DECODE, 0.0) + self._busy_seconds - sum(seconds.values())
        rows = {source: tally.take() for source, tally in stopwatch.rows_by_source.items()}
        work = Work(seconds, rows, self._bytes_read, stopwatch.skipped)
        self._busy_seconds, self._bytes_read, stopwatch.skipped = 0.0, 0, 0
        return work

    @contextmanager
    def _watched(self, patience: float, rank: int) -> Iterator[None]:
        ended = threading.Event()
        threading.Thread(
            target=self._watch, args=(ended, patience, rank), name="hf_shardsafe-watch", daemon=True
        ).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, ended: threading.Event, patience: float, rank: int) -> None:
        """Log a slow batch while it is being made, since it may never be finished, and again at twice the time."""
        batch, limit = None, patience
        while not ended.wait(_WATCH_SECONDS):
            if (began := self._began) is None:
                continue
            if function := self._stopwatch.function():
                function.notice()
            if began != batch:
                batch, limit = began, patience
            if (taken := perf_counter() - began) >= limit:
                limit = 2 * taken
                message = "Rank %d has been making one batch for %.1f s. It is in %s."
                logger.warning(message, rank, taken, printable(redact(self._whereabouts())))

    def _whereabouts(self) -> str:
        function = self._stopwatch.function()
        stage = self._stopwatch.entered or function
        name = stage.name if stage else DECODE
        origin = function and origin_of(function.row)
        if origin and (place := origin.describe()):
            return f"the stage {name}, at {place}"
        shard = traffic.awaited_shard()
        if shard is None:
            return f"the stage {name}"
        return f"the stage {name}, {'at' if name == READ else 'after reading from'} {shard.public_url}"


def _patience(node: Node) -> float:
    """After how long a batch is logged. That comes before the other ranks give up waiting for it."""
    limit = min(source.limits.slow_batch_seconds for source in sources_of(node))
    return min(limit, wait_seconds(node) / 2)


def _name_of(source: Source) -> str:
    """The shard's URL, or what the URLs of several begin with."""
    source = source.real or source if isinstance(source, Relisted) else source
    urls = [shard.public_url for shard in source.shards]
    return redact(os.path.commonprefix(urls)) + "*" * (len(urls) > 1)  # noqa: RUF071 - a part of a name is meant


@dataclass(frozen=True)
class _CountRows(RowOp):
    source: str
    has_gaps: bool

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        ticks = (current.stopwatch or Stopwatch()).rows_by_source[self.source].ticks
        return (row for row in rows if row is None or next(ticks)) if self.has_gaps else compress(rows, ticks)


def counting_sources(node: Node) -> Node:
    """The same pipeline, which counts the rows that each source gives to a mix or a concatenation."""

    def counted(child: Node) -> Node:
        names = set(map(_name_of, sources_of(child)))
        if len(names) == 1 and not isinstance(child, Refill):  # which its mix must see
            return Map(child, _CountRows(names.pop(), has_gaps=child.is_indexed and not child.is_dense))
        return child.with_inputs(*map(counted, child.inputs))

    return counted(node) if len(set(map(_name_of, sources_of(node)))) > 1 else node


class LoaderStats:
    """Adds up a rank's figures over all passes."""

    def __init__(self) -> None:
        #: Measures this process, where it reads without workers.
        self.meter = WorkerMeter()
        self._stage_seconds = dict.fromkeys((READ, DECODE, COLLATE), 0.0)
        self._rows_by_source: Counter[str] = Counter()
        self._batches = self._rows = self._repeated = self._bytes_read = self._skipped = 0
        self._waited = self._waited_for_ranks = 0.0
        #: The seconds of earlier passes, and the times at which the latest began and last gave a batch.
        self._earlier_passes = self._began = self._handed_out = 0.0

    def add(self, work: Work) -> None:
        for name, seconds in work.stage_seconds.items():
            self._stage_seconds[name] = self._stage_seconds.get(name, 0.0) + seconds
        if work.rows_by_source:
            self._rows_by_source.update(work.rows_by_source)
        self._bytes_read += work.bytes_read
        self._skipped += work.skipped

    def awaited(self, batches: Generator[T, None, None], passes: Epochs) -> Generator[T, None, None]:
        """The batches of an iteration over `passes`, with the waits for them timed."""
        asked, for_ranks = perf_counter(), StepBarrier.seconds_waited
        self._earlier_passes += self._handed_out - self._began
        self._began = self._handed_out = asked
        with closing(batches):
            for batch in batches:
                self._handed_out = perf_counter()
                self._waited += self._handed_out - asked
                if StepBarrier.seconds_waited != for_ranks:
                    self._waited_for_ranks += StepBarrier.seconds_waited - for_ranks
                rows, records = passes.latest_rows
                self._batches += 1
                self._rows += rows
                if records != rows:
                    self._repeated += rows - records
                yield batch
                del batch  # so that it can be freed while the next is made
                asked, for_ranks = perf_counter(), StepBarrier.seconds_waited
        self._handed_out = perf_counter()
        self._waited += self._handed_out - asked
        self._waited_for_ranks += StepBarrier.seconds_waited - for_ranks

    def summary(self, node: Node) -> dict[str, Any]:
        self.add(self.meter.take())
        names = list(dict.fromkeys(map(_name_of, sources_of(node))))
        by_source = {name: self._rows_by_source[name] if len(names) > 1 else self._rows for name in names}
        return {
            "batches": self._batches,
            "rows": self._rows,
            "repeated_rows": self._repeated,
            "skipped_records": self._skipped,
            "rows_by_source": by_source,
            "bytes_read": self._bytes_read,
            "elapsed_seconds": self._earlier_passes + self._handed_out - self._began,
            "waited_seconds": self._waited,
            "waited_for_ranks_seconds": self._waited_for_ranks,
            "stage_seconds": {name: max(seconds, 0.0) for name, seconds in self._stage_seconds.items()},
        }
