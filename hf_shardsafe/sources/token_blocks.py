"""Fixed-size blocks of the tokens of all records, laid end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hf_shardsafe.formats.base import Record
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, first_at_once
from hf_shardsafe.pipeline.node import OneInput
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.pipeline.token_packing import BlockFiller, BlockShape, Tokens
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, WHOLE, Runs, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.relisted import RelistedCounts
from hf_shardsafe.storage.session import Session


@dataclass(frozen=True, eq=False)
class TokenBlocks(OneInput, Indexed):
    """The child's catalog measures each record in tokens."""

    label = "token_blocks"
    handles_rows = True
    child: IndexedShards | RelistedCounts
    shape: BlockShape
    tokens: Callable[[Record], Tokens]
    #: The option of `load_dataset`, for a later `map` that skips failures.
    max_error_rate: float | None = None
    #: After a resume with another block size: the only tokens that it gives, by their numbers among all.
    token_runs: tuple[Span, ...] | None = None
    _shard_ends: list[Integers] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.shape.column, self.shape.size]

    @cached_property
    def _files(self) -> tuple[Catalog, Sequence[int]]:
        """The catalog, and the number there of each of the child's shards."""
        if isinstance(self.child, IndexedShards):
            return self.child.catalog, range(len(self.child.shards))
        assert isinstance(self.child.real, IndexedShards)
        return self.child.real.catalog, self.child.numbers.tolist()

    def _ends(self, session: Session) -> Integers:
        if not self._shard_ends:
            catalog, numbers = self._files
            catalog.counts(session)  # which scans the shards side by side
            totals = [catalog.entry(session, number).measured for number in numbers]
            self._shard_ends.append(np.cumsum([0, *totals]))
        return self._shard_ends[0]

    def length(self, session: Session, limit: int = END) -> int:
        tokens = int(self._ends(session)[-1]) if self.token_runs is None else self._runs.total
        return min(tokens // self.shape.size, limit)

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of([WHOLE] if self.token_runs is None else self.token_runs)

    def tokens_of(self, start: int, stop: int) -> Runs:
        """The numbers of the tokens in these blocks."""
        return self._runs.between(start * self.shape.size, stop * self.shape.size)

    def locate(self, session: Session, token: int) -> tuple[int, int]:
        """The record that holds a token, and the token's place in it."""
        (catalog, numbers), ends = self._files, self._ends(session)
        number = int(ends.searchsorted(token, "right")) - 1
        token -= int(ends[number])
        record, page = int(self.child.ends(session)[number] - self.child.counts(session)[number]), 0
        while True:
            # A scan that measures keeps each record's measure where an index has the checksum of its key.
            token_counts = Offsets(catalog, session).page(numbers[number], page).key_checksums
            passed = np.concatenate([[0], token_counts.cumsum(dtype=np.int64)])
            if token < passed[-1]:
                index = int(passed.searchsorted(token, "right")) - 1
                return record + index, token - int(passed[index])
            token, record, page = token - int(passed[-1]), record + len(passed) - 1, page + 1

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Row]:
        filler = BlockFiller(self.shape)
        runs = (
            self._documents(context, *run) for run in self.tokens_of(start, min(stop, self.length(context.session)))
        )
        documents = first_at_once(runs)
        return (block for document in documents for block, _ in filler.add(document))

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        return (self._records(context, *run) for run in self.tokens_of(start, stop))

    def _records(self, context: Context, start: int, stop: int) -> NodeRead:
        """The read of the records that hold the tokens `start` to `stop`."""
        first, _ = self.locate(context.session, start)
        last, _ = self.locate(context.session, stop - 1)
        return NodeRead(self.child, context, WHOLE, first, last + 1)

    def _documents(self, context: Context, start: int, stop: int) -> Iterator[Tokens]:
        """The tokens `start` to `stop`, a record at a time."""
        _, offset = self.locate(context.session, start)
        return self._trimmed(self._records(context, start, stop).open(), offset, stop - start)

    def _trimmed(self, records: Iterator[Record], offset: int, count: int) -> Iterator[Tokens]:
        for record in records:
            tokens = self.tokens(record)[offset : offset + count]
            offset, count = 0, count - len(tokens)
            yield tokens
            if not count:
                return
        raise self._files[0].stale(0, "a shard holds fewer tokens than were counted")
