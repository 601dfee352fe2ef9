"""`hf_shardsafe.TrainerMixin`: the methods of `transformers.Trainer` that it overrides."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.integrations.accelerate.loaders import is_dispatcher
from hf_shardsafe.integrations.trainer.resuming import (
    StepShape,
    TrainingLoader,
    hook_is_gone,
    save_position,
    saved_position,
    skipping_by,
)

if TYPE_CHECKING:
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

    def _is_data_parallel(self) -> bool:
        args = self.args
        rows_of_all_processes = self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        return bool(self.get_total_train_batch_size(args) == rows_of_all_processes)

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
        args = self.args
        loader = self._shardsafe_loader = TrainingLoader(
            self.train_dataset,
            batch_size=self._train_batch_size,
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, description="Training"),
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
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

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """As Trainer's, which `evaluate` and `predict` call. Each record of a streaming dataset counts once."""
        from hf_shardsafe.integrations.trainer.evaluation import ExactPass  # it needs Accelerate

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
