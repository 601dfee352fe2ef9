"""torchrun --nproc-per-node 4 train_trainer.py SHARDS OUTPUT [CHECKPOINT]

The dataset has a length, so no max_steps is needed. The mixin makes a resume seek.
"""

import sys

import digits
import torch
from transformers import Trainer, TrainingArguments

import hf_shardsafe


class SeekingTrainer(hf_shardsafe.TrainerMixin, Trainer):
    pass


def train(shards: str, output: str, checkpoint: str | None = None, trainer: type = SeekingTrainer) -> None:
    arguments = TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=8,
        dataloader_num_workers=2,
        save_steps=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    )
    trainer(digits.Model(), arguments, train_dataset=digits.load(shards)).train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    train(*sys.argv[1:])
    digits.leave_job()
