"""Which parts of which shards lie behind a read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import NodeRead
from hf_shardsafe.pipeline.subset import Subset
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.session import Session


class Extent(NamedTuple):
    """From `first / total` to `stop / total` of a shard."""

    catalog: Catalog
    shard: int
    first: int
    stop: int
    total: int
    #: For a subset: the numbers of the records in between that are read.
    chosen: Integers | None = None

    @property
    def shard_size(self) -> int:
        entry = self.catalog.known.entries.get(self.shard)
        return self.catalog.shards[self.shard].size or (entry.size if entry else self.catalog.typical_size)

    def likely_bytes(self) -> int:
        """What reading it costs, if all records of the shard have one size."""
        if self.catalog.compressed:  # what comes before a part has to be inflated too
            reads_it_all = self.catalog.known.level == "bytes"
            return self.shard_size if reads_it_all else self.shard_size * self.stop // self.total
        records = self.stop - self.first if self.chosen is None else len(self.chosen)
        return self.shard_size * records // self.total

    def exact_bytes(self, session: Session) -> int:
        """From the offsets, which the catalog must have or be allowed to scan for."""
        if self.catalog.entry(session, self.shard).compression:
            return self.likely_bytes()
        if self.chosen is not None:
            found = Offsets(self.catalog, session).extents(
                self.shard, self.chosen, self.catalog.count(session, self.shard)
            )
            return int((found.stops - found.starts).sum())
        return self._offset_of(session, self.stop) - self._offset_of(session, self.first)

    def _offset_of(self, session: Session, record: int) -> int:
        if record == self.total:
            return self.shard_size
        if record == 0:
            return 0
        offset, _ = Offsets(self.catalog, session).locate(self.shard, record)
        return offset


def extents(read: NodeRead) -> Iterator[Extent]:
    node, context, scope, start, stop = read
    if isinstance(node, IndexedShards):
        for span in node.spans(context.session, start, stop):
            chosen = node.chosen_in(context.session, span) if isinstance(node, Subset) else None
            yield Extent(node.catalog, *span, chosen)
    else:
        for below in node.input_reads(context, scope, start, stop):
            yield from extents(below)
