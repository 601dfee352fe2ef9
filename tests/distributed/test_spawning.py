import json
import pickle

import pytest
from support.launch import JOBS, python
from support.shards import load

from hf_shardsafe import DataLoader
from hf_shardsafe.distributed import spawning


@pytest.mark.slow
def test_lambdas_and_local_functions_reach_spawned_workers(uneven):
    ours, plain, calls = json.loads(python(JOBS / "spawned.py", uneven).stdout)
    assert ours == plain == [[100, 102, 104, 106]]
    assert calls == 8


def test_a_loader_with_lambdas_can_be_given_to_a_spawned_rank(uneven, monkeypatch):
    """As Lightning's `ddp_spawn` and `torch.multiprocessing.spawn` do."""
    monkeypatch.setattr(spawning, "get_spawning_popen", object)
    dataset = load(uneven).take(3).map(lambda row: {"cls": row["cls"] + 100})
    loader = DataLoader(dataset, 4, collate_fn=lambda rows: [row["cls"] for row in rows])
    assert list(pickle.loads(pickle.dumps(loader))) == [[100, 101, 102]]
