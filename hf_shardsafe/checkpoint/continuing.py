"""Building the pipeline that finishes an epoch: today's steps, on what the saved run left unread.

What is unread at each stop (see `stops.py`) becomes a `Rest`, which takes the place of the stop's anchor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby

from hf_shardsafe.checkpoint.block_sizes import with_todays_block_size
from hf_shardsafe.checkpoint.matching import places_in
from hf_shardsafe.checkpoint.outline import holds_rows, is_held_documents
from hf_shardsafe.checkpoint.reviving import on_inputs
from hf_shardsafe.checkpoint.spans import Spans, reads_in, without_overlaps
from hf_shardsafe.checkpoint.stops import Stop, Stops, down_to_units, is_unit
from hf_shardsafe.checkpoint.unread import TakenBack, Unread
from hf_shardsafe.errors import StateError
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
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer
from hf_shardsafe.pipeline.token_packing import PackedTokens
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import UnreadBytes
from hf_shardsafe.sources.relisted import Relisted

_SMALLEST_WEIGHT = 0.001  # a stream's last rows would otherwise take very many draws


def _rows_in(node: Node, context: Context) -> float:
    """About how many rows a part of a source gives."""
    rows = min(node.streamer.total_unread(context, [node.streamer.start(context, Consumer())]), END)
    listings = [source.listing for source in sources_of(node) if isinstance(source, Relisted) and source.listing.holes]
    return rows * min((1 - len(listing.holes) / len(listing) for listing in listings), default=1)


def _rest(node: Node, ordering: Ordering, spans: Spans, context: Context) -> Rest:
    if node.is_indexed:
        reads = tuple(reads_in(node, context, spans))
        return Rest(node, ordering, is_counted(node), (UnreadIndexes(reads),) if reads else ())
    spans = without_overlaps(spans)
    to_the_end = tuple(span.start for span in spans if span.end is None and span.step == 1)
    stretches = tuple(span for span in spans if span.end is not None or span.step > 1)
    return Rest(node, ordering, is_counted=False, positions=to_the_end, stretches=stretches)


def _to_the_windows_end(span: Between) -> Between:
    """A span that is sure to hold the same records when only some of its shards are read.

    Without the others, the records fall otherwise within a shuffle's window, and among readers that share the span.
    """
    end = span.end
    if isinstance(end, UnreadBytes) and end.key:
        end = end._replace(windows=(), lanes=(), window=end.window + 1)
    return Between(span.start, end)


def _is_in_flight(rest: Rest) -> bool:
    """Whether a `Rest` only has rows that a step held, and no unread input after them."""
    return all(isinstance(position, Holding) and position.input is None for position in rest.positions)


def _pruned(rest: Rest, context: Context) -> Rest:
    """`rest` without what earlier changes had in flight and has since been given, so that states do not grow."""
    if not holds_rows(rest.child):
        return rest
    starts = [*rest.positions, *(stretch.start for stretch in rest.stretches)]
    holdings = [start for start in starts if isinstance(start, Holding)]
    held = [stretch.start for holding in holdings for stretch in holding.held_from()]
    inputs = [holding.input for holding in holdings if holding.input]
    unread = Unread({step: Stop() for step in down_to_units(rest.child) if is_unit(step)}, {})
    try:
        unread.add(rest.child.inputs[0], rest.ordering.applied(context), [Between(at, None) for at in held + inputs])
    except StateError:  # rows in flight whose end is not known
        return rest

    def pruned(node: Node) -> Node:
        if isinstance(node, Rest) and _is_in_flight(node) and not node.is_indexed and node not in unread.reached:
            return Rest(Concat(()), node.ordering, is_counted=False)
        return node if is_unit(node) else node.with_inputs(*map(pruned, node.inputs))

    return rest.with_inputs(pruned(rest.child))


def _records_in(rows: TakenBack, stops: Stops) -> int:
    """About how many records are read again for rows in flight, now or when their shards come back. At least 1."""
    # A packing step can only guess how many blocks a span holds, so the records below it are counted.
    found = {step: stop for step, stop in stops.found.items() if not _packs_tokens(stop.live)}
    found |= {step: Stop(live=step) for step in down_to_units(rows.node) if is_unit(step) and step not in found}
    remade = {step: one for step, one in stops.remade.items() if not _packs_tokens(one.held.live)}
    unread = Unread(found, remade)
    unread.add(*rows)
    rests = (
        _rest(step, ordering, spans, rows.context)
        for (stop, ordering), spans in unread.spans.items()
        for step in filter(None, (stop.live, stop.parked))
    )
    return max(round(sum(_rows_in(rest, rows.context) for rest in rests if not rest.is_endless)), 1)


def _packs_tokens(node: Node | None) -> bool:
    return node is not None and any(isinstance(step, PackedTokens) for step in down_to_units(node) if not is_unit(step))


def _blended(parts: list[Node], context: Context) -> Node:
    if len(parts) == 1:
        return parts[0]
    rows = [_rows_in(part, context) for part in parts]
    weights = tuple(max(count / max(sum(rows), 1), _SMALLEST_WEIGHT) for count in rows)
    return Blend(tuple(parts), weights, WITHOUT_REPLACEMENT, shuffle=ShuffleOptions(seed=0, buffer_size=1))


@dataclass
class Continuation:
    """Builds the pipeline that finishes an epoch. Call `add` with all that is unread, and then `pipeline` once."""

    stops: Stops
    context: Context
    #: The places of today's sources that the state knows.
    known: frozenset[int]
    #: For a known source, its new shards as a source of their own.
    added: Mapping[int, Node]
    #: A lap that no "all_exhausted" mix has reached, so that a source that begins again has a new order.
    unused_lap: int

    #: What is unread of missing shards.
    parked: list[Rest] = field(default_factory=list)
    #: About how many records are read again for rows in flight that could not be kept.
    records_taken_back: int = 0
    _rests_by_anchor: dict[Node, list[Rest]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._unread = Unread(self.stops.found, self.stops.remade)

    def add(self, marked: Node, context: Context, spans: Spans) -> None:
        """Add what is unread of a skeleton that `stops` has marked."""
        self._unread.add(marked, context, spans)

    def pipeline(self) -> Node:
        self._make_rests()
        self.records_taken_back = sum(_records_in(rows, self.stops) for rows in self._unread.taken_back)
        node = self._continued(self.stops.new, self.context)
        if any(self._rests_by_anchor.values()):
            raise StateError(
                "Cannot resume: some unread rows have no place in this pipeline. Use the steps as they were."
            )
        return node

    def _make_rests(self) -> None:
        for (stop, ordering), spans in self._unread.spans.items():
            if stop.parked:
                spans = list(map(_to_the_windows_end, spans)) if stop.live else spans
                self.parked.append(_rest(stop.parked, ordering, spans, self.context))
            if stop.anchor and stop.live and spans:
                rest = _rest(stop.live, ordering, spans, self.context)
                rest = with_todays_block_size(rest, stop.anchor, self.context)
                if rest.positions or rest.stretches:
                    rest = _pruned(rest, self.context) if _is_in_flight(rest) else rest
                    self._rests_by_anchor[stop.anchor].append(rest)

    def _continued(self, step: Node, context: Context) -> Node:
        """A step of today's pipeline, on what is unread below it."""
        if places_in(step).isdisjoint(self.known):
            return step
        rests = self._rests_by_anchor.pop(step, [])
        if self.stops.is_anchor(step):
            return self._in_place_of(step, rests, context)
        if isinstance(step, Repeat):
            next_lap = self._next_lap(step)
            times = None if step.times is None else 1 + max(step.times - next_lap, 0)
            opening = self._continued(step.child, context.lap(next_lap - 1))
            return ResumedRepeat(step.child, times, opening, next_lap) if step.times != 0 else step

        # Any rests are the rows that this step held. Tokens go through it again, and other rows come before its own.
        documents = [rest for rest in rests if is_held_documents(rest.child)]
        held = [rest for rest in rests if rest not in documents]
        inputs = [self._continued(child, context) for child in step.inputs]
        node = self._on_inputs(step, [InTurn((*documents, *inputs))] if documents else inputs)
        if isinstance(node, Mix) and node.is_indexed and node.strategy in (ALL_EXHAUSTED, WITHOUT_REPLACEMENT):
            node = InPhases(node)
        return InTurn((*held, node)) if held else node

    def _on_inputs(self, step: Node, inputs: list[Node]) -> Node:
        if isinstance(step, Mix) and step.strategy == ALL_EXHAUSTED:
            sources = tuple(
                rest if whole.is_endless else Refill(whole, times=None, opening=rest, next_lap=self.unused_lap)
                for whole, rest in zip(step.children, inputs, strict=True)
            )
            return RefilledMix(sources, step.probabilities, step.strategy, shuffle=step.shuffle)
        if isinstance(step, Ration):
            left = (self._unread.rations[place] for place in places_in(step) if place in self._unread.rations)
            return replace(step, child=inputs[0], count=min(left, default=step.count))
        if isinstance(step, Shuffle):  # its input may no longer be indexed
            return stay_above(inputs[0], step.shuffle)
        return on_inputs(step, inputs)

    def _in_place_of(self, anchor: Node, rests: list[Rest], context: Context) -> Node:
        """The step that gives an anchor's unread rows.

        They come lap after lap, each with its rows in flight first. New shards are blended into the last lap.
        """
        rests = sorted(rests, key=lambda rest: (rest.ordering.epoch, not _is_in_flight(rest)))
        turns: list[list[Node]] = []  # the parts of one turn are blended
        for (_, in_flight), group in groupby(rests, lambda rest: (rest.ordering.epoch, _is_in_flight(rest))):
            parts: list[Node] = list(group)
            turns += [[part] for part in parts] if in_flight else [parts]
        for place in places_in(anchor) & self.added.keys():
            shuffles, new_shards = anchor.shuffles(), self.added[place]
            if not rests or _is_in_flight(rests[-1]):
                turns.append([])
            turns[-1].append(shuffled(new_shards, shuffles[0]) if shuffles else new_shards)
        if not turns:
            return Rest(anchor, Ordering.of(context), is_counted(anchor))  # nothing is left of it
        parts = [_blended(turn, context) for turn in turns]
        return parts[0] if len(parts) == 1 else InTurn(tuple(parts))

    def _next_lap(self, repeat: Repeat) -> int:
        """The first lap of one of today's repeats that nobody has begun."""
        places = places_in(repeat) & self.known
        # A source that has come back knows nothing of the repeats that it had shared with others.
        informed = [place for place in places if self._unread.repeats[place]] or places
        laps = [self._next_lap_above(place, repeat) for place in informed]
        return max(laps) if repeat.times is None else min(laps)

    def _next_lap_above(self, place: int, repeat: Repeat) -> int:
        """The first lap of `repeat` that the source at `place` has not begun.

        Saved repeats are paired with today's by their depth, or where some were added or removed, by their `times`.
        One that is new has the rest of the epoch as its lap 0.
        """
        saved = [progress for _, progress in sorted(self._unread.repeats[place].items())]
        today = [step for step in self._repeats_in(self.stops.new) if place in places_in(step)]
        if len(saved) == len(today):
            return saved[today.index(repeat)].next_lap
        return next((progress.next_lap for progress in saved if progress.times == repeat.times), 1)

    def _repeats_in(self, node: Node) -> Iterator[Repeat]:
        """The repeats above the anchors, from the top down."""
        if self.stops.is_anchor(node):
            return
        if isinstance(node, Repeat):
            yield node
        for child in node.inputs:
            yield from self._repeats_in(child)
