"""A state comes back from a file, so any value in it may be wrong."""

import json

import pytest
from support.shards import load, through_json, write_shards
from support.simulation import simulate

from hf_shardsafe.errors import StateError

WRONG = [None, 7.5, [7.5], {"a": []}, "x=", -1]


@pytest.fixture(scope="module", params=["auto", "off"])
def dataset(request, tmp_path_factory):
    return load(write_shards(tmp_path_factory.mktemp("rows"), [30, 50]), index=request.param).shuffle(seed=0)


def test_a_value_of_the_wrong_type_in_a_loaders_state(dataset):
    state = simulate(dataset, 1, steps=3).states[0]
    for name in state.keys() - {"data"}:
        for value in WRONG:
            with pytest.raises(StateError):
                simulate(dataset, 1, state={**state, name: value})


def test_a_value_of_the_wrong_type_in_a_datasets_state(dataset):
    next(iter(dataset))
    state = through_json(dataset.state_dict())
    for name in state:
        for value in WRONG[:4]:
            with pytest.raises(StateError):
                dataset.shuffle(seed=0).load_state_dict({**state, name: value})


@pytest.mark.parametrize("name", ["world_size", "num_workers"])
def test_a_billion_workers_are_refused_at_once(dataset, name):
    text = json.dumps(simulate(dataset, 1, steps=3).states[0])
    with pytest.raises(StateError, match="claims 1,000,000,000 workers"):
        simulate(dataset, 1, state=json.loads(text.replace(f"{name}=1 ", f"{name}={10**9} ")))
