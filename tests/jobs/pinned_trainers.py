"""TrainerMixin and Lightning with `num_streams`: three ranks stop at a checkpoint, and two go on from it.

tests/integrations/test_pinned_trainers.py compares what they trained on with one process's batches.
"""

import os
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch  # noqa: F401 - once, for all ranks
import torch._dynamo
import torch.distributed.nn  # noqa: F401 - imported later, it would keep the process group alive
from accelerate import Accelerator
from scenarios import fork_ranks, run_all
from support.lightning_runs import labels, make_model, make_trainer
from support.shards import flat, load
from support.trainer_runs import Seeking, trainer_for

from hf_shardsafe import DataLoader

folder = Path(sys.argv[1])


class Pinned(Seeking):
    loader_options = {"num_streams": 6}  # noqa: RUF012


def records(name):
    dataset = load(folder / "shard-*.tar").shuffle(seed=0)
    return dataset.filter(lambda row: row["cls"] < 60 or row["cls"] % 3) if name == "filtered" else dataset


def with_trainer(name, ranks, resumes):
    options = {"accumulation": 6 // ranks, "max_steps": 6 if resumes else 2, "save_steps": 2}
    trainer = trainer_for(records(name), folder / name, Pinned, **options)
    trainer.train(resumes)
    return trainer.model.batches


def with_lightning(name, ranks, resumes):
    model = make_model(loaders=lambda: DataLoader(records(name), 4, collate_fn=labels, num_streams=6))
    trainer = make_trainer(accumulate_grad_batches=6 // ranks, max_epochs=1, max_steps=-1 if resumes else 2)
    trainer.fit(model, ckpt_path=folder / f"{name}.ckpt" if resumes else None)
    trainer.save_checkpoint(folder / f"{name}-{ranks}.ckpt" if resumes else folder / f"{name}.ckpt", weights_only=False)
    return flat(batches for _, batches in model.steps[2 * resumes :])


for ranks, resumes in [(3, False), (2, True)]:
    if job := os.fork():
        if os.waitpid(job, 0)[1]:
            sys.exit(f"The job of {ranks} ranks has failed.")
        continue
    fork_ranks(ranks)
    Accelerator(cpu=True)
    scenarios = {
        f"{run.__name__} {name}": partial(run, name, ranks, resumes)
        for run in (with_trainer, with_lightning)
        for name in ("counted", "filtered")
    }
    (results := folder / f"{ranks} ranks").mkdir(exist_ok=True)
    run_all(scenarios, results)
    break
