"""The records of counted shards, as one line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from hf_shardsafe.formats.base import Batch, BatchedRecords, no_field
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.plan.shuffle import LocalOrder
from hf_shardsafe.reader.by_index import read_shard, read_shard_noting_count, read_span
from hf_shardsafe.reader.by_number import read_records
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import chain_spans, primed
from hf_shardsafe.reader.sizes import leaves_most_unread
from hf_shardsafe.sources.counted import CountedSource, Layout, ShardSpan, spans_of
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.shard_windows import ShardWindows
from hf_shardsafe.stopwatch import timed_reading
from hf_shardsafe.storage.session import Session

_NEAR_THE_START = 10_000
_LOCATED_TOGETHER = 2048


@dataclass(frozen=True, eq=False)
class IndexedShards(ShardFiles, CountedSource):
    def prepare(self, session: Session, exchange: SharedScan | None) -> None:
        self.catalog.counts(session, exchange)

    def counts(self, session: Session) -> Integers:
        return self.catalog.counts(session)

    def ends(self, session: Session) -> Integers:
        return self.catalog.ends(session)

    def length(self, session: Session, limit: int = END) -> int:
        if limit <= _NEAR_THE_START and not self.catalog.counted:
            if (counts := self.catalog.leading_counts(session, limit, may_scan=False)) is not None:
                return min(int(counts.sum()), limit)
            headers = replace(self, parsing=replace(self.parsing, wanted=no_field))
            return sum(1 for _ in headers._from_the_start(Context(session), 0, limit))
        return super().length(session, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        catalog, session = self.catalog, context.session
        if not start and stop == END and catalog.known.level == "counts":
            numbers = range(len(catalog.shards))
            return self._records(context, (read_shard_noting_count(context, catalog, n, self.parsing) for n in numbers))
        if start <= _NEAR_THE_START and not catalog.counted:
            return self._near_the_start(context, start, stop)
        if self.skims:
            stop = min(stop, self.length(session))
            firsts = range(start, stop, _LOCATED_TOGETHER)
            return self.select(context, (np.arange(first, min(first + _LOCATED_TOGETHER, stop)) for first in firsts))
        return super().open(context, scope, start, stop)

    def _near_the_start(self, context: Context, start: int, stop: int) -> Iterator[Element]:
        """A look at the first records scans nothing. Readers of later parts of them scan only the leading shards."""
        catalog = self.catalog
        if stop <= _NEAR_THE_START and catalog.known.level == "offsets":
            counts = catalog.leading_counts(context.session, stop, may_scan=start > 0 and not catalog.remote)
            if counts is not None:
                return self.read_spans(context, spans_of(counts, counts.cumsum(), start, stop))
        return self._from_the_start(context, start, stop)

    def read_spans(self, context: Context, spans: Iterable[ShardSpan]) -> Iterator[Element]:
        return self._records(context, (read_span(context, self.catalog, *span, self.parsing) for span in spans))

    @property
    def skims(self) -> bool:
        """Whether each record is fetched on its own, because most of its bytes are not needed."""
        catalog = self.catalog
        return catalog.remote and catalog.known.level == "offsets" and leaves_most_unread(catalog, self.parsing)

    @property
    def parses_in_bulk(self) -> bool:
        """Whether records from many places can be parsed at once, without reading bytes that are not needed."""
        return self.catalog.shard_format.parses_joined and not leaves_most_unread(self.catalog, self.parsing)

    def select(self, context: Context, chunks: Iterable[Integers]) -> Iterator[Element]:
        """The records at these positions, in any order. Each chunk is located at once."""
        batches = read_records(context, self.catalog, chunks, self.parsing)
        return chain.from_iterable(timed_reading(primed(context.session, batches) if self.catalog.remote else batches))

    def _from_the_start(self, context: Context, start: int, stop: int) -> Iterator[Element]:
        shards = (read_shard(context, self.catalog, n, self.parsing) for n in range(len(self.catalog.shards)))
        records = self._records(context, shards)
        if (start, stop) == (0, END):
            return records
        return islice(records, start, stop) if start < stop else iter(())

    def _records(self, context: Context, spans: Iterable[Iterator[Batch]]) -> Iterator[Element]:
        return BatchedRecords.of(chain_spans(context, self.catalog, spans))

    def indexes_of(self, positions: Integers) -> Integers:
        """The indexes of the records at these positions of the catalog, without those that a subset leaves out."""
        return positions

    def layout(self, session: Session) -> Layout:
        # Restart points do not count here: the order must not depend on which index, or which libraries, there are.
        seeking = self.catalog.seeking(session)
        return Layout(self.counts(session), seeking.plain, int(seeking.sizes[seeking.plain].sum()))

    def read_shuffled(
        self, context: Context, order: LocalOrder, start: int, stop: int, seekable: bool
    ) -> Iterator[Element]:
        reading = self.catalog, self.parsing, self.select, self.skims, self.parses_in_bulk
        return chain.from_iterable(ShardWindows(self, order, start, stop, seekable, *reading).read(context))
