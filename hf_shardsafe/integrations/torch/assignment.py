"""Which part of a dataset a loader reads: from its arguments, a process group or the launcher."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import UNSPLIT, RankInfo, checked_split
from hf_shardsafe.distributed.store import JobStore, poll
from hf_shardsafe.errors import JobError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.ranks import send_pending
from hf_shardsafe.loading.consistency import confirm_same_data, raise_conflict
from hf_shardsafe.loading.workload import Channel, Workload
from hf_shardsafe.pipeline.source import sources_of, wait_seconds
from hf_shardsafe.plan.hashing import digest


def _means_nesting(have: RankInfo, asked: RankInfo, seconds: float) -> bool:
    """Whether the loader's split `asked` divides the dataset's split `have` further, or states it again.

    A split in two and a loader for two ranks may be one split, or node and local rank.
    On a job of just that product's size the first and last rank cannot tell, but rank 1 always can.
    """
    live, store = job.live(), job.job_store()
    if have.world_size != asked.world_size or have.world_size * asked.world_size != live.world_size or store is None:
        return have != asked
    name = f"nesting/{job.next_ordinal('nesting')}"
    if live.rank == 1:
        store.put(name, b"%d" % (have != asked))
    if have != asked or have.nest(asked) != live:
        return have != asked
    if (verdict := store.wait(name, seconds)) is None:
        raise JobError("The dataset is already split. Give the loader the whole dataset, with its final rank.")
    return verdict == b"1"


def _check_job(store: JobStore) -> None:
    now = job.job_store()
    if now and now.prefix != store.prefix:
        raise JobError("The job was restarted, and this process joined the attempt before. Start the job again.")
    raise_conflict(store)


class RankAssignment:
    """A loader's part of the dataset. It follows a process group that starts later, as under Lightning."""

    def __init__(self, spec: DatasetSpec, explicit: RankInfo | None, group: Any) -> None:
        self._given, self._explicit, self._group = spec, explicit, group
        self._assign()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "latest": replace(self.latest, channel=None), "_circumstances": None}

    @property
    def own_seeds(self) -> list[int]:
        return self._given.node.seeds()

    @property
    def _seconds(self) -> float:
        return wait_seconds(self._given.node)

    def _assign(self) -> None:
        store = job.job_store()
        self._circumstances: object = job.live(), store
        self._seeds_are_common = False
        members = None if self._group is None else dist.get_process_group_ranks(self._group)
        spec = self._split(members)
        self._use(spec, self._channel(spec, store, members) if store else None)

    def keep_level(self, default: RankInfo) -> RankInfo:
        """Give all ranks the same steps, and read the part `default` unless one was named. Returns the part."""
        before = self._given, self._explicit
        if self._given.remainder == "keep":
            self._given = replace(self._given, asked_remainder="pad")
        if self._explicit is None and self._group is None and default != job.live():
            self._explicit = default
        if before[0] is not self._given or before[1] != self._explicit:
            self._assign()
        return self.current().whole_split

    def _use(self, spec: DatasetSpec, channel: Channel | None) -> None:
        self._spec = spec
        self.latest = spec.workload(channel)

    def _split(self, members: list[int] | None) -> DatasetSpec:
        asked = checked_split(dist.get_rank(self._group), len(members)) if members else self._explicit or job.live()
        have, is_stated = self._given.whole_split, bool(members or self._explicit)
        if not is_stated and UNSPLIT not in (have, asked) and have != asked:
            raise JobError(
                f"The dataset is already split as rank {have.rank} of {have.world_size}, but this process is rank "
                f"{asked.rank} of {asked.world_size}. Give the loader the whole dataset, or pass rank= and "
                "world_size= to say what is meant."
            )
        if UNSPLIT in (have, asked) or (is_stated and _means_nesting(have, asked, self._seconds)):
            return self._given.split_again(*asked)
        return self._given

    def _channel(self, spec: DatasetSpec, store: JobStore, members: list[int] | None) -> Channel | None:
        (rank, world_size), job_size = spec.whole_split, job.live().world_size
        if world_size == 1:
            return None
        send_pending()
        is_just_the_group = members is not None and world_size == len(members)
        if world_size == job_size or is_just_the_group:
            confirm_same_data(spec.node, None if world_size == job_size else members)
        name = digest([source.identity for source in sources_of(spec.node)], spec.node.signature(), members, world_size)
        shared = store.under("loader", name, job.next_ordinal("loader", name))
        if not rank and spec.node.seeds():
            shared.settle("seeds", json.dumps(spec.node.seeds()))
        processes = world_size if is_just_the_group else max(job_size, world_size)
        return Channel(shared, self._seconds, processes, partial(_check_job, store))

    @property
    def is_outdated(self) -> bool:
        return self._circumstances != (job.live(), job.job_store())

    def current(self, *, common_seeds: bool = False) -> Workload:
        if self.is_outdated:
            self._assign()
        if common_seeds and not self._seeds_are_common:
            self._use(self._spec.with_seeds(self._common_seeds()), self.latest.channel)
            self._seeds_are_common = True
        return self.latest

    def prepared(self) -> Workload:
        if channel := self.current().channel:
            channel.check()
        self._spec.prepare()
        return self.latest

    def use_seeds(self, seeds: list[int]) -> None:
        self._given = self._given.with_seeds(seeds)  # for a later assignment
        self._use(self._spec.with_seeds(seeds), self.latest.channel)

    def _common_seeds(self) -> list[int]:
        """Rank 0's shuffle seeds. All ranks use them, so that one state describes them all."""
        node, channel = self._spec.node, self.latest.channel
        if not node.seeds() or self._spec.whole_split.world_size == 1:
            return node.seeds()
        if channel is None:
            return self._spec.fixed_seeds()

        def look() -> str | None:
            if channel.store.has("seeds"):
                return channel.store.settled("seeds", 0)
            channel.check()
            return None

        if (text := poll(look, channel.seconds)) is None:
            raise JobError(
                f"Rank 0 made no loader for this dataset within {channel.seconds:g} s. For a loader that one rank "
                "uses alone, pass rank=0, world_size=1."
            )
        seeds: list[int] = json.loads(text)
        return seeds
