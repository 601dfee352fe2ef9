"""Our loader after `Accelerator.prepare`, in one process. tests/jobs/evaluation.py has it on several ranks."""

from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from support.shards import batches, flat, load, through_json

from hf_shardsafe import DataLoader, ShardSafeError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This loop stops after")]

KINDS = {
    "counted": (False, {}),
    "filtered": (True, {}),
    "global order": (False, {"global_order": True}),
    "streams, filtered": (True, {"num_streams": 2}),
    "steps_per_epoch": (False, {"steps_per_epoch": 4}),
    "steps_per_epoch, filtered": (True, {"steps_per_epoch": 4}),
}


@pytest.fixture(params=KINDS)
def make(request, uneven):
    is_filtered, options = KINDS[request.param]
    dataset = load(uneven).select_columns("cls").take(22).shuffle(seed=0)
    return lambda: DataLoader(dataset.filter(lambda row: True) if is_filtered else dataset, 4, **options)


def prepare(loader):
    return Accelerator(cpu=True).prepare(loader)


def until_epoch(epoch, loader):
    return flat(batches(loader) for _ in range(loader.epoch, epoch))


def test_it_gives_the_same_batches_and_resumes_after_each(make):
    expected, prepared = until_epoch(3, make()), prepare(make())
    states = [through_json(prepared.state_dict()) for _ in range(2) for _ in prepared]
    assert until_epoch(3, prepare(make())) == expected
    for taken, state in enumerate(states, 1):
        loaded_first, loaded_later = make(), prepare(make())
        loaded_first.load_state_dict(state)
        loaded_later.load_state_dict(state)
        assert until_epoch(3, prepare(loaded_first)) == until_epoch(3, loaded_later) == expected[taken:]


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_a_loop_that_is_left_has_not_used_the_batch_that_was_fetched_ahead(make, steps):
    plain, original = make(), make()
    prepared = prepare(original)
    assert batches(islice(prepared, steps)) == batches(islice(plain, steps))
    assert original.state_dict() == plain.state_dict()
    assert batches(prepared) == batches(plain)


def test_accelerate_is_told_of_the_last_batch(make):
    accelerator = Accelerator(cpu=True)
    ends = [accelerator.gradient_state.end_of_dataloader for _ in accelerator.prepare(make())]
    assert ends == [False] * (len(batches(make())) - 1) + [True]


def test_the_epoch_advances_after_set_epoch_as_for_any_prepared_loader(make):
    plain, prepared = make(), prepare(make())
    prepared.set_epoch(2)
    for epoch in (2, 3):
        plain.set_epoch(epoch)
        assert batches(prepared) == batches(plain)


def test_skip_first_batches_skips_our_batches(make):
    expected, prepared = until_epoch(2, make()), prepare(make())
    assert batches(skip_first_batches(prepared, 2)) + batches(prepared) == expected[2:]


def test_skipping_after_a_loaded_state_is_refused(make):
    first, prepared = make(), prepare(make())
    next(iter(first))
    prepared.load_state_dict(first.state_dict())
    with pytest.raises(ShardSafeError, match="Leave out skip_first_batches"):
        batches(skip_first_batches(prepared, 1))


def test_save_state_holds_the_position_of_a_stateful_loader(make, tmp_path):
    config = DataLoaderConfiguration(use_stateful_dataloader=True)
    before, after = (Accelerator(cpu=True, dataloader_config=config) for _ in range(2))
    running, resumed = iter(before.prepare(make())), after.prepare(make())
    next(running)
    before.save_state(tmp_path)
    after.load_state(tmp_path)
    assert batches(resumed) == batches(running)


@pytest.mark.parametrize(("placement", "device"), [(None, "meta"), (False, "cpu")])
def test_batches_go_to_the_device(uneven, monkeypatch, placement, device):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    loader = DataLoader(load(uneven).select_columns("cls"), 4)
    prepared = Accelerator(cpu=True).prepare_data_loader(loader, device_placement=placement)
    assert isinstance(prepared, torch.utils.data.DataLoader)
    assert next(iter(prepared))["cls"].device.type == device


def test_options_are_not_dropped_where_accelerate_rebuilds_the_loader(uneven):
    loader = DataLoader(load(uneven), 4, steps_per_epoch=3)
    with pytest.raises(ShardSafeError, match="without its steps_per_epoch"):
        Accelerator.prepare_data_loader.__wrapped__(Accelerator(cpu=True), loader)
