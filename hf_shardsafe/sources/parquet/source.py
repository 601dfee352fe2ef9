"""The rows of Parquet files, as one line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from hf_shardsafe.errors import ShardError, StaleIndexError, printable, redact
from hf_shardsafe.formats.base import BatchedRecords
from hf_shardsafe.index.discovery import Level
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import in_turn, primed
from hf_shardsafe.sources.counted import CountedSource, Layout, ShardSpan
from hf_shardsafe.sources.parquet.footers import Footers
from hf_shardsafe.sources.parquet.spans import ReadOptions, SpanReader, lost_rows
from hf_shardsafe.stopwatch import timed_reading
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_NEAR_THE_START = 10_000
_RECORD_OBJECT_BYTES = 400


@dataclass(frozen=True, eq=False)
class ParquetFiles(CountedSource):
    footers: Footers
    options: ReadOptions
    #: From the first file: the stored size of its average row, and what each column adds to that once it is read.
    sampled_row_bytes: int = 0
    column_bytes: Mapping[str, int] = field(default_factory=dict)

    @property
    def shards(self) -> Sequence[Shard]:
        return self.footers.shards

    @property
    def storage(self) -> StorageConfig:
        return self.footers.storage

    @property
    def row_bytes(self) -> int:
        return self.sampled_row_bytes

    def shard_bytes(self, number: int) -> int:
        """Of the columns that are read."""
        size = self.shards[number].size or self.sampled_row_bytes * self.footers.known_count(number)
        return size * (self._wanted_bytes + 1) // (sum(self.column_bytes.values()) + 1)

    def held_bytes(self, session: Session) -> int:
        return _RECORD_OBJECT_BYTES + self._wanted_bytes

    @property
    def _wanted_bytes(self) -> int:
        wanted = self.options.wanted
        return sum(size for name, size in self.column_bytes.items() if not wanted or wanted(name))

    @property
    def level(self) -> Level:
        return "counts"

    @property
    def is_remote(self) -> bool:
        return self.footers.remote

    @property
    def is_compressed(self) -> bool:
        return False  # a reader begins at any row group, and mostly at any page

    def reading_only(self, wanted: Callable[[str], bool] | None, deferred: Callable[[str], bool] | None) -> Source:
        return self if wanted == self.options.wanted else replace(self, options=replace(self.options, wanted=wanted))

    def share_counts(self, session: Session, exchange: SharedScan | None) -> None:
        self.footers.counts(session, exchange)

    def counts(self, session: Session) -> Integers:
        return self.footers.counts(session)

    def layout(self, session: Session) -> Layout:
        counts = self.counts(session)
        size = self.sampled_row_bytes * int(counts.sum())
        return Layout(counts, np.zeros(len(counts), bool), size, self.footers.runs(session))

    def length(self, session: Session, limit: int = END) -> int:
        if limit <= _NEAR_THE_START and not self.footers.counted:
            return sum(span.stop - span.first for span in self._leading_spans(session, 0, limit))
        return super().length(session, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        if start <= _NEAR_THE_START and not self.footers.counted:
            return self.read_spans(context, self._leading_spans(context.session, start, stop))
        return super().open(context, scope, start, stop)

    def _leading_spans(self, session: Session, start: int, stop: int) -> Iterator[ShardSpan]:
        """Like `spans`, but a footer is only read when its file's turn comes."""
        base = 0
        for number in range(len(self.shards)):
            if base >= stop:
                return
            total = self.footers.count(session, number)
            if (first := max(start - base, 0)) < (end := min(stop - base, total)):
                yield ShardSpan(number, first, end, total)
            base += total

    def read_spans(self, context: Context, spans: Iterable[ShardSpan]) -> Iterator[Element]:
        if not self.is_remote:
            batches = chain.from_iterable(self._read_span(context, span) for span in spans)
            return BatchedRecords.of(timed_reading(batches))
        ahead = 0 if context.lane_records or context.expected_bytes is not None else 1
        below = context.shared_by(ahead + 1)
        opened = (primed(context.session, self._read_span(below, span)) for span in spans)
        return BatchedRecords.of(timed_reading(in_turn(opened, ahead)))

    def _read_span(self, context: Context, span: ShardSpan) -> Iterator[Any]:
        try:
            footer = self.footers.footer(context.session, span.number)
        except ShardError as error:
            if not self.options.skips:
                raise
            yield lost_rows(error, span.first, span.stop)
            return
        if footer.rows != span.total:
            finding = f"{redact(footer.shard.url)} has {footer.rows} rows, not {span.total} as its index says"
            raise StaleIndexError(printable(f'{finding}. Run `hf-shardsafe index --force`, or pass index="off".'))
        yield from SpanReader(context, self.footers.storage, footer, self.options).read(span.first, span.stop)
