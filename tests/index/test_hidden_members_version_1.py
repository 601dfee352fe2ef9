"""Hidden members are no records any more, except to an index or a state that was made when they were."""

import json
import shutil
from pathlib import Path

import pytest
from datasets.distributed import split_dataset_by_node
from support.hidden_members import DATASETS, LOADER, keys, write_data
from support.shards import flat, load

from hf_shardsafe import DataLoader, browse
from hf_shardsafe.cli.main import main

SAMPLES = Path(__file__).parents[1] / "samples" / "hidden-v1"
STATES = json.loads((SAMPLES / "states.json").read_text())

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*no process group")]


def hidden(found):
    return [key for key in found if "/h" in key]


@pytest.fixture(params=["no index", "version 1 index", "version 2 index"])
def data(request, tmp_path):
    folder = write_data(tmp_path / "data")
    if request.param == "version 1 index":
        shutil.copytree(SAMPLES / "index", folder / ".shardsafe")
    elif request.param == "version 2 index":
        assert main(["index", str(folder)]) == 0
    return folder


def test_a_version_1_index_keeps_its_rule_until_it_is_made_again(tmp_path):
    folder = write_data(tmp_path / "data")
    assert len(load(folder / "*.tar")) == 60
    shutil.copytree(SAMPLES / "index", folder / ".shardsafe")
    dataset = load(folder / "*.tar")
    in_order = keys(dataset)
    assert (len(dataset), len(in_order), len(hidden(in_order))) == (64, 64, 4)
    assert flat(keys(split_dataset_by_node(dataset, rank, 4)) for rank in range(4)) == in_order
    assert sorted(keys(dataset.shuffle(seed=0))) == sorted(in_order)
    assert keys(browse(dataset)[::-1]) == in_order[::-1]
    assert main(["index", "--force", str(folder)]) == 0
    assert len(keys(load(folder / "*.tar"))) == 60


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_finishes_the_epoch_of_a_version_1_state_by_its_rule(data, name):
    saved, dataset = STATES[name], DATASETS[name](data)
    dataset.load_state_dict(saved["dataset"])
    rows = iter(dataset)
    first = keys([next(rows)])
    saved_again = dataset.state_dict()
    assert hidden(saved["rows"])
    assert first + keys(rows) == saved["rows"]

    dataset = DATASETS[name](data)
    dataset.load_state_dict(saved_again)
    assert keys(dataset) == saved["rows"][1:]
    assert keys(dataset) == keys(DATASETS[name](data))


@pytest.mark.parametrize("name", DATASETS)
def test_a_loader_finishes_the_epoch_of_a_version_1_state_by_its_rule(data, name):
    loader = DataLoader(DATASETS[name](data), **LOADER)
    loader.load_state_dict(STATES[name]["loader"])
    assert [batch["__key__"] for batch in loader] == STATES[name]["batches"]
