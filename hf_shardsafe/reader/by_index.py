"""Reading records of one shard by number, and checking that the index told the truth."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from hf_shardsafe.errors import ShardError, StaleIndexError
from hf_shardsafe.formats.base import Batch, CorruptRecord, Item, MisalignedError, ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import PAGE_RECORDS, checksum_key
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.ranges import RangeReader, read_range

_WIDEST_USEFUL_SPACING = 32 << 20


def mention_inflating(catalog: Catalog, number: int) -> None:
    catalog.once.warn(
        "inflating",
        f"{catalog.shards[number].url} is compressed, so each reader of a part of it inflates what comes before. "
        "The records are right. `hf-shardsafe repack` makes the split cheaper. So does `hf-shardsafe index --force` "
        "for zstd with many frames, and for gzip after `pip install indexed_gzip`.",
    )


def read_shard(context: Context, catalog: Catalog, number: int, parsing: ParseOptions) -> Iterator[Batch]:
    """The records of a whole shard, which needs no index."""
    return read_range(context, catalog, number, 0, None, parsing)


def read_shard_noting_count(context: Context, catalog: Catalog, number: int, parsing: ParseOptions) -> Iterator[Batch]:
    """The records of a whole shard. If another tool states a wrong count for it, that is only a warning."""
    if catalog.has_offsets(number):
        total = catalog.count(context.session, number)
        yield from read_span(context, catalog, number, 0, total, total, parsing) if total else ()
        return
    found = 0
    for batch in read_shard(context, catalog, number, parsing):
        found += len(batch)
        yield batch
        del batch  # as in `read_span`
    if (stated := catalog.stated(context.session, number)) not in (None, found):
        catalog.wrong_count = str(catalog.stale(number, f"it has {found} records, not {stated}"))
        effect = "This read does not depend on it, but len(), a split, a shuffle and a saved position would."
        catalog.once.warn("count", f"{catalog.wrong_count} {effect}")


def read_span(
    context: Context,
    catalog: Catalog,
    number: int,
    first: int,
    stop: int,
    total: int,
    parsing: ParseOptions,
    *,
    by_offset: bool = False,
) -> Iterator[Batch]:
    """Exactly `stop - first` items of a shard that is said to hold `total`.

    A span that begins the shard is read without its offsets if they would take a scan, unless `by_offset` is set.
    """
    if first or by_offset or catalog.has_offsets(number):
        batches, closed = _by_offset(context, catalog, number, first, stop, total, parsing), True
    else:
        closed, size = stop == total, catalog.shards[number].size or catalog.typical_size
        likely_end = None if closed else size * stop // total
        batches = RangeReader(context, catalog, number, parsing).batches(0, None, likely_end)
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
        del batch  # so that the next chunk is read into the same memory, which the processor has cached
    raise catalog.stale(number, f"it has fewer than {total} records")


def _aligned(
    context: Context, catalog: Catalog, number: int, first: int, stop: int, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """For a read that skips damage: exactly one item for each indexed record from `first` to `stop`.

    A record that was lost to damage gets a `CorruptRecord` in its place.
    """
    offsets, compares_keys = Offsets(catalog, context.session), catalog.entry(context.session, number).has_key_checksums
    places = (offsets.locate(number, record) for record in range(first, stop))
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

    held: list[Item] = []
    for batch in batches:
        if held:
            yield held
        held = []
        for item in batch:
            if isinstance(item, CorruptRecord):
                unplaced.append(damage := item)
                continue
            held += lost_before(item.offset)
            if place and place[0] == item.offset and (not compares_keys or place[1] == checksum_key(item.key)):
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
    offsets = Offsets(catalog, context.session)
    entry = catalog.entry_with(context.session, number, total)
    start, first_checksum = offsets.locate(number, first)
    end = offsets.locate(number, stop)[0] if stop < total else None
    if not first:
        start = 0
    if entry.compression and (first or end) and entry.restart_points * _WIDEST_USEFUL_SPACING < entry.size:
        mention_inflating(catalog, number)
    reader = RangeReader(context, catalog, number, parsing, entry)

    def record_offsets() -> list[int]:
        if stop - first > 2 * PAGE_RECORDS:  # each page may take a request
            return []
        return [start, *chain.from_iterable(p.offsets.tolist() for p in offsets.locate_all(number, first + 1, stop))]

    def check_size() -> None:
        if reader.file_size not in (None, entry.size):
            raise catalog.stale(number, f"it has {reader.file_size} bytes, not {entry.size}")

    unchecked = True
    try:
        for batch in reader.batches(start, end, entry.size, record_offsets=record_offsets):
            if unchecked:
                check_size()
                if entry.has_key_checksums and not parsing.skip and checksum_key(batch[0].key) != first_checksum:
                    raise catalog.stale(number, f"record {first} has another key")
                unchecked = False
            yield batch
            del batch  # as in `read_span`
    except ShardError as error:
        check_size()
        if isinstance(error, MisalignedError) and error.key is None:
            raise catalog.stale(number, f"no record starts at offset {end}") from None
        if number in catalog.known.entries and error.offset == start and start:
            raise StaleIndexError(f"{error} If the shard was replaced, run `hf-shardsafe index` again.") from None
        raise
