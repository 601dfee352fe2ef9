"""`filter`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.pipeline.indexed import Numbering, indexes_in
from hf_shardsafe.pipeline.node import AppliesWork, Node, OnShuffle
from hf_shardsafe.pipeline.step import Step, StepState, numbered
from hf_shardsafe.pipeline.streaming import Position, Row, Stream
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import stage_named


@dataclass(frozen=True, eq=False)
class Filter(Step, AppliesWork):
    """A row that is not kept still moves the input's position on."""

    label = "filter"
    keep: Callable[[Context, Row, int], object]
    numbering: Numbering

    @property
    def keeps_state(self) -> bool:
        return self.numbering == "reader"

    @property
    def counts_rows(self) -> bool:
        return self.numbering is not None

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE if self.numbering else OnShuffle.MOVE_BELOW

    @property
    def work(self) -> object:
        return self.keep

    def with_work(self, work: Any) -> Node:
        return self if work is self.keep else replace(self, keep=work)

    def tied_to_topology(self) -> str:
        return "filter(with_indices=True) on uncounted rows" if self.keeps_state else super().tied_to_topology()

    def stream(self, context: Context, position: Position) -> Stream:
        if self.numbering != "dataset":
            return super().stream(context, position)
        below = self.child.streamer.stream(context, position)
        return Stream(self._kept(context, zip(indexes_in(position), below.rows, strict=False)), below.position)

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        return self._kept(context, enumerate(*numbered(rows, state)) if self.keeps_state else enumerate(rows))

    def _kept(self, context: Context, rows: Iterator[tuple[int, Row]]) -> Iterator[Row]:
        keep, stage = self.keep, stage_named(getattr(self.keep, "stage", "filter"))
        for index, row in rows:
            if stage is not None:
                stage.row = row
                if not index % stage.period:
                    stage.start()
            try:
                is_kept = keep(context, row, index)
            finally:
                if stage is not None:
                    if stage.began is not None:
                        stage.stop()
                    stage.row = None
            if is_kept:
                yield row


def judges_each_row(node: Node) -> bool:
    """Whether a step keeps or drops each row, wherever that row stands."""
    return isinstance(node, Filter) and not node.numbering
