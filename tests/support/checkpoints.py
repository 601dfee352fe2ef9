"""The kinds of state that a `torch.distributed.checkpoint` has to hold."""

from itertools import islice

import torch.distributed.checkpoint as dcp
from datasets import interleave_datasets
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

from hf_shardsafe import DataLoader
from hf_shardsafe.distributed import job
from support.shards import batches, load


def _labels(files, **options):
    return load(files, **options).select_columns("cls")


def _doubled(batch):
    return {"cls": [number + offset for number in batch["cls"] for offset in (0, 1000)]}


PIPELINES = {
    "plain": _labels,
    "shuffled": lambda files: _labels(files).shuffle(seed=0, buffer_size=10),
    "filtered": lambda files: _labels(files).shuffle(seed=0, buffer_size=10).filter(lambda row: row["cls"] % 4),
    "no index": lambda files: _labels(files, index="off").shuffle(seed=0, buffer_size=10),
    "batched map": lambda files: _labels(files).map(_doubled, batched=True, batch_size=5),
    "endless mix": lambda files: interleave_datasets(
        [_labels(files).repeat(None), _labels(files, index="off").repeat(None)], [0.7, 0.3], seed=0
    ),
}
LOADERS = {
    "ours": lambda dataset: DataLoader(dataset, 4),
    "ours, workers": lambda dataset: DataLoader(dataset, 4, num_workers=2),
    "steps_per_epoch": lambda dataset: DataLoader(dataset, 4, steps_per_epoch=5),
    "torchdata": lambda dataset: StatefulDataLoader(split_dataset_by_node(dataset, *job.live()), 4),
    "torchdata, workers": lambda dataset: StatefulDataLoader(
        split_dataset_by_node(dataset, *job.live()), 4, num_workers=2
    ),
}
#: For a job of several ranks.
JOB_CASES = [
    *((loader, pipeline) for loader in ("ours", "steps_per_epoch", "torchdata") for pipeline in PIPELINES),
    ("ours, workers", "filtered"),
    ("torchdata, workers", "filtered"),
]


def through_checkpoint(make_loader, steps, folder, **load_options):
    """The batches after `steps` steps: of the loader that saved, and of a fresh one that has loaded."""
    loader = make_loader()
    running = iter(loader)
    list(islice(running, steps))
    dcp.save({"loader": loader}, checkpoint_id=folder)
    expected = batches(islice(running, 30))
    del running
    fresh = make_loader()
    dcp.load({"loader": fresh}, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**load_options))
    return expected, batches(islice(fresh, 30))
