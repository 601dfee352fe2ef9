"""What the log says after a change, and changes that must cost nothing."""

from itertools import islice

import pytest
from datasets import concatenate_datasets, interleave_datasets
from support.shard_cases import pack, picture
from support.shards import batches, flat, load, members_of, numbers, through_json, write_shards

from hf_shardsafe import DataLoader, token_blocks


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


@pytest.mark.parametrize("laps", [2, 3, None])
def test_a_chunk_that_reaches_into_the_next_lap_goes_back_without_the_rest_of_that_lap(source, logged, laps):
    repeated = source().filter(bool).repeat(laps)
    state = state_of(repeated.map(dict, batched=True, batch_size=25), steps=7)
    assert logged(state, repeated)[-1].startswith("About 25 records are read again")


def test_rows_in_flight_are_counted_by_their_records(source, logged):
    both = concatenate_datasets([source(), source("Books")])
    state = state_of(both.map(dict, batched=True, batch_size=25))
    assert logged(state, source("Books"), allow_missing=True)[-1].startswith("About 25 records")

    blocks = token_blocks(source().map(lambda row: {"cls": [row["cls"]] * 2}), "cls", 2)
    state = state_of(blocks.map(dict, batched=True, batch_size=25))
    assert logged(state, blocks)[-1].startswith("About 25 records")


@pytest.mark.parametrize("index", ["auto", "off"])
def test_the_next_epoch_takes_another_seed(source, index):
    reseeded = source(index=index).shuffle(seed=1)
    resumed, fresh = DataLoader(reseeded, 4), DataLoader(reseeded, 4)
    resumed.load_state_dict(state_of(source(index=index).shuffle(seed=0), None))
    fresh.set_epoch(1)
    assert batches(resumed) == batches(fresh)
    assert sorted(flat(batches(fresh))) == list(range(40))


LATER_STEPS = {
    "filter": lambda ds: ds.filter(lambda row: True),
    "map": lambda ds: ds.map(lambda row: row),
    "seeded map": lambda ds: ds.map(lambda row: row, seed=0),
    "columns": lambda ds: ds.select_columns("cls"),
    "torch": lambda ds: ds.with_format("torch"),
}
FUNCTIONS = {
    "keeps the rows": (lambda batch: {"twice": [2 * number for number in batch["cls"]]}, None),
    "drops the keys": (lambda batch: {"cls": batch["cls"]}, "__key__"),
    "makes other keys": (lambda batch: {"__key__": [f"new {key}" for key in batch["__key__"]]}, None),
    "drops a row": (lambda batch: {name: values[1:] for name, values in batch.items()}, None),
}


@pytest.mark.parametrize("later", LATER_STEPS.values(), ids=LATER_STEPS)
@pytest.mark.parametrize(("function", "removed"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_step_after_a_batched_map_repeats_nothing_of_its_chunk(tmp_path, function, removed, later):
    files = write_shards(tmp_path, [12], members=lambda n: [*members_of(n), (f"{n:06d}.png", picture(n))])
    chunks = load(files).map(function, batched=True, remove_columns=removed)
    whole = numbers(chunks)
    for before, after in [(chunks, later(chunks)), (later(chunks), chunks)]:
        first, second = (DataLoader(dataset, None) for dataset in (before, after))
        seen = numbers(islice(first, 5))
        second.load_state_dict(first.state_dict())
        assert seen + numbers(second) == whole
