"""Reading many shards at a time, on several cores where that pays."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.progress import progress

T = TypeVar("T")

_WORTH_PROCESSES = 64 << 20
_MOST_JOBS = 16
_REMOTE_THREADS = 8
#: In a process of the pool, the function that it runs.
_work: list[Callable[[int], Any]] = []


def _start_process(work: Callable[[int], Any]) -> None:
    _work.append(work)
    gc.freeze()  # or over half of the time goes into collections that walk the objects of `datasets` and torch


def _work_in_this_process(number: int) -> Any:
    return _work[-1](number)


def on_each_shard(
    work: Callable[[int], T],
    catalog: Catalog,
    numbers: Sequence[int],
    what: str,
    jobs: int | None = None,
    *,
    may_spawn: bool = False,
) -> dict[int, T]:
    """The result of `work` for each shard's number, under a progress bar named `what`.

    Processes are forked where that is safe: on Linux, for local shards. Elsewhere they would have to be spawned, which
    runs the caller's script again. Only the command can allow that, with `may_spawn`.
    """
    processes = min(jobs or min(os.cpu_count() or 1, _MOST_JOBS), len(numbers))
    size = sum(catalog.shards[number].size or 0 for number in numbers)
    can_fork = sys.platform == "linux" and not catalog.remote
    may_have_children = not multiprocessing.current_process().daemon  # a DataLoader worker may not
    pool: Executor
    if processes > 1 and size > _WORTH_PROCESSES and may_have_children and (can_fork or may_spawn):
        context = multiprocessing.get_context("fork" if can_fork else "spawn")
        pool = ProcessPoolExecutor(processes, context, _start_process, (work,))
        work = _work_in_this_process
    else:
        pool = ThreadPoolExecutor((jobs or _REMOTE_THREADS) if catalog.remote else 1)
    try:
        return dict(zip(numbers, progress(pool.map(work, numbers), len(numbers), what), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
