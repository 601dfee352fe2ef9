"""The base of a source whose shards are counted, so that it can be read from any record."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.pipeline.indexed import Indexed
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, Runs, Span
from hf_shardsafe.plan.shuffle import block_length, cut_blocks, join_blocks
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session


class ShardSpan(NamedTuple):
    """Records `first` to `stop` of shard `number`, which holds `total`."""

    number: int
    first: int
    stop: int
    total: int


class Layout(NamedTuple):
    """Each shard's count, whether a reader can seek in it, and the bytes of all those that it can seek in."""

    counts: Integers
    seekable: NDArray[np.bool_]
    seekable_bytes: int
    #: Where shards can be entered only at some records, such as Parquet's row groups: the lengths of the runs between
    #: those, shard after shard. `seekable_bytes` is then the size of all shards.
    runs: Integers | None = None

    def blocks(self, ranks: int) -> tuple[Runs, bool]:
        """What a shuffle moves, and whether every shard can seek."""
        if self.runs is not None:
            length = block_length(int(self.counts.sum()), len(self.counts), self.seekable_bytes, ranks)
            return join_blocks(self.counts, self.runs, length), False
        records = int(self.counts[self.seekable].sum())
        length = block_length(records, len(self.counts), self.seekable_bytes, ranks)
        return cut_blocks(self.counts, self.seekable, length), bool(self.seekable.all())


def spans_of(counts: Integers, ends: Integers, start: int, stop: int) -> Iterator[ShardSpan]:
    """What the records `start` to `stop` take of each shard. `ends` is the running total of `counts`."""
    while start < stop and (number := int(ends.searchsorted(start, "right"))) < len(ends):
        end, total = int(ends[number]), int(counts[number])
        base = end - total
        yield ShardSpan(number, start - base, min(stop, end) - base, total)
        start = end


@dataclass(frozen=True, eq=False)
class CountedSource(Source, Indexed):
    """A subclass writes `shards`, `counts` and `read_spans`. Splitting, shuffling and resuming follow from those."""

    label = "records"

    @abstractmethod
    def counts(self, session: Session) -> Integers:
        """How many records each shard gives."""

    @abstractmethod
    def read_spans(self, context: Context, spans: Iterable[ShardSpan]) -> Iterator[Element]:
        """The records of these spans, one after another."""

    def ends(self, session: Session) -> Integers:
        """The running total of the counts."""
        return session.once((self, "ends"), lambda: self.counts(session).cumsum())

    def length(self, session: Session, limit: int = END) -> int:
        ends = self.ends(session)
        return min(int(ends[-1]) if len(ends) else 0, limit)

    def spans(self, session: Session, start: int, stop: int) -> Iterator[ShardSpan]:
        """What these indexes take of each shard."""
        return spans_of(self.counts(session), self.ends(session), start, stop)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return self.read_spans(context, self.spans(context.session, start, stop))

    def layout(self, session: Session) -> Layout:
        """All that decides how a shuffle cuts the shards into blocks."""
        counts = self.counts(session)
        return Layout(counts, np.full(len(counts), not self.is_compressed), self.stored_bytes or 0)

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        return self.layout(session).blocks(ranks)
