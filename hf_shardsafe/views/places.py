"""Records whose offsets were found without an index, and reading them again from there."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import CorruptRecord, ParseOptions, Record
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import primed
from hf_shardsafe.reader.ranges import RangeReader
from hf_shardsafe.views.costs import frugal

_KEPT_BYTES = 32 << 20
_OVERHEAD_BYTES = 512
_LOOK_PAST_BYTES = 8 << 10  # a record is only known to have ended at the next header


@dataclass(eq=False)
class Places:
    """A growing list of records, each known by its shard's number and its offset. The latest are kept whole.

    `are_neighbours` says that records which follow each other here mostly do so in their shard too.
    """

    catalog: Catalog
    parsing: ParseOptions
    are_neighbours: bool

    def __post_init__(self) -> None:
        self._shards, self._offsets = array("q"), array("q")
        self._damaged: dict[int, CorruptRecord] = {}
        self._kept: OrderedDict[int, Record] = OrderedDict()
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_kept": OrderedDict(), "_kept_bytes": 0}

    def __len__(self) -> int:
        return len(self._offsets)

    @cached_property
    def _shard_numbers(self) -> dict[str, int]:
        return {shard.url: number for number, shard in enumerate(self.catalog.shards)}

    def add_place(self, shard: int, offset: int) -> None:
        self._shards[len(self) :] = array("q", [shard])  # not `append`, in case the last call was interrupted here
        self._offsets.append(offset)

    def add_record(self, record: Record | CorruptRecord) -> None:
        if isinstance(record, CorruptRecord):
            self._damaged[len(self)] = record
            self.add_place(-1, record.offset)
            return
        self._kept[len(self)] = record
        self.add_place(self._shard_numbers[record.shard.url], record.offset)
        self._kept_bytes += _held_bytes(record)
        while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
            self._kept_bytes -= _held_bytes(self._kept.popitem(last=False)[1])

    def read(self, context: Context, start: int, stop: int) -> Iterator[Record | CorruptRecord]:
        """The records `start` to `stop`. A remote fetch begins at once, so that several can overlap."""
        records = self._read(context, start, min(stop, len(self)))
        return primed(context.session, records) if self.catalog.remote and start not in self._kept else records

    def _read(self, context: Context, start: int, stop: int) -> Iterator[Record | CorruptRecord]:
        while start < stop:
            end = start + 1
            if (record := self._kept.get(start) or self._damaged.get(start)) is not None:
                yield record
            else:
                while end < stop and self._follows(end):
                    end += 1
                yield from self._fetch(context, self._shards[start], self._offsets[start:end])
            start = end

    def _follows(self, position: int) -> bool:
        """Whether the read that fetches the record before this one should go on to it."""
        before = position - 1
        if not self.are_neighbours or position in self._kept:
            return False
        return self._shards[before] == self._shards[position] and self._offsets[before] < self._offsets[position]

    def _fetch(self, context: Context, shard: int, offsets: Sequence[int]) -> Iterator[Record | CorruptRecord]:
        catalog = self.catalog
        likely_end = None if catalog.compressed else offsets[-1] + catalog.record_bytes + _LOOK_PAST_BYTES
        reader = RangeReader(
            frugal(context, catalog.record_bytes, catalog.storage.limits, len(offsets)), catalog, shard, self.parsing
        )
        records = chain.from_iterable(reader.batches(offsets[0], None, likely_end))
        for offset in offsets:
            found = next((record for record in records if record.offset >= offset), None)
            if found is None:
                cause = "no record is there any more. If the shard has changed, load the dataset again."
                raise ShardError(cause, shard=catalog.shards[shard].url, offset=offset)
            yield found


def _held_bytes(record: Record) -> int:
    return _OVERHEAD_BYTES + sum(len(payload) for payload in record.payloads if isinstance(payload, bytes | Deferred))
