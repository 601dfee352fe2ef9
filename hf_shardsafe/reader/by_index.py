"""Reading records of one shard by number, and checking that the index told the truth."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from hf_shardsafe.errors import ShardError, StaleIndexError
from hf_shardsafe.formats.base import Batch, CorruptRecord, MisalignedError, ParseOptions
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import checksum_key
from hf_shardsafe.reader.context import Context


def mention_inflating(catalog: Catalog, number: int) -> None:
    catalog.once.warn(
        "inflating",
        f"{catalog.shards[number].url} is compressed, so each reader of a part of it inflates what comes before. "
        "The records are right; `hf-shardsafe repack` makes the split cheaper.",
    )


def read_shard(context: Context, catalog: Catalog, number: int, parsing: ParseOptions) -> Iterator[Batch]:
    """A whole shard, with no need of an index."""
    with catalog.shard_format.opened(
        context.session.open(catalog.shards[number], catalog.storage, context.read_ahead(catalog.record_bytes))
    ) as file:
        yield from catalog.shard_format.read(file, 0, None, parsing, context.chunk(catalog.record_bytes))


def read_span(
    context: Context, catalog: Catalog, number: int, first: int, stop: int, total: int, parsing: ParseOptions
) -> Iterator[Batch]:
    """Exactly `stop - first` items of a shard that is said to hold `total`."""
    if first or catalog.has_offsets(number):
        batches, closed = _by_offset(context, catalog, number, first, stop, total, parsing), True
    else:
        batches, closed = read_shard(context, catalog, number, parsing), stop == total
    if parsing.skip:
        yield from _aligned(context, catalog, number, first, stop, batches)
        return
    left = stop - first
    for batch in batches:
        if len(batch) >= left:
            # A reader that has its last record asks for no more, so the end is checked before that one is given.
            if closed and (len(batch) > left or any(batches)):
                raise catalog.stale(number, f"it has more than {total} records")
            yield batch[:left]
            return
        left -= len(batch)
        yield batch
    raise catalog.stale(number, f"it has fewer than {total} records")


def _aligned(
    context: Context, catalog: Catalog, number: int, first: int, stop: int, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """Each record at the position that its offset has in the index, and damage at the positions of the lost ones."""
    session, marked = context.session, catalog.entry(context.session, number).marked
    places = (catalog.locate(session, number, record) for record in range(first, stop))
    place = next(places, None)
    damage: CorruptRecord | None = None
    unplaced: list[CorruptRecord] = []

    def lost_before(offset: float) -> Iterator[CorruptRecord]:
        nonlocal place
        while place and place[0] < offset:
            if damage is None:
                raise catalog.stale(number, f"no record starts at offset {place[0]}")
            yield unplaced.pop(0) if unplaced else damage
            place = next(places, None)

    held: Batch = []
    for batch in batches:
        if held:
            yield held
        held = []
        for item in batch:
            if isinstance(item, CorruptRecord):
                unplaced.append(damage := item)
                continue
            held += lost_before(item.offset)
            if place and place[0] == item.offset and (not marked or place[1] == checksum_key(item.key)):
                held.append(item)
                place = next(places, None)
            elif damage is None:
                raise catalog.stale(number, f"the record at offset {item.offset} is not the one that was indexed")
        if not place:  # the end is checked before the last records are given
            rest = [item for later in batches for item in later]
            if not all(isinstance(item, CorruptRecord) for item in rest):
                raise catalog.stale(number, "it has more records")
            unplaced += rest
    held += lost_before(float("inf"))
    for item in unplaced:  # such as a checksum that fails after the last record
        context.error_budget.mention(item.error)
    yield held


def _by_offset(
    context: Context, catalog: Catalog, number: int, first: int, stop: int, total: int, parsing: ParseOptions
) -> Iterator[Batch]:
    session, shard = context.session, catalog.shards[number]
    entry = catalog.entry(session, number)
    if entry.records != total:
        raise catalog.stale(number, f"it has {entry.records} records, not {total}")
    start, mark = catalog.locate(session, number, first)
    end = catalog.locate(session, number, stop)[0] if stop < total else None
    if not first:
        start = 0
    if entry.compression and (first or end):
        mention_inflating(catalog, number)
    limit = entry.size if entry.compression or end is None else end
    with closing(session.open(shard, catalog.storage, context.read_ahead(catalog.record_bytes), limit)) as raw:
        file = InflatedFile(raw, entry.compression) if entry.compression else raw
        try:
            for index, batch in enumerate(
                catalog.shard_format.read(file, start, end, parsing, context.chunk(catalog.record_bytes))
            ):
                if not index:
                    if raw.size not in (None, entry.size):
                        raise catalog.stale(number, f"it has {raw.size} bytes, not {entry.size}")
                    if entry.marked and not parsing.skip and checksum_key(batch[0].key) != mark:
                        raise catalog.stale(number, f"record {first} has another key")
                yield batch
        except ShardError as error:
            if raw.size not in (None, entry.size):
                raise catalog.stale(number, f"it has {raw.size} bytes, not {entry.size}") from error
            if isinstance(error, MisalignedError) and error.key is None:
                raise catalog.stale(number, f"no record starts at offset {end}") from None
            if number in catalog.known.entries and error.offset == start and start:
                raise StaleIndexError(f"{error} If the shard was replaced, run `hf-shardsafe index` again.") from None
            raise
