"""`num_streams` under the frameworks, with gradient accumulation and a resume on another world size."""

from itertools import product

import pytest
from support.launch import JOBS, outcomes_of, python
from support.lightning_runs import labels
from support.shards import flat, load, write_shards

from hf_shardsafe import DataLoader

pytest.importorskip("lightning")
pytest.importorskip("transformers")


@pytest.mark.slow
def test_trainer_and_lightning_train_on_the_batches_of_one_process(tmp_path):
    counted = load(write_shards(tmp_path, [110, 65])).shuffle(seed=0)
    datasets = {"counted": counted, "filtered": counted.filter(lambda row: row["cls"] < 60 or row["cls"] % 3)}
    python(JOBS / "pinned_trainers.py", tmp_path, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")})
    jobs = [outcomes_of(tmp_path / f"{ranks} ranks", ranks) for ranks in (3, 2)]
    for framework, name in product(["with_trainer", "with_lightning"], datasets):
        expected = list(DataLoader(datasets[name], 4, collate_fn=labels, num_streams=6))
        before, after = (flat(zip(*job(f"{framework} {name}"), strict=True)) for job in jobs)
        assert len(before) == 12
        wanted = min(len(expected), 36) if framework == "with_trainer" else len(expected)
        assert (before + after)[:wanted] == expected[:wanted], (framework, name)
