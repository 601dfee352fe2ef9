"""Making `gather_for_metrics` return each record once, or refuse where it would hang.

Accelerate can only cut rows off the end of the last gathered step. Where repeats stand elsewhere, each rank must leave
out its own. Accelerate has no hook for that, so once such a loader is seen, two methods of `Accelerator` are wrapped.
They act on no other loader.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.data_loader import IterableDatasetShard
from accelerate.state import PartialState
from accelerate.utils import gather_object, recursively_apply

from hf_shardsafe.errors import JobError
from hf_shardsafe.integrations import callers
from hf_shardsafe.integrations.accelerate.loaders import Reader, RowCounts
from hf_shardsafe.plan.padding_last import last_batch_size, records_in_last_step

#: The attribute of a prepared loader that holds a function, which gives the `Count` of its latest batch.
_COUNT = "_shardsafe_count"
#: The attribute of a prepared loader that holds why an evaluation cannot gather from it.
_REFUSAL = "_shardsafe_refusal"
#: As a prepared loader's `remainder`, which is how many rows of the last step `gather_for_metrics` keeps.
_KEEP_ALL_ROWS = -1


class Count(NamedTuple):
    """How many of a batch's first rows are records. The others are repeats."""

    records: int
    #: The lengths by which a result is known to have an entry for each row.
    lengths: tuple[int | None, ...] = ()

    def cut(self, values: Any) -> Any:
        """`values` without the entries that belong to repeats. For a batch of only repeats, the result is empty."""
        return values[: self.records] if not self.records or len(values) in self.lengths else values


_ALL_ARE_RECORDS = Count(1)


def gather_records(accelerator: Any, count: Count, results: Any, use_gather_object: bool = False) -> Any:
    """As `Accelerator.gather_for_metrics`, but each rank leaves out its own repeats, and lengths may differ."""
    try:
        recursively_apply(lambda tensor: tensor, results, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        is_sequence = hasattr(results, "__getitem__") and not hasattr(results, "keys")
        return gather_object(count.cut(results) if is_sequence else results if count.records else [])
    return recursively_apply(partial(_gather_tensor, accelerator, count), results)


def _gather_tensor(accelerator: Any, count: Count, tensor: torch.Tensor) -> torch.Tensor:
    own = count.cut(tensor if tensor.ndim else tensor[None])
    lengths = accelerator.gather(torch.tensor([len(own)], device=accelerator.device)).tolist()
    longest = max(*lengths, 1)
    padded = own.new_zeros((longest, *own.shape[1:]))
    padded[: len(own)] = own
    gathered = accelerator.gather(padded)
    return torch.cat([gathered[rank * longest :][:length] for rank, length in enumerate(lengths)])


# Telling `gather_for_metrics` what to do for a loader.


def gather_by_count(loader: Any, latest: Callable[[], Count | None]) -> None:
    """While the prepared `loader` runs, gather only the records of the batch that `latest` describes."""
    _wrap_accelerator()
    setattr(loader, _COUNT, latest)
    if trainer := callers.trainer_loop().evaluating:  # a Trainer keeps the method from before it was wrapped
        gather = trainer.accelerator.gather_for_metrics
        trainer.gather_function = partial(gather, use_gather_object=trainer.args.eval_use_gather_object)


def _refuse_gather(loader: Any, cause: str) -> None:
    """Make an evaluation on `loader` raise before its first gather. A training loop may still gather from it."""
    message = (
        f"This evaluation would hang or be wrong in gather_for_metrics: {cause}. Give prepare() an "
        "hf_shardsafe.DataLoader in place of torch's, or use hf_shardsafe.TrainerMixin, or leave dispatch_batches at "
        "its default."
    )
    if callers.trainer_loop().evaluating:
        raise JobError(message)
    _wrap_accelerator()
    setattr(loader, _REFUSAL, message)


class _CountedBatch(NamedTuple):
    batch: Any
    rows: int
    records: int


@dataclass(frozen=True)
class _CountingCollate:
    """A collate function that adds the batch's count of records, which only the worker knows."""

    collate: Callable[[Any], object]
    records_in: Callable[[int], int]
    gets_one_row: bool

    def __call__(self, rows: Any) -> _CountedBatch:
        size = 1 if self.gets_one_row else len(rows)
        return _CountedBatch(self.collate(rows), size, self.records_in(size))


class _CountingPass:
    """Stands in for the torch loader within a prepared one for one pass, and notes each batch's `Count`.

    `records_in` is called in a worker, with the size of the batch that it has just read.
    """

    def __init__(self, prepared: Any, records_in: Callable[[int], int]) -> None:
        self._prepared, self._records_in = prepared, records_in
        self._torch_loader = prepared.base_dataloader
        self._latest: Count | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch_loader, name)

    def __iter__(self) -> Iterator[Any]:
        loader = self._prepared.base_dataloader = self._torch_loader
        collate = loader.collate_fn
        loader.collate_fn = _CountingCollate(collate, self._records_in, gets_one_row=not loader.batch_size)
        try:
            batches = iter(loader)
        finally:
            loader.collate_fn = collate
        gather_by_count(self._prepared, self.latest)
        return self._uncounted(batches)

    def latest(self) -> Count | None:
        return self._latest

    def _uncounted(self, batches: Iterator[_CountedBatch]) -> Iterator[Any]:
        size = self._torch_loader.batch_size
        try:
            for counted in batches:
                yield counted.batch
                # Accelerate hands a batch on once it has asked for the next.
                self._latest = Count(counted.records, (counted.rows, size) if size else ())
        except GeneratorExit:  # a loop that is left with `break` stays registered
            self._latest = None
            raise


