"""What a dataset does when Accelerate or Trainer begins a pass over it. Nothing here imports `hf`.

A prepared loader registers with Accelerate's `GradientState` and then calls the dataset's `set_epoch`, at the start of
every pass. That is the moment to look at it.
"""

from __future__ import annotations

from typing import Any

from hf_shardsafe.distributed import job
from hf_shardsafe.integrations.accelerate.loaders import Reader, is_dispatcher, loader_reading, mend_dispatcher
from hf_shardsafe.integrations.hooks import callers


def begin_pass(dataset: Reader) -> None:
    """Does nothing unless a loader that Accelerate has prepared is reading `dataset`."""
    if (loader := loader_reading(dataset)) is None or job.live().world_size == 1:
        return
    if is_dispatcher(loader):
        mend_dispatcher(loader)
    else:
        _mend_gathering(loader, dataset)


def _mend_gathering(loader: Any, dataset: Reader) -> None:
    # These need torch and Accelerate, which are there once a prepared loader is.
    from hf_shardsafe.integrations.accelerate import padding
    from hf_shardsafe.integrations.trainer.evaluation import UnevenPass

    if (rows := dataset.row_counts()) is None:
        return
    padding.keep_all_rows(loader)
    trainer, shares = callers.evaluating_trainer(), dataset.accelerate_shares()
    if trainer and shares and (rows.total is None or not rows.are_level):
        loader.base_dataloader = UnevenPass(trainer, loader, shares)
    else:
        padding.leave_out_padding(loader, dataset, rows, trainer)
