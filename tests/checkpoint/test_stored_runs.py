"""Runs that a release interrupted must go on as they did under it. support/record_runs.py made the samples.

Only public names are used here, so no change of the internals is a reason to touch this file.
"""

from collections import Counter

import pytest
from support.shards import flat
from support.stored_runs import (
    ALL_RUNS,
    ELSEWHERE,
    RUNS,
    USUAL,
    dataset_rest,
    in_process_group,
    loader_rest,
    read_samples,
    resumed_rank,
    write_data,
)

#: "v1-in-v2" has epochs that version 1 began, and that version 2 took up and saved again.
SAMPLES = {
    f"{version}: {name}": sample
    for version in ("v1", "v1-in-v2", "v2")
    for name, sample in read_samples(RUNS / f"{version}.jsonl.gz").items()
}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")]


def samples_with(key):
    chosen = {name: sample for name, sample in SAMPLES.items() if key in sample}
    return pytest.mark.parametrize("sample", chosen.values(), ids=chosen.keys())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("runs"))


@samples_with("same topology")
def test_a_loaders_state_on_its_own_topology(data, sample):
    run = ALL_RUNS[sample["name"]]
    assert loader_rest(run, data, sample["loader"], run.topology) == sample["same topology"]


@samples_with("other topology")
def test_a_loaders_state_on_another_topology(data, sample):
    assert loader_rest(ALL_RUNS[sample["name"]], data, sample["loader"], ELSEWHERE) == sample["other topology"]


@samples_with("dataset")
def test_a_datasets_own_state(data, sample):
    assert dataset_rest(ALL_RUNS[sample["name"]], data, sample["dataset"]) == sample["dataset rest"]


def test_in_a_process_group_the_ranks_finish_in_step_and_only_padding_is_added(data, monkeypatch):
    names = ["v1: batched map", "v1-in-v2: bytes in order", "v2: rebalanced chunks", "v2: moved buckets"]
    names += ["v2: in the padding", "v2: in the padding, with rows left"]

    def resume_all(rank):
        samples = map(SAMPLES.get, names)
        return [resumed_rank(ALL_RUNS[one["name"]], data, one["loader"], USUAL, rank) for one in samples]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name, *ranks in zip(names, *in_process_group(USUAL.world_size, resume_all), strict=True):
        seen, left = Counter(flat(flat(ranks))), Counter(SAMPLES[name]["same topology"])
        assert not left - seen, name
        assert len(set(map(len, ranks))) == 1, name
        own_batches = [[batch for batch in batches if Counter(batch) <= left] for batches in ranks]
        assert max(map(len, own_batches)) == len(ranks[0]), f"{name}: all ranks repeat rows"
