"""Scanning many shards on several cores."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.progress import progress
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
