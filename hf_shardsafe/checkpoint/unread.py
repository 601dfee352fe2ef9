"""Taking a saved run's positions apart, down to the steps from which a changed pipeline can go on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cmp_to_key
from itertools import chain, islice
from typing import NamedTuple

from hf_shardsafe.checkpoint.matching import places_in
from hf_shardsafe.checkpoint.outline import Several, holds_rows
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.concat import Concat, UnreadParts
from hf_shardsafe.pipeline.in_flight import UNKNOWN_END, Between, Holding
from hf_shardsafe.pipeline.indexed import NodeRead, UnreadIndexes, by_index, overlap, size_of
from hf_shardsafe.pipeline.mix import Mix, UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Repeat, UnreadLaps
from hf_shardsafe.pipeline.resumed.joins import ResumedRepeat
from hf_shardsafe.pipeline.resumed.rest import Ordering, Rest, UnreadRest
from hf_shardsafe.pipeline.slice.rules import Ration
from hf_shardsafe.pipeline.step import Step, StepPosition
from hf_shardsafe.pipeline.streaming import Position, damaged_state, expect, has_passed
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import UnreadBytes

#: Readers of a tiny input drift many laps apart. Of an endless repeat, only so many of those are finished.
_MOST_OPEN_LAPS = 8

Spans = Sequence[Between]


@dataclass(frozen=True, eq=False)
class Stop:
    """A step of the saved run whose positions are kept as they are."""

    #: The step of the new pipeline that it gives rows for, and the revived step that reads them.
    anchor: Node | None = None
    live: Node | None = None
    #: The skeleton for its shards that are missing, which wait in the state in case they come back.
    parked: Node | None = None


class Head(NamedTuple):
    """A step that holds rows and can make them again, although its input does not go on as it was."""

    held: Stop
    #: For stretches of its output that a step above has held.
    stretches: Stop


class LapMark(NamedTuple):
    """A repeat's `times`, and its first lap that no reader has begun."""

    times: int | None
    next_lap: int


