"""What one rank's loader reads, and how it reaches the loaders of the other ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from hf_shardsafe.distributed.job import UNSPLIT, RankInfo
from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import lift_splits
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

    node: Node
    split: RankInfo
    built_in: RankInfo
    remainder: Remainder
    #: None where there is no other rank, or no way to reach one.
    channel: Channel | None
    #: Makes `node` anew for a state of version 1, since those rules change where records may be decoded.
    node_for_version_1: Callable[[], Node]

    @property
    def whole_split(self) -> RankInfo:
        return self.built_in.nest(self.split)

    @property
    def is_planned(self) -> bool:
        """Whether every rank's steps follow from the length. If not, the ranks agree on them at run time."""
        ranks_are_level = self.built_in == UNSPLIT or self.remainder != "keep"
        return self.node.is_indexed and self.node.is_dense and ranks_are_level

    @cached_property
    def with_split_lifted(self) -> Workload:
        lifted = None if self.built_in == UNSPLIT else lift_splits(self.node)
        return replace(self, node=lifted, split=self.whole_split, built_in=UNSPLIT) if lifted else self
