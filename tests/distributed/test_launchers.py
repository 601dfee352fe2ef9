"""Ways to start ranks other than one torchrun."""

import json
import pickle
import sys

import pytest
from support.launch import JOBS, finish, free_port, python, start
from support.shards import by_rank, flat, load, write_shards

import hf_shardsafe


@pytest.mark.slow
def test_two_agents_with_different_restart_counts(tmp_path):
    write_shards(tmp_path, [50, 30, 23])
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", *rendezvous]
    agents = [start([*launcher, JOBS / "two_agents.py", tmp_path]) for _ in range(2)]
    try:
        for agent in agents:
            finish(agent)
    finally:
        for agent in agents:
            agent.terminate()
    logs = [list(map(json.loads, (tmp_path / f"rank{rank}.jsonl").read_text().splitlines())) for rank in range(2)]
    assert {log[-1]["restarts"] for log in logs} == {"0", "1"}
    assert len(logs[0]) == len(logs[1])
    seen = flat(entry["records"] for entry in flat(logs))
    assert set(seen) == {number for number in range(103) if number % 5}
    assert len(seen) < len(set(seen)) + 8


UNPICKLED = """
import pickle, sys
from datasets.distributed import split_dataset_by_node
dataset = pickle.load(open(sys.argv[1], "rb"))
print([[row["cls"] for row in split_dataset_by_node(dataset, rank, 4)] for rank in range(4)])
"""


@pytest.mark.slow
def test_a_dataset_that_a_fresh_process_unpickles_splits_by_record(uneven, tmp_path):
    dataset = load(uneven).shuffle(seed=0)
    (tmp_path / "dataset.pickle").write_bytes(pickle.dumps(dataset))
    assert json.loads(python("-c", UNPICKLED, tmp_path / "dataset.pickle").stdout) == by_rank(dataset, 4)


def test_a_dataset_that_outlives_unregister_splits_by_record(uneven):
    dataset = load(uneven)
    hf_shardsafe.unregister()
    assert list(map(len, by_rank(dataset, 4))) == [26] * 4


@pytest.fixture
def fake_group():
    """Rank 1 of 4, with a store that has no working methods, as that of the MPI backend has none."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("known_backend", [True, False])
def test_loading_and_counted_splits_need_no_store(uneven, fake_group, known_backend, monkeypatch):
    if not known_backend:
        monkeypatch.setattr("hf_shardsafe.distributed.torch_group._BACKENDS_WITHOUT_A_STORE", ())
    dataset = load(uneven, index="build").shuffle(seed=0)
    loader = hf_shardsafe.DataLoader(dataset, batch_size=4)
    assert flat(batch["cls"].tolist() for batch in loader) == by_rank(dataset, 4)[1]
    with pytest.warns(hf_shardsafe.ShardSafeWarning, match="to agree through"):
        assert list(hf_shardsafe.DataLoader(dataset.filter(lambda row: row["cls"] % 2), batch_size=4))