@dataclass
class Unread:
    """Collects what is unread at each of the `stops`, and how far the repeats and takes above them have come."""

    stops: Mapping[Node, Stop]
    heads: Mapping[Node, Head]
    pieces: dict[tuple[Stop, Ordering], list[Between]] = field(default_factory=lambda: defaultdict(list))
    #: For each source's place, the repeats above it by their depth.
    laps: dict[int, dict[int, LapMark]] = field(default_factory=lambda: defaultdict(dict))
    #: For each source's place, the rows that the topmost `take` of an endless input has left.
    rations: dict[int, int] = field(default_factory=dict)
    #: The steps that have anything unread.
    reached: set[Node] = field(default_factory=set)
    #: Held rows that cannot be made again, as stretches of the step that they came from.
    taken_back: list[tuple[Node, Context, Spans]] = field(default_factory=list)

    def take(self, node: Node, context: Context, spans: Iterable[Between], depth: int = 0) -> None:
        """Add stretches of a step's rows. `depth` counts the repeats above it."""
        spans = [one for span in dict.fromkeys(spans) if span.start != span.end for one in _each_of(span)]
        if any(span.end == UNKNOWN_END for span in spans):
            raise StateError(
                "Cannot resume: an earlier release has saved rows in flight without their end, and the steps that held "
                "them have changed. Resume with those steps as they were, and make the change at a later checkpoint."
            )
        if spans:
            self.reached.add(node)
        if stop := self.stops.get(node):
            self.pieces[stop, Ordering.of(context)] += spans
        elif node.is_indexed:
            self._indexed(node, context, reads_in(node, context, spans), depth)
        else:
            self._streamed(node, context, [Between(span.start, span.end) for span in spans], spans, depth)

    # Indexed steps.

    def _indexed(self, node: Node, context: Context, reads: Sequence[Read], depth: int) -> None:
        if isinstance(node, Mix):
            below = list(_of_mix(node, context, reads))
        else:
            below = [
                one
                for step in _for_each_rank(node)
                for read in reads
                for one in by_index(step).input_reads(context, *read)
            ]
        groups: dict[tuple[Node, Ordering], list[Read]] = defaultdict(list)
        for read in below:
            groups[read.node, Ordering.of(read.context)].append(Read(read.scope, read.start, read.stop))
        if isinstance(node, Repeat):
            self._mark(node, node.laps if depth else _without_whole_laps(node, context, groups), depth)
            depth += 1
        for (child, ordering), own in groups.items():
            self.take(child, ordering.applied(context), [Between(UnreadIndexes(tuple(own)), None)], depth)
        for child in node.owed if isinstance(node, Mix) else node.inputs:
            if not any(child is one for one, _ in groups) and _is_first_lap(node, child):
                self.take(child, context, [], depth)

    def _mark(self, node: Repeat, next_lap: int, depth: int) -> None:
        """Where there are several copies of a repeat, a finite one must lose no lap, and an endless one repeat none."""
        passed = node.next_lap - 1 if isinstance(node, ResumedRepeat) else 0
        mark = LapMark(None if node.times is None else node.times + passed, max(next_lap, 1) + passed)
        for place in places_in(node):
            marks = mark, self.laps[place].get(depth, mark)
            self.laps[place][depth] = (max if node.times is None else min)(marks, key=lambda one: one.next_lap)

    # Streams.

    def _streamed(self, node: Node, context: Context, spans: Spans, shared: Spans, depth: int) -> None:
        """`shared` are the same spans with the parts that readers have of them, which only hold at this very step."""
        if isinstance(node, Rest):
            self.take(node.child, node.ordering.applied(context), chain.from_iterable(map(_of_rest, spans)), depth)
        elif isinstance(node, Repeat):
            laps, next_lap = _of_repeat(node, context, spans, to_the_end=depth > 0)
            self._mark(node, next_lap, depth)
            for lap, own in (laps or {0: []}).items():
                self.take(*node.lap(context, lap), own, depth + 1)
        elif isinstance(node, Mix):
            for number, (source, owed) in enumerate(zip(node.sources, node.owed, strict=True)):
                own = _of_input(UnreadMix, number, spans)
                if isinstance(source, Repeat) and source is not owed:
                    self.take(*source.lap(context, 0), _of_repeat(source, context, own)[0].get(0, []), depth)
                else:
                    self.take(source, context, own, depth)
        elif isinstance(node, Concat):
            for number, child in enumerate(node.children):
                self.take(child, context, _of_input(UnreadParts, number, spans), depth)
        elif holds_rows(node):
            self._holder(node, context, shared, depth)
        else:
            if isinstance(node, Ration):
                left = sum(
                    node.unread(context, start) - (node.unread(context, end) if end else 0) for start, end, *_ in spans
                )
                self.rations.update({place: self.rations.get(place, 0) + left for place in places_in(node)})
            if isinstance(node, Step) and node.keeps_state:
                spans = [
                    Between(expect(StepPosition, start).input, end and expect(StepPosition, end).input)
                    for start, end, *_ in spans
                ]
            self.take(node.inputs[0], context, spans, depth)

    def _holder(self, node: Node, context: Context, spans: Spans, depth: int) -> None:
        head, ordering = self.heads.get(node), Ordering.of(context)
        inputs, held = [], []
        for span in spans:
            start, end = _holding(span.start), span.end and _holding(span.end)
            if head and (end or span.step > 1):
                self.pieces[head.stretches, ordering].append(span)
                continue
            if head and start.rows_held:
                self.pieces[head.held, ordering].append(Between(start.only_held(), None))
            elif not head:
                held += start.held_from()
            if start.input:
                inputs.append(Between(start.input, end.input if end else None))
        if held:
            self.taken_back.append((node.inputs[0], context, held))
        self.take(node.inputs[0], context, [*held, *inputs], depth)


def _each_of(span: Between) -> list[Between]:
    return [Between(start, None) for start in span.start.positions] if isinstance(span.start, Several) else [span]


def _holding(position: Position) -> Holding:
    if not isinstance(position, Holding):
        raise damaged_state()
    return position


def _is_first_lap(node: Node, child: Node) -> bool:
    return not isinstance(node, ResumedRepeat) or child is node.opening


def _for_each_rank(node: Node) -> list[Node]:
    """A split that the pipeline holds stands for that of every rank. A record that pads is not owed."""
    if not isinstance(node, RankSplit) or node.fixed:
        return [node]
    remainder = "keep" if node.remainder == "pad" else node.remainder
    return [replace(node, rank=rank, remainder=remainder) for rank in range(node.world_size)]


def reads_in(node: Node, context: Context, spans: Spans) -> list[Read]:
    """The indexes in stretches of an indexed step, each once."""
    length, reads = by_index(node).length(context.session), []
    for span in spans:
        own = expect(UnreadIndexes, span.start).reads
        left = size_of(own) - (size_of(expect(UnreadIndexes, span.end).reads) if span.end else 0)
        for read in own:
            reads.append(read._replace(stop=min(read.stop, read.start + left, length)))
            left -= read.stop - read.start
    joined: list[Read] = []
    for read in sorted(read for read in reads if read.start < read.stop):
        if joined and joined[-1].scope == read.scope and joined[-1].stop >= read.start:
            joined[-1] = joined[-1]._replace(stop=max(joined[-1].stop, read.stop))
        else:
            joined.append(read)
    return joined


