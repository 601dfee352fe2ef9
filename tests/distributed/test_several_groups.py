"""One job of two ranks that destroys its group, and is interrupted. tests/jobs/several_groups.py is its script."""

import pytest
from support.launch import JOBS, outcomes_of, python
from support.shards import flat, write_shards

pytestmark = pytest.mark.slow

EVERYTHING = list(range(40))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    write_shards(folder, [40])
    python(JOBS / "several_groups.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    return outcomes_of(folder, 2)


def test_a_loader_goes_on_in_a_second_group_on_the_same_port(job):
    for epoch in zip(*job("same loader"), strict=True):
        assert sorted(flat(flat(epoch))) == EVERYTHING


def test_a_running_pass_has_its_state_after_the_group_is_destroyed(job):
    assert sorted(flat(flat(job("running pass")))) == EVERYTHING


def test_the_store_lasts_until_a_slow_rank_has_ended_its_pass(job):
    assert sorted(flat(flat(job("slow rank")))) == EVERYTHING


def test_ctrl_c_ends_a_wait_for_another_rank_and_stops_that_rank_too(job):
    assert job("interrupted") == ["interrupted", 0]
    assert "Rank 0 left the loop" in job("interrupted", "warnings")[1][0]
    assert sorted(flat(flat(job("after an interrupt")))) == EVERYTHING
