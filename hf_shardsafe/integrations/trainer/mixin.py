"""`hf_shardsafe.TrainerMixin`: the methods of `transformers.Trainer` that it overrides."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import transformers
from datasets import IterableDataset
from transformers.trainer_utils import get_last_checkpoint

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError, StateError, warn
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.integrations.accelerate.loaders import is_dispatcher
from hf_shardsafe.integrations.trainer.checkpoints import StepShape, has_position, read_checkpoint, save_position
from hf_shardsafe.integrations.trainer.evaluation import ExactPass
from hf_shardsafe.integrations.trainer.resuming import Resume, TrainingLoader
from hf_shardsafe.loading.bookmarks import Bookmark

if TYPE_CHECKING:
    _Trainer = Any  # what stands after the mixin in a subclass
else:
    _Trainer = object


class _StepStart(NamedTuple):
    """The loader's position before the batches of the optimizer step that follows `global_step`."""

    global_step: int
    bookmark: Bookmark


class _Training:
    """What the mixin knows during one call of `train`."""

    def __init__(self, checkpoint: Path | None) -> None:
        self.checkpoint = checkpoint
        self.loader: TrainingLoader | None = None
        self.newest_loader: TrainingLoader | None = None
        self.resume: Resume | None = None
        self.step_start: _StepStart | None = None
        self.is_before_first_step = True


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes `transformers.Trainer`, or a subclass of it, resume by seeking and evaluate exactly.

    Training reads through `hf_shardsafe.DataLoader`, and every checkpoint holds its position. A resume may have another
    world size, batch size and accumulation. `evaluate` and `predict` count each record once, in the loss too, also
    after a filter or without an index. It needs transformers 4.57 or later, and is for data parallelism.

    Attributes:
        loader_options: Further arguments of the training loader. They replace those that Trainer's arguments imply.

    Example:
        >>> class MyTrainer(hf_shardsafe.TrainerMixin, transformers.Trainer):
        ...     loader_options = {"global_order": True}
        >>> trainer = MyTrainer(model, arguments, train_dataset=training, eval_dataset=validation)
        >>> trainer.train(resume_from_checkpoint=True)
    """

    loader_options: Mapping[str, Any] = {}

    _shardsafe_training: _Training | None = None

    def _is_data_parallel(self) -> bool:
        args = self.args
        rows_of_all_processes = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        return bool(self.get_total_train_batch_size(args) == rows_of_all_processes)

    def _step_shape(self) -> StepShape:
        return StepShape(job.live().world_size, self._train_batch_size, self.args.gradient_accumulation_steps)

    # Starting and resuming.

    def _validate_args(self) -> None:
        """Put off Trainer's demand for `max_steps` on data of no length. `train` repeats it, unless it is resuming.

        So a run by epochs can go on after a filter was added.
        """
        asked = self.args.max_steps
        if asked < 0 and isinstance(self.train_dataset, IterableDataset):
            self.args.max_steps = 1
        try:
            super()._validate_args()
        finally:
            self.args.max_steps = asked

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        """As `Trainer.train`.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the latest. The data continues by seeking.
            *args, **options: Trainer's further arguments.

        Example:
            >>> trainer.train(resume_from_checkpoint="output/checkpoint-500")
        """
        if not hasattr(super(), "_save_checkpoint"):
            warn("This release of transformers saves checkpoints in a new way, so they will lack the data's position.")
        folder: Any = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        training = self._shardsafe_training = _Training(Path(folder) if folder else None)
        try:
            return super().train(folder or resume_from_checkpoint, *args, **options)
        finally:
            self._end_resume(training)

    def get_train_dataloader(self) -> TrainingLoader:
        """An `hf_shardsafe.DataLoader` for `train_dataset`, made from Trainer's arguments and `loader_options`."""
        if not self._is_data_parallel():
            raise ShardSafeError(
                "TrainerMixin is for data parallelism. Use hf_shardsafe.DataLoader with group= instead."
            )
        args = self.args
        options = {
            "batch_size": self._train_batch_size,
            "collate_fn": self._get_collator_with_removed_columns(self.data_collator, description="Training"),
            "drop_last": args.dataloader_drop_last,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
            **self.loader_options,
        }
        loader = TrainingLoader(self.train_dataset, **options)
        if self._shardsafe_training:
            self._shardsafe_training.newest_loader = loader
        return loader

    def set_initial_training_values(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        """As Trainer's. On a resume it loads the data's position, and counts the steps that are left from there."""
        stock_plan = partial(super().set_initial_training_values, *args, **options)
        training = self._shardsafe_training
        if training and training.newest_loader:  # not the argument, since a subclass may have wrapped the loader
            self._end_resume(training)  # `auto_find_batch_size` starts again with a new loader
            training.loader, training.step_start, training.is_before_first_step = training.newest_loader, None, True
            if training.checkpoint:
                training.resume = self._load_position(training.loader, training.checkpoint)
            if training.resume:
                self.callback_handler.callbacks.insert(0, training.resume)
                return training.resume.plan(stock_plan)
        return tuple(stock_plan())

    def _load_position(self, loader: TrainingLoader, folder: Path) -> Resume | None:
        """Give `loader` the checkpoint's position. Returns None if the data starts anew.

        `ignore_data_skip` is meant to spare a slow skip. A seek is not slow, so here it only excuses one that fails.
        """
        if self.args.ignore_data_skip and not has_position(folder):
            return None
        try:
            checkpoint = read_checkpoint(folder)
            loader.load_state_dict(checkpoint.loader_state)
        except StateError as error:
            if not self.args.ignore_data_skip:
                raise
            warn(f"The data starts anew, as ignore_data_skip=True allows. {error}")
            return None
        return Resume(self.args, loader, checkpoint, self._step_shape())

    def _end_resume(self, training: _Training) -> None:
        if training.resume:
            training.resume.undo()
            self.remove_callback(Resume)
        training.resume = None

    # Training and saving.

    def _run_epoch(self, *args: Any, **options: Any) -> Any:
        """Tell Trainer the length of a resumed epoch, so that the optimizer steps after its last batch."""
        loader = self._shardsafe_training and self._shardsafe_training.loader
        if loader and loader.steps_of_rest and "steps_in_epoch" in options:
            options["steps_in_epoch"] = loader.steps_of_rest
            options["num_update_steps_per_epoch"] = ceil(loader.steps_of_rest / self.args.gradient_accumulation_steps)
        return super()._run_epoch(*args, **options)

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        """As Trainer's, which fetches a step's batches at once. A checkpoint within that step must not count them."""
        training = self._shardsafe_training
        if not training or not training.loader:
            return super().get_batch_samples(*args, **options)
        is_new_step = not training.step_start or training.step_start.global_step != self.state.global_step
        before = None
        if is_new_step and self.args.should_save:
            before = training.loader.bookmark(for_long=self.args.gradient_accumulation_steps > 1)
        samples = super().get_batch_samples(*args, **options)
        if not samples[0]:
            self.control.should_epoch_stop = True  # without a length, Trainer would ask again `max_steps` times
        elif before:
            training.step_start = _StepStart(self.state.global_step, before)
        return samples

    def training_step(self, *args: Any, **options: Any) -> Any:
        """As Trainer's. Before the first step of a resume, it makes sure that the data has gone on from its place."""
        training = self._shardsafe_training
        if training and training.is_before_first_step:
            training.is_before_first_step = False
            self._check_resume(training)
            if training.resume and training.resume.is_in_saved_epoch:
                self._load_rng_state(training.checkpoint)  # again, since starting the workers drew from it
        return super().training_step(*args, **options)

    def _check_resume(self, training: _Training) -> None:
        if not training.checkpoint or not training.newest_loader or self.args.ignore_data_skip:
            return
        taken = training.loader.batches_taken if training.loader and training.resume else 0
        if not 0 < taken <= self.args.gradient_accumulation_steps:
            raise StateError(
                f"Cannot resume: this Trainer (transformers {transformers.__version__}) resumes in a way of its own, "
                "so TrainerMixin cannot tell that no record is lost or repeated. Upgrade hf_shardsafe, or pass "
                "ignore_data_skip=True to go on all the same."
            )

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        training = self._shardsafe_training
        if training and training.newest_loader and self.args.should_save:  # first, so no whole checkpoint lacks it
            step, start = self.state.global_step, training.step_start
            loader = training.loader or training.newest_loader
            state = loader.state_at(start.bookmark) if start and start.global_step == step else loader.state_dict()
            save_position(Path(self._get_output_dir(trial=trial), f"checkpoint-{step}"), state, self._step_shape())
        super()._save_checkpoint(model, trial, *args, **options)

    # Evaluation.

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """As Trainer's, which `evaluate` and `predict` call. Each record of a streaming dataset counts once."""
        dataset = getattr(dataloader, "dataset", None)
        if not isinstance(dataset, StreamingDataset) or not self._is_data_parallel():
            return super().evaluation_loop(dataloader, *args, **options)
        shares = dataset.accelerate_shares()
        if shares is None and not is_dispatcher(dataloader):
            return super().evaluation_loop(dataloader, *args, **options)
        exact = ExactPass(self, dataloader, shares)
        with exact.gatherer.installed():
            output = super().evaluation_loop(exact, *args, **options)
        return output._replace(num_samples=exact.total_records)
