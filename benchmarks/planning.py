"""One consumer's plan for 10 billion shuffled records in 100,000 shards, on 4,096 ranks x 8 workers."""

import time
import tracemalloc

import numpy as np

from hf_shardsafe.plan.schedule import EpochPlan, Topology
from hf_shardsafe.plan.shuffle import SEEKING_LANES, LocalOrder, block_length, cut_blocks, scatter

SHARDS, RECORD_BYTES = 100_000, 35_000
JOB = Topology(4096, 8, 32, "pad")
HISTORIES = {
    "a fresh epoch": [],
    "resumed after two other topologies": [
        (Topology(3000, 6, 64, "pad"), 9000),
        (Topology(5000, 8, 16, "pad"), 20_000),
    ],
}


def plan(counts, history):
    """Every window of one consumer, with the records that it takes from each block."""
    total = int(counts.sum())
    line = scatter(cut_blocks(counts, np.ones(SHARDS, bool), block_length(total, SHARDS, total * RECORD_BYTES)), (3,))
    epoch, planned = EpochPlan(total, history, JOB), 0
    for scope, start, stop in epoch.reads(2048, 5, 0):
        start, stop = start - scope[0], stop - scope[0]
        for group in LocalOrder(line.between(*scope), 1, 1000, SEEKING_LANES).groups(start, stop):
            planned += sum(len(group.records(window, start, stop)) for window in group.covering(start, stop))
    if planned != epoch.schedule.delivered(2048)[5]:
        raise SystemExit("The plan does not cover the consumer's share.")
    return planned


def run(root):
    counts = 100_000 + np.random.default_rng(0).integers(0, 2000, SHARDS)
    print(f"\nPlanning {counts.sum():,} records for one of {JOB.world_size * JOB.num_workers:,} consumers")
    for name, history in HISTORIES.items():
        start = time.perf_counter()
        records = plan(counts, history)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        plan(counts, history)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {name:36}{seconds:6.2f} s {peak / 1e6:5.0f} MB   ({records:,} records)")
