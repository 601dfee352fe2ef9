"""One rank on each of two hosts. The first host also serves the shards."""

import json
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from support.hub_mock import HubMock
from support.shards import load

import hf_shardsafe

folder, address = sys.argv[1:]
first = os.environ["RANK"] == "0"
with HubMock(folder, host=address) if first else nullcontext() as hub:
    urls = [hub and f"{hub.files_url}/shard-{{000..002}}.tar"]
    if first:  # only this host has the index in its cache
        len(load(urls[0], index="build"))
    dist.init_process_group("gloo")
    dist.broadcast_object_list(urls)
    results = {}
    for name, options in {
        "bytes": {"limits": {"remote_scan_bytes": 0}},
        "scan": {},
        "build": {"index": "build"},
    }.items():
        results[name] = []
        for batch in hf_shardsafe.DataLoader(load(urls[0], **options).shuffle(seed=0), batch_size=8, num_workers=1):
            dist.all_reduce(torch.ones(1))
            results[name].append(batch["cls"].tolist())
    dist.barrier()
print(json.dumps(results))
dist.destroy_process_group()
