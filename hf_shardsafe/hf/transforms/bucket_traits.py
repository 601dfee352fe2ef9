"""Calling the `key` and `length` of `bucket_batches` on each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.hf.transforms.call import name_place, place_of, presented
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows
from hf_shardsafe.pipeline.bucket_batches import TRAITS, Traits
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import origin_of, row_like
from hf_shardsafe.reader.context import Context

#: A function of a row, or the name of a column.
Trait = Callable[[Row], Any] | str


@dataclass(frozen=True)
class AddTraits(RowOp, TakesLazyRows):
    key: Trait | None
    length: Trait | None
    max_total: float | None
    output_format: OutputFormat

    def needs(self, above: Needs) -> Needs:
        """Rows are decoded before they wait, so that a damaged one cannot leave a hole in a batch."""
        return Needs(traced=True, seeded=above.seeded)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        convert = self.output_format.for_rows()
        for row in rows:
            if row is None:
                yield None
                continue
            try:
                traits = self._traits(row, dict(presented(row, convert) if convert else row))
            except Exception as error:
                name_place(error, place_of(row))
                raise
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
    """Tensors hash by identity, and NaN equals nothing, so either would give each row a bucket of its own."""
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
