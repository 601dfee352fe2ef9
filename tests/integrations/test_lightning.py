"""Lightning on one rank. test_trainers.py has it in a job of several."""

import pickle
from copy import deepcopy
from itertools import groupby

import pytest
import torch
from support.launch import python
from support.lightning_runs import fit, labels, make_model, make_trainer, saving_at
from support.shards import flat, load, write_shards

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(many workers|`__len__` defined|LeafSpec)")]


@pytest.fixture
def data(tmp_path):
    """Five batches and two, each counted and filtered."""
    long, short = (
        load(write_shards(tmp_path / str(first), [count], first), columns=["cls"]).shuffle(seed=0)
        for count, first in ((10, 0), (4, 100))
    )
    counted = {"long": long, "short": short, "endless": long.repeat(None)}
    return {**counted, **{f"{name}?": dataset.filter(bool) for name, dataset in counted.items()}}


def loader_of(dataset, batch_size=2, **options):
    return DataLoader(dataset, batch_size, collate_fn=labels, **options)


def epochs_of(model):
    """The records of each epoch, for a run with one loader."""
    return [flat(flat(batches for _, batches in steps)) for _, steps in groupby(model.steps, lambda step: step[0])]


AFTER_A_STEP = ["on_train_batch_end", "on_train_epoch_end"]
#: The loaders, the hooks that save, and the options. A checkpoint on an exception is one from within a step.
RESUMES = {
    "counted": (["long"], [*AFTER_A_STEP, "on_train_epoch_start"], {}),
    "filtered, by steps": (["long?"], AFTER_A_STEP, {"max_steps": 7}),
    "within a step": (["long?"], ["on_before_backward"], {"accumulate_grad_batches": 2, "asks_for_steps": True}),
    "in validation": (["long"], ["on_validation_batch_start", "on_validation_end"], {"validation": "short?"}),
    "fixed, made anew": (
        ["long?"],
        [*AFTER_A_STEP, "on_train_epoch_start"],
        {"steps_per_epoch": 3, "reload_dataloaders_every_n_epochs": 1, "asks_for_steps": True},
    ),
    "limited": (["endless?"], AFTER_A_STEP, {"limit_train_batches": 2}),
    "by iterator": (["long?"], AFTER_A_STEP, {"by_iterator": True, "max_steps": 7}),
    "cycled": (["long?", "short?"], ["on_train_batch_end"], {"max_steps": 7}),
    "to the longest": (["short", "long"], ["on_train_batch_end"], {"mode": "max_size", "max_steps": 6}),
    "to the shortest": (["endless", "short?"], AFTER_A_STEP, {"mode": "min_size"}),
    "pytorch_lightning": (["short?"], AFTER_A_STEP, {"package": "pytorch_lightning"}),
}


@pytest.mark.parametrize("case", RESUMES)
def test_every_checkpoint_resumes_as_the_unbroken_run(data, tmp_path, case):
    from lightning.pytorch.utilities import CombinedLoader

    names, hooks, options = deepcopy(RESUMES[case])
    mode, steps_per_epoch = options.pop("mode", None), options.pop("steps_per_epoch", None)
    if "max_steps" not in options:
        options["max_epochs"] = 2
    if validation := options.get("validation"):
        options["validation"] = lambda: loader_of(data[validation])

    def loaders():
        made = [loader_of(data[name], steps_per_epoch=steps_per_epoch) for name in names]
        return CombinedLoader(made, mode) if mode else made

    saver, checkpoints = saving_at(hooks, tmp_path, options.get("package", "lightning.pytorch"))
    unbroken = fit(loaders, callbacks=[saver], **options).steps
    assert unbroken[0][1] != next(batches for epoch, batches in unbroken if epoch == 1)
    assert len(checkpoints) > 3
    for checkpoint in checkpoints:
        assert fit(loaders, checkpoint, **options).steps == unbroken, checkpoint


def test_a_resumed_run_can_be_resumed(data, tmp_path):
    def run(name, checkpoint=None):
        saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path / name)
        loaders = [loader_of(data["long?"]), loader_of(data["short?"])]
        return fit(lambda: loaders, checkpoint, callbacks=[saver], max_epochs=2).steps, checkpoints

    unbroken, checkpoints = run("unbroken")
    for step in range(9):
        steps, checkpoints = run(str(step), checkpoints[0])
        assert steps == unbroken, step


