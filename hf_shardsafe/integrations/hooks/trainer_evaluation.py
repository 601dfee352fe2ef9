"""One pass of `Trainer.evaluate` or `predict` in which every record counts once, whatever the batches' sizes.

Trainer's own gather needs batches of one size on every rank, and it weighs each batch's loss as a full batch's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import find_batch_size, gather_object, recursively_apply, slice_tensors
from torch.utils import data

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, spec_of
from hf_shardsafe.pipeline.streaming import Row


class CountedBatch(NamedTuple):
    """With `records` 0, the batch only keeps this rank in step, and its results are left out."""

    inputs: Any
    records: int


@dataclass(frozen=True)
class _Counting:
    """A collated batch need not show how many rows it was made of."""

    collate: Callable[[list[Row]], object]

    def __call__(self, rows: list[Row]) -> CountedBatch:
        return CountedBatch(self.collate(rows), len(rows))


class ShareLoader(data.DataLoader[Any]):
    """Reads this rank's share of `whole`, with no record repeated or left out. So the ranks may be uneven."""

    def __init__(self, whole: StreamingDataset, accelerator: Accelerator, **torch_options: Any) -> None:
        spec = replace(spec_of(whole, "TrainerMixin"), asked_remainder="keep", batch_size=None)
        if spec.whole_split.world_size > 1:
            raise ShardSafeError("This dataset is already split among the ranks. Give Trainer the whole dataset.")
        share = whole.derived(spec.split_again(accelerator.process_index, accelerator.num_processes))
        super().__init__(share, **torch_options)
        self.whole = whole
        torch_options["collate_fn"] = _Counting(self.collate_fn)
        self._counting: data.DataLoader[Any] = data.DataLoader(share, **torch_options)

    def counted_batches(self) -> Iterator[CountedBatch]:
        return iter(self._counting)

    def any_batch(self) -> object:
        """For a rank whose share is empty."""
        return self.collate_fn(list(islice(self.whole, 1)))


class ExactPass(DataLoaderStateMixin):  # type: ignore[misc]
    """Stands in for the loader in `Trainer.evaluation_loop`, and gathers what the latest batch has given.

    `loader` is a `ShareLoader`, or Accelerate's dispatcher.
    """

    def __init__(self, loader: Any, accelerator: Accelerator) -> None:
        self._loader, self._accelerator = loader, accelerator
        self.gradient_state = accelerator.gradient_state
        self.dataset = loader.whole if isinstance(loader, ShareLoader) else loader.dataset
        self.batch_size = loader.batch_size
        #: In the latest batch of this rank, and in all batches of all ranks so far.
        self._records = self.total_records = 0

    def __len__(self) -> int:
        return ceil(len(self.dataset) / int(self.batch_size * self._accelerator.num_processes))

    def __iter__(self) -> Iterator[Any]:
        batches = self._in_step() if isinstance(self._loader, ShareLoader) else self._dispatched()
        for inputs, self._records in batches:
            yield inputs

    def _sum(self, number: int) -> int:
        return int(self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).sum())

    def _in_step(self) -> Iterator[CountedBatch]:
        """A rank that has run out repeats a batch, since a sharded model needs all ranks in every forward pass."""
        self.begin()  # `batch_eval_metrics` asks Accelerate whether a step is the last, so look one ahead
        try:
            batches, spare = self._loader.counted_batches(), None
            batch = next(batches, None)
            records = self._sum(batch.records if batch else 0)
            while records:
                self.total_records += records
                following = next(batches, None)
                records = self._sum(following.records if following else 0)
                self.end_of_dataloader = not records
                if batch:
                    spare = batch.inputs
                elif spare is None:
                    spare = self._loader.any_batch()
                yield CountedBatch(copy(spare), batch.records if batch else 0)  # a model's step may pop its keys
                batch = following
        finally:
            self.end()

    def _dispatched(self) -> Iterator[CountedBatch]:
        """The dispatcher fills its last step with repeats. They are cut off before the model sees them."""
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        for inputs in self._loader:
            size = find_batch_size(inputs)
            in_step = self._loader.remainder if self._loader.end_of_dataloader else size * ranks
            records = min(max(in_step - rank * size, 0), size)
            self.total_records += in_step
            yield CountedBatch(slice_tensors(inputs, slice(records)) if 0 < records < size else inputs, records)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As Accelerate's, for results of any length."""
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return gather_object(input_data if self._records else [])
        return recursively_apply(self._gather_tensor, input_data)

    def gather_outputs(self, outputs: Any, use_gather_object: bool = False) -> Any:
        """For Trainer's loop, which repeats a batch's loss `batch_size` times however short the batch was."""
        if isinstance(outputs, torch.Tensor) and outputs.shape == (self.batch_size,):
            outputs = outputs[: self._records]
        return self.gather_for_metrics(outputs, use_gather_object)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        own = (tensor if tensor.ndim else tensor[None])[: None if self._records else 0]
        lengths = self._accelerator.gather(torch.tensor([len(own)], device=self._accelerator.device)).tolist()
        longest = max(lengths)
        padded = own.new_zeros((longest, *own.shape[1:]))
        padded[: len(own)] = own
        gathered = self._accelerator.gather(padded)
        return torch.cat([gathered[rank * longest :][:length] for rank, length in enumerate(lengths)])
