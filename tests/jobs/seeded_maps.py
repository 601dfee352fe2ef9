"""Three ranks with two workers each run seeded maps, and write down every record's draw."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from support.draws import PIPELINES, pairs

from hf_shardsafe import DataLoader
from hf_shardsafe.loading.rebalancing import Referee

folder = Path(sys.argv[1])
dist.init_process_group("gloo")

new_cuts, cut_again = [], Referee._rebalanced
Referee._rebalanced = lambda *arguments: new_cuts.append(moved := cut_again(*arguments)) or moved


def run(pipeline, steps=None):
    new_cuts.clear()
    loader = DataLoader(pipeline(folder), 4, num_workers=2, collate_fn=pairs, timeout=120)
    loader.set_epoch(1)
    batches = list(islice(loader, steps))
    return {"batches": batches, "state": loader.state_dict(), "rebalanced": any(new_cuts)}


results = {name: run(pipeline) for name, pipeline in PIPELINES.items()}
results["stopped"] = run(PIPELINES["lopsided"], steps=7)
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
