"""Recognising the loaders that Accelerate has prepared, and mending the one that reads on rank 0 for all."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from hf_shardsafe.errors import warn
from hf_shardsafe.plan.schedule import Remainder


@dataclass(frozen=True)
class RowCounts:
    """What is known ahead of a dataset's rows."""

    #: This process's place among the data-parallel ranks.
    rank: int
    world_size: int
    remainder: Remainder
    #: Whether the split goes by record. Then skipped records are replaced under "pad", and the ranks stay level.
    is_indexed: bool
    #: The rows of all ranks together, without padding. None if they cannot be counted ahead.
    total: int | None = None
    #: Whether the rows are batches from `ds.batch()`, and one of them is short.
    has_short_row: bool = False

    @property
    def are_level(self) -> bool:
        """Whether every rank gets the same number of rows."""
        if self.world_size == 1:
            return True
        if self.total is None:
            return self.is_indexed and self.remainder == "pad"
        return self.remainder != "keep" or not self.total % self.world_size


class Shares(NamedTuple):
    """The dataset that Accelerate was given, and this rank's part of it with no record repeated or left out."""

    whole: Any
    exact: Any


class RowsRead(NamedTuple):
    """What one worker has given in its current pass. `stand_ins` are the repeats that make up for skipped records."""

    rows: int = 0
    stand_ins: int = 0


class Reader(Protocol):
    """What `dataset_hooks` needs to know of a streaming dataset."""

    def row_counts(self) -> RowCounts | None: ...

    def rows_read(self) -> RowsRead: ...

    def accelerate_shares(self) -> Shares | None: ...


def loader_reading(dataset: object) -> Any:
    """The prepared loader that is in a pass over `dataset`, or None."""
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return None
    loader = module.GradientState().active_dataloader
    source = getattr(loader, "dataset", None)
    if isinstance(source, module.IterableDatasetShard):
        source = source.dataset
    is_prepared = isinstance(loader, module.DataLoaderShard | module.DataLoaderDispatcher)
    return loader if is_prepared and source is dataset else None


def is_dispatcher(loader: object) -> bool:
    """Whether `loader` is Accelerate's dispatcher, which reads on rank 0 and sends each rank its rows."""
    return isinstance(loader, sys.modules["accelerate.data_loader"].DataLoaderDispatcher)


def mend_dispatcher(loader: Any) -> None:
    """Keep a dispatcher from dropping rows, as it does where a step other than the last does not divide evenly."""
    if loader.num_workers < 2 or not loader.batch_size or loader.drop_last:
        return
    if hasattr(type(loader), "_fetch_batches"):
        loader._fetch_batches = _WholeBatchFetcher(loader)
    else:
        warn("This release of Accelerate may drop rows of each worker's last batch. Use dispatch_batches=False.")


class _WholeBatchFetcher:
    """Replaces a dispatcher's `_fetch_batches`, and gives it whole batches until the last."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._source: Iterator[Any] | None = None
        self._batches: Iterator[Any] = iter(())

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._loader,)

    def __call__(self, source: Iterator[Any]) -> Any:
        if source is not self._source:
            self._source, self._batches = source, _whole_batches(source, self._loader.batch_size)
        fetched = type(self._loader)._fetch_batches(self._loader, self._batches)
        if getattr(self._loader, "_stop_iteration", False):
            self._source, self._batches = None, iter(())  # persistent workers come back as the same iterator
        return fetched


def _whole_batches(batches: Iterator[Any], size: int) -> Iterator[Any]:
    """`batches`, with the short last batch of each worker held back, joined with the others and cut again."""
    from accelerate.utils import concatenate, find_batch_size, slice_tensors

    short = []
    for batch in batches:
        if find_batch_size(batch) < size:
            short.append(batch)
        else:
            yield batch
    if len(short) < 2:
        yield from short
        return
    try:
        joined = concatenate(short)
    except RuntimeError:
        warn(
            f"The workers' last {len(short)} batches are short, and differ in shape. Accelerate drops the rows of "
            "each that do not divide among the ranks. Use dispatch_batches=False, or at most one worker."
        )
        yield from short
        return
    for start in range(0, find_batch_size(joined), size):
        yield slice_tensors(joined, slice(start, start + size))
