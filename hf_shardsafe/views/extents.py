"""Which parts of which shards lie behind a read of a line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import NodeRead
from hf_shardsafe.pipeline.subset import Subset
from hf_shardsafe.plan.hashing import Integers


class Extent(NamedTuple):
    """From `first / total` to `stop / total` of a shard."""

    catalog: Catalog
    shard: int
    first: int
    stop: int
    total: int
    #: For a subset: the numbers of the records in between that are read.
    chosen: Integers | None = None


def extents(read: NodeRead) -> Iterator[Extent]:
    node, context, scope, start, stop = read
    if isinstance(node, IndexedShards):
        for span in node.spans(context.session, start, stop):
            chosen = node.chosen_in(context.session, span) if isinstance(node, Subset) else None
            yield Extent(node.catalog, *span, chosen)
    else:
        for below in node.input_reads(context, scope, start, stop):
            yield from extents(below)
