"""All that is asked of torch about the job. It is never imported here: a program that has not done so has no job."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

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


def default_group() -> object | None:
    """The process group, if other ranks can be reached through its store.

    A forked process has none, since it shares its parent's socket.
    """
    distributed = _distributed()
    if distributed is None or _group_was_inherited or distributed.get_world_size() == 1:
        return None
    if str(distributed.get_backend()).rpartition(":")[2] in _BACKENDS_WITHOUT_A_STORE:
        return None
    group: object = distributed.group.WORLD
    return group


class StoreConnection:
    """The default group's store, with the methods of `Store`, until `close`. Ctrl-C ends its `wait`."""

    def __init__(self) -> None:
        self._client = self._group_store = _distributed().distributed_c10d._get_default_store()
        with suppress(AttributeError, RuntimeError):  # not every store, nor every release of torch, can do this
            self._client = self._group_store.clone()
        #: Whether the socket is ours alone, so that a wait on it holds up none of torch's threads.
        self.is_own = self._client is not self._group_store

    def __getattr__(self, name: str) -> Any:
        if self._client is None:
            raise RuntimeError("The process group was destroyed.")
        return getattr(self._client, name)

    def wait(self, keys: list[str], timeout: timedelta) -> None:
        """Python handles no signal while torch waits, and short waits each print a warning. So a thread waits."""
        wait, errors = self.__getattr__("wait"), []

        def run() -> None:
            try:
                wait(keys, timeout)
            except RuntimeError as error:
                errors.append(str(error))

        thread = threading.Thread(target=run, name="hf_shardsafe-wait", daemon=True)
        try:
            thread.start()
            thread.join()
        except BaseException:
            with suppress(RuntimeError):
                self._client = self._group_store.clone()  # the thread still occupies the old socket
            raise
        if errors:
            raise RuntimeError(errors[0])

    def close(self) -> None:
        """Let go of the store. Where this rank is its server, that frees the port for the next group."""
        self._client = self._group_store = None
