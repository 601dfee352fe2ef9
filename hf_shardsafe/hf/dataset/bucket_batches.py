"""`bucket_batches`: batches of one key, or of like length."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, as_batches, spec_of
from hf_shardsafe.hf.transforms.bucket_traits import AddTraits, Trait
from hf_shardsafe.pipeline.bucket_batches import BucketBatches
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.plan.buckets import BucketLimits

_FEWEST_WAITING_ROWS = 1000
_WAITING_BATCHES = 32


def bucket_batches(
    dataset: Any,
    *,
    key: Trait | None = None,
    length: Trait | None = None,
    batch_size: int | None = None,
    max_total: float | None = None,
    buffer_size: int | None = None,
) -> StreamingDataset:
    """Batches of alike records, each with a list for every column, as `ds.batch` gives them.

    Records wait until they fill a batch, so only a reader's last batches are short. Under `hf_shardsafe.DataLoader`
    with `batch_size=None`, the ranks take equal steps, and a job resumes on any topology.

    Args:
        dataset: A streaming dataset of tar or TFRecord shards.
        key: A function of a row, or a column's name. All records in a batch have the same key.
        length: A function of a row, or a column's name. The records in a batch have about the same length.
        batch_size: The most records in a batch.
        max_total: The most that the lengths in a batch add up to.
        buffer_size: The most records that wait in each worker: by default 1,000, or 32 batches if that is more.
            They also stay within the limit `buffer_bytes`.

    Example:
        >>> by_shape = hf_shardsafe.bucket_batches(ds, key=lambda row: row["jpg"].size, batch_size=32)
        >>> by_tokens = hf_shardsafe.bucket_batches(ds, length=lambda row: len(row["npy"]), max_total=8192)
    """
    spec = spec_of(dataset, "bucket_batches")
    _check_combination(key, length, batch_size, max_total)
    if spec.output_format.is_table:
        raise ShardSafeError(f"Call with_format({spec.format!r}) after bucket_batches(), which looks at single rows.")
    buffer_size = _checked_buffer_size(buffer_size, batch_size)
    buffer_bytes = min(source.limits.buffer_bytes for source in sources_of(spec.node))
    limits = BucketLimits(length is not None, batch_size and int(batch_size), max_total, buffer_size, buffer_bytes)

    spec = spec.for_inspection()
    with_traits = mapped(spec.node, AddTraits(key, length, max_total, spec.output_format))
    batched: StreamingDataset = dataset.derived(as_batches(spec), BucketBatches(with_traits, limits))
    return batched


def _check_combination(key: object, length: object, batch_size: object, max_total: object) -> None:
    for name, trait in (("key", key), ("length", length)):
        if trait is not None and not callable(trait) and not isinstance(trait, str):
            raise ShardSafeError(f"{name} must be a function of a row or the name of a column, not {trait!r}.")
    if key is None and length is None:
        raise ShardSafeError("bucket_batches() needs key=, length= or both. For plain batches, use ds.batch().")
    if batch_size is None and max_total is None:
        raise ShardSafeError("bucket_batches() needs batch_size=, or length= with max_total=.")
    if max_total is not None and length is None:
        raise ShardSafeError("max_total limits the sum of the lengths, so it needs length=.")
    if batch_size is not None and not (isinstance(batch_size, Integral) and int(batch_size) > 0):
        raise ShardSafeError(f"batch_size must be a positive integer, not {batch_size!r}.")
    if max_total is not None and not (isinstance(max_total, Real) and 0 < float(max_total) < math.inf):
        raise ShardSafeError(f"max_total must be a positive number, not {max_total!r}.")


def _checked_buffer_size(buffer_size: int | None, batch_size: int | None) -> int:
    if buffer_size is None:
        return max(_FEWEST_WAITING_ROWS, _WAITING_BATCHES * (batch_size or 0))
    if not isinstance(buffer_size, Integral) or buffer_size < (batch_size or 1):
        raise ShardSafeError(f"buffer_size must be an integer, and hold at least one batch, not {buffer_size!r}.")
    return int(buffer_size)