def _of_mix(mix: Mix, context: Context, reads: Sequence[Read]) -> Iterator[NodeRead]:
    """A source owes its first lap, with the rows at its end that the old weights would not have reached."""
    taken = [mix.taken(context, *read) for read in reads]
    for number, whole in enumerate(mix.taken(context, WHOLE, 0, END) if reads else ()):
        source, length = mix.sources[number], by_index(whole.node).length(context.session)
        below = source.lap(context, 0)[1] if isinstance(source, Repeat) and source is not whole.node else context.lap(0)
        tail = whole._replace(scope=(whole.stop, length), start=whole.stop, stop=length)
        for read in [*(one[number] for one in taken), tail]:
            yield from overlap(read._replace(context=below), 0, length)


def _without_whole_laps(node: Repeat, context: Context, groups: dict[tuple[Node, Ordering], list[Read]]) -> int:
    """Remove the last laps, of which nothing is read. Returns the number of the first of those."""
    length = by_index(node.child).length(context.session)
    for lap in range(node.laps - 1, 0, -1):
        key = node.child, Ordering.of(node.lap(context, lap)[1])
        if not length or size_of(groups.get(key, ())) < length:
            return lap + 1
        del groups[key]
    return 1


def _of_input(kind: type[UnreadMix] | type[UnreadParts], number: int, spans: Spans) -> list[Between]:
    def own(position: Position | None) -> Position | None:
        inputs: tuple[Position | None, ...] = position and expect(kind, position).inputs  # type: ignore[assignment]
        return inputs[number] if inputs else None

    return [Between(start, own(span.end)) for span in spans if (start := own(span.start))]


def _of_rest(span: Between) -> Iterator[Between]:
    start, end = expect(UnreadRest, span.start), expect(UnreadRest, span.end or UnreadRest())
    finished = len(start.stretches) - len(end.stretches)
    yield from start.stretches[:finished]
    if end.stretches:
        yield start.stretches[finished]._replace(end=end.stretches[0].start)
    elif start.input:
        yield Between(start.input, end.input)


def _of_repeat(
    node: Repeat, context: Context, spans: Spans, to_the_end: bool = False
) -> tuple[dict[int, list[Between]], int]:
    """What is unread of each lap that some reader has begun, and the first lap that none has.

    With `to_the_end`, all laps of a finite repeat count as begun.
    """
    starts = [expect(UnreadLaps, span.start) for span in spans]
    futures = [
        run for start, span in zip(starts, spans, strict=True) if not span.end for run in start.runs if not run.stop
    ]
    next_lap = max([1, *(run.first for run in futures)])
    all_have_laps_to_begin = futures and len({run.consumer for run in futures}) == futures[0].consumer.total
    if node.times is not None and (to_the_end or not all_have_laps_to_begin):
        next_lap = node.laps
    oldest = min(
        (lap for start in starts for lap in (*(one.lap for one in start.open), *(run.first for run in start.runs))),
        default=0,
    )
    last = oldest + _MOST_OPEN_LAPS if node.times is None else END

    laps: dict[int, list[Between]] = defaultdict(list)
    for start, span in zip(starts, spans, strict=True):
        end = expect(UnreadLaps, span.end) if span.end else None
        later = (
            (lap, run) for run in start.runs for lap in range(run.first, run.stop or (node.laps if end else next_lap))
        )
        visits = chain(start.open, later)
        whole = start.laps_left - end.laps_left if end else END
        for number, (lap, place) in enumerate(islice(visits, whole + bool(end and end.open))):
            if lap < last:
                position = place if number < len(start.open) else node.lap_share(context, place.consumer, lap)  # type: ignore[attr-defined]
                if position:
                    laps[lap].append(Between(position, end.open[0].input if end and number == whole else None))
            if not futures:
                next_lap = max(next_lap, lap + 1)
    return dict(sorted(laps.items())), next_lap


def joined_stretches(spans: Spans) -> list[Between]:
    """Stretches of streams, where those that overlap on one stream are made one."""

    def stream_of(span: Between) -> object:
        if span.step > 1:
            return span
        return (span.start.queue, span.start.key) if isinstance(span.start, UnreadBytes) else span.end or span

    streams: dict[object, list[Between]] = defaultdict(list)
    for span in dict.fromkeys(spans):
        streams[stream_of(span)].append(span)
    by_start = cmp_to_key(lambda a, b: has_passed(a.start, b.start) - has_passed(b.start, a.start))  # type: ignore[attr-defined]
    joined: list[Between] = []
    for first, *later in (sorted(own, key=by_start) for own in streams.values()):
        joined.append(first)
        for span in later:
            if not has_passed(joined[-1].end, span.start):
                joined.append(span)
            elif has_passed(span.end, joined[-1].end):
                joined[-1] = joined[-1]._replace(end=span.end)
    return joined
