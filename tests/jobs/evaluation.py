"""Evaluation under Accelerate and Trainer, on four ranks. tests/integrations/test_evaluation.py judges it."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard, prepare_data_loader
from datasets.distributed import split_dataset_by_node
from scenarios import fork_ranks, run_all
from support.evaluation_cases import ACCELERATE, TRAINER
from support.shards import batches, load
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import hf_shardsafe

folder = Path(sys.argv[1])
FILES = str(folder / "shard-*.tar")
fork_ranks(4)
Accelerator(cpu=True)
rank, world = dist.get_rank(), dist.get_world_size()


def mesh():
    return DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp_shard", "tp"))


def raise_if_in(bad, row):
    if row["cls"] in bad:
        raise ValueError("a bad record")


def dataset_of(case):
    dataset = load(FILES, columns=["cls"], max_error_rate=1.0, **case.options).select_columns("cls")
    if case.records < 53:
        dataset = dataset.take(case.records)
    if case.bad:
        dataset = dataset.map(partial(raise_if_in, case.bad), on_error="skip")
    if case.shuffled:
        dataset = dataset.shuffle(seed=rank, buffer_size=7)
    return dataset.filter(lambda row: case.keeps(row["cls"])) if case.keeps else dataset


def accelerator_for(dispatch, **config):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch, **config))


def gathered(case):
    accelerator = accelerator_for(case.dispatch, **case.config)
    accelerator.state.device_mesh = mesh() if case.mesh else None
    make = DataLoader if case.ours is None else partial(hf_shardsafe.DataLoader, **case.ours)
    loader = accelerator.prepare(make(dataset_of(case), case.batch_size, num_workers=case.workers))
    accelerator.state.device_mesh = None
    return [number for batch in loader for number in accelerator.gather_for_metrics(batch["cls"]).tolist()]


class Model(torch.nn.Module):
    """Predicts each record's number. The loss is their mean."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels):
        return {"loss": (labels * self.weight).mean(), "logits": labels[:, None] * self.weight}


class ExactTrainer(hf_shardsafe.TrainerMixin, Trainer):
    pass


def evaluated(case):
    seen = []

    def compute_metrics(prediction, compute_result=True):
        seen.extend(np.asarray(prediction.label_ids).tolist())
        return {"rows": len(seen)} if compute_result else {}

    arguments = TrainingArguments(
        str(folder / "output"),
        per_device_eval_batch_size=case.batch_size,
        dataloader_num_workers=case.workers,
        accelerator_config={"dispatch_batches": case.dispatch},
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **case.config,
    )
    dataset = dataset_of(case).rename_column("cls", "labels")
    trainer = (ExactTrainer if case.mixin else Trainer)(Model(), arguments, compute_metrics=compute_metrics)
    metrics, labels = trainer.evaluate(dataset), seen[:]
    predicted = trainer.predict(dataset).predictions.ravel().tolist()
    is_restored = trainer.accelerator.gather_for_metrics.__qualname__ == "Accelerator.gather_for_metrics"
    return {
        "is_restored": is_restored,
        "labels": labels,
        "rows": metrics["eval_rows"],
        "loss": metrics["eval_loss"],
        "predicted": predicted,
    }


def training_may_gather():
    """Two steps of an uneven dataset, and a gather after the loop was left."""
    accelerator, model = accelerator_for(False), Model()
    loader = DataLoader(load(FILES).select_columns("cls").filter(lambda row: row["cls"] % 5), 2)
    model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    sizes = []
    for gathers in (True, False):
        model.train()
        for _, batch in zip(range(2), loader, strict=False):
            sizes += [len(accelerator.gather_for_metrics(batch["cls"]))] if gathers else []
            accelerator.backward(model(batch["cls"])["loss"])
    model.eval()
    sizes.append(len(accelerator.gather_for_metrics(torch.ones(1))))
    accelerator.free_memory()
    return sizes


def ready_made_batches(records):
    rows = load(FILES).select_columns("cls").take(records)
    accelerator = accelerator_for(False)
    loader = accelerator.prepare(DataLoader(rows.batch(7).with_format("torch"), None))
    return [accelerator.gather_for_metrics(batch["cls"]).tolist() for batch in loader]


def stateful_resume():
    def prepared():
        accelerator = accelerator_for(False, use_stateful_dataloader=True)
        return accelerator.prepare(DataLoader(load(FILES).select_columns("cls").shuffle(seed=0), 5))

    loader, resumed, whole, states = prepared(), prepared(), [], []
    for batch in loader:
        whole.append(batch["cls"].tolist())
        states.append(loader.state_dict())
    resumed.load_state_dict(states[0])
    return [whole, batches(resumed)]


def our_loader_resumes():
    """Rank 0's state, under `split_batches`. Accelerate has fetched a batch more by then."""

    def prepared():
        dataset = load(FILES).select_columns("cls").filter(lambda row: True)
        return accelerator_for(None, split_batches=True).prepare(hf_shardsafe.DataLoader(dataset, 12))

    loader, resumed, whole, states = prepared(), prepared(), [], []
    for batch in loader:
        whole.append(batch["cls"].tolist())
        states.append(None if rank else loader.state_dict())
    dist.broadcast_object_list(states)
    resumed.load_state_dict(states[1])
    return [whole, batches(resumed)]


def on_a_mesh(dataset):
    loader = prepare_data_loader(DataLoader(dataset.select_columns("cls"), 2), torch_device_mesh=mesh())
    return [len(loader), batches(loader), batches(loader)]


class OwnDispatcher(DataLoaderDispatcher):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


class OwnShard(IterableDatasetShard):
    def __iter__(self):
        yield from self.dataset


def split_twice(wrap):
    return batches(wrap(split_dataset_by_node(load(FILES).select_columns("cls"), rank, world)))


run_all(
    {
        **{f"accelerate {name}": partial(gathered, case) for name, case in ACCELERATE.items()},
        **{f"trainer {name}": partial(evaluated, case) for name, case in TRAINER.items()},
        "training may gather": training_may_gather,
        "ready-made batches": partial(ready_made_batches, 53),
        "whole ready-made batches": partial(ready_made_batches, 49),
        "stateful resume": stateful_resume,
        "our loader resumes": our_loader_resumes,
        "mesh": lambda: on_a_mesh(load(FILES).shuffle(seed=0)),
        "twice on a mesh": lambda: on_a_mesh(split_dataset_by_node(load(FILES), rank // 2, 2)),
        "twice by a dispatcher": partial(split_twice, lambda part: OwnDispatcher(part, batch_size=4)),
        "twice by a shard": partial(split_twice, lambda part: DataLoader(OwnShard(part, 4, False, world, rank), 4)),
    },
    folder,
)
