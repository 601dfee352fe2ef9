"""The callback that Lightning adds to every Trainer. It is idle unless the Trainer uses `hf_shardsafe.DataLoader`.

Left alone, Lightning does not tell a loader its epoch, restores it from some checkpoints only, and saves its position
after batches that were fetched but not trained on. The callback does these three things in its place.
"""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_shardsafe.errors import JobError, StateError
from hf_shardsafe.integrations.lightning import loop
from hf_shardsafe.integrations.lightning.follower import Follower

if TYPE_CHECKING:
    from hf_shardsafe.integrations.torch.loader import DataLoader

#: Our entry in a checkpoint. The loaders' states stay where Lightning puts them.
_KEY = "hf_shardsafe"


def for_lightning() -> object:
    """The entry point for `lightning.pytorch`."""
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> object:
    """The entry point for `pytorch_lightning`, which has classes of its own."""
    return _callback("pytorch_lightning")


def _callback(package: str) -> object:
    return _callback_class(package)(package)


@cache
def _callback_class(package: str) -> type[Any]:
    return type("ShardSafeCallback", (_Hooks, import_module(package).Callback), {})


def _is_ours(loader: object) -> bool:
    module = sys.modules.get("hf_shardsafe.integrations.torch.loader")
    return module is not None and isinstance(loader, module.DataLoader)


class _Saved(NamedTuple):
    """What a checkpoint holds of the training loaders."""

    #: One for each loader that has a `state_dict`, ours or not.
    states: list[Any]
    #: For each of our loaders, whether it had run out in that epoch.
    ran_out: list[bool]


