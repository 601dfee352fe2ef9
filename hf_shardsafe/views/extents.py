"""Which parts of which shards lie behind a read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.pipeline.indexed import NodeRead, by_index
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.sources.counted import CountedSource
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.subset import Subset
from hf_shardsafe.storage.session import Session


class Extent(NamedTuple):
    """The part of a shard from `first / total` to `stop / total`."""

    source: Source
    shard: int
    first: int
    stop: int
    total: int
    #: For a subset: the numbers of the records in between that are read.
    chosen: Integers | None = None

    @property
    def shard_size(self) -> int:
        return self.source.shard_bytes(self.shard)

    def likely_bytes(self) -> int:
        """What reading it costs, if all records of the shard have one size."""
        if self.source.is_compressed:  # what comes before a part has to be inflated too
            reads_it_all = self.source.level == "bytes"
            return self.shard_size if reads_it_all else self.shard_size * self.stop // self.total
        records = self.stop - self.first if self.chosen is None else len(self.chosen)
        return self.shard_size * records // self.total

    def exact_bytes(self, session: Session) -> int:
        """What reading it costs, by the file's offsets, which its catalog must have or be allowed to scan for."""
        if not isinstance(self.source, ShardFiles) or self.source.catalog.entry(session, self.shard).compression:
            return self.likely_bytes()
        offsets = Offsets(self.source.catalog, session)
        if self.chosen is not None:
            found = offsets.extents(self.shard, self.chosen, self.total)
            return int((found.stops - found.starts).sum())
        return self._offset_of(offsets, self.stop) - self._offset_of(offsets, self.first)

    def _offset_of(self, offsets: Offsets, record: int) -> int:
        if record == self.total:
            return self.shard_size
        return offsets.locate(self.shard, record)[0] if record else 0


def extents(read: NodeRead) -> Iterator[Extent]:
    node, context, scope, start, stop = read
    if isinstance(node, CountedSource):
        for span in node.spans(context.session, start, stop):
            chosen = node.chosen_in(context.session, span) if isinstance(node, Subset) else None
            yield Extent(node, *span, chosen)
    else:
        for below in by_index(node).input_reads(context, scope, start, stop):
            yield from extents(below)
