"""One job of four ranks: a peek before its group starts, and checkpoints. tests/jobs/late_group.py is its script."""

import pytest
import torch.distributed.checkpoint as dcp
from support.checkpoints import JOB_CASES, LOADERS, PIPELINES
from support.launch import JOBS, outcomes_of, python
from support.shards import batches, flat, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

EVERYTHING = set(range(203))
FILTERED = {number for number in EVERYTHING if number % 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("late")
    write_shards(folder, [120, 60, 20, 3])
    python(JOBS / "late_group.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    return folder


@pytest.fixture
def job(folder):
    return outcomes_of(folder, 4)


@pytest.mark.parametrize("name", ["counted", "open seed", "filtered", "persistent", "steps_per_epoch"])
def test_a_peek_before_the_group_starts_changes_nothing(job, name):
    ranks, expected = job(f"peek {name}"), FILTERED if name == "filtered" else EVERYTHING
    assert len({len(steps) for steps in ranks}) == 1
    assert set(flat(flat(ranks))) == expected
    assert len(flat(flat(ranks))) < len(expected) + 16


@pytest.mark.parametrize(("loader", "pipeline"), JOB_CASES)
def test_one_checkpoint_resumes_every_rank(job, loader, pipeline):
    for expected, resumed in job(f"{loader} {pipeline}"):
        assert resumed == expected != []


@pytest.mark.parametrize("pipeline", ["shuffled", "filtered", "no index"])
def test_the_checkpoint_of_four_ranks_resumes_on_one(job, folder, pipeline):
    loader = LOADERS["ours"](PIPELINES[pipeline](str(folder / "shard-*.tar")))
    dcp.load({"loader": loader}, checkpoint_id=folder / f"for others {pipeline}")
    seen = flat(flat(job(f"for others {pipeline}"))) + flat(batches(loader))
    assert sorted(seen) == sorted(FILTERED if pipeline == "filtered" else EVERYTHING)


def test_forked_replicas_get_the_same_batches(job):
    first, its_twin, second, last = job("replicas")
    assert (first, second) == (its_twin, last)
    assert set(flat(first + second)) == FILTERED
