"""Making Trainer's loop go by the loader's position.

Trainer works out its place in the data from its number of steps, which is only right while a step holds the same
rows. So on a resume it skips nothing, and the loader says which epoch it is and how many steps are left.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from math import ceil, floor
from typing import Any

from transformers import TrainerCallback

from hf_shardsafe.errors import warn
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.integrations.torch.loader import DataLoader
from hf_shardsafe.integrations.trainer.checkpoints import Checkpoint, StepShape
from hf_shardsafe.loading.bookmarks import Bookmark


class TrainingLoader(DataLoader):
    """The loader of `TrainerMixin`. Each iteration goes on where the last one stopped."""

    #: The epoch of the latest batch, and how many batches of that epoch this loader has given.
    latest_epoch: int | None = None
    batches_taken = 0
    #: The epoch before which training ends, if it ends by epochs.
    end_epoch = sys.maxsize
    #: The length of the rest of a resumed epoch, for as long as that lasts.
    steps_of_rest: int | None = None

    def __len__(self) -> int:
        return self.steps_of_rest or super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Does nothing. Trainer's count is wrong after a resume, and the loader advances by itself."""

    @property
    def is_within_epoch(self) -> bool:
        """Whether the next iteration continues an epoch that has had batches already."""
        return self._epochs.opening().is_within_epoch

    def steps_left(self) -> int | None:
        """The batches of the next iteration, if they are known ahead."""
        return self._epochs.steps_left()

    def bookmark(self, *, for_long: bool) -> Bookmark:
        """The present position, for `state_at`. `for_long` says that several batches may be fetched before that."""
        bookmark = self._epochs.bookmark()
        if for_long:
            bookmark.progress.ranks()  # copies their positions from the store, which holds only the last few
        return bookmark

    def state_at(self, bookmark: Bookmark) -> dict[str, Any]:
        """What `state_dict` would have returned when the bookmark was taken."""
        with self._trail.looking_back(bookmark):
            return self.state_dict()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.latest_epoch == self.epoch:  # Trainer has ended its epoch before the data did
            self.load_state_dict(self.state_dict())
        epoch, was_within_epoch = self.epoch, self.is_within_epoch
        is_empty = True
        for batch in self._counted():
            is_empty = False
            yield batch
        # Uncounted data may have stopped at its last batch, and Trainer takes an empty epoch for the end of training.
        if is_empty and was_within_epoch and epoch < self.epoch < self.end_epoch:
            yield from self._counted()

    def _counted(self) -> Iterator[Any]:
        epoch = self.epoch
        batches: Any = super().__iter__()
        with closing(batches):
            for batch in batches:
                self.batches_taken = self.batches_taken + 1 if epoch == self.latest_epoch else 1
                self.latest_epoch = epoch
                yield batch


class Resume(TrainerCallback):
    """Keeps Trainer's epoch and its last step in line with a loader that has just been given `checkpoint`'s state.

    It must be the first of the callbacks, since the others act on what it corrects. `undo` ends it.
    """

    def __init__(self, args: Any, loader: TrainingLoader, checkpoint: Checkpoint, shape: StepShape) -> None:
        self._args, self._loader, self._shape = args, loader, shape
        self.checkpoint = checkpoint
        self._changes = ExitStack()
        self._ends_by_epochs = args.max_steps < 0
        self._first_epoch, self._began_within_epoch = loader.epoch, loader.is_within_epoch
        epochs_done = ceil(checkpoint.epoch) - self._began_within_epoch
        #: The loader's epoch less Trainer's, since a dataset need not begin at epoch 0.
        self._offset = loader.epoch - epochs_done
        if self._ends_by_epochs:
            loader.end_epoch = ceil(args.num_train_epochs) + self._offset
        try:
            self._length: int | None = len(loader)
        except TypeError:
            self._length = None
        self._rest = loader.steps_left()
        self._part_done = checkpoint.epoch - epochs_done
        self._planned_epochs = self._planned_steps = 0
        self._asked_to_ignore = args.ignore_data_skip

    def undo(self) -> None:
        self._changes.close()

    def _set_argument(self, name: str, value: object) -> None:
        self._changes.callback(setattr, self._args, name, getattr(self._args, name))
        setattr(self._args, name, value)

    # The plan.

    def plan(self, stock_plan: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Correct `Trainer.set_initial_training_values`, whose first value is the epochs, and last the steps."""
        is_endless = spec_of(self._loader.dataset, "TrainerMixin").node.is_endless
        if self._ends_by_epochs and self._length is None and not is_endless:
            self._set_argument("max_steps", self._estimated_steps())  # Trainer insists on it without a length
        self._planned_epochs, *others, self._planned_steps = stock_plan()
        if self._ends_by_epochs:
            self._planned_epochs = ceil(self._args.num_train_epochs)
            if self._length is not None:
                self._planned_steps = self._steps_of_all_epochs(self._length)
        self._set_argument("ignore_data_skip", True)
        is_over = self._first_epoch >= self._loader.end_epoch or self.checkpoint.global_step >= self._planned_steps
        return 0 if is_over else sys.maxsize, *others, self._planned_steps

    def _estimated_steps(self) -> int:
        """The run's last step, for the learning rate's schedule, if as many rows are left as in the saved run."""
        saved = self.checkpoint
        rows_left = (saved.max_steps - saved.global_step) * saved.shape.rows
        return saved.global_step + max(ceil(rows_left / self._shape.rows), 1)

    def _steps_of_all_epochs(self, length: int) -> int:
        """The steps so far, those of the rest of this epoch, and those of the epochs after it."""
        accumulation = self._shape.accumulation_steps
        steps_per_epoch = ceil(length / accumulation)
        steps_of_rest = ceil((length - self._batches_done(length)) / accumulation)
        epochs_begun = self._first_epoch - self._offset + 1
        later_steps: int = ceil(self._args.num_train_epochs * steps_per_epoch) - epochs_begun * steps_per_epoch
        return self.checkpoint.global_step + steps_of_rest + later_steps

    def _batches_done(self, length: int) -> int:
        """How far the checkpoint is into its epoch, in the batches of an epoch of `length`."""
        return round(self._part_done * length) if self._rest is None else length - self._rest

    @property
    def is_in_saved_epoch(self) -> bool:
        """Whether the latest batch is from the rest of an epoch that the saved run began."""
        return self._began_within_epoch and self._loader.latest_epoch == self._first_epoch

    # Trainer's events.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.ignore_data_skip = self._asked_to_ignore  # Trainer has used it, and checkpoints hold the arguments
        state.num_train_epochs = self._planned_epochs
        self._loader.steps_of_rest = self._rest

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self._loader
        if loader.latest_epoch is None:
            return
        length = self._length or self._planned_steps * self._shape.accumulation_steps  # as Trainer assumes
        batches = loader.batches_taken + (self._batches_done(length) if self.is_in_saved_epoch else 0)
        state.epoch = loader.latest_epoch - self._offset + min(max(batches, 1) / length, 1)
        if self._ends_by_epochs and loader.epoch - self._offset < floor(args.num_train_epochs):
            state.max_steps = max(state.max_steps, state.global_step + 1)  # an estimate must not cut the data short
        if state.global_step == self._planned_steps + 1:
            warn(
                f"The epochs take more than the {self._planned_steps} steps that the learning rate was scheduled for, "
                "since the data's length is no longer known. The rest gets the schedule's last rate. Set max_steps."
            )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loader.steps_of_rest = None
        if self._loader.epoch >= self._loader.end_epoch and not control.should_training_stop:
            control.should_training_stop = True
            control.should_save = args.save_strategy == "steps"  # as Trainer does at its last step