class _Hooks:
    """The callback's methods. It has no `state_dict`, since Lightning would then need it to load a checkpoint."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._is_active = self._is_training = False
        self._saved: _Saved | None = None
        self._followers: list[Follower] = []
        self._takes_iterator = False
        self._until_epoch_end = ExitStack()
        # Lightning's counts when the followers last moved: batches used, batches trained on, and optimizer steps.
        self._used = self._trained = self._global_step = 0

    def __reduce__(self) -> tuple[object, ...]:
        return _callback, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        loop.trainers.add(trainer)
        # Lightning appends to the user's list of callbacks, so a list that is used again holds several of these.
        is_first = self is next(callback for callback in trainer.callbacks if isinstance(callback, _Hooks))
        self._is_active = is_first and not trainer.overfit_batches  # which asks for the same batches in each epoch
        if stage == "fit":
            self._is_training, self._saved = False, None
            if not (self._is_active and trainer.current_epoch):
                self._followers = []

    # Following the loaders.

    def _stateful_loaders(self, trainer: Any) -> list[Any]:
        """The training loaders that have a state, ours or not, in the order of their states in a checkpoint."""
        if not self._is_active or "hf_shardsafe.integrations.torch.loader" not in sys.modules:
            return []
        loaders = import_module(f"{self._package}.utilities").CombinedLoader(trainer.train_dataloader).flattened
        return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]

    def _follow(self, trainer: Any) -> None:
        """Follow the Trainer's present loaders. One that was made anew takes over from the one in its place."""
        loaders: list[DataLoader] = list(filter(_is_ours, self._stateful_loaders(trainer)))
        earlier, self._followers = self._followers, []
        for place, loader in enumerate(loaders):
            follower = next((one for one in earlier if one.loader is loader), None)
            if follower is None:
                follower = Follower(loader)
                if place < len(earlier):
                    follower.take_over(earlier[place], trainer.current_epoch)
            self._followers.append(follower)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._is_training = True
        saved, self._saved = self._saved, None
        if saved:
            self._followers = []
            trainer.fit_loop.setup_data()  # if it is about to make the loaders anew, those are the ones to restore
        self._follow(trainer)
        if not self._followers:
            return
        self._takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
        if saved:
            self._resume(trainer, saved)
        for follower in self._followers:
            follower.collect()
        self._used = self._trained = loop.batches_used(trainer)
        self._global_step = trainer.global_step

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._follow(trainer)
        if trainer.current_epoch:  # Lightning has begun to iterate for epoch 0 already, and for the others it will
            for follower in self._followers:
                follower.begin_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        for follower in self._followers:
            follower.collect()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._catch_up(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._catch_up(trainer)
        self._until_epoch_end.close()

    def on_exception(self, *_: Any) -> None:
        self._until_epoch_end.close()

    def _catch_up(self, trainer: Any) -> None:
        """Move the followers to Lightning's counts. Another callback may save a checkpoint before our hook has run."""
        if not self._followers:
            return
        if (used := loop.batches_used(trainer)) != self._used:
            self._used = used
            for follower in self._followers:
                follower.use(all_fetched=self._takes_iterator)
        # A checkpoint holds no gradients, so a batch is only trained on once the optimizer has stepped.
        has_stepped = trainer.global_step != self._global_step or not trainer.lightning_module.automatic_optimization
        if self._trained != used and (has_stepped or loop.has_completed_epoch(trainer)):
            self._trained, self._global_step = used, trainer.global_step
            for follower in self._followers:
                follower.commit(for_long=trainer.accumulate_grad_batches > 1)

    # Checkpoints.

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        saved = self._saved  # if the job fails before it has resumed, the position is still that one
        if saved is None and self._followers:
            self._catch_up(trainer)
            self._follow(trainer)
            saved = self._position(trainer, checkpoint)
            loop.count_only_trained(checkpoint, untrained=self._used - self._trained)
            if loop.has_completed_epoch(trainer):
                loop.mark_epoch_complete(checkpoint)
        if saved:
            loop.put_states(checkpoint, saved.states)
            checkpoint[_KEY] = {"ran_out": saved.ran_out}

    def _position(self, trainer: Any, checkpoint: dict[str, Any]) -> _Saved:
        states = loop.take_states(checkpoint)
        followers = {id(follower.loader): follower for follower in self._followers}
        for place, loader in enumerate(self._stateful_loaders(trainer)):
            # In a large job only rank 0, which writes the checkpoint, keeps the positions of earlier steps.
            with suppress(*() if trainer.is_global_zero else (JobError,)):
                if follower := followers.get(id(loader)):
                    states[place] = follower.state_dict()
        return _Saved(states, [follower.trained.ran_out for follower in self._followers])

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        is_resume = self._is_active and trainer.state.fn == "fit" and not self._is_training  # the Tuner loads later
        if is_resume and loop.has_our_state(checkpoint):
            self._saved = _Saved(loop.take_states(checkpoint), checkpoint.get(_KEY, {}).get("ran_out", []))
            loop.settle_epoch(checkpoint)

    def _resume(self, trainer: Any, saved: _Saved) -> None:
        loaders = self._stateful_loaders(trainer)
        if trainer.current_epoch and not loop.batches_used_in_epoch(trainer):
            if len(loaders) == len(saved.states):
                states = (state for loader, state in zip(loaders, saved.states, strict=True) if _is_ours(loader))
                data_may_change = bool(trainer.reload_dataloaders_every_n_epochs)
                for follower, state in zip(self._followers, states, strict=True):
                    follower.load_between_epochs(state, trainer.current_epoch, data_may_change=data_may_change)
            loop.begin_as_any_epoch(trainer)
            return
        if len(loaders) != len(saved.states):
            raise StateError(
                f"Cannot resume: the checkpoint is from within an epoch and has the states of {len(saved.states)} "
                f"training loader(s), but this run has {len(loaders)}. Use the same loaders."
            )
        for loader, state in zip(loaders, saved.states, strict=True):
            loader.load_state_dict(state)
        for place, follower in enumerate(self._followers):
            follower.start_here(ran_out=place < len(saved.ran_out) and saved.ran_out[place])
        self._continue_epoch(trainer)

    def _continue_epoch(self, trainer: Any) -> None:
        """Make the resumed epoch end with its data, if one of our loaders is what gives the epoch its length."""
        length = trainer.num_training_batches
        left = [follower.steps_left() for follower in self._followers if follower.steps() == length]
        known = [steps for steps in left if steps is not None and steps <= length]
        loop.fetch_anew(trainer)
        if not left:
            return
        if trainer.is_last_batch:
            loop.set_steps_left(trainer, 0)
        elif known == left:
            loop.set_steps_left(trainer, max(known))
        else:  # as after a change of the data or its filters
            self._until_epoch_end.enter_context(loop.length_unknown(trainer))
