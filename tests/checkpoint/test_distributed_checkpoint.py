"""Every kind of state through `torch.distributed.checkpoint`, in one process. tests/distributed has several."""

import pytest
from support.checkpoints import LOADERS, PIPELINES, through_checkpoint
from support.shards import load, numbers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("loader", ["ours", "steps_per_epoch", "torchdata"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_loader_resumes(uneven, tmp_path, pipeline, loader, steps):
    expected, resumed = through_checkpoint(lambda: LOADERS[loader](PIPELINES[pipeline](uneven)), steps, tmp_path / "c")
    assert resumed == expected != []


@pytest.mark.parametrize("pipeline", ["shuffled", "filtered"])
@pytest.mark.parametrize("loader", ["ours, workers", "torchdata, workers"])
def test_a_loader_with_workers_resumes(uneven, tmp_path, pipeline, loader):
    expected, resumed = through_checkpoint(lambda: LOADERS[loader](PIPELINES[pipeline](uneven)), 3, tmp_path / "c")
    assert resumed == expected != []


def test_a_partial_load_does_not_start_over(uneven, tmp_path):
    def make():
        return LOADERS["ours"](PIPELINES["filtered"](uneven))

    expected, resumed = through_checkpoint(make, 3, tmp_path / "c", allow_partial_load=True)
    assert resumed == expected != []


def test_a_dataset_resumes_in_a_later_epoch(uneven, tmp_path):
    import torch.distributed.checkpoint as dcp

    dataset, fresh = (load(uneven).shuffle(seed=0) for _ in range(2))
    dataset.set_epoch(3)
    rows = iter(dataset)
    next(rows)
    dcp.save({"data": dataset}, checkpoint_id=tmp_path / "c")
    dcp.load({"data": fresh}, checkpoint_id=tmp_path / "c")
    assert fresh.epoch == 3
    assert numbers(fresh) == numbers(rows)
