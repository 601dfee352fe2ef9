"""The progress bar of work that goes shard by shard."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], total: int, what: str) -> Iterable[T]:
    """A bar on a terminal, once the work has proved slow."""
    quiet = os.environ.get("RANK", "0") != "0"
    return tqdm(items, desc=what, total=total, unit="shard", delay=2, leave=False, disable=quiet or None)
