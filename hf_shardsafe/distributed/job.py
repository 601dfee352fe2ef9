"""The distributed job that this process belongs to."""

from __future__ import annotations

import os
import uuid
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from hf_shardsafe.distributed import torch_group
from hf_shardsafe.distributed.store import JobStore as JobStore
from hf_shardsafe.distributed.torch_group import worker as worker
from hf_shardsafe.errors import JobError, ShardSafeError

T = TypeVar("T")

_IMPORT_ID = uuid.uuid4().hex[:12]

_ordinals: Counter[object] = Counter()
#: By process group.
_stores: weakref.WeakKeyDictionary[object, JobStore | None] = weakref.WeakKeyDictionary()


class RankInfo(NamedTuple):
    rank: int
    world_size: int

    def nest(self, inner: RankInfo) -> RankInfo:
        """Node 1 of 2, then local rank 3 of 8, is rank 11 of 16."""
        return RankInfo(self.rank * inner.world_size + inner.rank, self.world_size * inner.world_size)


UNSPLIT = RankInfo(0, 1)


def checked_split(rank: int, world_size: int) -> RankInfo:
    if not 0 <= rank < world_size:
        raise ShardSafeError(f"The rank or index must be from 0 to {world_size} - 1, not {rank}.")
    return RankInfo(int(rank), int(world_size))


def live() -> RankInfo:
    """This process's rank and world size, from the process group or else from the launcher's environment."""
    if found := torch_group.rank_and_world_size():
        return RankInfo(*found)
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return RankInfo(int(rank), int(world_size)) if rank.isdigit() and world_size.isdigit() else UNSPLIT


def process_id() -> str:
    """Tells this process from an earlier one of the same rank, and from a replica, even one forked from its parent."""
    return f"{_IMPORT_ID}-{os.getpid()}"


def next_ordinal(*kind: object) -> int:
    """How often this process has asked before. Ranks that run the same script get the same answer."""
    _ordinals[kind] += 1
    return _ordinals[kind] - 1


def current_attempt(store: JobStore, rank: int, process: str) -> int:
    """A number that the live ranks share, and that no earlier attempt of a restarted job had.

    torchrun keeps one store across restarts, and each of its agents counts restarts on its own. So every process takes
    its rank's seat in the latest attempt. One that finds a predecessor there begins the next.
    """
    attempt = int(store.settle("attempt", "0"))
    while store.settle(f"{attempt}/seat/{rank}", process) != process:
        attempt = int(store.settle("attempt", str(attempt + 1), expected=str(attempt)))
    return attempt


def _connect(group: object) -> JobStore | None:
    """Our keys in the store of `group`, for as long as that exists. None for a store that does not work."""
    connection = torch_group.StoreConnection()
    root = JobStore(connection, f"hf_shardsafe/{live().world_size}", may_block=connection.is_own)
    weakref.finalize(group, _disconnect, root, connection)
    try:
        root.has("attempt")
    except JobError:
        return None
    return root


def _disconnect(root: JobStore, connection: torch_group.StoreConnection) -> None:
    try:
        while root.before_closing:
            with suppress(JobError):  # the store's server may have ended first
                root.before_closing.popitem()[1]()
    finally:
        connection.close()


def job_store() -> JobStore | None:
    """This attempt's part of the process group's store. None where there is no other rank to reach through one."""
    if (group := torch_group.default_group()) is None:
        return None
    if group not in _stores:
        _stores[group] = _connect(group)
    root = _stores[group]
    return root and root.under(current_attempt(root, live().rank, process_id()))


@dataclass(frozen=True)
class SharedWork:
    """An `index.sharing.SharedScan`. A rank only waits for work that another has already begun."""

    store: JobStore
    seconds: float

    @classmethod
    def of_this_job(cls, seconds: float) -> SharedWork | None:
        store = job_store()
        return cls(store.under("index"), seconds) if store else None

    def claim(self, name: str) -> bool:
        return self.store.first_to(f"claim/{name}")

    def publish(self, name: str, value: bytes) -> None:
        self.store.put(f"done/{name}", value)

    def collect(self, name: str) -> bytes | None:
        return self.store.wait(f"done/{name}", self.seconds) or None

    def by_one_rank(
        self, name: str, search: Callable[[], T], dump: Callable[[T], bytes], load: Callable[[bytes], T]
    ) -> T:
        """The result of a search, from the first rank to claim it. A rank that gets no answer searches too."""
        if not self.claim(name):
            answer = self.collect(name)
            return load(answer) if answer else search()
        text = b""
        try:
            found = search()
            text = dump(found)
        finally:
            self.publish(name, text)
        return found
