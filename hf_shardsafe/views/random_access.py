"""Reading the rows of a streaming dataset by position."""

from __future__ import annotations

import os
import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import is_cut_by_bytes
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import in_turn
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views import keys
from hf_shardsafe.views.costs import INDEX_COMMAND
from hf_shardsafe.views.encoded import with_encoded_images
from hf_shardsafe.views.sampling import Sample, draw_sample
from hf_shardsafe.views.unindexed import Unindexed

_FETCHES_AHEAD = 16


class RandomAccess:
    """The rows of one dataset, with connections that last as long as this object does in this process."""

    def __init__(self, spec: DatasetSpec) -> None:
        self.spec = spec
        self._sessions: dict[int, Session] = {}
        self._unindexed = [step for step in spec.node.walk() if isinstance(step, Unindexed)]
        if not self.node.is_indexed:
            raise _not_browsable(self.node)

    def __reduce__(self) -> tuple[type[RandomAccess], tuple[DatasetSpec]]:
        return type(self), (self.spec,)

    @cached_property
    def node(self) -> Node:
        return self.spec.decoded_for(self.spec.output_format).node

    @cached_property
    def encoded_node(self) -> Node:
        return with_encoded_images(self.spec)

    @property
    def session(self) -> Session:
        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = session = Session()
            weakref.finalize(self, session.close)
        return self._sessions[os.getpid()]

    @property
    def is_cheap_to_count(self) -> bool:
        return all(step.is_cheap_to_count for step in self._unindexed)

    @property
    def bias(self) -> str:
        """How these rows differ from an even sample, if they are an uneven one."""
        return next((step.bias for step in self.spec.node.walk() if isinstance(step, Sample)), "")

    def length(self, limit: int = END) -> int:
        """The number of rows, or `limit` if there are more."""
        return by_index(self.node).length(self.session, limit)

    def read(self, positions: Sequence[int], node: Node | None = None) -> Iterator[Row | None]:
        """None stands for a skipped record. Only a range of step 1 may go past the last row.

        Being a generator, it keeps this object, and so the connections, alive for as long as it is read.
        """
        node = node or self.node
        # With all offsets at hand, every read is a seek.
        length = END if self._unindexed else by_index(node).length(self.session)
        context = Context(self.session, lane_records=1)
        if isinstance(positions, range) and positions.step == 1:
            stop = min(positions.stop, length)
            if positions.start < stop:
                yield from by_index(node).open(context, WHOLE, positions.start, stop)
        else:
            yield from in_turn((by_index(node).open(context, WHOLE, at, at + 1) for at in positions), _FETCHES_AHEAD)

    def find(self, key: str) -> Row | None:
        stored = keys.in_stored_order(self.session, self.node)
        by_index(stored).length(self.session)
        context = Context(self.session, lane_records=1)
        position = keys.position_of(context, stored, key)
        row: Row | None = next(by_index(stored).open(context, WHOLE, position, position + 1))
        return row

    def sample_without_scan(self, count: int, chance: random.Random) -> RandomAccess | None:
        """None where an even sample is cheap, or the only kind that there is."""
        *steps, source = self.spec.node.walk()
        if not isinstance(source, Unindexed) or not source.holds_every_record or source.is_scanned:
            return None
        scan_is_welcome = self.spec.share_scan or (source.may_scan_quietly and not source.catalog.remote)
        if scan_is_welcome or not all(step.maps_each_row for step in steps):
            return None
        if (sample := draw_sample(self.session, source, count, chance)) is None:
            return None
        node = self.spec.node.map_tree(lambda step: sample if step is source else step)
        return RandomAccess(replace(self.spec, node=node))


def _not_browsable(node: Node) -> ShardSafeError:
    fix = "Call it before filter(), a batched map() or an endless repeat()."
    if is_cut_by_bytes(node):
        fix += f" To browse a repeat, or several datasets as one, run {INDEX_COMMAND}."
    return ShardSafeError(f"browse needs rows that can be counted. {fix}")
