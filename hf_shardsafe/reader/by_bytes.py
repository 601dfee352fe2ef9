"""Reading a share of a shard whose records were never counted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

from hf_shardsafe.formats.base import Batch, ParseOptions
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.plan.byte_ranges import WHOLE_SHARD, ByteRange
from hf_shardsafe.reader.by_index import mention_inflating
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.shard import File

T = TypeVar("T")

#: Offset of a record and its number in the shard. The number only counts where the shard is strided.
Place = tuple[int, int]


def _glance(context: Context, catalog: Catalog, number: int, question: object, look: Callable[[File], T]) -> T:
    """Neighbouring lanes ask the same questions of a shard."""

    def answer() -> T:
        with closing(context.session.open(catalog.shards[number], catalog.storage)) as file:
            return look(file)

    return context.session.once((catalog, number, question), answer)


def _boundary(context: Context, catalog: Catalog, number: int, fraction: int, parsing: ParseOptions) -> int | None:
    size = context.session.probe(catalog.shards[number], catalog.storage).size or 0
    offset = max(1, size * fraction // WHOLE_SHARD)
    return _glance(context, catalog, number, offset, lambda file: catalog.shard_format.boundary(file, offset, parsing))


def read_byte_range(
    context: Context, catalog: Catalog, piece: ByteRange, after: Place | None, parsing: ParseOptions
) -> Iterator[list[tuple[Place, object]]]:
    """The piece's records with their places, from the one that follows `after`."""
    session, shard_format, shard = context.session, catalog.shard_format, catalog.shards[piece.shard]
    start: int | None = 0
    stop, stride, codec = None, False, None
    partial = piece.stop - piece.start < WHOLE_SHARD
    if partial or after:
        codec = _glance(context, catalog, piece.shard, "codec", shard_format.compression)
        stride = partial and bool(codec or not catalog.cuttable)
        if partial and not stride:
            if piece.start and not after:
                start = _boundary(context, catalog, piece.shard, piece.start, parsing)
            if piece.stop < WHOLE_SHARD:
                stop = _boundary(context, catalog, piece.shard, piece.stop, parsing)
    if start is None or start == stop:
        return
    if stride and codec:
        mention_inflating(catalog, piece.shard)
    elif stride:
        cause = f"{shard.url} holds nested archives, so it cannot be cut by bytes and each of its readers reads it all."
        catalog.once.warn("nested", f"{cause} Run `hf-shardsafe index`.")
    start, number = after or (start, 0)
    with closing(session.open(shard, catalog.storage, context.read_ahead(catalog.record_bytes), stop)) as raw:
        codec = codec if partial or after else shard_format.compression(raw)
        batch: Batch
        for batch in shard_format.read(
            InflatedFile(raw, codec) if codec else raw, start, stop, parsing, context.chunk(catalog.record_bytes)
        ):
            placed = [((item.offset, index), item) for index, item in enumerate(batch, number)]
            number += len(batch)
            if after:
                placed, after = placed[1:], None
            yield [entry for entry in placed if piece.holds(entry[0][1])] if stride else placed
