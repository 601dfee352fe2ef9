"""The records of counted shards, as one line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from hf_shardsafe.formats.base import Batch, ParseOptions, no_field
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.node import END, IndexedNode, Node
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import Runs, Span
from hf_shardsafe.plan.shuffle import block_length, cut_blocks
from hf_shardsafe.reader.by_index import read_shard, read_span
from hf_shardsafe.reader.by_number import read_records
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import chain_spans, primed
from hf_shardsafe.reader.sizes import leaves_most_unread
from hf_shardsafe.storage.session import Session

_NEAR_THE_START = 10_000
_LOCATED_TOGETHER = 2048


def catalogs(node: Node) -> list[Catalog]:
    return [catalog for step in node.walk() if (catalog := getattr(step, "catalog", None))]


@dataclass(frozen=True, eq=False)
class IndexedShards(IndexedNode):
    label = "records"
    catalog: Catalog
    parsing: ParseOptions

    def length(self, session: Session, limit: int = END) -> int:
        if limit <= _NEAR_THE_START and not self.catalog.counted:
            headers = replace(self, parsing=replace(self.parsing, wanted=no_field))
            return sum(1 for _ in headers._from_the_start(Context(session), 0, limit))
        ends = self.catalog.ends(session)
        return min(int(ends[-1]) if len(ends) else 0, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        if start <= _NEAR_THE_START and not self.catalog.counted:
            return self._from_the_start(context, start, stop)
        if self.skims:
            stop = min(stop, self.length(context.session))
            firsts = range(start, stop, _LOCATED_TOGETHER)
            return self.select(context, (np.arange(first, min(first + _LOCATED_TOGETHER, stop)) for first in firsts))
        spans = self.spans(context.session, start, stop)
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

    def seeks_cheaply(self, session: Session) -> bool:
        """Whether a record can be fetched on its own, even though a shuffle moves these shards whole."""
        return False

    def select(self, context: Context, chunks: Iterable[Integers]) -> Iterator[Any]:
        """The records at these positions, in any order. Each chunk is located at once."""
        batches = read_records(context, self.catalog, chunks, self.parsing)
        return chain.from_iterable(primed(context.session, batches) if self.catalog.remote else batches)

    def _from_the_start(self, context: Context, start: int, stop: int) -> Iterator[Any]:
        shards = (read_shard(context, self.catalog, n, self.parsing) for n in range(len(self.catalog.shards)))
        return islice(self._records(context, shards), start, stop) if start < stop else iter(())

    def _records(self, context: Context, spans: Iterable[Iterator[Batch]]) -> Iterator[Any]:
        return chain.from_iterable(chain_spans(context, self.catalog, spans))

    def spans(self, session: Session, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """Shard number, first record, end and the shard's count, for each shard under these positions."""
        counts, ends = self.catalog.counts(session), self.catalog.ends(session)
        while start < stop and (number := int(ends.searchsorted(start, "right"))) < len(ends):
            end, total = int(ends[number]), int(counts[number])
            yield number, start - end + total, min(stop, end) - end + total, total
            start = end

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        """What a shuffle moves, and whether every shard can seek."""
        catalog, counts = self.catalog, self.catalog.counts(session)
        entries = [catalog.entry(session, n) if catalog.has_offsets(n) else None for n in range(len(counts))]
        seekable = np.array([bool(entry and not entry.compression) for entry in entries], dtype=bool)
        size = sum(entry.size for entry in entries if entry and not entry.compression)
        records = int(counts[seekable].sum())
        blocks = cut_blocks(counts, seekable, block_length(records, len(counts), size, ranks))
        return blocks, bool(seekable.all())
