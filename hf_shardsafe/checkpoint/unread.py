"""Taking a saved run's positions apart, step by step, down to the stops from which a changed pipeline goes on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from hf_shardsafe.checkpoint.matching import places_in
from hf_shardsafe.checkpoint.outline import Several, holds_rows
from hf_shardsafe.checkpoint.spans import (
    Spans,
    begun_laps,
    reads_below_mix,
    reads_in,
    refill_of,
    spans_below_rest,
    spans_of_input,
)
from hf_shardsafe.checkpoint.stops import Remade, Stop
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.concat import Concat, UnreadParts
from hf_shardsafe.pipeline.in_flight import UNKNOWN_END, Between, Holding
from hf_shardsafe.pipeline.indexed import NodeRead, UnreadIndexes, by_index, size_of
from hf_shardsafe.pipeline.mix import Mix, UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.resumed.joins import ResumedRepeat
from hf_shardsafe.pipeline.resumed.rest import Ordering, Rest
from hf_shardsafe.pipeline.slice.rules import Ration
from hf_shardsafe.pipeline.step import Step, StepPosition
from hf_shardsafe.pipeline.streaming import Position, damaged_state, expect
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context

_ReadsByInput = dict[tuple[Node, Ordering], list[Read]]


class RepeatProgress(NamedTuple):
    """A repeat's `times` as it was written, and its first lap that no reader has begun."""

    times: int | None
    next_lap: int


class TakenBack(NamedTuple):
    """Rows in flight that cannot be made again, as spans of the step that they were made from."""

    node: Node
    context: Context
    spans: Spans


@dataclass
class Unread:
    """Collects what is unread at each of the `stops`, and how far the repeats and takes above them have come."""

    stops: Mapping[Node, Stop]
    remade: Mapping[Node, Remade]

    #: A stop has spans for each lap that had begun, since each has an ordering of its own.
    spans: dict[tuple[Stop, Ordering], list[Between]] = field(default_factory=lambda: defaultdict(list))
    #: For each source's place, the repeats above it by their depth.
    repeats: dict[int, dict[int, RepeatProgress]] = field(default_factory=lambda: defaultdict(dict))
    #: For each source's place, the rows that a `take` of an endless input above it has left.
    rations: dict[int, int] = field(default_factory=dict)
    #: The steps that have anything unread.
    reached: set[Node] = field(default_factory=set)
    taken_back: list[TakenBack] = field(default_factory=list)

    def add(self, node: Node, context: Context, spans: Iterable[Between], depth: int = 0) -> None:
        """Add spans of a step's rows. `depth` counts the repeats above it.

        A step with no spans is visited too, so that the repeats and takes below it are known to have ended.
        """
        spans = [one for span in dict.fromkeys(spans) if span.start != span.end for one in _each_of(span)]
        if any(span.end == UNKNOWN_END for span in spans):
            raise StateError(
                "Cannot resume: an earlier release has saved rows in flight without their end, and the steps that held "
                "them have changed. Resume with those steps as they were, and make the change at a later checkpoint."
            )
        if spans:
            self.reached.add(node)
        if stop := self.stops.get(node):
            self.spans[stop, Ordering.of(context)] += spans
        elif node.is_indexed:
            self._add_indexed(node, context, reads_in(node, context, spans), depth)
        elif holds_rows(node):
            self._add_holder(node, context, spans, depth)
        else:
            # Readers that share a span take turns by this step's rows, which says nothing of its input's.
            self._add_stream(node, context, [Between(span.start, span.end) for span in spans], depth)

    def _add_indexed(self, node: Node, context: Context, reads: Sequence[Read], depth: int) -> None:
        below: _ReadsByInput = defaultdict(list)
        for read in _reads_below(node, context, reads):
            below[read.node, Ordering.of(read.context)].append(Read(read.scope, read.start, read.stop))
        if isinstance(node, Repeat):
            next_lap = node.laps if depth else _drop_untouched_laps(node, context, below)
            self._note_repeat(node, next_lap, depth)
            depth += 1
        for (child, ordering), own in below.items():
            self.add(child, ordering.applied(context), [Between(UnreadIndexes(tuple(own)), None)], depth)
        for child in _inputs_of_first_lap(node):
            if not any(child is one for one, _ in below):
                self.add(child, context, [], depth)

    def _add_holder(self, node: Node, context: Context, spans: Spans, depth: int) -> None:
        """Rows in flight are kept if the step can make them again, and else go back to its input."""
        remade, ordering = self.remade.get(node), Ordering.of(context)
        inputs, taken_back = [], []
        for span in spans:
            start, end = _holding(span.start), span.end and _holding(span.end)
            if remade and (end or span.step > 1):
                self.spans[remade.held_above, ordering].append(span)
                continue
            if not remade:
                taken_back += start.held_from()
            elif start.rows_held:
                self.spans[remade.held, ordering].append(Between(start.only_held(), None))
            if start.input:
                inputs.append(Between(start.input, end.input if end else None))
        if taken_back:
            self.taken_back.append(TakenBack(node.inputs[0], context, taken_back))
        self.add(node.inputs[0], context, [*taken_back, *inputs], depth)

    def _add_stream(self, node: Node, context: Context, spans: Spans, depth: int) -> None:
        if isinstance(node, Rest):
            below = chain.from_iterable(map(spans_below_rest, spans))
            self.add(node.child, node.ordering.applied(context), below, depth)
        elif isinstance(node, Repeat):
            laps = begun_laps(node, context, spans, to_the_end=depth > 0)
            self._note_repeat(node, laps.next_lap, depth)
            for lap, own in (laps.spans or {0: []}).items():
                self.add(*node.lap(context, lap), own, depth + 1)
        elif isinstance(node, Mix):
            for number, source in enumerate(node.sources):
                own = spans_of_input(UnreadMix, number, spans)
                if refill := refill_of(node, number):  # only its first lap is owed
                    self.add(*refill.lap(context, 0), begun_laps(refill, context, own).spans.get(0, []), depth)
                else:
                    self.add(source, context, own, depth)
        elif isinstance(node, Concat):
            for number, child in enumerate(node.children):
                self.add(child, context, spans_of_input(UnreadParts, number, spans), depth)
        else:
            if isinstance(node, Ration):
                self._note_ration(node, context, spans)
            keeps_state = isinstance(node, Step) and node.keeps_state
            self.add(node.inputs[0], context, map(_without_step_state, spans) if keeps_state else spans, depth)

    def _note_repeat(self, node: Repeat, next_lap: int, depth: int) -> None:
        """Where there are several copies of a repeat, a finite one must lose no lap, and an endless one repeat none."""
        laps_before = node.next_lap - 1 if isinstance(node, ResumedRepeat) else 0
        times = None if node.times is None else node.times + laps_before
        progress = RepeatProgress(times, max(next_lap, 1) + laps_before)
        choose = max if times is None else min
        for place in places_in(node):
            copies = progress, self.repeats[place].get(depth, progress)
            self.repeats[place][depth] = choose(copies, key=lambda one: one.next_lap)

    def _note_ration(self, node: Ration, context: Context, spans: Spans) -> None:
        at_starts = sum(node.unread(context, span.start) for span in spans)
        at_ends = sum(node.unread(context, span.end) for span in spans if span.end)
        for place in places_in(node):
            self.rations[place] = self.rations.get(place, 0) + at_starts - at_ends


