"""Sharing a command's work among the ranks of torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hf_shardsafe.index.sharing import SharedScan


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
