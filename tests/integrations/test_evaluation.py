"""One job of four ranks under Accelerate and Trainer. tests/jobs/evaluation.py holds its scenarios."""

from statistics import mean

import pytest
from support.evaluation_cases import ACCELERATE, TRAINER
from support.launch import JOBS, outcomes_of, python
from support.shards import flat, write_shards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    write_shards(folder, [27, 26])
    python(JOBS / "evaluation.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    return outcomes_of(folder, 4)


def unexpected_warnings(job, name):
    return [warning for warning in flat(job(name, "warnings")) if not warning.startswith("Skipped")]


def assert_refused(job, name, words):
    assert all(words in (error or "") for error in job(name, "error"))


@pytest.mark.parametrize("name", ACCELERATE)
def test_gather_for_metrics_gives_each_record_once(job, name):
    case, name = ACCELERATE[name], f"accelerate {name}"
    if case.refused_for:
        assert_refused(job, name, case.refused_for)
    else:
        assert list(map(sorted, job(name))) == [case.expected] * 4
        assert not unexpected_warnings(job, name)


@pytest.mark.parametrize("name", TRAINER)
def test_trainer_evaluates_and_predicts_each_record_once(job, name):
    case, name = TRAINER[name], f"trainer {name}"
    sees_padding = name in ("trainer own share", "trainer dispatch")
    for rank in job(name):
        assert sorted(rank["labels"]) == sorted(rank["predicted"]) == case.expected
        assert rank["rows"] == len(case.expected)
        assert case.dispatch is False or rank["predicted"] == case.expected
        assert rank["loss"] == pytest.approx(mean(case.expected), rel=0.02 if sees_padding else 1e-6)
        assert rank["is_restored"]
    assert not unexpected_warnings(job, name)


def test_a_training_loop_may_gather_from_uneven_ranks(job):
    assert job("training may gather") == [[8, 8, 4]] * 4


def test_a_short_batch_from_the_dataset_is_refused(job):
    assert_refused(job, "ready-made batches", "ds.batch()")


def test_a_repeated_batch_from_the_dataset_is_left_out(job):
    assert [sorted(flat(steps)) for steps in job("whole ready-made batches")] == [list(range(49))] * 4


def test_accelerates_stateful_loader_resumes(job):
    assert all(resumed == whole[1:] for whole, resumed in job("stateful resume"))


def test_our_prepared_loader_resumes_from_the_state_of_rank_0(job):
    for whole, resumed in job("our loader resumes"):
        assert (len(whole[0]), resumed) == (3, whole[2:])


def test_a_mesh_splits_among_its_data_parallel_ranks(job):
    first, its_twin, second, last = job("mesh")
    assert (first, second) == (its_twin, last)
    for epoch in (1, 2):
        assert len(first[epoch]) == len(second[epoch]) == first[0] == second[0] == 14
        assert set(flat(first[epoch] + second[epoch])) == set(range(53))
    assert set(flat(first[1])) & set(flat(second[2]))


@pytest.mark.parametrize("name", ["twice on a mesh", "twice by a dispatcher", "twice by a shard"])
def test_a_second_split_is_refused(job, name):
    assert_refused(job, name, "already split")
