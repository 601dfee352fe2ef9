"""Building the pipeline that finishes an epoch: today's steps, on what the saved run left unread.

The saved positions are taken apart down to *stops*. A stop is a source with its shuffle, a step that counts rows, or
one that holds rows and has not changed. Each becomes a `Rest` in place of its *anchor*, the same step of today.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from hf_shardsafe.checkpoint.matching import numbers_rows, places_in, selects, with_sources
from hf_shardsafe.checkpoint.outline import HolderStub, StepStub, Traits, holds_rows, is_held_documents, shape
from hf_shardsafe.checkpoint.reviving import ALTERNATIVES, SHUFFLES, Reviver, on_inputs
from hf_shardsafe.checkpoint.unread import Head, LapMark, Spans, Stop, Unread, joined_stretches, reads_in
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.in_flight import Between, Holding
from hf_shardsafe.pipeline.indexed import UnreadIndexes, is_counted
from hf_shardsafe.pipeline.mix import ALL_EXHAUSTED, WITHOUT_REPLACEMENT, Mix
from hf_shardsafe.pipeline.node import Node, ShuffleOptions
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.resumed.joins import Blend, InPhases, InTurn, Refill, RefilledMix, ResumedRepeat
from hf_shardsafe.pipeline.resumed.rest import Ordering, Rest
from hf_shardsafe.pipeline.shuffle import Shuffle, shuffled, stay_above
from hf_shardsafe.pipeline.slice.rules import Ration
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Position
from hf_shardsafe.pipeline.token_packing import HeldDocuments, PackedTokens
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import UnreadBytes
from hf_shardsafe.sources.relisted import Relisted

_SMALLEST_WEIGHT = 0.001  # a stream's last rows would otherwise take very many draws


def _below_shuffles(node: Node) -> Node:
    return _below_shuffles(node.inputs[0]) if isinstance(node, SHUFFLES) else node


def _is_unit(node: Node) -> bool:
    """Whether a step's order must be kept as a whole."""
    node = _below_shuffles(node)
    return isinstance(node, Source) or selects(node) or numbers_rows(node)


def _down_to_units(node: Node) -> Iterator[Node]:
    yield node
    if not _is_unit(node):
        for child in node.inputs:
            yield from _down_to_units(child)


def _can_hold_rows(node: Node) -> bool:
    return holds_rows(node) and not isinstance(node, Batch) and not _is_unit(node)


def _shape_and_sources(node: Node) -> tuple[str, list[int]]:
    return shape(node), [source.place for source in sources_of(node)]


def _rows_in(node: Node, context: Context) -> float:
    """About how many rows a part of a source gives."""
    rows = min(node.streamer.total_unread(context, [node.streamer.start(context, Consumer())]), END)
    listings = [leaf.listing for leaf in sources_of(node) if isinstance(leaf, Relisted) and leaf.listing.holes]
    return rows * min((1 - len(listing.holes) / len(listing) for listing in listings), default=1)


def _rest(node: Node, ordering: Ordering, spans: Spans, context: Context) -> Rest:
    if node.is_indexed:
        reads = tuple(reads_in(node, context, spans))
        return Rest(node, ordering, is_counted(node), (UnreadIndexes(reads),) if reads else ())
    spans = joined_stretches(spans)
    whole = [span for span in spans if span.end is None and span.step == 1]
    stretches = tuple(span for span in spans if span.end is not None or span.step > 1)
    return Rest(node, ordering, False, tuple(span.start for span in whole), stretches)


def _to_the_windows_end(span: Between) -> Between:
    """Without some of its shards, a stream's rows fall otherwise among a shuffle's windows and among readers."""
    end = span.end
    if isinstance(end, UnreadBytes) and end.key:
        end = end._replace(windows=(), lanes=(), window=end.window + 1)
    return Between(span.start, end)


def _is_in_flight(rest: Rest) -> bool:
    return all(isinstance(position, Holding) and position.input is None for position in rest.positions)


@dataclass(frozen=True, eq=False)
class _AsDense(StepStub):
    """Stands over a revived step, so that the steps above count rows as they did, whatever it skips today."""

    @property
    def is_dense(self) -> bool:
        return not self.traits.skips


@dataclass(frozen=True, eq=False)
class _Revivable(HolderStub):
    """Stands for a step that holds rows, and gives the positions that its `live` form can read."""

    live: Node

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        return self.live.streamer.start(context, consumer)


