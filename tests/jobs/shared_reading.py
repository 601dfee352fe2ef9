"""What each rank reads for a `take` after a filter, and for a `len` that comes from a file beside each shard."""

import json
import sys

import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from support.shards import load, numbers

from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import traffic

folder, counted_shards = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

dataset = load(f"{folder}/*.tar", index="off").filter(lambda row: row["cls"] % 3).take(900)
before = traffic.total
result = {"rows": numbers(iter(split_dataset_by_node(dataset, rank, world))), "bytes": traffic.total - before}

dataset, read = load(counted_shards, limits={"remote_scan_bytes": 0}), []
Session.read_if_present = lambda *args, real=Session.read_if_present: read.append(args[1].url) or real(*args)
dist.barrier()
result |= {"length": len(dataset), "stats_files": len(read)}

results = [None] * world
dist.all_gather_object(results, result)
if not rank:
    print(json.dumps(results))
dist.destroy_process_group()
