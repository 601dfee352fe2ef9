"""Training with transformers' Trainer on numbered records."""

from typing import NamedTuple

import torch
from transformers import Trainer, TrainingArguments

from hf_shardsafe import TrainerMixin


class World(NamedTuple):
    ranks: int
    batch_size: int
    accumulation: int
    last_step: int | None
    ignores_data_skip: bool = False


#: tests/jobs/trainer_worlds.py runs them in this order. The first two have the same global batch.
WORLDS = [World(2, 6, 1, 3), World(3, 2, 2, 10), World(2, 5, 3, None, ignores_data_skip=True)]


class Recorder(torch.nn.Module):
    """Keeps its batches. `weights[n]` stays 0 until an optimizer step has trained on record n."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(200))
        self.batches, self.draws = [], []

    def forward(self, labels):
        self.batches.append(labels.tolist())
        self.draws.append(float(torch.rand(())))
        return {"loss": -self.weights[labels].sum()}


class Seeking(TrainerMixin, Trainer):
    pass


def trainer_for(dataset, output, trainer_class=Seeking, batch_size=4, accumulation=1, **options):
    defaults = {"num_train_epochs": 1, "save_strategy": "steps" if "save_steps" in options else "no"}
    arguments = TrainingArguments(
        str(output),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **{**defaults, **options},
    )
    dataset = dataset.select_columns("cls").rename_column("cls", "labels")
    return trainer_class(Recorder(), arguments, train_dataset=dataset)


def train(dataset, output, checkpoint=None, **options):
    """The Trainer, once it has trained."""
    trainer = trainer_for(dataset, output, **options)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def trained_on(trainer):
    """The records that have reached the weights, also before a resume."""
    return trainer.model.weights.nonzero().ravel().tolist()
