"""Some of the records of counted shards, in stored order."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, Runs, Span
from hf_shardsafe.plan.shuffle import block_length, cut_blocks
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.counted import ShardSpan, spans_of
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.session import Session

_BLOCK_BYTES = 32
_BLOCK_BITS = 8 * _BLOCK_BYTES
_FIRST_CHUNK, _LONGEST_CHUNK = 64, 2048


class Selection:
    """A set of positions, at little more than a bit for each position that there is.

    The chosen ones are numbered in order: of 3, 8 and 9, index 1 is position 8.
    """

    def __init__(self, chosen: NDArray[np.bool_]) -> None:
        self.size = len(chosen)
        padded = np.zeros((self.size // _BLOCK_BITS + 1, _BLOCK_BITS), bool)
        padded.ravel()[: self.size] = chosen
        self._blocks = np.packbits(padded, axis=1)
        #: How many are chosen before each block, and then in all.
        self._before = np.concatenate([[0], padded.sum(axis=1).cumsum()])
        self.total = int(self._before[-1])

    def __deepcopy__(self, _: object) -> Selection:
        return self

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self._blocks.tobytes(), digest_size=8).hexdigest()

    def mask(self) -> NDArray[np.bool_]:
        return np.unpackbits(self._blocks)[: self.size].view(bool)

    def positions(self, indexes: Integers) -> Integers:
        """The positions with these indexes, which may come in any order."""
        blocks, which = np.unique(self._before.searchsorted(indexes, "right") - 1, return_inverse=True)
        bits = np.flatnonzero(np.unpackbits(self._blocks[blocks]))
        counts = self._before[blocks + 1] - self._before[blocks]
        in_block = indexes - self._before[blocks][which]
        found = bits[(counts.cumsum() - counts)[which] + in_block]
        positions: Integers = blocks[which] * _BLOCK_BITS + found % _BLOCK_BITS
        return positions

    def count_before(self, positions: Integers) -> Integers:
        """How many chosen positions are smaller than each of these."""
        blocks, bits = np.divmod(positions, _BLOCK_BITS)
        earlier = np.unpackbits(self._blocks[blocks], axis=1) & (np.arange(_BLOCK_BITS) < bits[:, None])
        counts: Integers = self._before[blocks] + earlier.sum(axis=1, dtype=np.int64)
        return counts


def _chunks(start: int, stop: int) -> Iterator[Integers]:
    """The first are short, so that the first row comes soon."""
    size = _FIRST_CHUNK
    while start < stop:
        yield np.arange(start, min(start + size, stop), dtype=np.int64)
        start, size = start + size, min(4 * size, _LONGEST_CHUNK)


@dataclass(frozen=True, eq=False)
class Subset(IndexedShards):
    """A source whose indexes count only the records in `selection`, and which fetches only those."""

    label = "subset"
    selection: Selection = field(kw_only=True)

    def settings(self) -> list[object]:
        return [f"{self.selection.total} of {self.selection.size} records", self.selection.digest]

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.selection.total, limit)

    @property
    def parses_in_bulk(self) -> bool:
        return False  # that takes slices of neighbours in the shards

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return self.select(context, _chunks(start, min(stop, self.selection.total)))

    def select(self, context: Context, chunks: Iterable[Integers]) -> Iterator[Element]:
        return super().select(context, map(self.selection.positions, chunks))

    def counts(self, session: Session) -> Integers:
        return np.diff(self.ends(session), prepend=0)

    def ends(self, session: Session) -> Integers:
        return self.selection.count_before(self.catalog.ends(session))

    def spans(self, session: Session, start: int, stop: int) -> Iterator[ShardSpan]:
        """From the first chosen record of each shard to its last. `chosen_in` says which of those are read."""
        stop = min(stop, self.selection.total)
        if start >= stop:
            return
        first, last = self.selection.positions(np.array([start, stop - 1])).tolist()
        for span in spans_of(self.catalog.counts(session), self.catalog.ends(session), first, last + 1):
            if len(chosen := self.chosen_in(session, span)):
                yield span._replace(first=int(chosen[0]), stop=int(chosen[-1]) + 1)

    def chosen_in(self, session: Session, span: ShardSpan) -> Integers:
        """The numbers in their shard of the span's chosen records."""
        base = int(self.catalog.ends(session)[span.number]) - span.total
        start, stop = self.selection.count_before(np.array([span.first, span.stop]) + base).tolist()
        return self.selection.positions(np.arange(start, stop)) - base

    def indexes_of(self, positions: Integers) -> Integers:
        before = self.selection.count_before(positions)
        return before[self.selection.count_before(positions + 1) > before]

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        counts, seeking = self.counts(session), self.catalog.seeking(session)
        chosen_bytes = seeking.sizes * (counts / np.maximum(self.catalog.counts(session), 1))
        records, size = int(counts[seeking.plain].sum()), int(chosen_bytes[seeking.plain].sum())
        length = block_length(records, int(np.count_nonzero(counts)), size, ranks)
        return cut_blocks(counts, seeking.plain, length), bool(seeking.plain[counts > 0].all())
