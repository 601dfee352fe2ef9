"""Runs that a release interrupted must go on as they did under it. support/record_runs.py made the samples.

Only public names are used here, so no change of the internals is a reason to touch this file.
"""

from collections import Counter
from dataclasses import replace

import pytest
from datasets import interleave_datasets
from support.shards import flat
from support.stored_runs import (
    ALL_RUNS,
    ELSEWHERE,
    RUNS,
    USUAL,
    Run,
    Topology,
    dataset_rest,
    filtered,
    in_process_group,
    is_agreed,
    loader_rest,
    numbers_in,
    read_samples,
    records,
    resumed_rank,
    shuffled,
    write_data,
)

from hf_shardsafe.errors import StateError

#: "v1-in-v2" has epochs that version 1 began, and that version 2 took up and saved again.
SAMPLES = {
    f"{version}: {name}": sample
    for version in ("v1", "v1-in-v2", "v2", "v3")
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


def can_take_a_change(sample):
    """Whether its rest is one finite epoch, which the loader has split."""
    run = ALL_RUNS[sample["name"]]
    return "other topology" in sample and sample["other topology"] and not (run.limit or run.after_split)


CHANGEABLE = {name: sample for name, sample in SAMPLES.items() if name.startswith("v2") and can_take_a_change(sample)}


@pytest.mark.parametrize("sample", CHANGEABLE.values(), ids=CHANGEABLE.keys())
def test_a_version_2_state_takes_a_new_step(data, sample):
    run = ALL_RUNS[sample["name"]]
    changed = replace(run, dataset=lambda folder: run.dataset(folder).filter(lambda row: True), loader_options={})
    rest = Counter(flat(resumed_rank(changed, data, sample["loader"], Topology(1, 0, 1), 0)))
    left = Counter(numbers_in(sample["other topology"]))
    if "mix" in sample["name"]:  # which ends with one of its sources, or repeats them
        assert len(rest.keys() & left.keys()) > 0.8 * len(left)
    elif "take from endless" in sample["name"] and is_agreed(sample["loader"]):  # each reader takes its own part
        assert rest.total() == left.total()
    else:  # the released run has padded or dropped a record
        assert (left - rest).total() <= 1
        assert (rest - left).total() <= 9 * ("drop_last" in sample["name"])


def test_a_version_2_state_takes_new_weights_and_a_new_source(data):
    sample = SAMPLES["v2: mix until one ends"]
    sources = [shuffled(data, "other"), filtered(data), records(data, "tiny")]
    mix = interleave_datasets(sources, [0.1, 0.8, 0.1], 0, stopping_strategy="all_exhausted_without_replacement")
    rest = flat(resumed_rank(Run(lambda _: mix), data, sample["loader"], Topology(1, 0, 1), 0))
    everything = {*range(100, 137), *(number for number in range(90) if number % 3), 200, 201}
    assert everything >= set(rest) >= {*sample["same topology"], 200, 201}
    assert len(rest) == len(set(rest)) == len(everything) - 3 * 3 * 2


def test_a_version_1_state_takes_no_change(data):
    with pytest.raises(StateError, match="the steps"):
        resumed_rank(Run(filtered), data, SAMPLES["v1: shuffled"]["loader"], USUAL, 0)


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
