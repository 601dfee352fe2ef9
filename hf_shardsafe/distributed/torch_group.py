"""All that is asked of torch about the job. It is never imported here: a program that has not done so has no job."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from hf_shardsafe.distributed.store import Store

#: These make a store whose methods do not work, or that no other rank reads.
_BACKENDS_WITHOUT_A_STORE = ("mpi", "fake")

_group_was_inherited = False


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _note_fork() -> None:
    global _group_was_inherited
    _group_was_inherited = _distributed() is not None


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_note_fork)


def worker() -> WorkerInfo:
    """This DataLoader worker. The main process counts as the only one."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return WorkerInfo(info.id, info.num_workers) if info else WorkerInfo(0, 1)


def rank_and_world_size() -> tuple[int, int] | None:
    distributed = _distributed()
    return distributed and (distributed.get_rank(), distributed.get_world_size())


def default_store() -> Store | None:
    """None without a group of several ranks, and in a forked process, which shares its parent's socket."""
    distributed = _distributed()
    if distributed is None or _group_was_inherited or distributed.get_world_size() == 1:
        return None
    if str(distributed.get_backend()).rpartition(":")[2] in _BACKENDS_WITHOUT_A_STORE:
        return None
    store: Store = distributed.distributed_c10d._get_default_store()
    return store


def own_connection(store: Any) -> Store | None:
    """A second client of the same store, where torch can make one."""
    try:
        clone: Store = store.clone()
    except (AttributeError, RuntimeError):
        return None
    return clone
