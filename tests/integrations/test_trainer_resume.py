"""TrainerMixin's checkpoints, in one process and over changes of the world size."""

import json
import shutil
from collections import Counter
from math import ceil
from pathlib import Path

import datasets
import pytest
from support.launch import JOBS, outcomes_of, python
from support.shards import flat, load, write_shards
from support.trainer_runs import WORLDS, Seeking, train, trained_on, trainer_for
from transformers import Trainer, TrainerCallback

from hf_shardsafe import DataLoader, ShardSafeWarning
from hf_shardsafe.errors import StateError

pytestmark = pytest.mark.slow

RECORDS = 46
EVERYTHING = list(range(RECORDS))


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return load(write_shards(tmp_path_factory.mktemp("shards"), [30, 16])).shuffle(seed=0)


@pytest.fixture(scope="module")
def uncounted(counted):
    return counted.filter(lambda row: True)


def times_seen(*batches):
    """For each number of times, how many records came that often."""
    return Counter(Counter(flat(flat(batches))).values())


def epochs_logged(trainer):
    return [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("data", "length"), [("counted", {"num_train_epochs": 2.5}), ("uncounted", {"max_steps": 15})])
def test_a_resume_is_the_same_as_an_unbroken_run(request, tmp_path, data, length):
    """An epoch has 12 batches, and so 6 steps."""
    dataset, options = request.getfixturevalue(data), {"accumulation": 2, "logging_steps": 1, **length}
    whole = train(dataset, tmp_path, save_steps=2, **options)
    for step in (2, 6, 8, 15):
        resumed = train(dataset, tmp_path, tmp_path / f"checkpoint-{step}", ignore_data_skip=step == 8, **options)
        assert resumed.model.batches == whole.model.batches[2 * step :]
        assert resumed.model.draws == whole.model.draws[2 * step :]
        assert resumed.model.weights.tolist() == whole.model.weights.tolist()
        assert epochs_logged(resumed) == pytest.approx(epochs_logged(whole))
        assert resumed.args.ignore_data_skip == (step == 8)


@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, 1), (3, 5), (7, 2), (50, 1)])
@pytest.mark.parametrize("step", [5, 12, 15])
def test_other_batches_finish_the_epochs_and_the_schedule(counted, tmp_path, step, batch_size, accumulation):
    before = train(counted, tmp_path, num_train_epochs=2, save_steps=step).model.batches[:step]
    shape = {"batch_size": batch_size, "accumulation": accumulation}
    after = train(counted, tmp_path, tmp_path / f"checkpoint-{step}", num_train_epochs=2, **shape)
    assert times_seen(before, after.model.batches) == {2: RECORDS}
    assert (after.state.global_step, after.state.epoch) == (after.state.max_steps, 2)
    assert after.lr_scheduler.get_last_lr()[0] == 0


def test_a_short_last_step_of_a_resumed_epoch_reaches_the_weights(counted, tmp_path):
    train(counted, tmp_path, save_steps=5)
    assert trained_on(train(counted, tmp_path, tmp_path / "checkpoint-5", batch_size=3, accumulation=4)) == EVERYTHING


@pytest.mark.parametrize("data", ["counted", "uncounted"])
def test_one_resume_after_another_under_max_steps(request, tmp_path, data):
    dataset, seen = request.getfixturevalue(data), []
    for batch_size, accumulation, steps in [(4, 2, 4), (3, 1, 12), (2, 3, 20), (5, 1, 33)]:
        shape = {"batch_size": batch_size, "accumulation": accumulation}
        trainer = trainer_for(dataset, tmp_path, max_steps=steps, save_steps=100, **shape)
        trainer.train(bool(seen))
        seen += flat(trainer.model.batches)
        assert trainer.state.global_step == steps
        assert ceil(trainer.state.epoch) == ceil(len(seen) / RECORDS)
    assert len(seen) > 3 * RECORDS
    for epoch in range(3):
        assert sorted(seen[epoch * RECORDS :][:RECORDS]) == EVERYTHING


class WithoutLength(Seeking):
    """Its dataset has a length, as Trainer demands without `max_steps`, but its loader has none."""

    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        loader._epochs.steps = loader._epochs.steps_left = lambda: None
        return loader


