"""Which part of a dataset a loader reads, and how it reaches the loaders of the other ranks."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError
from hf_shardsafe.hf.dataset.spec import UNSPLIT, DatasetSpec, RankInfo, checked_split, nested
from hf_shardsafe.hf.ranks import confirm_same_data, deciding_seeds, raise_conflict
from hf_shardsafe.pipeline.indexed_shards import catalogs
from hf_shardsafe.plan.hashing import digest


def _means_nesting(have: RankInfo, asked: RankInfo, seconds: float) -> bool:
    """A split in two and a loader for two ranks may be one split stated twice, or node and local rank.

    On a job of just that product's size the first and last rank cannot tell, but rank 1 always can.
    """
    live, board = job.live(), job.board()
    if have[1] != asked[1] or have[1] * asked[1] != live[1] or board is None:
        return have != asked
    name = f"nesting/{job.next_ordinal('nesting')}"
    if live[0] == 1:
        board.put(name, b"%d" % (have != asked))
    if have != asked or nested(have, asked) != live:
        return have != asked
    if (verdict := board.wait(name, seconds)) is None:
        raise JobError("The dataset is already split. Give the loader the whole dataset, with its final rank.")
    return verdict == b"1"


@dataclass(frozen=True)
class RankAssignment:
    """`spec` carries the loader's split. `channel` is None where there is no one to talk to."""

    spec: DatasetSpec
    channel: job.JobStore | None
    seconds: float

    @classmethod
    def take(cls, spec: DatasetSpec, explicit: RankInfo | None, group: Any) -> RankAssignment:
        members = None if group is None else dist.get_process_group_ranks(group)
        asked = (explicit or job.live()) if group is None else checked_split(dist.get_rank(group), len(members or ()))
        sources, have = catalogs(spec.node), spec.whole_split
        seconds = max(catalog.storage.limits.wait_seconds for catalog in sources)
        stated = explicit is not None or group is not None
        if not stated and UNSPLIT not in (have, asked) and have != asked:
            raise JobError(
                f"The dataset is already split as rank {have[0]} of {have[1]}, but this process is rank {asked[0]} of "
                f"{asked[1]}. Give the loader the whole dataset, or pass rank= and world_size= to say what is meant."
            )
        if UNSPLIT in (have, asked) or (stated and _means_nesting(have, asked, seconds)):
            spec = spec.split_again(*asked)
        board, world_size = job.board(), spec.whole_split[1]
        if world_size == 1 or board is None:
            return cls(spec, None, seconds)
        if world_size == job.live()[1] or (members and world_size == len(members)):
            confirm_same_data(spec.node, None if world_size == job.live()[1] else members)
        name = digest([catalog.identity for catalog in sources], spec.node.signature(), members, world_size)
        channel = board.under("loader", name, job.next_ordinal("loader", name))
        if not spec.whole_split[0]:
            channel.settle("seeds", json.dumps([shuffle.seed for shuffle in spec.node.shuffles()]))
            channel.put("seeded", b"1")
        return cls(spec, channel, seconds)

    def check(self) -> None:
        if self.channel and (board := job.board()):
            raise_conflict(board)

    def with_common_seeds(self) -> RankAssignment:
        """All ranks use rank 0's seeds, so that one state describes them all."""
        node, channel = self.spec.node, self.channel
        shuffles = node.shuffles()
        if not shuffles or self.spec.whole_split[1] == 1:
            return self
        if channel is None:
            seeds = [shuffle.seed if shuffle.seed_is_explicit or deciding_seeds(node) else 0 for shuffle in shuffles]
        else:

            def look() -> bytes | None:
                self.check()
                return channel.peek("seeded")

            if job.poll(look, self.seconds) is None:
                raise JobError(
                    f"Rank 0 made no loader for this dataset within {self.seconds:g} s. For a loader that one rank "
                    "uses alone, pass rank=0, world_size=1."
                )
            seeds = json.loads(channel.settle("seeds", "[]"))
        return replace(self, spec=replace(self.spec, node=node.reseeded(seeds)))
