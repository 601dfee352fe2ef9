"""Reading chosen records of indexed shards, in any order, with many requests in flight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from hf_shardsafe.formats.base import FAR, Batch, ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import ShardIndex, checksum_keys
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.reader.by_index import read_span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import Task, collect, run_ahead
from hf_shardsafe.reader.sizes import has_long_members, held_bytes, leaves_most_unread

_CLOSE_BYTES = 64 << 10  # a gap that is cheaper to read through than to make another request for
_PIECE_BYTES = 4 << 20
_SKIMMED_TOGETHER = 8


class _Piece(NamedTuple):
    """Ascending records of one shard that are read as one span, which holds `size` bytes."""

    number: int
    records: Integers
    key_checksums: Integers
    size: int


def read_records(
    context: Context, catalog: Catalog, chunks: Iterable[Integers], parsing: ParseOptions
) -> Iterator[Batch]:
    """One item for each position in `chunks`, in that order. Positions number the records of the whole catalog.

    A chunk is located at once. Records that ascend and lie close share a request, and other gaps are not fetched.
    """
    limits = catalog.storage.limits
    budget = context.buffer_bytes(limits) // 2
    skims = leaves_most_unread(catalog, parsing)
    longest = min(_PIECE_BYTES, budget // 8 + 1)
    pieces = (piece for chunk in chunks if len(chunk) for piece in _pieces(context, catalog, chunk, skims, longest))
    if not catalog.remote:
        for piece in pieces:
            yield from _read_piece(context, catalog, piece, parsing)
        return
    in_flight = context.read_ahead(catalog.record_bytes, limits).most_bytes

    def task(piece: _Piece) -> Task[Iterable[Batch]]:
        batches = _read_piece(context, catalog, piece, parsing)
        if piece.size > 2 * longest and len(piece.records) > 1 and not skims:
            # In a compressed shard it may be as long as the shard, so only its start is read ahead.
            return Task(in_flight + catalog.record_bytes, lambda: chain(collect(batches, 1), batches))
        if skims:  # a filter may come to need the rest by the time that the task runs
            return Task(
                piece.size if parsing.deferred else held_bytes(catalog, parsing, piece.size), partial(collect, batches)
            )
        return Task(piece.size + min(piece.size, in_flight), partial(collect, batches))

    yield from chain.from_iterable(run_ahead(context.session.pool("records"), map(task, pieces), budget))


def _pieces(context: Context, catalog: Catalog, positions: Integers, skims: bool, longest: int) -> Iterator[_Piece]:
    session = context.session
    ends = catalog.ends(session)
    numbers = ends.searchsorted(positions, "right")
    records = positions - ends[numbers] + catalog.counts(session)[numbers]
    starts, stops, key_checksums, widest_gaps = np.empty((4, len(positions)), np.int64)
    streamed = np.empty(len(positions), bool)

    def locate(places: Integers) -> None:
        number = int(numbers[places[0]])
        extents = Offsets(catalog, session).extents(number, records[places], catalog.count(session, number))
        starts[places], stops[places], key_checksums[places] = extents
        entry = catalog.entry(session, number)
        streamed[places] = entry.compression is not None or not catalog.serves_ranges
        widest_gaps[places] = _widest_gap(catalog, entry, skims)

    by_shard = numbers.argsort(kind="stable")
    shard_changes = np.flatnonzero(np.diff(numbers[by_shard])) + 1
    list(session.each(locate, np.split(by_shard, shard_changes), parallel=catalog.remote))

    apart = (np.diff(numbers) != 0) | (np.diff(records) <= 0) | (starts[1:] - stops[:-1] > widest_gaps[1:])
    full = np.diff(records // _SKIMMED_TOGETHER if skims and not has_long_members(catalog) else starts // longest) != 0
    cuts = np.flatnonzero(apart | (full & ~streamed[1:])) + 1
    for first, stop in pairwise([0, *cuts.tolist(), len(positions)]):
        size = int(stops[stop - 1] - starts[first])
        yield _Piece(int(numbers[first]), records[first:stop], key_checksums[first:stop], size)


def _widest_gap(catalog: Catalog, entry: ShardIndex, skims: bool) -> int:
    """How many bytes between two records are read through, because starting anew would cost more."""
    if not catalog.serves_ranges or (entry.compression and not entry.restart_points):
        return FAR
    if entry.compression:
        return (entry.inflated_size or 0) // entry.restart_points
    return 0 if skims else _CLOSE_BYTES


def _read_piece(context: Context, catalog: Catalog, piece: _Piece, parsing: ParseOptions) -> Iterator[Batch]:
    number, records = piece.number, piece.records
    first, total = int(records[0]), int(catalog.counts(context.session)[number])
    # A reader that skips damage has already compared every key.
    compares_keys = catalog.entry(context.session, number).has_key_checksums and not parsing.skip
    given = 0
    for batch in read_span(context, catalog, number, first, int(records[-1]) + 1, total, parsing, by_offset=True):
        upto = int(records.searchsorted(first + len(batch)))
        kept = list(map(list(batch).__getitem__, (records[given:upto] - first).tolist()))
        if compares_keys and checksum_keys([item.key for item in kept]) != piece.key_checksums[given:upto].tolist():
            raise catalog.stale(number, f"a record from number {first} on has another key")
        first, given = first + len(batch), upto
        if kept:
            yield kept
