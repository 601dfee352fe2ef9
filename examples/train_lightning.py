"""torchrun --nproc-per-node 4 train_lightning.py SHARDS OUTPUT [CHECKPOINT]

Each checkpoint holds the loader's position, and resumes there on any number of ranks.
"""

import os
import sys

import digits
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import hf_shardsafe


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = digits.Model()

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def train(dataset, output: str, checkpoint: str | None = None, steps_per_epoch: int | None = None) -> None:
    loader = hf_shardsafe.DataLoader(dataset, batch_size=8, num_workers=2, steps_per_epoch=steps_per_epoch)
    trainer = lightning.Trainer(
        max_epochs=2,
        strategy="ddp",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        callbacks=[ModelCheckpoint(output, "{step}", every_n_train_steps=1, save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), loader, ckpt_path=checkpoint)


if __name__ == "__main__":
    train(digits.load(sys.argv[1]), *sys.argv[2:4])
    digits.leave_job()
