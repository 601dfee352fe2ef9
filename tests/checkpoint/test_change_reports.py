"""What the log says after a change, and changes that must cost nothing."""

from itertools import islice

import pytest
from datasets import interleave_datasets
from support.shard_cases import pack
from support.shards import batches, flat, load, members_of, through_json, write_shards

from hf_shardsafe import DataLoader


@pytest.fixture
def source(tmp_path):
    """Makes the source "Web" or "Books", whose 40 records are numbered from 0 and from 100."""
    files = {name: write_shards(tmp_path / name, [20, 20], first) for name, first in (("Web", 0), ("Books", 100))}
    return lambda name="Web", **options: load(files[name], **options).select_columns("cls")


def state_of(dataset, steps=2, **options):
    loader = DataLoader(dataset, 4, **options)
    list(islice(loader, steps))
    return through_json(loader.state_dict())


@pytest.fixture
def logged(caplog):
    """Loads a state, and gives the lines of the log."""

    def lines(state, dataset, **options):
        caplog.clear()
        DataLoader(dataset, 4, **options).load_state_dict(state)
        (message,) = caplog.messages
        return [line.strip() for line in message.split("\n")]

    return lines


def test_steps_are_named_as_users_write_them(source, logged):
    state = state_of(source().shuffle(seed=0, buffer_size=10).repeat(2))
    assert logged(state, source().filter(bool).repeat(3)) == [
        "The run has changed since the state was saved. Epoch 0 goes on with what is unread.",
        "Steps removed: shuffle(buffer_size=10), repeat(2).",
        "Steps added: filter(), repeat(3).",
        "No record comes twice.",
    ]
    assert logged(state_of(source()), source(on_error="skip"))[1] == "Records that fail are now skipped."
    assert "Pass 0 over the data" in logged(state_of(source(), steps_per_epoch=5), source().batch(2))[0]


def test_weights_follow_their_sources(source, logged):
    state = state_of(interleave_datasets([source(), source("Books")], [0.75, 0.25], 0))
    assert logged(state, interleave_datasets([source("Books"), source()], [0.6, 0.4], 0))[1:-1] == [
        "New weights, by each source's first shard: Books/shard-000.tar 0.6 (was 0.25), "
        "Web/shard-000.tar 0.4 (was 0.75)."
    ]


def test_the_loss_of_the_global_order_is_mentioned(source, logged):
    lines = logged(state_of(source(index="off")), source(), global_order=True)
    assert lines[-1].endswith("several ranks need a process group, and global_order does not hold.")


def test_a_mended_shard_is_said_to_repeat_its_records(source, logged, tmp_path):
    state, shard = state_of(source()), tmp_path / "Web" / "shard-000.tar"
    shard.write_bytes(pack([member for number in range(19) for member in members_of(number)]))
    assert "may come twice" in logged(state, source(), allow_missing=True)[-1]
    shard.unlink()
    assert logged(state, source(), allow_missing=True)[-1] == "No record comes twice."


@pytest.mark.parametrize("index", ["auto", "off"])
def test_the_next_epoch_takes_another_seed(source, index):
    reseeded = source(index=index).shuffle(seed=1)
    resumed, fresh = DataLoader(reseeded, 4), DataLoader(reseeded, 4)
    resumed.load_state_dict(state_of(source(index=index).shuffle(seed=0), None))
    fresh.set_epoch(1)
    assert batches(resumed) == batches(fresh)
    assert sorted(flat(batches(fresh))) == list(range(40))
