"""Steps as they divided rows under version 1. An epoch that such a state has begun is finished with these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from hf_shardsafe.pipeline.indexed import is_counted
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.mix import FIRST_EXHAUSTED, Mix, MixCursor, UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import LapRun, Repeat, UnreadLaps
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, expect, has_passed, storable
from hf_shardsafe.reader.context import Context


class _Unchanged(RowOp):
    """Rows are decoded in full before they reach a step like this, of which late decoding knows nothing."""

    ignores_values = True

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        return rows


@dataclass(frozen=True, eq=False)
class _Tied(Map):
    """Keeps rows with their readers, and a split where it stands."""

    counts_rows = True

    def tied_to_topology(self) -> str:
        return "a state of version 1"


@dataclass(frozen=True, eq=False)
class _RankSplit1(RankSplit):
    """A shuffle cut the same blocks for any world size."""

    def context_below(self, context: Context) -> Context:
        return context.frozen() if self.fixed else context


@dataclass(frozen=True, eq=False)
class _Repeat1(Repeat):
    """Each reader keeps its share in every lap."""

    #: Whether a reader with an empty share repeats everything. If not, it ends.
    borrows: bool = True

    @property
    def rotates(self) -> bool:
        return False

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        if self.times is None:
            return UnreadLaps(runs=(LapRun(consumer._replace(batch_size=1), 0),))
        return super().start(context, consumer)

    def runs_after_an_empty_lap(self, context: Context, run: LapRun) -> list[LapRun] | None:
        return [LapRun(Consumer(), run.first + 1)] if self.borrows and run.consumer.total > 1 else []


@storable
class UnreadMix1(NamedTuple):
    """A mix's position under version 1. `has_given` says of each source whether this reader has had a row of it."""

    mix: UnreadMix
    has_given: tuple[bool, ...]

    def has_passed(self, end: UnreadMix1) -> bool:
        return has_passed(self.mix, end.mix)


@dataclass(frozen=True, eq=False)
class _Mix1(Mix):
    """Each source's shares are padded, and a source only ends the mix once it has given a row."""

    def repeated(self, child: Node) -> Repeat:
        return _Repeat1(child, None, borrows=False)

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        consumer = consumer._replace(batch_size=1)
        inputs = tuple(source.streamer.start(context, consumer) for source in self.sources)
        return UnreadMix1(UnreadMix(inputs, consumer.number), (False,) * len(inputs))

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _MixCursor1(self, context.shared_by(len(self.children)), expect(UnreadMix1, position))
        return Stream(cursor.rows(), cursor.position_with_givers)

    def unread(self, context: Context, position: Position) -> float:
        return super().unread(context, expect(UnreadMix1, position).mix)


class _MixCursor1(MixCursor):
    def __init__(self, mix: Mix, context: Context, start: UnreadMix1) -> None:
        super().__init__(mix, context, start.mix)
        self._has_given = list(start.has_given)

    def rows(self) -> Iterator[Element]:
        for row in super().rows():
            self._has_given[self.latest_source] = True
            yield row

    def _finished(self) -> bool:
        if self._mix.strategy != FIRST_EXHAUSTED:
            return super()._finished()
        finite = [source for source in self._wanted if not self._mix.children[source].is_endless]
        all_ran_out = self._ran_out.issuperset(finite or self._wanted)
        return all_ran_out or any(self._has_given[source] for source in self._ran_out)

    def position_with_givers(self) -> UnreadMix1 | None:
        position = self.position()
        return position and UnreadMix1(position, tuple(self._has_given))


_OLD_CLASSES: dict[type[Node], Any] = {Mix: _Mix1, Repeat: _Repeat1, RankSplit: _RankSplit1}


def _old_step(node: Node) -> Node:
    node = node.with_inputs(*map(_old_step, node.inputs))
    if old_class := _OLD_CLASSES.get(type(node)):
        node = old_class(**{field.name: getattr(node, field.name) for field in fields(node)})
    if isinstance(node, RowSlice):
        return replace(node, found=None)
    # Positions counted the rows that were left after skipping, so a record must be skipped at once.
    return Map(node, _Unchanged()) if isinstance(node, Map) and node.op.skips else node


def with_steps_of_version_1(node: Node) -> Node:
    node = _old_step(node)
    return node if is_counted(node) else _Tied(node, _Unchanged())
