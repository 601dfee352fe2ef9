"""Lightning runs whose model remembers the batches that it was trained on, also through a checkpoint."""

from importlib import import_module
from itertools import count

import torch
import torch.distributed as dist

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def labels(rows):
    return [row["cls"] for row in rows]


def make_trainer(package="lightning.pytorch", **options):
    if dist.is_initialized():
        options.update(strategy="ddp", devices=dist.get_world_size())
    return import_module(package).Trainer(**{"enable_checkpointing": False, **QUIET, **options})


def make_model(package="lightning.pytorch", loaders=None, validation=None, by_iterator=False, asks_for_steps=False):
    class Model(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            #: Each optimizer step's epoch and batches.
            self.steps, self.accumulated, self.validated = [], [], []

        def training_step(self, batch):
            self.accumulated.append(batch)
            return self.weight.sum()

        def on_before_optimizer_step(self, optimizer):
            self.steps.append([self.current_epoch, self.accumulated])
            self.accumulated = []

        def on_train_epoch_start(self):
            self.accumulated = []

        def on_save_checkpoint(self, checkpoint):
            checkpoint["steps"] = list(self.steps)

        def on_load_checkpoint(self, checkpoint):
            self.steps = checkpoint["steps"]

        def configure_optimizers(self):
            if asks_for_steps:  # as for a learning rate schedule, which makes the loaders before the resume
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    by_batch = Model.training_step
    if by_iterator:
        Model.training_step = lambda self, dataloader_iter: by_batch(self, next(dataloader_iter)[0])
    if loaders:
        Model.train_dataloader = lambda self: loaders()
    if validation:
        Model.val_dataloader = lambda self: validation()
        Model.validation_step = lambda self, batch: self.validated.append([self.current_epoch, batch])
    return Model()


def saving_at(hooks, folder, package="lightning.pytorch"):
    """A callback that saves in each of these hooks, and the list of its files."""
    paths, numbers = [], count()

    def saver(hook):
        def save(self, trainer, *_):
            if not trainer.sanity_checking:
                paths.append(f"{folder}/{next(numbers)}-{hook}.ckpt")
                trainer.save_checkpoint(paths[-1], weights_only=False)

        return save

    return type("Saver", (import_module(package).Callback,), {hook: saver(hook) for hook in hooks})(), paths


def fit(loaders, checkpoint=None, package="lightning.pytorch", **options):
    """The trained model. `loaders` and `validation` are functions that make them."""
    own = {name: options.pop(name) for name in ("validation", "by_iterator", "asks_for_steps") if name in options}
    model = make_model(package, loaders, **own)
    make_trainer(package, **options).fit(model, ckpt_path=checkpoint)
    return model