@dataclass
class Continuation:
    """All places are those of today's sources. Old sources that are gone have higher ones."""

    new: Node
    #: The saved run's pipeline as it was written.
    old: Node
    reviver: Reviver
    context: Context
    #: The sources that the state knows, and those of them whose shards are the same.
    known: frozenset[int]
    unchanged: frozenset[int]
    #: For a known source, its new shards as a source of their own.
    added: Mapping[int, Node]
    #: A lap that no "all_exhausted" mix has reached.
    unused_lap: int

    parked: list[Rest] = field(default_factory=list)
    #: About how many records are read again for rows in flight that could not be kept.
    records_taken_back: int = 0
    _stops: dict[Node, Stop] = field(default_factory=dict)
    _heads: dict[Node, Head] = field(default_factory=dict)
    _whole: set[Node] = field(default_factory=set)
    _rests: dict[Node, list[Rest]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._unread = Unread(self._stops, self._heads)

    # Where the saved positions stop.

    def marked(self, old: Node) -> Node:
        """A skeleton with its stops revived and noted."""
        places = places_in(old)
        if not isinstance(old, ALTERNATIVES) and places:
            if min(places) >= len(self.reviver.listings):
                self._stops[old] = Stop(parked=old)
                return old
            if stop := self._unit_stop(old) if _is_unit(old) else self._unchanged_holder(old):
                node: Node = _AsDense(stop.live or old, Traits(is_map=True, skips=not old.is_dense))
                self._stops[node] = stop
                return node
        node = old.with_inputs(*map(self.marked, old.inputs))
        if _can_hold_rows(old) and (head := self._head(old)) and head.stretches.live:
            node = _Revivable(node.inputs[0], Traits(old.label), head.stretches.live)
            self._heads[node] = head
        return node

    def _anchors(self, old: Node) -> list[Node]:
        return [node for node in _down_to_units(self.new) if places_in(old) <= places_in(node)]

    def _unit_stop(self, old: Node) -> Stop | None:
        """None for a step with indices that is no longer there."""
        anchor = next(filter(_is_unit, self._anchors(old)), None)
        leaf = _below_shuffles(old)
        if anchor is None or not isinstance(leaf, Relisted) or not len(missing := self.reviver.missing(leaf)):
            live = anchor and self.reviver.revived(old, anchor)
            if live is None and (isinstance(leaf, Source) or selects(leaf)):
                raise StateError(f"Cannot resume: the rows of {shape(old)} cannot be found in this pipeline.")
            return Stop(anchor, live) if live else None

        def without(numbers: np.typing.NDArray[np.int64]) -> Node:
            return with_sources(old, lambda _: replace(leaf, listing=leaf.listing.with_holes(numbers)))

        present = np.setdiff1d(np.arange(len(leaf.listing)), [*missing, *leaf.listing.holes])
        live = self.reviver.revived(without(missing), anchor) if len(present) else None
        return Stop(anchor, live, without(present))

    def _holders_like(self, old: Node) -> list[Node]:
        label = PackedTokens.label if is_held_documents(old) else old.label
        return [node for node in self._anchors(old) if _can_hold_rows(node) and node.label == label]

    def _unchanged_holder(self, old: Node) -> Stop | None:
        if not _can_hold_rows(old) or is_held_documents(old):
            return None
        written = [_shape_and_sources(node) for node in _down_to_units(self.old) if _can_hold_rows(node)]
        for anchor in self._holders_like(old):
            is_unchanged = places_in(anchor) <= self.unchanged and _shape_and_sources(anchor) in written
            if is_unchanged and (live := self.reviver.revived(old, anchor)):
                self._whole.add(anchor)
                return Stop(anchor, live)
        return None

    def _head(self, old: Node) -> Head | None:
        """A packing step's tokens go into the new one as documents, or each reader would lose its last few."""
        for anchor in self._holders_like(old):
            if not isinstance(anchor, PackedTokens):
                if live := self.reviver.revived(old, anchor):
                    return Head(stop := Stop(anchor, live), stop)
            elif child := self.reviver.revived(old.inputs[0], anchor.child, anchor):
                documents = Stop(anchor, HeldDocuments(child, anchor.shape))
                return Head(documents, documents if is_held_documents(old) else Stop(anchor, anchor.with_inputs(child)))
        return None

    # What is unread.

    def take(self, marked: Node, context: Context, spans: Spans) -> None:
        """Add what is unread of a pipeline that has been `marked`."""
        self._unread.take(marked, context, spans)

    def _gather(self) -> None:
        for (stop, ordering), spans in self._unread.pieces.items():
            if stop.parked:
                spans = list(map(_to_the_windows_end, spans)) if stop.live else spans
                self.parked.append(_rest(stop.parked, ordering, spans, self.context))
            if stop.anchor and stop.live and spans:
                rest = _rest(stop.live, ordering, spans, self.context)
                if rest.positions or rest.stretches:
                    self._rests[stop.anchor].append(self._pruned(rest) if _is_in_flight(rest) else rest)
        for node, context, held in self._unread.taken_back:
            again = Unread(self._stops, self._heads)
            again.take(node, context, held)
            rests = (_rest(stop.live, at, own, context) for (stop, at), own in again.pieces.items() if stop.live)
            self.records_taken_back += round(sum(_rows_in(rest, context) for rest in rests if not rest.is_endless))

    def _pruned(self, rest: Rest) -> Rest:
        """Without the rows in flight of earlier changes that have been given, or states would grow with each change."""
        if not holds_rows(rest.child):
            return rest
        units = {node: Stop() for node in _down_to_units(rest.child) if _is_unit(node)}
        unread = Unread(units, {})
        starts = (*rest.positions, *(stretch.start for stretch in rest.stretches))
        held = [stretch.start for start in starts if isinstance(start, Holding) for stretch in start.held_from()]
        inputs = [start.input for start in starts if isinstance(start, Holding) and start.input]
        spans = [Between(position, None) for position in (*held, *inputs)]
        try:
            unread.take(rest.child.inputs[0], rest.ordering.applied(self.context), spans)
        except StateError:  # rows in flight whose end is not known
            return rest

        def pruned(node: Node) -> Node:
            if isinstance(node, Rest) and _is_in_flight(node) and not node.is_indexed and node not in unread.reached:
                return Rest(Concat(()), node.ordering, False)
            return node if _is_unit(node) else node.with_inputs(*map(pruned, node.inputs))

        return rest.with_inputs(pruned(rest.child))

    # The new pipeline.

    def pipeline(self) -> Node:
        self._gather()
        node = self._continued(self.new, self.context)
        if any(self._rests.values()):
            raise StateError(
                "Cannot resume: some unread rows have no place in this pipeline. Use the steps as they were."
            )
        return node

    def _continued(self, node: Node, context: Context) -> Node:
        if places_in(node).isdisjoint(self.known):
            return node
        rests = self._rests.pop(node, [])
        if _is_unit(node) or node in self._whole:
            return self._in_order(node, rests, context)
        if isinstance(node, Repeat):
            next_lap = self._next_lap(node)
            times = None if node.times is None else 1 + max(node.times - next_lap, 0)
            opening = self._continued(node.child, context.lap(next_lap - 1))
            return ResumedRepeat(node.child, times, opening, next_lap) if node.times != 0 else node
        inputs = [self._continued(child, context) for child in node.inputs]
        if documents := [rest for rest in rests if is_held_documents(rest.child)]:
            inputs = [InTurn((*documents, *inputs))]
        step = self._on(node, inputs)
        if isinstance(step, Mix) and step.is_indexed and step.strategy in (ALL_EXHAUSTED, WITHOUT_REPLACEMENT):
            step = InPhases(step)
        heads = [rest for rest in rests if rest not in documents]
        return InTurn((*heads, step)) if heads else step

    def _on(self, node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, Mix) and node.strategy == ALL_EXHAUSTED:
            pairs = zip(node.children, inputs, strict=True)
            sources = (
                rest if whole.is_endless else Refill(whole, None, rest, self.unused_lap) for whole, rest in pairs
            )
            return RefilledMix(tuple(sources), node.probabilities, node.strategy, shuffle=node.shuffle)
        if isinstance(node, Ration):
            left = (self._unread.rations[place] for place in places_in(node) if place in self._unread.rations)
            return replace(node, child=inputs[0], count=min(left, default=node.count))
        return stay_above(inputs[0], node.shuffle) if isinstance(node, Shuffle) else on_inputs(node, inputs)

    def _in_order(self, anchor: Node, rests: list[Rest], context: Context) -> Node:
        """Lap after lap, each with its rows in flight first. New shards are blended into the last."""
        rests = sorted(rests, key=lambda rest: (rest.ordering.epoch, not _is_in_flight(rest)))
        turns: list[list[Node]] = []
        for (_, in_flight), group in groupby(rests, lambda rest: (rest.ordering.epoch, _is_in_flight(rest))):
            parts: list[Node] = list(group)
            turns += [[part] for part in parts] if in_flight else [parts]
        for place in places_in(anchor) & self.added.keys():
            shuffles, source = anchor.shuffles(), self.added[place]
            turns += [[]] if not rests or _is_in_flight(rests[-1]) else []
            turns[-1].append(shuffled(source, shuffles[0]) if shuffles else source)
        parts = [self._blended(turn, context) for turn in turns]
        if not parts:
            return Rest(anchor, Ordering.of(context), is_counted(anchor))
        return parts[0] if len(parts) == 1 else InTurn(tuple(parts))

    def _blended(self, parts: list[Node], context: Context) -> Node:
        if len(parts) == 1:
            return parts[0]
        rows = [_rows_in(part, context) for part in parts]
        weights = tuple(max(count / max(sum(rows), 1), _SMALLEST_WEIGHT) for count in rows)
        return Blend(tuple(parts), weights, WITHOUT_REPLACEMENT, shuffle=ShuffleOptions(0, 1))

    def _next_lap(self, repeat: Repeat) -> int:
        """Its first lap that nobody has begun. A repeat that is new has the rest of the epoch as its first."""
        laps = []
        # A source that has come back knows nothing of the repeats that it was not alone in.
        places = places_in(repeat) & self.known
        for place in [place for place in places if self._unread.laps[place]] or places:
            path = [
                node for node in self._above_stops(self.new) if isinstance(node, Repeat) and place in places_in(node)
            ]
            marks: Sequence[LapMark] = [mark for _, mark in sorted(self._unread.laps[place].items())]
            if len(marks) == len(path):
                laps.append(marks[path.index(repeat)].next_lap)
            else:
                laps.append(next((mark.next_lap for mark in marks if mark.times == repeat.times), 1))
        return max(laps) if repeat.times is None else min(laps)

    def _above_stops(self, node: Node) -> Iterator[Node]:
        if not _is_unit(node) and node not in self._whole:
            yield node
            for child in node.inputs:
                yield from self._above_stops(child)
