"""torchrun --nproc-per-node 4 train_accelerate.py SHARDS [dispatch]

Give Accelerate the whole dataset. Without "dispatch", each rank reads its own part.
"""

import sys

import digits
import torch
from accelerate import Accelerator, DataLoaderConfiguration


def train(shards: str, dispatch: bool, epochs: int = 2) -> None:
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=config)
    model = digits.Model()
    loader = torch.utils.data.DataLoader(digits.load(shards), batch_size=8, num_workers=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()


if __name__ == "__main__":
    train(sys.argv[1], dispatch=sys.argv[2:] == ["dispatch"])
    digits.leave_job()
