"""Sharing a command's work among the ranks of torchrun."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from hf_shardsafe.index.sharing import SharedScan


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python handles no signal while torch waits for other ranks, so leave Ctrl-C to the system meanwhile."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def launched_ranks(seconds: float) -> Iterator[tuple[int, SharedScan | None]]:
    """This process's rank, and the way to share the scan if a launcher started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield 0, None
        return
    from datetime import timedelta

    import torch.distributed as dist

    from hf_shardsafe.distributed import job

    with _ended_by_ctrl_c():
        dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
    yield dist.get_rank(), job.SharedWork.of_this_job(seconds)
    with _ended_by_ctrl_c():
        dist.barrier()  # rank 0 may hold the store
    dist.destroy_process_group()
