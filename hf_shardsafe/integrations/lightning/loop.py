"""All that we read and change in Lightning's training loop, and in the counts that its checkpoints hold of it.

It counts epochs and batches four times each: `ready`, `started`, `processed` and `completed`. A checkpoint is taken
between two of these, and a resume works out from their differences where to go on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any
from weakref import WeakSet

Checkpoint = dict[str, Any]

_COUNTS = ("ready", "started", "processed", "completed")
_STATES = "combined_loader"

#: The Trainers of this process that have been set up.
trainers: WeakSet[Any] = WeakSet()


# The running loop.


def is_evaluating() -> bool:
    """Whether a Trainer is validating, testing or predicting. It fetches a batch before any hook would say so."""
    running = (trainer for trainer in trainers if trainer.state.status == "running")
    return any(trainer.evaluating or trainer.sanity_checking or trainer.predicting for trainer in running)


def batches_used(trainer: Any) -> int:
    """How many training steps have returned, in all epochs."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def batches_used_in_epoch(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def has_completed_epoch(trainer: Any) -> bool:
    """Whether the latest epoch has ended by itself. Lightning also ends one that `max_steps` or `max_time` cuts off."""
    epochs = trainer.fit_loop.epoch_progress.current
    was_cut_off = trainer.should_stop or trainer.global_step == trainer.max_steps
    return epochs.processed >= epochs.started and not was_cut_off


def begin_as_any_epoch(trainer: Any) -> None:
    """End the restart. Lightning then starts a new iteration after `on_train_epoch_start`, as in an unbroken run."""
    trainer.fit_loop.epoch_loop.restarting = False
    trainer.fit_loop.on_iteration_done()


def fetch_anew(trainer: Any) -> None:
    """Iterate over the loaders again, since they were restored after Lightning had begun to."""
    fetcher = trainer.fit_loop._data_fetcher
    if trainer.is_last_batch:  # only its validation or its closing hooks are left
        fetcher.reset()
        fetcher.done = True
    else:
        iter(fetcher)


def set_steps_left(trainer: Any, steps_left: int) -> None:
    """Move `batch_idx` so that the epoch's last step and its validation, which are found by count, come in time."""
    done = trainer.num_training_batches - steps_left
    trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(done - batches_used_in_epoch(trainer))


@contextmanager
def length_unknown(trainer: Any) -> Iterator[None]:
    """Let the running epoch go on until its loaders run out, as Lightning does for loaders with no length."""
    fit_loop, fetcher = trainer.fit_loop, trainer.fit_loop._data_fetcher
    length, validation_interval = fit_loop.max_batches, trainer.val_check_batch
    fit_loop.max_batches, fetcher.length = inf, None
    if validation_interval == length and trainer.check_val_every_n_epoch:
        trainer.val_check_batch = inf  # which means after the last batch
    if hasattr(fetcher, "batches"):  # by holding a batch back, it knows which is the last
        with suppress(StopIteration):
            fetcher.batches.append(next(fetcher))
    try:
        yield
    finally:
        fit_loop.max_batches, trainer.val_check_batch = length, validation_interval


# A checkpoint.


def _fit_loop(checkpoint: Checkpoint) -> dict[str, Any]:
    fit_loop: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop", {})
    return fit_loop


def has_our_state(checkpoint: Checkpoint) -> bool:
    states = _fit_loop(checkpoint).get("state_dict", {}).get(_STATES, ())
    is_ours = (isinstance(state, dict) and state.get("kind") == "loader" and "seeds" in state for state in states)
    return "hf_shardsafe" in checkpoint or any(is_ours)


def take_states(checkpoint: Checkpoint) -> list[Any]:
    """Remove the states of the training loaders, so that Lightning does not load them."""
    return list(_fit_loop(checkpoint)["state_dict"].pop(_STATES, ()))


def put_states(checkpoint: Checkpoint, states: list[Any]) -> None:
    _fit_loop(checkpoint)["state_dict"][_STATES] = states


def count_only_trained(checkpoint: Checkpoint, *, untrained: int) -> None:
    """Take back the batch that is under way, and the `untrained` ones whose gradients were still accumulating."""
    batches = _fit_loop(checkpoint)["epoch_loop.batch_progress"]
    if untrained or batches["current"]["ready"] > batches["current"]["processed"]:
        for span in ("total", "current"):
            batches[span] = dict.fromkeys(_COUNTS, batches[span]["processed"] - untrained)
        batches["is_last_batch"] = False


def mark_epoch_complete(checkpoint: Checkpoint) -> None:
    """Mark the epoch's last batch as done, which Lightning only does if it knew that none would follow."""
    _fit_loop(checkpoint)["epoch_loop.batch_progress"]["is_last_batch"] = True


def settle_epoch(checkpoint: Checkpoint) -> None:
    """Make the counts say plainly that the run is within an epoch, or between two.

    From the states in between, Lightning trains on a batch twice, skips the rest of an epoch that was cut off, or
    miscounts its epochs so that the next resume goes wrong.
    """
    fit_loop = _fit_loop(checkpoint)
    epochs, batches = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    started, ended = epochs["current"]["started"], epochs["current"]["processed"]
    step_has_closed = batches["current"]["completed"] == batches["current"]["processed"]
    if not batches["current"]["processed"]:
        begun = finished = ended
    elif not batches["is_last_batch"]:
        begun, finished = started, started - 1
    elif step_has_closed and ended < started:
        return  # in the validation that ends the epoch, which Lightning finishes by itself
    else:
        begun = finished = max(started, ended)
    for span in ("total", "current"):
        epochs[span] = {"ready": begun, "started": begun, "processed": finished, "completed": finished}
    if begun == finished:
        if not step_has_closed:
            fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # the step that loggers show
        batches["total"] = dict.fromkeys(_COUNTS, batches["total"]["processed"])
        batches["current"] = dict.fromkeys(_COUNTS, 0)
        batches["is_last_batch"] = False
