"""The base of the steps that `take` and `skip` make."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hf_shardsafe.pipeline.node import Node, OneInput


@dataclass(frozen=True, eq=False)
class Uncut:
    """A call of `take` or `skip` on a pipeline that may skip records. It selects the rows `start` to `stop`."""

    pipeline: Node
    start: int
    stop: int
    #: What reading up to the cut has shown, for each list of seeds. All datasets derived from this one share it.
    looks: dict[tuple[int, ...], Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Cut(OneInput):
    """A step that selects rows by their number.

    It lies below the maps that came before it, so it counts records that they go on to skip. Before a consumer reads,
    `hf.dataset.gaps` makes up for those. Neither field is part of the signature.
    """

    #: None if no record can be skipped, or if skipped ones are meant to count.
    uncut: Uncut | None = field(default=None, kw_only=True, repr=False)
    #: How much later the cut falls: at the end of a `take`, or at the start of a `skip`.
    gaps: int = field(default=0, kw_only=True)
