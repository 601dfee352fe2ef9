"""Running many scenarios in one job, since starting the ranks is what takes time."""

import gc
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support.launch import free_port

from hf_shardsafe import ShardSafeError, ShardSafeWarning


def fork_ranks(ranks):
    """Returns in each rank, with torchrun's environment. As under a notebook's launcher, they share the imports."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    gc.freeze()
    children = set()
    for rank in range(ranks):
        if not (child := os.fork()):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            os.environ.update({name: str(value) for name, value in own.items()})
            return rank
        children.add(child)
    while children:
        child, status = os.wait()
        children.discard(child)
        if status:
            for other in children:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"A rank ended with the status {status}.")
    os._exit(0)


def trained(loader):
    """A rank with a step more than the others would hang here."""
    seen = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        seen.append(batch["cls"].tolist())
    return seen


def run_all(scenarios, folder):
    """Each rank writes what it saw. `support.launch.outcomes_of` reads that."""
    results = {}
    for name, run in scenarios.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = {"value": run()}
            except ShardSafeError as error:
                outcome = {"error": str(error)}
        results[name] = {**outcome, "warnings": [str(w.message) for w in caught if w.category is ShardSafeWarning]}
    Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()
