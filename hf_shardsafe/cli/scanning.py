"""Scanning many shards on several cores, and on several ranks under torchrun."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from hf_shardsafe.index.catalog import Catalog, SharedScan, progress
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.storage.session import Session

_WORTH_PROCESSES = 256 << 20
_in_this_process: list[Catalog] = []


def _scan(number: int, catalog: Catalog | None = None) -> ShardIndex:
    with Session() as session:
        return (catalog or _in_this_process[0]).entry(session, number)


def _remember(catalog: Catalog) -> None:
    _in_this_process.append(catalog)


def scan_all(catalog: Catalog, numbers: Sequence[int], jobs: int) -> None:
    """Each finished shard goes into the machine's cache, which is where an interrupted run continues from."""
    pool: Executor
    if jobs > 1 and sum(catalog.shards[number].size or 0 for number in numbers) > _WORTH_PROCESSES:
        pool, scan = (
            ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _remember, (catalog,)),
            partial(_scan),
        )
    else:
        pool, scan = ThreadPoolExecutor(jobs), partial(_scan, catalog=catalog)
    try:
        for number, entry in zip(numbers, progress(pool.map(scan, numbers), len(numbers), "Scanning"), strict=True):
            catalog.adopt(number, entry)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def launched_ranks(seconds: float) -> Iterator[tuple[int, SharedScan | None]]:
    """This process's rank, and the way to share the scan if a launcher started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield 0, None
        return
    from datetime import timedelta

    import torch.distributed as dist

    from hf_shardsafe.distributed import job

    dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
    yield dist.get_rank(), job.SharedWork.of_this_job(seconds)
    dist.barrier()  # rank 0 may hold the store
    dist.destroy_process_group()
