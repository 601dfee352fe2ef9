"""One pass of `Trainer.evaluate` or `predict` in which every record counts once, whatever the batches' sizes.

Trainer's own gather needs batches of one size on every rank, and it weighs each batch's loss as a full batch's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import find_batch_size, slice_tensors
from torch.utils import data

from hf_shardsafe.integrations.accelerate.gathering import Count, gather_records
from hf_shardsafe.integrations.accelerate.loaders import Shares
from hf_shardsafe.pipeline.streaming import Row

_PASSED_ON = ("num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "worker_init_fn")


class CountedBatch(NamedTuple):
    """A batch and its number of records. With none, it only keeps this rank in step, and its results are left out."""

    inputs: Any
    records: int
    #: The records in this step's batches on all ranks together.
    records_in_step: int = 0


@dataclass(frozen=True)
class _Counting:
    """A collate function that also counts the rows, since a collated batch need not show how many it was made of."""

    collate: Callable[[list[Row]], object]

    def __call__(self, rows: list[Row]) -> CountedBatch:
        return CountedBatch(self.collate(rows), len(rows))


def _total(accelerator: Any, number: int) -> int:
    return int(accelerator.gather(torch.tensor([number], device=accelerator.device)).sum())


def _in_step(loader: Any, shares: Shares, accelerator: Any) -> Iterator[CountedBatch]:
    """This rank's exact share. Once that runs out it repeats a batch, since a sharded model needs all ranks."""
    options = {name: getattr(loader, name) for name in _PASSED_ON}
    own = iter(data.DataLoader(shares.exact, loader.batch_size, collate_fn=_Counting(loader.collate_fn), **options))
    latest, is_first = None, True
    while True:
        batch = next(own, None)
        records = batch.records if batch else 0
        in_step = _total(accelerator, records)
        if not in_step:
            return
        if batch:
            latest = batch.inputs
        elif is_first:
            latest = loader.collate_fn(list(islice(shares.whole, 1)))
        is_first = False
        yield CountedBatch(copy(latest), records, in_step)  # a model's step may pop its keys


def _dispatched(loader: Any, accelerator: Any) -> Iterator[CountedBatch]:
    """The batches of a loader that reads on rank 0 for all, without the repeats that fill its last step."""
    for inputs in loader:
        size = find_batch_size(inputs)
        in_step = loader.remainder if loader.end_of_dataloader else size * accelerator.num_processes
        records = min(max(in_step - accelerator.process_index * size, 0), size)
        yield CountedBatch(slice_tensors(inputs, slice(records)) if 0 < records < size else inputs, records, in_step)


class _Gatherer:
    """Gathers the results of the latest batch, of which `records` count on this rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._accelerator = trainer, trainer.accelerator
        self.records = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Take over Trainer's gather, and also Accelerate's, which subclasses such as TRL's call for more metrics."""
        trainer = self._trainer
        stock = trainer.gather_function
        trainer.gather_function = partial(self._gather_outputs, use_gather_object=trainer.args.eval_use_gather_object)
        self._accelerator.gather_for_metrics = self._gather_for_metrics
        try:
            yield
        finally:
            vars(self._accelerator).pop("gather_for_metrics", None)
            trainer.gather_function = stock

    def _gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return gather_records(self._accelerator, Count(self.records), input_data, use_gather_object)

    def _gather_outputs(self, outputs: Any, use_gather_object: bool = False) -> Any:
        """Gather the outputs of Trainer's loop, which repeats a loss `batch_size` times even for a short batch."""
        if isinstance(outputs, torch.Tensor) and outputs.shape == (self._trainer.args.eval_batch_size,):
            outputs = outputs[: self.records]
        return self._gather_for_metrics(outputs, use_gather_object)


class ExactPass(DataLoaderStateMixin):  # type: ignore[misc]
    """What `TrainerMixin` gives to `evaluation_loop` in place of a prepared loader. A dispatcher has no `shares`."""

    def __init__(self, trainer: Any, loader: Any, shares: Shares | None) -> None:
        self._accelerator, self._loader, self._shares = trainer.accelerator, loader, shares
        self.gatherer = _Gatherer(trainer)
        self.gradient_state = trainer.accelerator.gradient_state
        self.dataset = shares.whole if shares else loader.dataset
        self.batch_size: int = loader.batch_size
        self.total_records = 0

    def __len__(self) -> int:
        return ceil(len(self.dataset) / self.batch_size / int(self._accelerator.num_processes))

    def __iter__(self) -> Iterator[Any]:
        for batch in self._own_share(self._shares) if self._shares else _dispatched(self._loader, self._accelerator):
            self.gatherer.records = batch.records
            self.total_records += batch.records_in_step
            yield batch.inputs

    def _own_share(self, shares: Shares) -> Iterator[CountedBatch]:
        """This rank's batches, fetched one ahead, since `batch_eval_metrics` asks whether a step is the last."""
        self.begin()
        try:
            batches = _in_step(self._loader, shares, self._accelerator)
            batch = next(batches, None)
            while batch:
                following = next(batches, None)
                self.end_of_dataloader = following is None
                yield batch
                batch = following
        finally:
            self.end()


class UnevenPass:
    """For a Trainer without the mixin: it stands in for the torch loader within a prepared one, for one pass.

    TRL's trainers filter every dataset and have each rank read its own share, so they could not evaluate otherwise.
    """

    def __init__(self, trainer: Any, prepared: Any, shares: Shares) -> None:
        self._trainer, self._prepared, self._shares = trainer, prepared, shares
        self._torch_loader = prepared.base_dataloader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch_loader, name)

    def __iter__(self) -> Iterator[Any]:
        self._prepared.base_dataloader = self._torch_loader
        gatherer, cleanup = _Gatherer(self._trainer), ExitStack()
        cleanup.enter_context(gatherer.installed())
        batches = self._batches(gatherer)
        # The last batch is gathered after this iterator has ended, but before Accelerate lets go of it.
        weakref.finalize(batches, cleanup.close)
        return batches

    def _batches(self, gatherer: _Gatherer) -> Iterator[Any]:
        for batch in _in_step(self._torch_loader, self._shares, self._trainer.accelerator):
            yield batch.inputs
            gatherer.records = batch.records  # Accelerate hands a batch on once it has asked for the next
