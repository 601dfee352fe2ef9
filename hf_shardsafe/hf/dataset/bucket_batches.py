"""`bucket_batches`: batches of one key, or of like length."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, any_stream, as_batches, spec_of
from hf_shardsafe.hf.transforms.call import name_place, place_of, presented
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows
from hf_shardsafe.pipeline.bucket_batches import TRAITS, BucketBatches, Traits
from hf_shardsafe.pipeline.map import RowOp, mapped
from hf_shardsafe.pipeline.origin import origin_of, row_like
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.plan.buckets import BucketLimits
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import Stage, stage_named

#: A function of a row, or the name of a column.
Trait = Callable[[Row], Any] | str

_FEWEST_WAITING_ROWS = 1000
_WAITING_BATCHES = 32
#: What `loader.stats()` calls the time in `key` and `length`.
_STAGE = "bucket_batches"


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
        dataset: Any streaming dataset.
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
    dataset = any_stream(dataset, "bucket_batches")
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


@dataclass(frozen=True)
class AddTraits(RowOp, TakesLazyRows):
    """Calls `key` and `length` on each row, and notes the results in it for `BucketBatches`."""

    key: Trait | None
    length: Trait | None
    max_total: float | None
    output_format: OutputFormat

    def needs(self, above: Needs) -> Needs:
        """Rows are decoded before they wait, so that a damaged one cannot leave a hole in a batch."""
        return Needs(traced=True, seeded=above.seeded)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        convert, stage = self.output_format.for_rows(), stage_named(_STAGE) or Stage(_STAGE)
        for number, row in enumerate(rows):
            if row is None:
                yield None
                continue
            stage.row = row
            if not number % stage.period:
                stage.start()
            try:
                traits = self._traits(row, dict(presented(row, convert) if convert else row))
            except Exception as error:
                name_place(error, place_of(row))
                raise
            finally:
                if stage.began is not None:
                    stage.stop()
                stage.row = None
            yield row_like(row, {**row, TRAITS: traits})

    def _traits(self, row: Row, shown: Row) -> Traits:
        key = None if self.key is None else _as_key(_value_of(self.key, shown))
        length = 0.0 if self.length is None else _as_length(_value_of(self.length, shown), self.max_total)
        origin = origin_of(row)
        return Traits(key, length, origin.key if origin else str(row.get("__key__", "")))


def _value_of(trait: Trait, row: Row) -> Any:
    if not isinstance(trait, str):
        return trait(row)
    if trait not in row:
        raise ShardSafeError(printable(f"bucket_batches() finds no column {trait!r} among {list(row)}."))
    return row[trait]


def _as_key(value: Any) -> Hashable:
    """The value as a key that equal values share. A tensor hashes by identity, and NaN equals nothing."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    if not isinstance(value, Hashable) or value != value:
        raise ShardSafeError(
            printable(f"The key of bucket_batches() must be a number, a string or a tuple, not {value!r:.80}.")
        )
    return value


def _as_length(value: Any, max_total: float | None) -> float:
    try:
        length = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        length = math.nan
    if not 0 <= length < math.inf:
        raise ShardSafeError(printable(f"The length of bucket_batches() must be a number from 0, not {value!r:.80}."))
    if max_total is not None and length > max_total:
        raise ShardSafeError(
            f"A record of length {length:g} alone is over max_total={max_total:g}. "
            "Raise that, or shorten or filter out such records before bucket_batches()."
        )
    return length
