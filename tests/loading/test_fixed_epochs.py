"""`steps_per_epoch`, and the warning about loops that replay their first batches."""

import gc
import multiprocessing
import os
import signal
from itertools import islice

import pytest
from support.shards import batches, flat, load, through_json

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning

KINDS = {
    "counted": lambda dataset: dataset,
    "filtered": lambda dataset: dataset.filter(lambda row: row["cls"] >= 0),
    "endless": lambda dataset: dataset.repeat(None),
}


@pytest.fixture
def shuffled(uneven):
    return load(uneven, columns=["cls"]).shuffle(seed=0)


@pytest.mark.parametrize("kind", KINDS)
def test_epochs_continue_one_stream_of_differently_shuffled_passes(shuffled, kind):
    loader = DataLoader(KINDS[kind](shuffled), batch_size=10, steps_per_epoch=4)
    epochs = []
    for epoch in range(6):
        assert (len(loader), loader.epoch) == (4, epoch)
        loader.set_epoch(epoch)  # as frameworks do
        epochs.append(batches(loader))
    assert set(map(len, epochs)) == {4}
    rows = flat(flat(epochs))
    first, second = rows[:103], rows[103:206]
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("done", [2, 4, 11, 13])
def test_a_resume_finishes_its_epoch_and_goes_on(shuffled, kind, done):
    def make():
        return DataLoader(KINDS[kind](shuffled), batch_size=10, steps_per_epoch=4)

    loader, whole, states = make(), [], []
    while loader.epoch < 5:
        for batch in loader:
            whole.append(batch["cls"].tolist())
            states.append(through_json(loader.state_dict()))
    resumed, rest = make(), []
    resumed.load_state_dict(states[done - 1])
    assert resumed.epoch == done // 4
    while resumed.epoch < 5:
        rest += batches(resumed)
    assert rest == whole[done:]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["counted", "filtered"])
def test_a_resume_on_another_topology_loses_nothing(shuffled, kind):
    loader = DataLoader(KINDS[kind](shuffled), batch_size=7, num_workers=2, steps_per_epoch=4)
    before = batches(loader) + batches(islice(loader, 1))
    resumed = DataLoader(KINDS[kind](shuffled), batch_size=17, steps_per_epoch=4)
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = batches(resumed)
    assert len(rest) == 3
    assert sorted(flat(before + rest + batches(resumed)[:1])) == list(range(103))


def test_a_dataset_with_no_batch_is_an_error_and_not_a_hang(shuffled):
    with pytest.raises(ShardSafeError, match="at least one batch"):
        batches(DataLoader(shuffled.filter(lambda row: False), batch_size=2, steps_per_epoch=3))


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_that_replays_its_first_batches_is_told(shuffled, kind):
    loader = DataLoader(KINDS[kind](shuffled), batch_size=8)
    with pytest.warns(ShardSafeWarning, match="steps_per_epoch=3"):
        epochs = [batches(islice(loader, 3)) for _ in range(3)]
    assert epochs[0] == epochs[2]


def test_a_peek_and_a_short_check_are_no_replay(shuffled):
    loader = DataLoader(shuffled, batch_size=8)
    next(iter(loader))
    batches(islice(loader, 2))
    assert len(batches(loader)) == 13


@pytest.mark.slow
def test_workers_end_with_the_last_batch_of_a_counted_epoch(shuffled):
    before = set(multiprocessing.active_children())
    loader = DataLoader(shuffled, batch_size=8, num_workers=2)
    running = iter(loader)
    assert len(batches(islice(running, len(loader)))) == 13
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
def test_workers_that_wait_for_another_epoch_are_stopped_in_good_order_with_their_loader(shuffled):
    before = set(multiprocessing.active_children())
    loader = DataLoader(
        shuffled, batch_size=8, num_workers=2, steps_per_epoch=2, worker_init_fn=exit_with_3_if_terminated
    )
    batches(loader)
    workers = set(multiprocessing.active_children()) - before
    gc.disable()
    try:
        del loader
        for worker in workers:
            worker.join(20)
    finally:
        gc.enable()
    assert [worker.exitcode for worker in workers] == [0, 0]


def exit_with_3_if_terminated(worker):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
