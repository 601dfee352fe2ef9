"""The distributed job that this process belongs to."""

from __future__ import annotations

import os
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hf_shardsafe.distributed import torch_group
from hf_shardsafe.distributed.store import JobStore as JobStore
from hf_shardsafe.distributed.store import Store
from hf_shardsafe.distributed.torch_group import worker as worker
from hf_shardsafe.errors import JobError, ShardSafeError

_IMPORT_ID = uuid.uuid4().hex[:12]

_ordinals: Counter[object] = Counter()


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
    """From the process group, or else from the launcher's environment."""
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


@dataclass
class _Connection:
    """`root` is None for a store that does not work."""

    group_store: Store  # where rank 0 is the server, this keeps it running
    root: JobStore | None


_connections: list[_Connection] = []


def _connect(group_store: Store) -> _Connection:
    own = torch_group.own_connection(group_store)
    root = JobStore(own or group_store, f"hf_shardsafe/{live().world_size}", may_block=own is not None)
    try:
        root.has("attempt")
    except JobError:
        return _Connection(group_store, None)
    return _Connection(group_store, root)


def job_store() -> JobStore | None:
    """This attempt's part of the process group's store. None where there is no other rank to reach through one."""
    group_store = torch_group.default_store()
    if group_store is None:
        return None
    if not _connections or _connections[0].group_store is not group_store:
        _connections[:] = [_connect(group_store)]
    root = _connections[0].root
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
