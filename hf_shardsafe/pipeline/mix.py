"""Several lines interleaved into one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hf_shardsafe.pipeline.node import END, IndexedNode, ShuffleOptions
from hf_shardsafe.pipeline.pieces import NodeRead, cycled
from hf_shardsafe.plan.hashing import derive_key
from hf_shardsafe.plan.mixture import Mixture
from hf_shardsafe.plan.runs import Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session

#: Every record of every source once, at rates in proportion to their lengths.
BLEND = "blend"


@dataclass(frozen=True, eq=False)
class Mix(IndexedNode):
    """With no `shuffle`, the sources take turns."""

    label = "interleave"
    children: tuple[IndexedNode, ...]
    probabilities: tuple[float, ...] | None
    strategy: str
    shuffle: ShuffleOptions | None
    _mixture: list[Mixture] = field(default_factory=list, init=False, repr=False)

    def settings(self) -> list[object]:
        return [self.probabilities, self.strategy]

    def mixture(self, session: Session) -> Mixture:
        if not self._mixture:
            lengths = [child.length(session) for child in self.children]
            blend = self.strategy == BLEND
            self._mixture.append(
                Mixture([lengths]) if blend else Mixture.of(lengths, self.probabilities, self.strategy)
            )
        return self._mixture[0]

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.mixture(session).total, limit)

    def _key(self, context: Context) -> int | None:
        return derive_key(self.shuffle.seed, context.epoch) if self.shuffle else None

    def supplies(self, context: Context, scope: Span, start: int, stop: int) -> list[Iterator[NodeRead]]:
        """What each source contributes to a read."""
        scope, stop = self.concrete(context.session, scope, stop)
        mixture, key = self.mixture(context.session), self._key(context)
        edges = [mixture.taken(scope, edge, key) for edge in (*scope, min(start, stop), stop)]
        return [
            cycled(child, context, (low, high), first, end)
            for child, low, high, first, end in zip(self.children, *edges, strict=True)
        ]

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        supplies = self.supplies(context, scope, start, stop)
        sources = [chain.from_iterable(map(NodeRead.open, supply)) for supply in supplies]
        scope, stop = self.concrete(context.session, scope, stop)
        draws = self.mixture(context.session).draws(scope, start, stop, self._key(context))
        return (next(sources[source]) for source in draws)
