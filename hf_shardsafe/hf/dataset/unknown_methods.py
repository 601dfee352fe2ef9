"""Methods that a later release of `datasets` adds to `IterableDataset`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import datasets

from hf_shardsafe.errors import warn

C = TypeVar("C", bound=type)

#: Stock methods that get their rows from `self.with_format("arrow").iter(...)`, and so from ours.
SAFE_TO_INHERIT = frozenset(
    {"to_csv", "to_dict", "to_json", "to_list", "to_pandas", "to_parquet", "to_polars", "to_sql"}
)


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
    for name in unknown_methods(ours):
        setattr(ours, name, _on_a_stock_dataset(name))
    return ours
