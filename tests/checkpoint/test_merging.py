"""The list of all ranks' states, through real loaders. The random chains try it on many more pipelines."""

from itertools import islice

import pytest
from support.shards import batches, flat, load, through_json, write_shards

from hf_shardsafe import DataLoader
from hf_shardsafe.errors import StateError

PIPELINES = {
    "counted": lambda files: load(files, remainder="keep"),
    "no index": lambda files: load(files, remainder="keep", index="off").shuffle(seed=0, buffer_size=20),
    "filtered": lambda files: load(files, remainder="keep").filter(lambda row: row["cls"] >= 0),
}


def stop_at(dataset, steps, states=None, batch_size=8):
    seen, saved = [], []
    for rank, count in enumerate(steps):
        loader = DataLoader(dataset, batch_size, rank=rank, world_size=len(steps))
        if states:
            loader.load_state_dict(states)
        seen += flat(batches(islice(loader, count)))
        saved.append(through_json(loader.state_dict()))
    return seen, saved


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("steps", [(6, 2, 0, 4), (None, 1, None, 3)])
def test_ranks_out_of_step_resume_twice_on_other_topologies(tmp_path, pipeline, steps):
    dataset = PIPELINES[pipeline](write_shards(tmp_path, [200, 150, 51]))
    first, states = stop_at(dataset, steps)
    second, states = stop_at(dataset, (0, 3, None), states, batch_size=5)
    third, _ = stop_at(dataset, (None, None), states)
    assert sorted(first + second + third) == list(range(401))


def test_a_list_that_lacks_a_rank_is_refused(tmp_path):
    dataset = PIPELINES["counted"](write_shards(tmp_path, [200]))
    _, states = stop_at(dataset, (3, 2, 1))
    with pytest.raises(StateError, match="2 states of a run on 3 ranks"):
        DataLoader(dataset, 8).load_state_dict(states[:2])
