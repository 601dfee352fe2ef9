"""A sample of shards that have no index, at about the cost of its own records."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from hf_shardsafe.formats.base import no_field
from hf_shardsafe.pipeline.indexed import Indexed
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.ranges import read_range
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig
from hf_shardsafe.views import costs
from hf_shardsafe.views.places import Places

_LEAST_BYTES_PER_DRAW = 128 << 10
_RECORDS_PER_DRAW = 4
_SHORTEST_STRIDE = 16 << 10
_MOST_ROUNDS = 8
#: A search for a record's start passes over up to this many, so it never finds a shard's first ones.
_PASSED_OVER = 3

_BY_OFFSET = (
    "These shards have no index, so the sample is drawn by byte offset, which favours large records and their "
    "neighbours."
)
_BY_SHARD = (
    "These shards have no index and cannot be read from the middle, so the sample holds the first records of "
    "shards that were drawn at random."
)
_FIX = "For an even sample, index the shards, or call len() on the view first."


class Place(NamedTuple):
    shard: int
    offset: int


class _Draw(NamedTuple):
    """All the chance in finding one record. `early` says which of its shard's first records is the fallback."""

    shard: int
    fraction: float
    early: int


@dataclass
class _SearchedFile:
    """For a search that reads on until it meets a header, and then hops from one header to the next.

    A read that continues the last one fetches `stride` bytes, and a hop only its own.
    """

    session: Session
    shard: Shard
    storage: StorageConfig
    stride: int
    _held: bytes = b""
    _held_from: int = 0

    @property
    def size(self) -> int | None:
        return self.shard.size

    def read(self, offset: int, size: int) -> bytes:
        held_until = self._held_from + len(self._held)
        if self.size is not None and offset >= self.size:
            return b""
        if offset < self._held_from or offset + size > held_until:
            continues = bool(self._held) and self._held_from <= offset <= held_until
            stop = offset + (max(size, self.stride) if continues else size)
            self._held, self._held_from = self.session.read(self.shard, self.storage, offset, stop), offset
        return self._held[offset - self._held_from : offset - self._held_from + size]

    def check(self) -> None:
        """Each answer was checked as it came."""

    def close(self) -> None:
        self._held = b""


@dataclass(frozen=True, eq=False)
class Sample(Indexed):
    """The records that were drawn. `bias` tells the user how they differ from an even sample."""

    places: Places
    bias: str

    def length(self, session: Session, limit: int = END) -> int:
        return min(len(self.places), limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        return self.places.read(context, start, stop)


def draw_sample(session: Session, source: ShardFiles, count: int, chance: random.Random) -> Sample | None:
    """Draw records by byte offset. None if they are so large a part of all that a scan serves as well."""
    catalog = source.catalog
    if count * max(_RECORDS_PER_DRAW * catalog.record_bytes, _LEAST_BYTES_PER_DRAW) > costs.stored_bytes(catalog):
        return None
    can_seek = catalog.cuttable and catalog.serves_ranges and not catalog.compressed
    found = (_by_offset if can_seek else _by_shard)(session, source, count, chance)
    if len(found) < count:
        return None
    places = Places(catalog, source.parsing, are_neighbours=not can_seek)
    for place in found:
        places.add_place(*place)
    return Sample(places, f"{_BY_OFFSET if can_seek else _BY_SHARD} {_FIX}")


def _by_offset(session: Session, source: ShardFiles, count: int, chance: random.Random) -> list[Place]:
    catalog = source.catalog
    sizes = [catalog.typical_size if shard.size is None else shard.size for shard in catalog.shards]
    found: dict[Place, None] = {}
    for _ in range(_MOST_ROUNDS):  # two draws may find the same record
        shards = chance.choices(range(len(sizes)), sizes, k=count - len(found))
        draws = [_Draw(shard, chance.random(), chance.randrange(_PASSED_OVER)) for shard in shards]
        places = session.each(lambda draw: _record_near(session, source, draw), draws, parallel=catalog.remote)
        found.update(dict.fromkeys(filter(None, places)))
    return list(found)


def _record_near(session: Session, source: ShardFiles, draw: _Draw) -> Place | None:
    """A record soon after the drawn byte. At the end of the shard, the search goes on at its start."""
    catalog = source.catalog
    shard = session.probe(catalog.shards[draw.shard], catalog.storage)
    file = _SearchedFile(session, shard, catalog.storage, stride=max(catalog.record_bytes // 3, _SHORTEST_STRIDE))
    if not catalog.shard_format.compression(file):
        drawn_byte = int(draw.fraction * (file.size or 0))
        parsing = catalog.with_rule_of(draw.shard, source.parsing)
        if (offset := catalog.shard_format.boundary(file, drawn_byte, parsing)) is not None:
            return Place(draw.shard, offset)
    leading = _leading(session, source, draw.shard, draw.early + 1)
    return leading[-1] if leading else None


def _by_shard(session: Session, source: ShardFiles, count: int, chance: random.Random) -> list[Place]:
    total = len(source.catalog.shards)
    found: list[Place] = []
    for done, shard in enumerate(chance.sample(range(total), total)):
        if missing := count - len(found):
            found += _leading(session, source, shard, -(-missing // (total - done)))
    return found


def _leading(session: Session, source: ShardFiles, shard: int, count: int) -> list[Place]:
    context = costs.frugal(Context(session), source.catalog.record_bytes, source.catalog.storage.limits, count)
    batches = read_range(context, source.catalog, shard, 0, None, replace(source.parsing, wanted=no_field))
    return [Place(shard, record.offset) for record in islice(chain.from_iterable(batches), count)]