@pytest.mark.parametrize("epochs", [2, 3])
def test_the_epochs_are_finished_although_their_length_is_no_longer_known(counted, tmp_path, recwarn, epochs):
    before = train(counted, tmp_path, num_train_epochs=2, save_steps=5).model.batches[:5]
    after = train(counted, tmp_path, tmp_path / "checkpoint-5", trainer_class=WithoutLength, num_train_epochs=epochs)
    assert times_seen(before, after.model.batches) == {epochs: RECORDS}
    assert any("Set max_steps" in str(warning.message) for warning in recwarn) == (epochs == 3)
    assert after.args.max_steps == -1


def test_a_new_run_on_data_of_no_length_needs_max_steps(uncounted, tmp_path):
    trainer = trainer_for(uncounted, tmp_path)
    with pytest.raises(ValueError, match="max_steps must be set"):
        trainer.train()


class WithUnknownRest(Seeking):
    """Its loader has a length, but cannot tell how much of a resumed epoch is left."""

    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        loader._epochs.steps_left = lambda: None
        return loader


@pytest.mark.parametrize(("step", "batch_size", "accumulation"), [(5, 1, 4), (15, 3, 1), (23, 7, 2)])
def test_the_epochs_are_finished_although_their_rest_is_not_known(counted, tmp_path, step, batch_size, accumulation):
    before = train(counted, tmp_path, num_train_epochs=2, save_steps=step).model.batches[:step]
    options = {"batch_size": batch_size, "accumulation": accumulation, "trainer_class": WithUnknownRest}
    after = train(counted, tmp_path, tmp_path / f"checkpoint-{step}", num_train_epochs=2, **options)
    assert times_seen(before, after.model.batches) == {2: RECORDS}


