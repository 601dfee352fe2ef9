"""What earlier releases stored must keep its meaning. Add samples for a new version, and never change these."""

import json
import shutil
from pathlib import Path

import pytest
from support.shards import batches, by_rank, flat, load, numbers
from support.stored import DATASETS, LOADERS, write_data

from hf_shardsafe import DataLoader

SAMPLES = Path(__file__).parent / "samples"
STATES = json.loads((SAMPLES / "states-v1.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*no process group")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("stored"))


def test_a_version_1_index(data, tmp_path):
    shutil.copytree(data / "small", tmp_path / "data")
    shutil.copytree(SAMPLES / "index-v1", tmp_path / "data" / ".shardsafe")
    dataset = load(tmp_path / "data" / "*.tar", limits={"local_scan_bytes": 0})
    assert (len(dataset), flat(by_rank(dataset, 4))) == (600, list(range(600)))


@pytest.mark.parametrize("name", DATASETS)
def test_version_1_states(data, name):
    saved = STATES[name]
    dataset = DATASETS[name](data)
    dataset.load_state_dict(saved["dataset"])
    assert numbers(row for _, row in zip(range(20), dataset, strict=False)) == saved["rows"]
    loader = DataLoader(DATASETS[name](data), **LOADERS[saved["loader"]["order"]][-1])
    loader.load_state_dict(saved["loader"])
    assert batches(loader) == saved["batches"]
