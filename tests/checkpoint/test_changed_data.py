"""A shard that changes between a save and a resume."""

import logging
from itertools import islice

import pytest
from support.shard_cases import pack
from support.shards import batches, change_unnoticed, flat, load, members_of, numbers, through_json, write_shards

from hf_shardsafe import DataLoader
from hf_shardsafe.errors import StateError

INDEXES = ["auto", "off"]


def records(*ranges):
    return pack([member for numbers in ranges for number in numbers for member in members_of(number)])


def state_after(loader, steps):
    list(islice(loader, steps))
    return through_json(loader.state_dict())


CHANGES = {
    "appended within the padding": records(range(21, 42), [99]),
    "last removed within the padding": records(range(21, 41), [])[:-1024].ljust(len(records(range(21, 42))), b"\0"),
    "grown": records(range(21, 42), range(100, 130)),
    "other records of the same size": records(range(71, 92)),
}


@pytest.mark.slow
@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", ["local", "links"])
def test_a_changed_shard_is_named(hub, place, change, index):
    files = write_shards(hub.root, [21, 21, 21])
    files = files if place == "local" else [f"{hub.files_url}/shard-00{n}.tar" for n in range(3)]
    shard = hub.root / "shard-001.tar"
    assert (len(CHANGES[change]) == shard.stat().st_size) == (change != "grown")
    dataset = load(files, index=index).shuffle(seed=0)
    loaders_state, rows = state_after(DataLoader(dataset, 4), 3), iter(dataset)
    next(rows)
    datasets_state = dataset.state_dict()

    shard.write_bytes(CHANGES[change])
    with pytest.raises(StateError, match=r"shard-001\.tar has"):
        DataLoader(load(files, index=index).shuffle(seed=0), 4).load_state_dict(loaders_state)
    with pytest.raises(StateError, match=r"shard-001\.tar has"):
        load(files, index=index).shuffle(seed=0).load_state_dict(datasets_state)


@pytest.mark.parametrize("index", INDEXES)
def test_a_change_that_keeps_the_size_and_the_time_is_noticed(tmp_path, index):
    files = write_shards(tmp_path, [21, 21, 21])
    state = state_after(DataLoader(load(files, index=index), 4), 3)
    change_unnoticed(tmp_path / "shard-001.tar", lambda _: CHANGES["appended within the padding"])
    with pytest.raises(StateError, match=r"shard-001\.tar has"):
        DataLoader(load(files, index=index), 4).load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "links"])
def test_each_shard_of_a_long_list_is_compared(hub, place):
    files = write_shards(hub.root, [2] * 300)
    files = files if place == "local" else f"{hub.files_url}/shard-{{000..299}}.tar"
    state = state_after(DataLoader(load(files, index="off"), 1), 3)
    for number in range(280, 288):
        (hub.root / f"shard-{number}.tar").write_bytes(records([2 * number + 1, 2 * number]))
    with pytest.raises(StateError, match=r"shard-280\.tar has other content; .*; and 5 more"):
        DataLoader(load(files, index="off"), 1).load_state_dict(state)


def test_records_that_change_places_in_the_middle_of_a_large_shard(tmp_path):
    def write(order):
        (tmp_path / "0.tar").write_bytes(pack([member for n in order for member in members_of(n, payload=3000)]))

    write(range(100))
    state = state_after(DataLoader(load(tmp_path / "0.tar").select_columns("cls"), 4), 3)
    write([*range(40), *reversed(range(40, 60)), *range(60, 100)])
    with pytest.raises(StateError, match=r"0\.tar has other content"):
        DataLoader(load(tmp_path / "0.tar"), 4).load_state_dict(state)


@pytest.mark.parametrize("index", INDEXES)
def test_a_copy_of_the_data_resumes(tmp_path, hub, index):
    state = state_after(DataLoader(load(write_shards(tmp_path / "here", [21, 21]), index=index), 4), 3)
    for files in (write_shards(hub.root, [21, 21]), f"{hub.files_url}/shard-{{000..001}}.tar"):
        loader = DataLoader(load(files, index=index), 4)
        loader.load_state_dict(state)
        assert flat(batches(loader)) == list(range(12, 42))


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("steps", [None, 10], ids=["after the loop", "at the last batch"])
def test_shards_may_be_added_between_epochs(tmp_path, index, steps, caplog):
    files = write_shards(tmp_path, [20, 20])
    at_the_end = state_after(DataLoader(load(files, index=index).shuffle(seed=0), 4), steps)
    write_shards(tmp_path, [20, 20, 7])
    loader = DataLoader(load(files, index=index).shuffle(seed=0), 4)
    with caplog.at_level(logging.WARNING, "hf_shardsafe"):
        loader.load_state_dict(at_the_end)
    assert "Its epoch was over" in caplog.text
    assert loader.epoch == 1
    assert sorted(flat(batches(loader))) == list(range(47))


def test_a_datasets_finished_epoch_goes_on_with_more_shards(tmp_path):
    dataset = load(files := write_shards(tmp_path, [20, 20])).shuffle(seed=0)
    dataset.set_epoch(2)
    assert len(numbers(dataset)) == 40
    state = through_json(dataset.state_dict())
    write_shards(tmp_path, [20, 20, 7])
    grown = load(files).shuffle(seed=0)
    grown.load_state_dict(state)
    grown.set_epoch(grown.epoch + 1)
    assert (grown.epoch, sorted(numbers(grown))) == (3, list(range(47)))
