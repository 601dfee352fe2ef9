"""Saved states must keep their meaning. Add samples for a new version, and never change these."""

import json

import pytest
from support.launch import ROOT
from support.shards import batches
from support.stored_states import DATASETS, skipping_mix, what_is_left, write_data

from hf_shardsafe import DataLoader

SAMPLES = ROOT / "tests" / "samples"
VERSION_2 = json.loads((SAMPLES / "states-v2.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("stored"))


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_version_2_states(data, name):
    sample = VERSION_2[name]
    assert what_is_left(DATASETS[name], data, sample["states"]) == sample["left"]


def test_under_version_1_a_skipped_record_is_no_draw_of_a_mix(data):
    sample = json.loads((SAMPLES / "skipping-mix-v1.json").read_text())
    loader = DataLoader(skipping_mix(data), batch_size=6)
    loader.load_state_dict(sample["state"])
    assert batches(loader) == sample["batches"]
