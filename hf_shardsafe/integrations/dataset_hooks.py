"""What a dataset does when Accelerate or Trainer begins a pass over it. Nothing here imports `hf`.

A prepared loader registers with Accelerate's `GradientState` and then calls the dataset's `set_epoch`, at the start of
every pass. That is the moment to look at it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hf_shardsafe.distributed import job
from hf_shardsafe.integrations import callers
from hf_shardsafe.integrations.accelerate.loaders import Reader, is_dispatcher, loader_reading, mend_dispatcher
from hf_shardsafe.integrations.trainer.checkpoints import refuse_without_mixin


def begin_pass(dataset: Reader) -> None:
    """Check and mend the prepared loader that is starting to read `dataset`, if there is one."""
    if (loader := loader_reading(dataset)) is None:
        return
    _check_resume(loader)
    # This needs Accelerate, which is there once a prepared loader is.
    from hf_shardsafe.integrations.accelerate.prepared import read_through_original

    if read_through_original(loader) or job.live().world_size == 1:
        return
    if is_dispatcher(loader):
        mend_dispatcher(loader)
    else:
        _mend_gathering(loader, dataset)


def _check_resume(loader: Any) -> None:
    """Refuse a checkpoint of `TrainerMixin` if a Trainer resumes it on the prepared `loader`, as no mixin would."""
    loop = callers.trainer_loop()
    if not loop.checkpoint or loop.training.args.ignore_data_skip:
        return
    trained_on = getattr(loop.training.callback_handler.train_dataloader, "dataset", None)
    if trained_on is loader.dataset:  # and not a loader of a callback
        refuse_without_mixin(Path(loop.checkpoint))


def _mend_gathering(loader: Any, dataset: Reader) -> None:
    """Keep repeats out of what is gathered from a loader with which each rank reads its own share."""
    from hf_shardsafe.integrations.accelerate import gathering
    from hf_shardsafe.integrations.trainer.evaluation import UnevenPass

    if (rows := dataset.row_counts()) is None:
        return
    gathering.keep_all_rows(loader)
    trainer, shares = callers.trainer_loop().evaluating, dataset.accelerate_shares()
    if trainer and shares and (rows.total is None or not rows.are_level):
        loader.base_dataloader = UnevenPass(trainer, loader, shares)
    else:
        gathering.leave_out_padding(loader, dataset, rows, trainer)
