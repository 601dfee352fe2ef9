"""`skip` on unindexed shards or after a filter. Each reader goes through the skipped rows once to find the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.optimize.shuffling import shuffled
from hf_shardsafe.pipeline.position import Consumer, Position
from hf_shardsafe.pipeline.streaming import Stream
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget


@dataclass(frozen=True, eq=False)
class SkipPast(OneInput):
    """`find_rest` gives the child without its first `count` rows. `shuffle` is one that came after."""

    label = "skip"
    counts_rows = True
    on_shuffle = OnShuffle.ABSORB
    count: int
    find_rest: Callable[[Context, Node, int], Node]
    _rest: list[Node] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.count, *([self.shuffle.buffer_size] if self.shuffle else [])]

    def selecting_seeds(self) -> list[int]:
        return self.child.seeds()

    def rest(self, context: Context) -> Node:
        if not self._rest:
            # With the draws of epoch 0 too, or the rest would depend on the lap in which a resume first asks for it.
            first_look = replace(context.frozen(), visit=(0,), error_budget=ErrorBudget(quiet=True))
            rest = self.find_rest(first_look, self.child, self.count)
            self._rest.append(shuffled(rest, self.shuffle) if self.shuffle else rest)
        return self._rest[0]

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self.rest(context).streamer.start(context, consumer)

    def stream(self, context: Context, position: Position) -> Stream:
        return self.rest(context).streamer.stream(context, position)

    def unread(self, context: Context, position: Position) -> float:
        return self.rest(context).streamer.unread(context, position)

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        return self.rest(context).streamer.redistribute(context, positions, parts)
