"""Which parts of which shards lie behind a read of a line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import WHOLE
from hf_shardsafe.pipeline.pieces import NodeRead, Rearranged
from hf_shardsafe.pipeline.rows import Batches, Rows
from hf_shardsafe.pipeline.shuffle import Shuffled
from hf_shardsafe.pipeline.token_blocks import TokenBlocks


class Extent(NamedTuple):
    """From `first / total` to `stop / total` of a shard."""

    catalog: Catalog
    shard: int
    first: int
    stop: int
    total: int


def _below(stretch: NodeRead) -> Iterator[NodeRead]:
    line, context, scope, start, stop = stretch
    session = context.session
    if isinstance(line, Rows):
        yield stretch._replace(line=line.child)
    elif isinstance(line, Batches):
        yield NodeRead(line.child, context, *line.below(session, scope, start, stop))
    elif isinstance(line, Rearranged):
        yield from line.input_reads(context, scope, start, stop)
    elif isinstance(line, Mix):
        for supply in line.supplies(context, scope, start, stop):
            yield from supply
    elif isinstance(line, Shuffled):
        scope, stop = line.concrete(session, scope, stop)
        for first, end in line.order(context, scope)[0].select(start - scope[0], stop - scope[0]):
            yield NodeRead(line.child, context.frozen(), WHOLE, first, end)
    elif isinstance(line, TokenBlocks):
        first, last = (
            line.locate(session, token)[0] for token in (start * line.block_size, stop * line.block_size - 1)
        )
        yield NodeRead(line.child, context, WHOLE, first, last + 1)


def extents(stretch: NodeRead) -> Iterator[Extent]:
    if isinstance(line := stretch.line, IndexedShards):
        for span in line.spans(stretch.context.session, stretch.start, stretch.stop):
            yield Extent(line.catalog, *span)
    else:
        for below in _below(stretch):
            yield from extents(below)
