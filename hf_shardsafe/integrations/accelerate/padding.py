"""Finding the repeats with which a torch loader that Accelerate has prepared keeps its ranks level."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from accelerate.state import PartialState

from hf_shardsafe.integrations.accelerate.gathering import Count, CountingPass, gather_by_count, refuse_gather
from hf_shardsafe.integrations.accelerate.loaders import Reader, RowCounts
from hf_shardsafe.plan.padding_last import last_batch_size, records_in_last_step

_KEEP_ALL_ROWS = -1  # as a loader's `remainder`, which is how many rows of the last step `gather_for_metrics` keeps


def keep_all_rows(loader: Any) -> None:
    """By itself, Accelerate takes one rank's length for the whole dataset's, and cuts off records."""
    loader.remainder = _KEEP_ALL_ROWS


def leave_out_padding(loader: Any, dataset: Reader, rows: RowCounts, trainer: Any) -> None:
    """See that `gather_for_metrics` keeps the records of this pass and no repeat, or that it refuses."""
    if isinstance(loader.dataset, IterableDatasetShard):
        _for_slices_of_all_rows(loader, dataset, rows)
    elif rows.world_size == 1:  # all processes are replicas
        return
    elif rows.total is None and not rows.are_level:
        refuse_gather(loader, "the dataset has no index, or a step such as filter() changes its count")
    elif not rows.are_level or (rows.has_short_row and not loader.batch_size):
        refuse_gather(loader, 'remainder="keep" or a short batch from ds.batch() leaves the ranks uneven')
    elif rows.total is None:
        _count_in_workers(loader, partial(_before_stand_ins, dataset))
    else:
        _for_counted_shares(loader, rows, rows.total, trainer)


def _count_in_workers(loader: Any, records_in: Callable[[int], int]) -> None:
    if loader.use_stateful_dataloader:  # its workers have started already
        refuse_gather(loader, "with use_stateful_dataloader, the repeats in uncounted data cannot be found")
    else:
        loader.base_dataloader = CountingPass(loader, records_in)


def _before_stand_ins(dataset: Reader, size: int) -> int:
    """A reader makes up for skipped records with repeats, after all of its own."""
    return max(size - dataset.rows_read().stand_ins, 0)


def _for_slices_of_all_rows(loader: Any, dataset: Reader, rows: RowCounts) -> None:
    """With `split_batches`, every rank reads all rows and takes a slice of each step. Accelerate fills the last one."""
    ranks, rank = loader.dataset.num_processes, loader.dataset.process_index
    if loader.drop_last:
        return
    if rows.total is not None and ranks == PartialState().num_processes:
        loader.remainder = rows.total % (loader.batch_size * ranks)
    else:
        _count_in_workers(loader, partial(_in_own_slice, dataset, ranks, rank))


def _in_own_slice(dataset: Reader, ranks: int, rank: int, size: int) -> int:
    records_in_step = (dataset.rows_read().rows - 1) % (size * ranks) + 1
    return _part_of(records_in_step, rank, size)


def _part_of(records: int, rank: int, size: int) -> int:
    """How many of a step's first `records` rows are in the batch of `rank`."""
    return min(max(records - rank * size, 0), size)


def _for_counted_shares(loader: Any, rows: RowCounts, total: int, trainer: Any) -> None:
    """The dataset puts the padding at the end of the last step, see `plan.padding_last`."""
    if rows.remainder == "drop":
        total -= total % rows.world_size
    size = loader.batch_size
    last_batch = last_batch_size(total, rows.world_size, size or 1)
    if loader.drop_last and last_batch < size:
        return
    records = records_in_last_step(total, rows.world_size, last_batch)
    if size and rows.world_size == PartialState().num_processes:
        loader.remainder = records
        if trainer:  # it puts its own function back at the end of the loop
            trainer.gather_function = partial(_with_short_loss, trainer.gather_function, loader, last_batch)
    else:  # with replicas, or rows that are batches, the repeats are not the last entries of what is gathered
        count = Count(_part_of(records, rows.rank, last_batch), (last_batch, size) if size else ())
        gather_by_count(loader, partial(_at_the_end, loader.gradient_state, count))


def _at_the_end(gradient_state: Any, count: Count) -> Count | None:
    return count if gradient_state.end_of_dataloader else None


def _with_short_loss(gather: Callable[[Any], Any], loader: Any, last_batch: int, outputs: Any) -> Any:
    """Trainer repeats a loss once for each row of a full batch. The cut would then drop the last ranks' losses."""
    is_loss = getattr(outputs, "shape", None) == (loader.batch_size,)
    return gather(outputs[:last_batch] if is_loss and loader.end_of_dataloader else outputs)
