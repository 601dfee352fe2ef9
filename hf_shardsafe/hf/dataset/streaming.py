"""The streaming dataset, and its methods that choose and order rows. Each has the signature of its stock namesake."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import datasets

from hf_shardsafe import compat
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import checked_split
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.dataset.row_methods import Names, RowMethods, column_list
from hf_shardsafe.hf.dataset.spec import DatasetSpec, seeded
from hf_shardsafe.hf.stock_source import adopted
from hf_shardsafe.integrations import callers
from hf_shardsafe.pipeline.batch import Batch, BatchByColumn
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.shuffle import shuffled
from hf_shardsafe.pipeline.slice.rules import sharded, sliced
from hf_shardsafe.plan.runs import END

C = TypeVar("C", bound=type)

#: Stock methods that get their rows from `self.with_format("arrow").iter(...)`, and so from ours.
SAFE_TO_INHERIT = frozenset(
    {"to_csv", "to_dict", "to_json", "to_list", "to_pandas", "to_parquet", "to_polars", "to_sql"}
)


def spec_of(dataset: Any, user: str) -> DatasetSpec:
    """The spec of one of our datasets. For anything else, a TypeError says that `user` cannot take it."""
    if not isinstance(dataset, StreamingDataset):
        hint = "Pick one split of it." if isinstance(dataset, dict) else "Load it with hf_shardsafe and streaming=True."
        raise TypeError(f"{user} needs a streaming dataset of hf_shardsafe, not {type(dataset).__name__}. {hint}")
    return dataset._spec


def from_stock(dataset: Any) -> StreamingDataset:
    """Any `datasets.IterableDataset`, such as CSV files or a generator, with this package's methods and guarantees.

    `hf_shardsafe.DataLoader`, `token_blocks` and combining do this themselves. Call it first so that later steps, such
    as `take` or a mix, are ours as well.

    Args:
        dataset: Its shards are read by the stock code, each from its start. One of ours is returned as it is.

    Example:
        >>> table = datasets.load_dataset("csv", data_files="tables/*.csv", split="train", streaming=True)
        >>> training = hf_shardsafe.from_stock(table).skip(1000).shuffle(seed=0)
    """
    return any_stream(dataset, "from_stock")


def any_stream(dataset: Any, user: str) -> StreamingDataset:
    """One of our datasets, or a stock streaming one made into ours. For anything else, a TypeError names `user`."""
    if not isinstance(dataset, datasets.IterableDataset):
        hint = "Pick one split of it." if isinstance(dataset, dict) else "Load it with streaming=True."
        raise TypeError(f"{user} needs a streaming dataset, not {type(dataset).__name__}. {hint}")
    ours: StreamingDataset = adopted(dataset, StreamingDataset)
    return ours


def as_batches(spec: DatasetSpec) -> DatasetSpec:
    """The spec with each feature turned into a list of it, as the rows of `batch()` have."""

    def listed(features: Any) -> Any:
        return datasets.Features({name: compat.list_of(feature, batch=True) for name, feature in features.items()})

    return spec.edit_features(listed)


def _row_count(n: int) -> int:
    return min(max(operator.index(n), 0), END - 1)


def unknown_methods(ours: type) -> list[str]:
    """The public instance methods of the stock class that `ours` neither defines nor knows to be safe."""
    stock = vars(datasets.IterableDataset)
    return [
        name
        for name, method in stock.items()
        if inspect.isfunction(method)
        and not name.startswith("_")
        and name not in SAFE_TO_INHERIT
        and getattr(ours, name) is method
    ]


def _on_a_stock_dataset(name: str) -> Callable[..., Any]:
    @wraps(getattr(datasets.IterableDataset, name))
    def method(self: Any, *args: Any, **options: Any) -> Any:
        warn(
            f"hf_shardsafe does not know IterableDataset.{name}() of datasets {datasets.__version__}, so it runs on a "
            "stock dataset. Equal steps and exact resuming end there. A newer hf_shardsafe may know it."
        )
        return getattr(self.with_known_features().to_stock(), name)(*args, **options)

    return method


def guard_unknown_methods(ours: C) -> C:
    """Make each method that a later release of `datasets` adds warn, and run on a stock copy of the dataset."""
    for name in unknown_methods(ours):
        setattr(ours, name, _on_a_stock_dataset(name))
    return ours


@guard_unknown_methods
class StreamingDataset(RowMethods):
    """What `load_dataset(..., streaming=True)` gives for tar and TFRecord shards: a `datasets.IterableDataset`."""

    def __init__(self, spec: DatasetSpec, info: Any, split: Any) -> None:
        super().__init__(spec, info, split)
        combine.install_for(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        combine.install_for(self)  # a process that only unpickled the dataset may split it too

    def shuffle(
        self, seed: Any = None, generator: Any = None, buffer_size: int = 1000, max_buffer_input_shards: int = 10
    ) -> StreamingDataset:
        """Mix the records of all shards, in another order in each epoch.

        Args:
            seed: Orders a rank's own share, so ranks with different seeds lose nothing.
            generator: A numpy generator to take the seed from.
            buffer_size: How many records are permuted in memory at a time, before they are decoded.
            max_buffer_input_shards: Not used, since every shuffle draws on all shards.

        Example:
            >>> ds = ds.shuffle(seed=0, buffer_size=5000)
        """
        if buffer_size < 1:
            raise ShardSafeError(f"buffer_size must be 1 or more, not {buffer_size}.")
        return self.derived(self._spec, shuffled(self._spec.node, seeded(seed, generator, int(buffer_size))))

    def take(self, n: int) -> StreamingDataset:
        """The first rows. They are the same in every epoch and on any topology.

        Args:
            n: How many. After a split among ranks, how many of this rank's.

        Example:
            >>> validation, training = ds.take(1000), ds.skip(1000)
        """
        spec = self._spec.bound()
        return self.derived(spec, sliced(spec.node, 0, _row_count(n)))

    def skip(self, n: int) -> StreamingDataset:
        """All rows that `take(n)` does not have. With an index, this is a seek.

        Args:
            n: How many to leave out.

        Example:
            >>> validation, training = ds.take(1000), ds.skip(1000)
        """
        spec = self._spec.bound()
        return self.derived(spec, sliced(spec.node, _row_count(n), END))

    def repeat(self, num_times: int | None) -> StreamingDataset:
        """The dataset several times over. A shuffle gives each lap an order of its own.

        Args:
            num_times: How often, or None for no end.

        Example:
            >>> endless = ds.shuffle(seed=0).repeat(None)
        """
        if num_times is None:
            return self.derived(self._spec, Repeat(self._spec.node, None))
        spec = self._spec.bound()
        return self.derived(spec, Repeat(spec.node, max(num_times, 0) if spec.node.is_indexed else num_times))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> StreamingDataset:
        """One of several even parts, by record. For the live job's world size and rank, this is the rank split.

        Args:
            num_shards: How many parts. It may be more than there are files.
            index: Which of them, from 0.
            contiguous: Not used, since a part is always a contiguous run of records.

        Example:
            >>> first_tenth = ds.shard(10, 0)
        """
        part = checked_split(index, num_shards)
        if callers.accelerate_is_preparing():
            share = self.derived(self._split_for_accelerate(part))
            share._before_accelerate = self
            return share
        if part == job.live():
            return self.derived(self._spec.split_again(index, num_shards))
        spec = self._spec.bound()
        return self.derived(spec, sharded(spec.node, int(num_shards), int(index)))

    def reshard(self) -> StreamingDataset:
        """The same dataset, since it already divides any number of ways. So `ds.reshard()` is never needed."""
        return self.derived(self._spec)

    def batch(
        self, batch_size: int | None = None, *args: Any, by_column: Names | None = None, drop_last_batch: bool = False
    ) -> StreamingDataset:
        """Rows that each hold a list for every column.

        Args:
            batch_size: How many rows go into one.
            by_column: In place of a size: adjacent rows that agree in these columns go into one.
            drop_last_batch: Leave out a last batch that is short.

        Example:
            >>> len(next(iter(ds.batch(32)))["__key__"])
            32
        """
        for value in args:  # their order differs between versions of datasets
            if isinstance(value, bool):
                drop_last_batch = value
            else:
                by_column = value
        spec = self._spec.bound()
        if columns := column_list(by_column):
            spec = spec.for_inspection()
            return self.derived(as_batches(spec), BatchByColumn(spec.node, tuple(columns)))
        if not batch_size or batch_size < 1:
            raise ShardSafeError("batch() needs a positive batch_size, or by_column.")
        return self.derived(as_batches(spec), Batch(spec.node, int(batch_size), drops_short_chunk=drop_last_batch))
