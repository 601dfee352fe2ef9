"""`hf_shardsafe.TrainerMixin`: the methods of `transformers.Trainer` that it overrides."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.integrations.hooks.accelerate_loaders import is_dispatcher
from hf_shardsafe.integrations.trainer_resuming import (
    StepShape,
    TrainingLoader,
    hook_is_gone,
    save_position,
    saved_position,
    skipping_by,
)

if TYPE_CHECKING:
    from hf_shardsafe.integrations.trainer_evaluation import ExactPass, ShareLoader

    _Trainer = Any  # what stands after the mixin in a subclass
else:
    _Trainer = object


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes `transformers.Trainer`, or a subclass such as TRL's, resume by seeking and evaluate exactly.

    Training reads through `hf_shardsafe.DataLoader`, and every checkpoint holds its position. `evaluate` and `predict`
    count each record once, in the loss too, also after a filter or without an index. It takes no arguments of its own,
    needs transformers 4.57 or later, and is for data parallelism.

    Example:
        >>> class MyTrainer(hf_shardsafe.TrainerMixin, transformers.Trainer):
        ...     pass
        >>> trainer = MyTrainer(model, arguments, train_dataset=training, eval_dataset=validation)
        >>> trainer.train(resume_from_checkpoint=True)
    """

    #: From a call of `train` that resumes the data, until its first step.
    _shardsafe_is_resuming = False
    _shardsafe_checkpoint: str | None = None
    gather_function: Callable[..., Any]

    def _is_data_parallel(self) -> bool:
        args = self.args
        rows_of_all_processes = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        return bool(self.get_total_train_batch_size(args) == rows_of_all_processes)

    def _loader_options(self, description: str) -> dict[str, Any]:
        args = self.args
        return {
            "collate_fn": self._get_collator_with_removed_columns(self.data_collator, description=description),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }

    # Training.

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
        self._shardsafe_is_resuming = bool(resume_from_checkpoint) and not self.args.ignore_data_skip
        self._shardsafe_checkpoint = None
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self._shardsafe_is_resuming = False

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        self._shardsafe_checkpoint = None if self.args.ignore_data_skip else resume_from_checkpoint
        needs_patch = self._shardsafe_checkpoint and not hasattr(super(), "get_resumed_dataloader")
        with skipping_by(self.get_resumed_dataloader) if needs_patch else nullcontext():
            return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **options)

    def get_train_dataloader(self) -> TrainingLoader:
        """An `hf_shardsafe.DataLoader` for `train_dataset`, at the checkpoint's position if training resumes."""
        if not self._is_data_parallel():
            raise ShardSafeError(
                "TrainerMixin is for data parallelism. Use hf_shardsafe.DataLoader with group= instead."
            )
        if self._shardsafe_is_resuming and not self._shardsafe_checkpoint:
            raise hook_is_gone("no longer says which checkpoint it resumes from")
        loader = self._shardsafe_loader = TrainingLoader(
            self.train_dataset,
            batch_size=self._train_batch_size,
            drop_last=self.args.dataloader_drop_last,
            persistent_workers=self.args.dataloader_persistent_workers,
            **self._loader_options("Training"),
        )
        if self._shardsafe_checkpoint:
            loader.load_state_dict(saved_position(Path(self._shardsafe_checkpoint), self._step_shape()))
        return loader

    def _step_shape(self) -> StepShape:
        return StepShape(job.live().world_size, self._train_batch_size, self.args.gradient_accumulation_steps)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same loader: it has its position already, so there are no batches to skip."""
        return dataloader

    def training_step(self, *args: Any, **options: Any) -> Any:
        """As Trainer's. Before the first step of a resume, it makes sure that nothing was skipped a second time."""
        if self._shardsafe_is_resuming and (loader := getattr(self, "_shardsafe_loader", None)) is not None:
            self._shardsafe_is_resuming = False
            if not 0 < loader.batches_taken <= self.args.gradient_accumulation_steps:
                raise hook_is_gone("skips batches in a way of its own")
        return super().training_step(*args, **options)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        if self.args.should_save:  # first, so that no complete checkpoint lacks it
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            save_position(folder, self._shardsafe_loader, self._step_shape())
        super()._save_checkpoint(model, trial, *args, **options)

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """With `dispatch_batches=False`, a loader of this rank's exact share. Otherwise Trainer's own."""
        if isinstance(eval_dataset, str):
            dataset = self.eval_dataset[eval_dataset]
        else:
            dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if self._reads_own_share(dataset):
            return self._share_loader(dataset, "Evaluation")
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As `get_eval_dataloader`, for `predict`."""
        if self._reads_own_share(test_dataset):
            return self._share_loader(test_dataset, "test")
        return super().get_test_dataloader(test_dataset)

    def _reads_own_share(self, dataset: object) -> bool:
        is_ours = isinstance(dataset, StreamingDataset)
        return is_ours and self.accelerator.dispatch_batches is False and self._is_data_parallel()

    def _share_loader(self, dataset: StreamingDataset, description: str) -> ShareLoader:
        from hf_shardsafe.integrations.trainer_evaluation import ShareLoader  # it needs Accelerate

        options = self._loader_options(description)
        return ShareLoader(dataset, self.accelerator, batch_size=self.args.eval_batch_size, **options)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """As Trainer's, with each record of a streaming dataset counted once."""
        from hf_shardsafe.integrations.trainer_evaluation import ExactPass, ShareLoader

        is_ours = isinstance(getattr(dataloader, "dataset", None), StreamingDataset) and self._is_data_parallel()
        if not is_ours or not (isinstance(dataloader, ShareLoader) or is_dispatcher(dataloader)):
            return super().evaluation_loop(dataloader, *args, **options)
        exact = ExactPass(dataloader, self.accelerator)
        with self._gathering_by(exact):
            output = super().evaluation_loop(exact, *args, **options)
        return output._replace(num_samples=exact.total_records)

    @contextmanager
    def _gathering_by(self, exact: ExactPass) -> Iterator[None]:
        """A subclass may gather further metrics in its `compute_loss`, as TRL's trainers do."""
        stock = self.gather_function
        self.gather_function = partial(exact.gather_outputs, use_gather_object=self.args.eval_use_gather_object)
        self.accelerator.gather_for_metrics = exact.gather_for_metrics
        try:
            yield
        finally:
            del self.accelerator.gather_for_metrics
            self.gather_function = stock
