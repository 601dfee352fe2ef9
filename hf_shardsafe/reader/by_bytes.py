"""Reading a share of a shard whose records were never counted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import islice, repeat

from hf_shardsafe.errors import StateError, printable, redact
from hf_shardsafe.formats.base import AlikeRecords, Batch, Item, ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.plan.byte_ranges import WHOLE_SHARD, ByteRange
from hf_shardsafe.reader.by_index import mention_inflating
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.ranges import RangeReader, codec_of, open_for_a_look

_HEADERS_AT_A_CUT_BYTES = 12 << 10

#: Records, each after the fields of its `Place`. Naming them for every record would cost a tenth of the time.
PlacedRecords = Iterator[tuple[tuple[int, int, int | None], Item]]


def _search_bytes(range_bytes: int, record_bytes: int) -> int:
    """How much to fetch first in the search for a record's start at a cut.

    Three records' worth mostly saves further requests, but would cost a short range too much.
    """
    return min(max(range_bytes // 64, record_bytes // 2), 3 * record_bytes) + _HEADERS_AT_A_CUT_BYTES


def _boundary(
    context: Context, catalog: Catalog, byte_range: ByteRange, fraction: int, parsing: ParseOptions
) -> int | None:
    """The start of a record soon after that fraction of the shard. Neighbouring lanes ask for the same one."""
    number, session = byte_range.shard, context.session
    size = session.probe(catalog.shards[number], catalog.storage).size or 0
    offset = max(1, size * fraction // WHOLE_SHARD)

    def look() -> int | None:
        search_bytes = _search_bytes(size * (byte_range.stop - byte_range.start) // WHOLE_SHARD, catalog.record_bytes)
        with closing(open_for_a_look(session, catalog, number, search_bytes)) as file:
            return catalog.shard_format.boundary(file, offset, parsing)

    return session.once((catalog, number, offset), look)


def _is_strided(context: Context, catalog: Catalog, byte_range: ByteRange) -> bool:
    """Whether the range's reader goes through the whole shard and keeps its share. Says why, if so."""
    if not byte_range.is_partial:
        return False
    if codec_of(context.session, catalog, byte_range.shard):
        mention_inflating(catalog, byte_range.shard)
        return True
    if not catalog.cuttable:
        url = catalog.shards[byte_range.shard].url
        cause = f"{url} holds nested archives, so it cannot be cut by bytes and each of its readers reads it all."
        catalog.once.warn("nested", f"{cause} Run `hf-shardsafe index`.")
        return True
    return byte_range.after is not None and byte_range.after.shard_size is None  # its server stated no length


def read_byte_range(
    context: Context, catalog: Catalog, byte_range: ByteRange, parsing: ParseOptions
) -> Iterator[PlacedRecords]:
    """The records of a range in batches, each with the place from which reading can go on after it."""
    number, after = byte_range.shard, byte_range.after
    shard, strided = catalog.shards[number], _is_strided(context, catalog, byte_range)
    start: int | None = after.offset if after else 0
    stop = None
    if byte_range.start and not strided and not after:
        start = _boundary(context, catalog, byte_range, byte_range.start, parsing)
    if byte_range.stop < WHOLE_SHARD and not strided:
        stop = _boundary(context, catalog, byte_range, byte_range.stop, parsing)
    if start is None or start == stop:
        return
    count = after.number if after else 0
    reader = RangeReader(context, catalog, number, parsing)
    for batch in reader.batches(start, stop, start_is_guess=start > 0 and not after):
        if after and after.shard_size and reader.file_size not in (None, after.shard_size):
            url = printable(redact(shard.url))
            raise StateError(f"Cannot resume: {url} had {after.shard_size:,} bytes, and now has {reader.file_size:,}.")
        size = None if strided or not catalog.cuttable or reader.codec else reader.file_size
        yield _placed(batch, count, size, byte_range if strided else None, skip=after is not None)
        count, after = count + len(batch), None


def _placed(batch: Batch, first: int, size: int | None, strided: ByteRange | None, *, skip: bool) -> PlacedRecords:
    """Lazy, since a shuffle holds a batch of each lane, and that many records would keep the garbage collector busy."""
    offsets = batch.offsets if isinstance(batch, AlikeRecords) else [record.offset for record in batch]
    placed = zip(zip(offsets, range(first, first + len(batch)), repeat(size)), batch, strict=True)
    kept = islice(placed, 1, None) if skip else placed
    return (pair for pair in kept if strided.holds(pair[0][1])) if strided else kept