@pytest.mark.parametrize("event", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("data", ["counted", "uncounted"])
def test_a_checkpoint_within_a_step_leaves_its_batches_unread(request, tmp_path, data, event):
    """As `enable_jit_checkpoint` makes one on SIGTERM."""

    def save_and_stop(args, state, control, **_):
        if state.global_step == 1:
            control.should_training_stop = True
            first._save_checkpoint(first.model, None)

    dataset, options = request.getfixturevalue(data), {"accumulation": 4, "max_steps": 3}
    first, callback = trainer_for(dataset, tmp_path, **options), TrainerCallback()
    setattr(callback, event, save_and_stop)
    first.add_callback(callback)
    first.train()
    resumed = train(dataset, tmp_path, tmp_path / "checkpoint-1", **options)
    assert times_seen(first.model.batches[:4], resumed.model.batches) == {1: RECORDS}


def test_a_stock_stream_resumes_with_other_batches(tmp_path):
    dataset = datasets.Dataset.from_dict({"cls": EVERYTHING}).to_iterable_dataset(num_shards=3)
    before = train(dataset, tmp_path, max_steps=5, save_steps=5).model.batches
    after = train(dataset, tmp_path, tmp_path / "checkpoint-5", batch_size=13, max_steps=7)
    assert times_seen(before, after.model.batches) == {1: RECORDS}


def test_loader_options_reach_the_loader(uncounted, tmp_path):
    class Fixed(Seeking):
        loader_options = {"steps_per_epoch": 5}  # noqa: RUF012

    options = {"trainer_class": Fixed, "max_steps": 15}
    whole = train(uncounted, tmp_path, save_steps=7, **options).model.batches
    assert (len(whole), sorted(flat(whole[:12]))) == (15, EVERYTHING)
    assert train(uncounted, tmp_path, tmp_path / "checkpoint-7", **options).model.batches == whole[7:]


def test_num_streams_through_the_mixin_resumes_the_same_batches(uncounted, tmp_path):
    class InStreams(Seeking):
        loader_options = {"num_streams": 3}  # noqa: RUF012

    options = {"trainer_class": InStreams, "max_steps": 9, "accumulation": 2}
    whole = train(uncounted, tmp_path, save_steps=4, **options).model.batches
    assert whole != train(uncounted, tmp_path, max_steps=9, accumulation=2).model.batches
    assert train(uncounted, tmp_path, tmp_path / "checkpoint-4", **options).model.batches == whole[8:]


def test_an_epoch_that_a_callback_ends_goes_on_in_the_next(counted, tmp_path):
    class Short(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 4 == 0
            trainer.get_train_dataloader()  # as a callback may, to look at a batch

    trainer = trainer_for(counted, tmp_path, num_train_epochs=3, save_steps=5)
    trainer.add_callback(Short())
    trainer.train()
    assert times_seen(trainer.model.batches) == {1: RECORDS}
    resumed = train(counted, tmp_path, tmp_path / "checkpoint-5", max_steps=12)
    assert resumed.model.batches == trainer.model.batches[5:]


@pytest.mark.parametrize("name", ["counted", "uncounted"])
def test_a_checkpoint_of_release_0_1(request, tmp_path, name):
    dataset, samples = request.getfixturevalue(name), Path(__file__).parents[1] / "samples" / "trainer-0.1" / name
    options = {"accumulation": 2, "max_steps": 14}
    train(dataset, tmp_path, save_steps=8, **options)  # for the weights and the optimizer
    shutil.copytree(samples, tmp_path / "checkpoint-8", dirs_exist_ok=True)
    resumed = train(dataset, tmp_path, tmp_path / "checkpoint-8", **options)
    assert resumed.model.batches == json.loads((samples / "batches.json").read_text())


def test_resumes_on_other_world_sizes(tmp_path):
    write_shards(tmp_path, [60, 30])
    python(JOBS / "trainer_worlds.py", tmp_path, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")})
    jobs = [outcomes_of(tmp_path / f"world {number}", world.ranks) for number, world in enumerate(WORLDS)]

    def in_order(name):
        return flat(flat(flat(zip(*job(name), strict=True)) for job in jobs))

    counted = in_order("counted")
    assert sorted(counted[:90]) == sorted(counted[90:]) == list(range(90))
    filtered, kept = in_order("filtered"), {n for n in range(90) if n < 60 or n % 3}
    for _ in range(3):  # an epoch ends with less than a step of padding
        end = next(end for end in range(len(filtered) + 1) if set(filtered[:end]) == kept)
        assert end < len(kept) + 2 * 10
        filtered = filtered[end:]
    assert len(set(in_order("filtered")[:72])) == 72
    assert all("Add the mixin" in error for error in jobs[1]("without the mixin", "error"))


# What is refused.


class WithPlainLoader(Seeking):
    get_train_dataloader = Trainer.get_train_dataloader


class WithoutThePlan(Seeking):
    set_initial_training_values = Trainer.set_initial_training_values


class Skipping(Seeking):
    def get_batch_samples(self, iterator, *arguments):
        next(iterator, None)
        return super().get_batch_samples(iterator, *arguments)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (Trainer, "Add the mixin"),
        (WithPlainLoader, "Add the mixin"),
        (WithoutThePlan, "a way of its own"),
        (Skipping, "a way of its own"),
    ],
)
def test_a_trainer_that_would_miss_the_position_is_refused(counted, tmp_path, other, words):
    train(counted, tmp_path, save_steps=5)
    with pytest.raises(StateError, match=words):
        train(counted, tmp_path, tmp_path / "checkpoint-5", trainer_class=other)
    assert train(counted, tmp_path, tmp_path / "checkpoint-5", trainer_class=other, ignore_data_skip=True).model.batches


@pytest.mark.parametrize(
    ("text", "words"), [(None, "is missing"), ("{", "is damaged"), ('{"step_shape": [1, 4, 1], "loader": {}}', "state")]
)
def test_a_position_that_cannot_be_used_is_refused_unless_it_may_be_ignored(counted, tmp_path, recwarn, text, words):
    whole = train(counted, tmp_path, save_steps=5).model.batches
    position = tmp_path / "checkpoint-5" / "shardsafe_state.json"
    position.write_text(text) if text else position.unlink()
    with pytest.raises(StateError, match=words):
        train(counted, tmp_path, position.parent)
    assert train(counted, tmp_path, position.parent, ignore_data_skip=True).model.batches == whole[:7]
    assert any(warning.category is ShardSafeWarning for warning in recwarn) == bool(text)


def test_the_position_is_a_state_of_our_loader(counted, tmp_path):
    trainer = train(counted, tmp_path, save_steps=5)
    loader = DataLoader(trainer.train_dataset, 4)
    loader.load_state_dict(json.loads((tmp_path / "checkpoint-5" / "shardsafe_state.json").read_text())["loader"])
    assert [batch["labels"].tolist() for batch in loader] == trainer.model.batches[5:]
