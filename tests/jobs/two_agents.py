"""One rank under each of two torchrun agents. Rank 1 dies once, and the job continues from its checkpoint."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from support.shards import load

import hf_shardsafe

folder = Path(sys.argv[1])
checkpoint = folder / "state.json"
is_first_attempt = not checkpoint.exists()

# torch's own keys must not be those of the attempt before, and the agents' restart counts may differ.
store, rank, world_size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(str(is_first_attempt), store), rank=rank, world_size=world_size)

dataset = load(str(folder / "shard-*.tar"), limits={"wait_seconds": 40}).shuffle(seed=0)
loader = hf_shardsafe.DataLoader(dataset.filter(lambda row: row["cls"] % 5), batch_size=4)
if not is_first_attempt:
    loader.load_state_dict(json.loads(checkpoint.read_text()))
for step, batch in enumerate(loader, 1):
    dist.all_reduce(torch.ones(1))
    entry = {"restarts": os.environ["TORCHELASTIC_RESTART_COUNT"], "records": batch["cls"].tolist()}
    with open(folder / f"rank{rank}.jsonl", "a") as log:
        print(json.dumps(entry), file=log)
    if is_first_attempt and step == 3:
        if rank == 0:
            checkpoint.write_text(json.dumps(loader.state_dict()))
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(200)  # as in a collective that does not notice: its agent restarts it without counting that
dist.barrier()
dist.destroy_process_group()
