"""Four ranks that are given no RANK, as under SLURM, and start their group late. test_late_group.py judges them."""

import os
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn  # noqa: F401 - imported later, it would keep the process group alive
from scenarios import fork_ranks, run_all, trained
from support.checkpoints import JOB_CASES, LOADERS, PIPELINES, through_checkpoint
from support.shards import batches, load

from hf_shardsafe import DataLoader

folder = Path(sys.argv[1])
FILES = str(folder / "shard-*.tar")
rank = fork_ranks(4)
del os.environ["RANK"], os.environ["WORLD_SIZE"]

peeked = {
    "counted": DataLoader(PIPELINES["shuffled"](FILES), 4),
    "open seed": DataLoader(load(FILES).shuffle(), 4),
    "filtered": DataLoader(PIPELINES["filtered"](FILES), 4),
    "persistent": DataLoader(PIPELINES["shuffled"](FILES), 4, num_workers=1, persistent_workers=True),
    "steps_per_epoch": DataLoader(PIPELINES["shuffled"](FILES), 4, steps_per_epoch=13),
}
for loader in peeked.values():
    next(iter(loader))
dist.init_process_group("gloo", rank=rank, world_size=4)


def checkpoint(loader, pipeline):
    return through_checkpoint(lambda: LOADERS[loader](PIPELINES[pipeline](FILES)), 3, folder / f"{loader} {pipeline}")


def save_for_others(pipeline):
    loader = LOADERS["ours"](PIPELINES[pipeline](FILES))
    seen = batches(islice(running := iter(loader), 3))
    dcp.save({"loader": loader}, checkpoint_id=folder / f"for others {pipeline}")
    running.close()
    return seen


def replicas():
    """Forked ranks share all that was made at import."""
    return trained(DataLoader(PIPELINES["filtered"](FILES), 4, rank=rank // 2, world_size=2))


run_all(
    {
        **{f"peek {name}": partial(trained, loader) for name, loader in peeked.items()},
        **{f"{loader} {pipeline}": partial(checkpoint, loader, pipeline) for loader, pipeline in JOB_CASES},
        **{f"for others {name}": partial(save_for_others, name) for name in ("shuffled", "filtered", "no index")},
        "replicas": replicas,
    },
    folder,
)
