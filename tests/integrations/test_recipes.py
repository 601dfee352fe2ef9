"""The recipes of docs/evaluation.md in a job of three ranks. tests/jobs/recipes.py is its script."""

import json
import sys

import pytest
from support.launch import JOBS, ROOT, outcomes_of, python

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("dataset", ["counted", "filtered"])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        __import__("digits").write_shards(folder / "data", (50, 30, 17))
        del sys.modules["digits"]
    python(JOBS / "recipes.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    return folder


@pytest.mark.parametrize("recipe", ["ddp", "lightning", "trainer"])
def test_the_metric_is_that_of_a_single_process(folder, dataset, recipe):
    for rank in outcomes_of(folder, 3)(dataset):
        assert rank[recipe] == pytest.approx(rank["alone"], rel=1e-6)


def test_batch_inference_resumes_after_a_crash(folder, dataset):
    crashed, resumed, after_the_end = (
        [json.loads(line)[0] for path in folder.glob(f"{dataset}-{run}/*.jsonl") for line in path.open()]
        for run in range(3)
    )
    assert crashed
    assert sorted(crashed + resumed) == outcomes_of(folder, 3)(dataset)[0]["keys"]
    assert not after_the_end
