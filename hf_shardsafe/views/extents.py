"""Which parts of which shards lie behind a read of a line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import NodeRead


class Extent(NamedTuple):
    """From `first / total` to `stop / total` of a shard."""

    catalog: Catalog
    shard: int
    first: int
    stop: int
    total: int


def extents(read: NodeRead) -> Iterator[Extent]:
    node, context, scope, start, stop = read
    if isinstance(node, IndexedShards):
        for span in node.spans(context.session, start, stop):
            yield Extent(node.catalog, *span)
    else:
        for below in node.input_reads(context, scope, start, stop):
            yield from extents(below)
