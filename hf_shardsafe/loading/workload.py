"""What one rank's loader reads, and how it reaches the loaders of the other ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from hf_shardsafe.distributed.job import UNSPLIT, RankInfo
from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.pipeline.indexed import is_counted
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import has_split, lift_splits
from hf_shardsafe.plan.schedule import Remainder


@dataclass(frozen=True)
class Channel:
    """The keys that the loaders of one dataset share.

    Where the job has more `processes` than the loader has ranks, some may be replicas: the same rank, in another
    tensor or pipeline stage. `check` raises if the job is known to be broken.
    """

    store: JobStore
    seconds: float
    processes: int
    check: Callable[[], None]


@dataclass(frozen=True)
class Workload:
    """The loader divides `node` by `split`. `built_in` is a split that `node` already holds."""

    written: Node
    #: Finds out where a `take` or a `skip` cuts, which may take reading.
    settle: Callable[[Node], Node]
    #: Sets the decoders up for the loader.
    for_reading: Callable[[Node], Node]
    split: RankInfo
    built_in: RankInfo
    remainder: Remainder
    #: None where there is no other rank, or no way to reach one.
    channel: Channel | None
    #: Whether the dataset held a split that was taken out of it.
    is_lifted: bool = False
    _latest_other: dict[Node, Workload] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def settled(self) -> Node:
        """The pipeline that states describe."""
        return self.settle(self.written)

    @cached_property
    def node(self) -> Node:
        return self.for_reading(self.settled)

    @property
    def whole_split(self) -> RankInfo:
        return self.built_in.nest(self.split)

    @property
    def is_planned(self) -> bool:
        """Whether every rank's steps follow from the length. If not, the ranks agree on them at run time."""
        ranks_are_level = (self.built_in == UNSPLIT and not self.is_lifted) or self.remainder != "keep"
        return is_counted(self.node) and ranks_are_level

    @cached_property
    def with_split_lifted(self) -> Workload:
        lifted = None if self.built_in == UNSPLIT else lift_splits(self.written)
        return self.of(lifted) if lifted else self

    def of(self, node: Node) -> Workload:
        """The same rank's workload in another pipeline. If that holds no split, the loader makes the whole of it."""
        if node not in self._latest_other:
            self._latest_other.clear()
            other = replace(self, written=node)
            if self.built_in != UNSPLIT and not has_split(node):
                other = replace(other, split=self.whole_split, built_in=UNSPLIT, is_lifted=True)
            self._latest_other[node] = other
        return self._latest_other[node]
