"""Two ranks that start one process group after another, with rank 0 as the store's server.

tests/distributed/test_several_groups.py judges them.
"""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from scenarios import fork_ranks, run_all
from support.shards import batches, load

from hf_shardsafe import DataLoader
from hf_shardsafe.loading.barrier import StepBarrier

folder = Path(sys.argv[1])
rank = fork_ranks(2)


def new_loader():
    return DataLoader(load(folder / "shard-*.tar").filter(lambda row: True), 4)


def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.01)


def next_group(name):
    """Rank 1 comes first, and so would reach the old group's server if that were still running."""
    dist.destroy_process_group()
    if rank:
        wait_for(name)
    else:
        (folder / name).touch()
        time.sleep(0.3)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))


def same_loader_in_two_groups():
    loader = new_loader()
    first = batches(loader)
    dist.barrier()
    next_group("same loader")
    return [first, batches(loader)]


def state_of_a_running_pass():
    loader, resumed = new_loader(), new_loader()
    running = iter(loader)
    seen = batches(islice(running, 2))
    dist.barrier()
    next_group("running pass")
    state = [None if rank else loader.state_dict()]
    dist.broadcast_object_list(state)
    resumed.load_state_dict(state[0])
    return seen + batches(resumed)


def slow_to_read_its_verdicts():
    stock = StepBarrier.await_verdict
    StepBarrier.await_verdict = lambda *arguments: (time.sleep(0.1 * rank), stock(*arguments))[1]
    seen = batches(new_loader())
    StepBarrier.await_verdict = stock
    next_group("slow")
    return seen


def interrupted():
    """Rank 1 only goes on once rank 0's wait for it has ended."""
    running = iter(new_loader())
    next(running)
    if rank:
        wait_for("interrupted")
        return len(list(running))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        next(running)
    except KeyboardInterrupt:
        (folder / "interrupted").touch()
        return "interrupted"


dist.init_process_group("gloo")
run_all(
    {
        "same loader": same_loader_in_two_groups,
        "running pass": state_of_a_running_pass,
        "slow rank": slow_to_read_its_verdicts,
        "interrupted": interrupted,
        "after an interrupt": lambda: batches(new_loader()),
    },
    folder,
)