def _each_of(span: Between) -> list[Between]:
    return [Between(start, None) for start in span.start.positions] if isinstance(span.start, Several) else [span]


def _holding(position: Position) -> Holding:
    if not isinstance(position, Holding):
        raise damaged_state()
    return position


def _without_step_state(span: Between) -> Between:
    return Between(expect(StepPosition, span.start).input, span.end and expect(StepPosition, span.end).input)


def _inputs_of_first_lap(node: Node) -> Sequence[Node]:
    if isinstance(node, ResumedRepeat):
        return [node.opening]
    return node.owed if isinstance(node, Mix) else node.inputs


def _reads_below(node: Node, context: Context, reads: Sequence[Read]) -> Iterable[NodeRead]:
    if isinstance(node, Mix):
        return reads_below_mix(node, context, reads)
    steps = [node]
    if isinstance(node, RankSplit) and not node.fixed:  # it stands for the split of every rank
        remainder = "keep" if node.remainder == "pad" else node.remainder  # a record that pads is not owed
        steps = [replace(node, rank=rank, remainder=remainder) for rank in range(node.world_size)]
    return chain.from_iterable(by_index(step).input_reads(context, *read) for step in steps for read in reads)


def _drop_untouched_laps(node: Repeat, context: Context, below: _ReadsByInput) -> int:
    """Remove the last laps from `below` as far as they are wholly unread. Returns the number of the first of those."""
    length = by_index(node.child).length(context.session)
    for lap in range(node.laps - 1, 0, -1):
        key = node.child, Ordering.of(node.lap(context, lap)[1])
        if not length or size_of(below.get(key, ())) < length:
            return lap + 1
        del below[key]
    return 1
