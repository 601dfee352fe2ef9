"""What `with_format` does to rows and batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.tables import table_maker
from hf_shardsafe.pipeline.batch import to_columns

_AS_THEY_ARE: frozenset[type] = frozenset({str, bytes, type(None)})
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)  # what the stock conversion makes of all numbers


@cache
def row_converter(name: str) -> Callable[[Any], Any] | None:
    """The stock conversion to tensors, without its general tree walk for the common cases."""
    if not isinstance(formatter := compat.get_formatter(name), compat.TensorFormatter):
        return None
    stock, adopt, final = formatter.recursive_tensorize, None, _AS_THEY_ARE
    if name == "torch":
        import torch

        adopt, final = torch.from_numpy, final | {torch.Tensor}

    def convert(value: Any) -> Any:
        if type(value) is not dict:
            return stock(value)
        converted = value.copy()
        for key, item in value.items():
            if (kind := type(item)) is np.ndarray and ((dtype := item.dtype) is _INT64 or dtype is _FLOAT32):
                if name == "numpy":
                    continue
                if adopt and item.flags.carray:
                    converted[key] = adopt(item)
                    continue
            if kind not in final:
                converted[key] = convert(item)
        return converted

    return convert


@dataclass(frozen=True)
class OutputFormat:
    """A format, and the features of the rows that it is given."""

    name: str | None = None
    features: Any = None

    @property
    def is_table(self) -> bool:
        return self.name is not None and isinstance(compat.get_formatter(self.name), compat.TableFormatter)

    @property
    def is_tensor(self) -> bool:
        return self.name is not None and isinstance(compat.get_formatter(self.name), compat.TensorFormatter)

    def for_rows(self) -> Callable[[Row], Any] | None:
        if self.name and self.is_tensor:
            return row_converter(self.name)
        if self.is_table:
            formatter, table = compat.get_formatter(self.name, features=self.features), table_maker(self.features)
            return lambda row: formatter.format_row(table([row]))
        return None

    def for_batches(self) -> Callable[[list[Row]], Any]:
        if self.is_table:
            formatter, table = compat.get_formatter(self.name, features=self.features), table_maker(self.features)
            return lambda rows: formatter.format_batch(table(rows))
        convert = self.for_rows()
        return to_columns if convert is None else lambda rows: convert(to_columns(rows))

    def rows(self, rows: Iterator[Row]) -> Iterator[Any]:
        convert = self.for_rows()
        return rows if convert is None else map(convert, rows)
