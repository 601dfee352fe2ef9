"""What a dataset does when Accelerate or Trainer begins a pass over it. Nothing here imports `hf`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from hf_shardsafe.integrations.accelerate import gathering
from hf_shardsafe.integrations.accelerate.loaders import RowCounts, Shares
from hf_shardsafe.integrations.hooks import callers
from hf_shardsafe.plan.padding_last import last_batch_size, records_in_last_step

_KEEP_ALL_ROWS = -1  # as a loader's `remainder`, which is how many rows of the last step `gather_for_metrics` keeps


def mend_gathering(loader: Any, rows: RowCounts, shares: Shares | None) -> None:
    """Tell `gather_for_metrics` how many rows of the last step are records, or see that it refuses.

    By itself, it takes one rank's length for the whole dataset's, and cuts off records.
    """
    module = sys.modules["accelerate.data_loader"]
    processes = module.PartialState().num_processes
    if processes == 1:
        return
    loader.remainder = _KEEP_ALL_ROWS
    total, repeats = rows.total, "may end with repeated records, which it cannot tell from the others"
    trainer = callers.evaluating_trainer()

    if trainer and shares and (total is None or not rows.are_level):
        from hf_shardsafe.integrations.trainer.evaluation import UnevenPass  # it needs torch

        loader.base_dataloader = UnevenPass(trainer, loader, shares)
    elif isinstance(wrapper := loader.dataset, module.IterableDatasetShard):  # which pads the last step by itself
        if total is None or wrapper.num_processes != processes:
            gathering.warn_at_gather(loader, repeats)
        elif not loader.drop_last:
            loader.remainder = total % (loader.batch_size * processes)
    elif not rows.are_level or (rows.has_short_row and not loader.batch_size):
        gathering.refuse_gather(loader, is_counted=total is not None)
    elif total is None:
        gathering.warn_at_gather(loader, repeats)
    elif loader.batch_size and rows.world_size == processes:
        _cut_last_step(loader, total, rows, trainer)
    elif rows.remainder == "pad" and total % rows.world_size:
        gathering.warn_at_gather(loader, f"ends with {-total % rows.world_size} repeated row(s)")


def _cut_last_step(loader: Any, total: int, rows: RowCounts, trainer: Any) -> None:
    if rows.remainder == "drop":
        total -= total % rows.world_size
    last_batch = last_batch_size(total, rows.world_size, loader.batch_size)
    if loader.drop_last and last_batch < loader.batch_size:
        return
    loader.remainder = records_in_last_step(total, rows.world_size, last_batch)
    if trainer:  # it puts its own function back at the end of the loop
        trainer.gather_function = partial(_with_short_loss, trainer.gather_function, loader, last_batch)


def _with_short_loss(gather: Callable[[Any], Any], loader: Any, last_batch: int, outputs: Any) -> Any:
    """Trainer repeats a loss once for each row of a full batch. The cut would then drop the last ranks' losses."""
    is_loss = getattr(outputs, "shape", None) == (loader.batch_size,)
    return gather(outputs[:last_batch] if is_loss and loader.end_of_dataloader else outputs)