def test_the_batch_that_raised_comes_again(data, tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise MemoryError

    def loader():
        return loader_of(data["long?"])

    failing = [LambdaCallback(on_before_backward=fail), OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(MemoryError):
        fit(loader, callbacks=failing, enable_checkpointing=True, max_epochs=1)
    assert fit(loader, tmp_path / "on_exception.ckpt", max_epochs=1).steps == fit(loader, max_epochs=1).steps


def test_an_epoch_that_max_steps_cut_off_is_finished(data, tmp_path):
    def loader():
        return loader_of(data["long"])

    saver, checkpoints = saving_at(["on_train_epoch_end", "on_train_end"], tmp_path)
    fit(loader, callbacks=[saver], max_steps=3)
    unbroken = fit(loader, max_epochs=2).steps
    assert [fit(loader, checkpoint, max_epochs=2).steps for checkpoint in checkpoints] == [unbroken] * 2


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_an_epoch_of_another_length_ends_with_its_last_record_and_its_validation(data, tmp_path, before, after):
    options = {"max_epochs": 2, "validation": lambda: loader_of(data["short"], 4), "num_sanity_val_steps": 0}
    saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path)
    fit(lambda: loader_of(data["long"], before), callbacks=[saver], **options)
    model = fit(lambda: loader_of(data["long"], after), checkpoints[4 // before - 1], **options)
    assert list(map(sorted, epochs_of(model))) == [list(range(10))] * 2
    assert [epoch for epoch, _ in model.validated] == [0, 1]


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_a_rest_of_unknown_length_ends_with_its_last_record_and_its_validation(data, tmp_path, before, after):
    def loader():
        made = loader_of(data["long"], after)
        made._epochs.steps_left = lambda: None
        return made

    options = {"max_epochs": 2, "validation": lambda: loader_of(data["short"], 4), "num_sanity_val_steps": 0}
    saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path)
    fit(lambda: loader_of(data["long"], before), callbacks=[saver], **options)
    saver, later = saving_at(["on_train_batch_end"], tmp_path / "later")
    model = fit(loader, checkpoints[4 // before - 1], callbacks=[saver], accumulate_grad_batches=4, **options)
    assert list(map(sorted, epochs_of(model))) == [list(range(10))] * 2
    assert [epoch for epoch, _ in model.validated] == [0, 1]
    for checkpoint in later[:3]:
        assert list(map(sorted, epochs_of(fit(loader, checkpoint, **options)))) == [list(range(10))] * 2


def test_short_epochs_get_a_new_order_or_go_on(data):
    whole = epochs_of(fit(lambda: loader_of(data["long"]), max_epochs=3))
    anew = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert epochs_of(fit(lambda: loader_of(data["long?"]), **anew)) == whole
    limited = epochs_of(fit(lambda: loader_of(data["long"]), max_epochs=3, limit_train_batches=2))
    assert limited == [epoch[:4] for epoch in whole]
    assert flat(epochs_of(fit(lambda: loader_of(data["long"], steps_per_epoch=3), **anew))) == flat(whole)[:18]
    endless = fit(lambda: loader_of(data["endless?"]), limit_train_batches=3, **anew)
    assert flat(epochs_of(endless)) == labels(data["endless"].take(18))
    with pytest.warns(ShardSafeWarning, match="same batches"):
        overfitted = epochs_of(fit(lambda: loader_of(data["long"]), max_epochs=3, overfit_batches=2))
    assert overfitted == [whole[0][:4]] * 3


def test_other_data_may_follow_an_epoch_but_not_a_part_of_one(data, tmp_path):
    saver, checkpoints = saving_at(AFTER_A_STEP, tmp_path)
    fit(lambda: loader_of(data["long"]), callbacks=[saver], max_epochs=1, limit_train_batches=2)
    resumed = fit(lambda: loader_of(data["short"]), checkpoints[-1], max_epochs=2)
    assert sorted(epochs_of(resumed)[1]) == [100, 101, 102, 103]
    with pytest.raises(ShardSafeError, match="Cannot resume"):
        fit(lambda: loader_of(data["short"]), checkpoints[0], max_epochs=2)
    stages = iter(["long", "short"])
    staged = fit(
        lambda: loader_of(data[next(stages)], steps_per_epoch=2), max_epochs=2, reload_dataloaders_every_n_epochs=1
    )
    assert sorted(epochs_of(staged)[1]) == [100, 101, 102, 103]


def test_a_data_module_whose_loader_is_given_its_epoch_keeps_it(data):
    import lightning

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            loader = loader_of(data["long?"])
            loader.set_epoch(7)
            return loader

    model = make_model()
    make_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model, datamodule=Data())
    assert epochs_of(model) == [flat(Data().train_dataloader())] * 2


def test_a_stateful_loader_beside_ours_resumes_too(data, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loaders():
        return [StatefulDataLoader(range(10), 2, collate_fn=list), loader_of(data["long"])]

    saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path)
    unbroken = fit(loaders, callbacks=[saver], max_epochs=1).steps
    assert fit(loaders, checkpoints[1], max_epochs=1).steps == unbroken


def test_a_list_of_callbacks_may_be_used_again_and_pickled(data, tmp_path):
    saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path)
    callbacks = [saver]
    make_trainer(callbacks=callbacks)
    callbacks[1:] = pickle.loads(pickle.dumps(callbacks[1:]))
    unbroken = fit(lambda: loader_of(data["long?"]), callbacks=callbacks, max_epochs=2).steps
    assert fit(lambda: loader_of(data["long?"]), checkpoints[6], callbacks=callbacks, max_epochs=2).steps == unbroken


def test_predict_keeps_the_loaders_arguments(data):
    model = make_model()
    model.predict_step = lambda batch: batch
    loader = loader_of(data["long"], rank=1, world_size=2)
    assert make_trainer().predict(model, loader) == list(loader)


def test_other_loaders_are_left_alone(tmp_path):
    def loader():
        return torch.utils.data.DataLoader(range(6), 2, collate_fn=list)

    saver, checkpoints = saving_at(["on_train_epoch_end"], tmp_path)
    unbroken = fit(loader, callbacks=[saver], max_epochs=2).steps
    assert "shardsafe" not in repr(torch.load(checkpoints[0])).lower()
    assert fit(loader, checkpoints[0], max_epochs=2).steps == unbroken


def test_the_entry_point_loads_nothing_heavy():
    program = "import sys, hf_shardsafe.integrations.lightning.callback; print({'torch', 'numpy'} & set(sys.modules))"
    assert python("-c", program).stdout.strip() == "set()"
