"""`ds.state_dict()` after an error, and where it cannot know the position."""

from itertools import islice

import pytest
from datasets import interleave_datasets
from support.shards import flat, load, numbers, through_json, write_shards

import hf_shardsafe

PIPELINES = {
    "counted": lambda ds, fetch: ds.map(fetch),
    "skipping": lambda ds, fetch: ds.map(lambda row: None, on_error="skip").map(fetch),
    "after a filter": lambda ds, fetch: ds.shuffle(seed=0, buffer_size=7).filter(lambda row: row["cls"] % 5).map(fetch),
    "in a filter": lambda ds, fetch: ds.filter(lambda row: fetch(row) or row["cls"] % 5),
    "with indices": lambda ds, fetch: ds.filter(bool).map(lambda r, i: fetch(r) or {"cls": i}, with_indices=True),
    "below chunks": lambda ds, fetch: ds.map(fetch).map(dict, batched=True, batch_size=4),
    "in a mix": lambda ds, fetch: interleave_datasets([ds.filter(bool).cast(ds.features), ds]).map(fetch),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("own"), [30, 18])


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize("index", [pytest.param("auto", marks=pytest.mark.slow), "off"])
@pytest.mark.parametrize("name", PIPELINES)
def test_after_an_error_a_resume_begins_with_the_row_that_raised(shards, name, index, batch_size):
    faults = []

    def fetch(row):
        for fault in faults:
            if fault[0] == row["cls"]:
                faults.remove(fault)
                raise fault[1]

    def rows(dataset):
        if batch_size is None:
            return ([row["cls"]] for row in dataset)
        return (batch["cls"] for batch in dataset.iter(batch_size))

    whole = PIPELINES[name](load(shards, index=index), fetch)
    expected, seen, state = numbers(whole), [], whole.reshard().state_dict()
    # Record 26 is behind by then, so it can only fail while a resume passes rows that were already given.
    for fault in [(1, OSError), (27, KeyboardInterrupt), (28, OSError), (26, OSError), None]:
        faults[:] = filter(None, [fault])
        dataset = whole.reshard()
        dataset.load_state_dict(state)
        try:
            seen.extend(rows(dataset))
        except (OSError, KeyboardInterrupt):
            state = through_json(dataset.state_dict())
        else:
            assert fault != (1, OSError)
            break
    assert flat(seen) == expected


def test_under_our_loader_it_points_to_the_loaders_state(shards):
    dataset, resumed = load(shards), load(shards)
    next(iter(hf_shardsafe.DataLoader(dataset, batch_size=4)))
    with pytest.raises(hf_shardsafe.ShardSafeError, match=r"loader.state_dict\(\)"):
        dataset.state_dict()
    before = numbers(islice(dataset, 5))
    resumed.load_state_dict(dataset.state_dict())
    assert before + numbers(resumed) == list(range(48))
