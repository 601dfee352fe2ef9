"""A source's shards as a saved state remembers them: enough to know each again, and to lay out their order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hf_shardsafe.index.discovery import Level
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.sources.counted import Layout

_BY_SHARD = ("names", "folders", "places", "sizes", "marks", "counts", "seekable", "weights", "lone_weights")


@dataclass(frozen=True, eq=False)
class Listing:
    """The lists have an item for each shard, and are empty where nothing is known. It is stored as JSON."""

    # What the shards are.
    names: list[str]
    #: The last part of each shard's folder, and a digest of all of it. They only tell namesakes apart.
    folders: list[str]
    places: list[str]
    #: Whether the names are digests, as those of a long list that does not compress are.
    has_digests: bool = False
    sizes: list[int] = field(default_factory=list)
    #: Digests of the content. Two lists of them can be compared if they are of one `mark_kind`.
    marks: list[str] = field(default_factory=list)
    mark_kind: str = ""
    #: The source's own `identity`, `record_rule` and settings.
    identity: str = ""
    rule: str = ""
    subset: str = ""

    # What decides their order.
    level: Level = "bytes"
    is_compressed: bool = False
    row_bytes: int = 0
    #: The fields of a counted source's `Layout`.
    counts: list[int] = field(default_factory=list)
    seekable: list[bool] = field(default_factory=list)
    seekable_bytes: int = 0
    runs: list[int] | None = None
    #: The `sizes()` of a source that is cut by ranges: for a job, and for a lone reader.
    weights: list[int] = field(default_factory=list)
    lone_weights: list[int] = field(default_factory=list)
    stays_whole: bool = False

    #: The numbers of the shards that keep their place in the order, and give no records.
    holes: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def name_of(self, number: int) -> str:
        """What a message calls a shard."""
        if self.has_digests:
            return f"shard number {number} of its list"
        return f"{self.folders[number]}/{self.names[number]}".lstrip("/")

    @cached_property
    def layout(self) -> Layout:
        runs = None if self.runs is None else np.array(self.runs, np.int64)
        return Layout(np.array(self.counts, np.int64), np.array(self.seekable, bool), self.seekable_bytes, runs)

    def orders_like(self, other: Listing) -> bool:
        """Whether the same shards in the same places are given in the same order under both."""
        names = "level", "is_compressed", "counts", "seekable", "seekable_bytes", "runs", "holes"
        by_bytes = ("row_bytes", "weights", "lone_weights", "stays_whole") if self.level == "bytes" else ()
        return all(getattr(self, name) == getattr(other, name) for name in (*names, *by_bytes))

    def with_holes(self, numbers: Integers) -> Listing:
        return replace(self, holes=sorted({*self.holes, *numbers.tolist()}))

    def only(self, numbers: Sequence[int]) -> Listing:
        """The listing of some of the shards, in their order."""
        columns: dict[str, Any] = {
            name: [values[number] for number in numbers] for name in _BY_SHARD if (values := getattr(self, name))
        }
        if self.runs is not None:
            counts, runs = self.layout.counts, np.array(self.runs, np.int64)
            owners = counts.cumsum().searchsorted(runs.cumsum() - runs, "right")
            columns["runs"] = runs[np.isin(owners, numbers)].tolist()
        seekable_bytes = self.seekable_bytes * sum(columns.get("counts", ())) // max(sum(self.counts), 1)
        return replace(self, **columns, seekable_bytes=seekable_bytes)
