"""A record's draws in a real job are those that one process gives it. tests/jobs/seeded_maps.py is the job."""

import json

import pytest
from support.draws import PIPELINES, pairs
from support.launch import JOBS, torchrun
from support.shards import flat, write_shards

from hf_shardsafe import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeded")
    write_shards(folder, [50, 30, 20, 3])
    torchrun(3, JOBS / "seeded_maps.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    return folder


def by_rank(folder, name, part):
    return [json.loads((folder / f"rank{rank}.json").read_text())[name][part] for rank in range(3)]


def alone(folder, name):
    dataset = PIPELINES[name](folder)
    dataset.set_epoch(1)
    return sorted(pairs(dataset))


@pytest.mark.parametrize("name", PIPELINES)
def test_ranks_and_workers_draw_as_one_process_does(folder, name):
    expected = alone(folder, name)
    assert len({draw for _, draw in expected}) == len(expected) >= 36
    assert sorted(flat(flat(by_rank(folder, name, "batches")))) == expected
    assert name != "lopsided" or any(by_rank(folder, name, "rebalanced"))


def test_a_resume_on_another_topology_goes_on_with_the_same_draws(folder):
    loader = DataLoader(PIPELINES["lopsided"](folder), 5, num_workers=3, collate_fn=pairs, timeout=120)
    loader.load_state_dict(by_rank(folder, "stopped", "state")[0])
    before, after = flat(flat(by_rank(folder, "stopped", "batches"))), flat(loader)
    assert before
    assert after
    assert sorted(before + after) == alone(folder, "lopsided")
