"""torchrun --standalone --nproc-per-node 4 --max-restarts 3 train_ddp.py SHARDS CHECKPOINT

It continues from CHECKPOINT if that exists, on any number of ranks. Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for
torchrun, or the ranks of a restart may look for each other at the addresses of the attempt before.
"""

import os
import sys
from pathlib import Path

import digits
import torch
import torch.distributed as dist

import hf_shardsafe


def train(shards: str, checkpoint: Path, epochs: int = 2) -> None:
    dist.init_process_group("gloo")
    loader = hf_shardsafe.DataLoader(digits.load(shards), batch_size=8, num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(digits.Model())
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    while loader.epoch < epochs:
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            if dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
    digits.leave_job()
