"""`filter`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from hf_shardsafe.pipeline.node import AppliesWork, Node, OnShuffle
from hf_shardsafe.pipeline.step import Step, StepState, numbered
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import stage_named


@dataclass(frozen=True, eq=False)
class Filter(Step, AppliesWork):
    """A row that is not kept still moves the input's position on. `indexed`: `keep` uses the row's index."""

    label = "filter"
    keep: Callable[[Context, Row, int], object]
    indexed: bool

    @property
    def keeps_state(self) -> bool:
        return self.indexed

    @property
    def counts_rows(self) -> bool:
        return self.indexed

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE if self.indexed else OnShuffle.MOVE_BELOW

    @property
    def work(self) -> object:
        return self.keep

    def with_work(self, work: Any) -> Node:
        return self if work is self.keep else replace(self, keep=work)

    def tied_to_topology(self) -> str:
        return "filter(with_indices=True)" if self.indexed else super().tied_to_topology()

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        first = 0
        if self.indexed:
            rows, first = numbered(rows, state)
        keep, stage = self.keep, stage_named(getattr(self.keep, "stage", "filter"))
        for index, row in enumerate(rows, first):
            if stage is not None:
                stage.row = row
                began = perf_counter()
            try:
                is_kept = keep(context, row, index)
            finally:
                if stage is not None:
                    stage.seconds += perf_counter() - began
                    stage.row = None
            if is_kept:
                yield row


def judges_each_row(node: Node) -> bool:
    """Whether a step keeps or drops each row, wherever that row stands."""
    return isinstance(node, Filter) and not node.indexed