# Finding the repeats with which a prepared torch loader keeps its ranks level.


def keep_all_rows(loader: Any) -> None:
    """Stop Accelerate from cutting the last step, for which it would take one rank's length as the dataset's."""
    loader.remainder = _KEEP_ALL_ROWS


def leave_out_padding(loader: Any, dataset: Reader, rows: RowCounts, trainer: Any) -> None:
    """See that `gather_for_metrics` keeps the records of this pass and no repeat, or that it refuses."""
    if isinstance(loader.dataset, IterableDatasetShard):
        _for_slices_of_all_rows(loader, dataset, rows)
    elif rows.world_size == 1:  # all processes are replicas
        return
    elif rows.total is None and not rows.are_level:
        _refuse_gather(loader, "the dataset has no index, or a step such as filter() changes its count")
    elif not rows.are_level or (rows.has_short_row and not loader.batch_size):
        _refuse_gather(loader, 'remainder="keep" or a short batch from ds.batch() leaves the ranks uneven')
    elif rows.total is None:
        _count_in_workers(loader, partial(_before_stand_ins, dataset))
    else:
        _for_counted_shares(loader, rows, rows.total, trainer)


def _count_in_workers(loader: Any, records_in: Callable[[int], int]) -> None:
    if loader.use_stateful_dataloader:  # its workers have started already
        _refuse_gather(loader, "with use_stateful_dataloader, the repeats in uncounted data cannot be found")
    else:
        loader.base_dataloader = _CountingPass(loader, records_in)


def _before_stand_ins(dataset: Reader, size: int) -> int:
    """The records in a worker's latest batch. The repeats that replace skipped records come after them all."""
    return max(size - dataset.rows_read().stand_ins, 0)


def _for_slices_of_all_rows(loader: Any, dataset: Reader, rows: RowCounts) -> None:
    """Leave out the padding under `split_batches`, where every rank reads all rows and takes a slice of each step."""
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
    """Leave out the padding of a counted dataset, which `plan.padding_last` puts at the end of the last step."""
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
    """Gather Trainer's outputs, with the loss of a short last batch cut to that batch's size.

    Trainer repeats a loss once for each row of a full batch, so the cut of the padding would drop the last ranks'.
    """
    is_loss = getattr(outputs, "shape", None) == (loader.batch_size,)
    return gather(outputs[:last_batch] if is_loss and loader.end_of_dataloader else outputs)


# The wrapped methods.


@cache
def _wrap_accelerator() -> None:
    Accelerator.gather_for_metrics = _gathering_records(Accelerator.gather_for_metrics)
    Accelerator.backward = _clearing_refusal(Accelerator.backward)


def _notes(accelerator: Any) -> dict[str, Any]:
    """The attributes of the prepared loader that is running."""
    loader = accelerator.gradient_state.active_dataloader
    return {} if loader is None else vars(loader)


def _is_training(accelerator: Any) -> bool:
    has_optimizer = bool(getattr(accelerator, "_optimizers", ()))
    return has_optimizer and any(model.training for model in getattr(accelerator, "_models", ()))


def _gathering_records(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def gather_for_metrics(accelerator: Any, input_data: Any, *args: Any, **options: Any) -> Any:
        notes = _notes(accelerator)
        if (refusal := notes.pop(_REFUSAL, None)) and not _is_training(accelerator):
            raise JobError(refusal)
        if latest := notes.get(_COUNT):
            return gather_records(accelerator, latest() or _ALL_ARE_RECORDS, input_data, *args, **options)
        return stock(accelerator, input_data, *args, **options)

    return gather_for_metrics


def _clearing_refusal(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `backward` to lift a loader's refusal, which would outlast a training loop that is left with `break`."""

    @wraps(stock)
    def backward(accelerator: Any, *args: Any, **options: Any) -> Any:
        _notes(accelerator).pop(_REFUSAL, None)
        return stock(accelerator, *args, **options)

    return backward
