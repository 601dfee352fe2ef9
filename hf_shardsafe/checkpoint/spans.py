"""Which rows of its inputs lie behind the unread rows of a mix, a concatenation, a repeat or a `Rest`.

A *span* is a `Between`: one reader's rows from a position up to another, or up to the end of its share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cmp_to_key
from itertools import chain, islice
from typing import NamedTuple

from hf_shardsafe.pipeline.concat import UnreadParts
from hf_shardsafe.pipeline.in_flight import Between
from hf_shardsafe.pipeline.indexed import NodeRead, UnreadIndexes, by_index, overlap, size_of
from hf_shardsafe.pipeline.mix import Mix, UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.repeat import LapRun, OpenLap, Repeat, UnreadLaps
from hf_shardsafe.pipeline.resumed.rest import UnreadRest
from hf_shardsafe.pipeline.streaming import Position, expect, has_passed
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.range_cursors import UnreadBytes

#: Readers of a tiny input drift many laps apart. Of an endless repeat, only so many of those are finished.
_MOST_OPEN_LAPS = 8

Spans = Sequence[Between]

# Indexed steps.


def reads_in(node: Node, context: Context, spans: Spans) -> list[Read]:
    """The indexes in spans of an indexed step, each once."""
    length, reads = by_index(node).length(context.session), []
    for span in spans:
        own = expect(UnreadIndexes, span.start).reads
        after_the_end = expect(UnreadIndexes, span.end).reads if span.end else ()
        left = size_of(own) - size_of(after_the_end)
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


def reads_below_mix(mix: Mix, context: Context, reads: Sequence[Read]) -> Iterator[NodeRead]:
    """What is unread of each source's first lap, with the rows at its end that the old weights would not have reached.

    Later laps, with which "all_exhausted" fills a source up, are not owed.
    """
    if not reads:
        return
    taken = [mix.taken(context, *read) for read in reads]
    for number, whole in enumerate(mix.taken(context, WHOLE, 0, END)):
        refill, length = refill_of(mix, number), by_index(whole.node).length(context.session)
        first_lap = refill.lap(context, 0)[1] if refill else context.lap(0)
        never_reached = whole._replace(scope=(whole.stop, length), start=whole.stop, stop=length)
        for read in [*(by_source[number] for by_source in taken), never_reached]:
            yield from overlap(read._replace(context=first_lap), 0, length)


def refill_of(mix: Mix, number: int) -> Repeat | None:
    """The repeat with which an "all_exhausted" mix begins a source again. None for a repeat that the user wrote."""
    source = mix.sources[number]
    return source if isinstance(source, Repeat) and source is not mix.owed[number] else None


# Streams.


def spans_of_input(kind: type[UnreadMix] | type[UnreadParts], number: int, spans: Spans) -> list[Between]:
    """The spans of one input of a mix or a concatenation."""

    def own(position: Position | None) -> Position | None:
        inputs: tuple[Position | None, ...] = position and expect(kind, position).inputs  # type: ignore[assignment]
        return inputs[number] if inputs else None

    return [Between(start, own(span.end)) for span in spans if (start := own(span.start))]


def spans_below_rest(span: Between) -> Iterator[Between]:
    start, end = expect(UnreadRest, span.start), expect(UnreadRest, span.end or UnreadRest())
    whole = len(start.stretches) - len(end.stretches)
    yield from start.stretches[:whole]
    if end.stretches:
        yield start.stretches[whole]._replace(end=end.stretches[0].start)
    elif start.input:
        yield Between(start.input, end.input)


class BegunLaps(NamedTuple):
    """What is unread of each lap that some reader has begun, and the first lap that none has."""

    spans: dict[int, list[Between]]
    next_lap: int


def begun_laps(repeat: Repeat, context: Context, spans: Spans, to_the_end: bool = False) -> BegunLaps:
    """Divide spans of a repeat among its laps. With `to_the_end`, all laps of a finite repeat count as begun."""
    starts = [expect(UnreadLaps, span.start) for span in spans]
    # A reader with laps yet to begin has one run that reaches to the repeat's end.
    to_come = [run for span in spans if not span.end for run in expect(UnreadLaps, span.start).runs if not run.stop]
    next_lap = max([1, *(run.first for run in to_come)])
    all_have_laps_to_come = to_come and len({run.consumer for run in to_come}) == to_come[0].consumer.total
    if repeat.times is not None and (to_the_end or not all_have_laps_to_come):
        next_lap = repeat.laps

    first_laps = [one.lap for start in starts for one in start.open] + [run.first for one in starts for run in one.runs]
    oldest = min(first_laps, default=0)
    first_given_up = oldest + _MOST_OPEN_LAPS if repeat.times is None else END
    visits = chain(*(_visits(repeat, span, next_lap) for span in spans))
    laps: dict[int, list[Between]] = defaultdict(list)
    for visit, end in visits:
        lap = visit.lap if isinstance(visit, OpenLap) else visit.first
        if lap < first_given_up:
            start = visit.input if isinstance(visit, OpenLap) else repeat.lap_share(context, visit.consumer, lap)
            if start:
                laps[lap].append(Between(start, end))
        if not to_come:
            next_lap = max(next_lap, lap + 1)
    return BegunLaps(dict(sorted(laps.items())), next_lap)


def _laps_in(repeat: Repeat, position: UnreadLaps) -> int:
    return len(position.open) + sum((run.stop or repeat.laps) - run.first for run in position.runs)


def _visits(repeat: Repeat, span: Between, next_lap: int) -> Iterator[tuple[OpenLap | LapRun, Position | None]]:
    """Each lap that a span touches, with the span's end if it lies in that one. With no end, it stops at `next_lap`."""
    start = expect(UnreadLaps, span.start)
    end = expect(UnreadLaps, span.end) if span.end else None
    stop = repeat.laps if end else next_lap
    later = (LapRun(run.consumer, lap, lap + 1) for run in start.runs for lap in range(run.first, run.stop or stop))
    visits: Iterator[OpenLap | LapRun] = chain(start.open, later)
    for visit in islice(visits, _laps_in(repeat, start) - _laps_in(repeat, end) if end else None):
        yield visit, None
    if end and end.open:
        for visit in islice(visits, 1):
            yield visit, end.open[0].input


def _stream_of(span: Between) -> object:
    """A value that is equal for spans that are known to lie on one reader's stream."""
    if span.step > 1:
        return span
    if isinstance(span.start, UnreadBytes):
        return span.start.queue, span.start.key
    return span.end or span


def _by_start(one: Between, other: Between) -> int:
    return has_passed(one.start, other.start) - has_passed(other.start, one.start)


def without_overlaps(spans: Spans) -> list[Between]:
    """Spans of streams, where those that overlap are made one."""
    streams: dict[object, list[Between]] = defaultdict(list)
    for span in dict.fromkeys(spans):
        streams[_stream_of(span)].append(span)
    joined: list[Between] = []
    for own in streams.values():
        first, *later = sorted(own, key=cmp_to_key(_by_start))
        joined.append(first)
        for span in later:
            if not has_passed(joined[-1].end, span.start):
                joined.append(span)
            elif has_passed(span.end, joined[-1].end):
                joined[-1] = joined[-1]._replace(end=span.end)
    return joined
