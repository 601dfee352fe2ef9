"""Where the positions of a saved run are kept as they are, and no longer taken apart.

A *unit* is a step whose order must be kept as a whole: a source or a step that counts rows, with the shuffles right
above it. A *stop* is a unit, or a step that holds rows and has not changed. Its *anchor* is the same step of today's
pipeline, in whose place its unread rows are given.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hf_shardsafe.checkpoint.block_sizes import with_saved_block_size
from hf_shardsafe.checkpoint.matching import numbers_rows, places_in, selects, with_sources
from hf_shardsafe.checkpoint.outline import HolderStub, StepStub, Traits, holds_rows, is_held_documents, shape
from hf_shardsafe.checkpoint.reviving import ADDED_BY_A_CHANGE, SHUFFLES, Reviver
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Position
from hf_shardsafe.pipeline.token_packing import HeldDocuments, PackedTokens
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.relisted import Relisted


@dataclass(frozen=True, eq=False)
class Stop:
    """A step of the saved run whose positions are kept as they are."""

    anchor: Node | None = None
    #: The saved step with today's functions and shards, which can read those positions.
    live: Node | None = None
    #: The skeleton for its shards that are missing. Their rows wait in the state in case they come back.
    parked: Node | None = None


class Remade(NamedTuple):
    """A step whose input has changed, but that can still make the rows that it held. Those are given first."""

    #: For the rows that the step itself held.
    held: Stop
    #: For the rows that it had given, and that a step above it held.
    held_above: Stop


def _below_shuffles(node: Node) -> Node:
    return _below_shuffles(node.inputs[0]) if isinstance(node, SHUFFLES) else node


def is_unit(node: Node) -> bool:
    node = _below_shuffles(node)
    return isinstance(node, Source) or selects(node) or numbers_rows(node)


def down_to_units(node: Node) -> Iterator[Node]:
    """Like `walk`, without the steps inside a unit."""
    yield node
    if not is_unit(node):
        for child in node.inputs:
            yield from down_to_units(child)


def _is_holder(node: Node) -> bool:
    """Whether a step above the units can have rows in flight. `batch` gives its whole chunk at once."""
    return holds_rows(node) and not isinstance(node, Batch) and not is_unit(node)


def _shape_and_sources(node: Node) -> tuple[str, list[int]]:
    return shape(node), [source.place for source in sources_of(node)]


@dataclass(frozen=True, eq=False)
class _AboveStop(StepStub):
    """Stands over a revived step, so that the steps above count rows as they did, whatever it skips today."""

    @property
    def is_dense(self) -> bool:
        return not self.traits.skips


@dataclass(frozen=True, eq=False)
class _RemadeStub(HolderStub):
    """Stands for a `Remade` step. Where a reader had not begun it, it starts as its `live` form would."""

    live: Node

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self.live.streamer.start(context, consumer)


@dataclass
class Stops:
    """Finds the stops of skeletons. All places are those of today's sources, and sources that are gone come after."""

    new: Node
    #: The saved run's pipeline as it was written.
    old: Node
    reviver: Reviver
    #: The places of the sources whose shards are the same.
    unchanged: frozenset[int]

    #: By the step of a `marked` skeleton.
    found: dict[Node, Stop] = field(default_factory=dict)
    remade: dict[Node, Remade] = field(default_factory=dict)
    _unchanged_holders: set[Node] = field(default_factory=set)

    def is_anchor(self, step: Node) -> bool:
        """Whether a step of today's pipeline is continued as a whole, and not through its inputs."""
        return is_unit(step) or step in self._unchanged_holders

    def marked(self, old: Node) -> Node:
        """The skeleton with its stops revived, and noted in `found`."""
        places = places_in(old)
        if places and not isinstance(old, ADDED_BY_A_CHANGE):
            if min(places) >= len(self.reviver.listings):  # all its sources are gone
                self.found[old] = Stop(parked=old)
                return old
            if stop := self._stop_at_unit(old) if is_unit(old) else self._stop_at_holder(old):
                node: Node = _AboveStop(stop.live or old, Traits(is_map=True, skips=not old.is_dense))
                self.found[node] = stop
                return node
        node = old.with_inputs(*map(self.marked, old.inputs))
        if _is_holder(old) and (remade := self._remade(old)) and remade.held_above.live:
            node = _RemadeStub(node.inputs[0], Traits(old.label), remade.held_above.live)
            self.remade[node] = remade
        return node

    def _on_the_same_sources(self, old: Node) -> list[Node]:
        """Today's steps that have all the sources of `old` below them, from the top down."""
        return [step for step in down_to_units(self.new) if places_in(old) <= places_in(step)]

    def _stop_at_unit(self, old: Node) -> Stop | None:
        """The stop for a saved unit. None for a removed step with indices, whose positions are taken apart further."""
        anchor = next(filter(is_unit, self._on_the_same_sources(old)), None)
        lowest = _below_shuffles(old)
        if anchor and isinstance(lowest, Relisted) and len(self.reviver.missing(lowest)):
            return self._stop_with_missing_shards(old, lowest, anchor)
        if anchor and (live := self.reviver.revived(old, with_saved_block_size(anchor, old))):
            return Stop(anchor, live)
        if isinstance(lowest, Source) or selects(lowest):
            raise StateError(f"Cannot resume: the rows of {shape(old)} cannot be found in this pipeline.")
        return None

    def _stop_with_missing_shards(self, old: Node, source: Relisted, anchor: Node) -> Stop:
        """A stop that reads the shards that are there and parks the missing ones, both in the saved order."""

        def without(numbers: Integers) -> Node:
            return with_sources(old, lambda _: replace(source, listing=source.listing.with_holes(numbers)))

        missing = self.reviver.missing(source)
        present = np.setdiff1d(np.arange(len(source.listing)), [*missing, *source.listing.holes])
        live = self.reviver.revived(without(missing), anchor) if len(present) else None
        return Stop(anchor, live, parked=without(present))

    def _holders_like(self, old: Node) -> list[Node]:
        label = PackedTokens.label if is_held_documents(old) else old.label
        return [step for step in self._on_the_same_sources(old) if _is_holder(step) and step.label == label]

    def _stop_at_holder(self, old: Node) -> Stop | None:
        """The stop for a saved step that holds rows, if neither it nor anything below it has changed."""
        if not _is_holder(old) or is_held_documents(old):
            return None
        written = [_shape_and_sources(step) for step in down_to_units(self.old) if _is_holder(step)]
        for anchor in self._holders_like(old):
            is_unchanged = places_in(anchor) <= self.unchanged and _shape_and_sources(anchor) in written
            if is_unchanged and (live := self.reviver.revived(old, anchor)):
                self._unchanged_holders.add(anchor)
                return Stop(anchor, live)
        return None

    def _remade(self, old: Node) -> Remade | None:
        """How a saved step makes its held rows again. None if the step, or their functions or shards, are gone."""
        for anchor in self._holders_like(old):
            if not isinstance(anchor, PackedTokens):
                if live := self.reviver.revived(old, anchor):
                    stop = Stop(anchor, live)
                    return Remade(held=stop, held_above=stop)
            elif child := self.reviver.revived(old.inputs[0], anchor.child, anchor):
                # Held tokens go into the new step as documents, or each reader would lose its last few.
                documents = Stop(anchor, HeldDocuments(child, anchor.shape))
                blocks = Stop(anchor, anchor.with_inputs(child))
                return Remade(held=documents, held_above=documents if is_held_documents(old) else blocks)
        return None
