"""Resuming `transformers.Trainer` by seeking."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError, StateError
from hf_shardsafe.integrations.loader import DataLoader
from hf_shardsafe.loading import state
from hf_shardsafe.storage.atomic import write_atomically

STATE_FILE = "shardsafe_state.json"


class _SelfPaced(DataLoader):
    def set_epoch(self, epoch: int) -> None:
        """Without a length, Trainer counts epochs from 0 again after a resume. The loader's own count is right."""


@contextmanager
def _skipping_by(hook: Any) -> Iterator[None]:
    """A Trainer from before `get_resumed_dataloader` calls Accelerate's function in its place."""
    names = vars(sys.modules["transformers.trainer"])
    stock, names["skip_first_batches"] = names["skip_first_batches"], hook
    try:
        yield
    finally:
        names["skip_first_batches"] = stock


class TrainerMixin:
    """Put it before `Trainer` in a subclass: `class MyTrainer(hf_shardsafe.TrainerMixin, Trainer)`.

    Training then reads through `hf_shardsafe.DataLoader`, every checkpoint holds its position, and
    `train(resume_from_checkpoint=...)` seeks there in place of reading the epoch again.
    """

    _shardsafe_checkpoint: str | None = None

    def _inner_training_loop(self: Any, *args: Any, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        stock: Any = super()
        self._shardsafe_checkpoint = None if self.args.ignore_data_skip else resume_from_checkpoint
        with nullcontext() if hasattr(stock, "get_resumed_dataloader") else _skipping_by(self.get_resumed_dataloader):
            return stock._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **options)

    def get_train_dataloader(self: Any) -> DataLoader:
        args = self.args
        if (
            self.get_total_train_batch_size(args)
            != self._train_batch_size * args.gradient_accumulation_steps * args.world_size
        ):
            raise ShardSafeError(
                "TrainerMixin is for data parallelism. Use hf_shardsafe.DataLoader with group= instead."
            )
        loader = self._shardsafe_loader = _SelfPaced(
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
            loader.load_state_dict(self._saved_position(Path(self._shardsafe_checkpoint, STATE_FILE)))
        return loader

    def _step_shape(self: Any) -> list[int]:
        return [job.live().world_size, self._train_batch_size, self.args.gradient_accumulation_steps]

    def _saved_position(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            raise StateError(f"Cannot resume: {path} is missing. Pass ignore_data_skip=True to start the data anew.")
        saved = json.loads(path.read_text())
        if saved["step_shape"] != self._step_shape():
            what = "[world size, batch size, accumulation steps]"
            fix = "Trainer counts its epochs in steps, so these must stay. Or pass ignore_data_skip=True."
            raise state.refusal(what, saved["step_shape"], self._step_shape(), fix)
        return dict(saved["loader"])

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        if self.args.should_save:  # first, so that no complete checkpoint lacks it
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            saved = {"step_shape": self._step_shape(), "loader": self._shardsafe_loader.state_dict()}
            write_atomically(folder / STATE_FILE, [json.dumps(saved).encode()])
        stock: Any = super()
        stock._save_checkpoint(model, trial)
