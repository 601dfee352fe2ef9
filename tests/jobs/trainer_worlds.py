"""TrainerMixin on one world size after another, each resuming the last one's checkpoint.

tests/integrations/test_trainer_resume.py judges what they trained on.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch._dynamo
import torch.distributed.nn  # noqa: F401 - imported later, it would keep the process group alive
from accelerate import Accelerator
from scenarios import fork_ranks, run_all
from support.shards import load
from support.trainer_runs import WORLDS, trainer_for
from transformers import Trainer, TrainerCallback

folder = Path(sys.argv[1])


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def trained(world, name, **options):
    dataset = load(folder / "shard-*.tar").shuffle(seed=0)
    if name == "filtered":
        dataset = dataset.filter(lambda row: row["cls"] < 60 or row["cls"] % 3)
    shape = {"batch_size": world.batch_size, "accumulation": world.accumulation}
    trainer = trainer_for(dataset, folder / name, ignore_data_skip=world.ignores_data_skip, **shape, **options)
    trainer.add_callback(Stop(world.last_step))
    trainer.train(world is not WORLDS[0])
    return trainer.model.batches


for world in WORLDS:
    if job := os.fork():
        if os.waitpid(job, 0)[1]:
            sys.exit(f"The job of {world.ranks} ranks has failed.")
        continue
    fork_ranks(world.ranks)
    Accelerator(cpu=True)
    scenarios = {
        "counted": partial(trained, world, "counted", num_train_epochs=2),
        "filtered": partial(trained, world, "filtered", max_steps=18),
    }
    if world is WORLDS[1]:
        scenarios["without the mixin"] = partial(trained, world, "counted", trainer_class=Trainer, num_train_epochs=2)
    (results := folder / f"world {WORLDS.index(world)}").mkdir(exist_ok=True)
    run_all(scenarios, results)
    break
