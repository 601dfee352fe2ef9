"""Steps that stream each consumer's rows without knowing how many there are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.pipeline.node import END, Consumer, Node, RowOp, ShuffleOptions, Stream
from hf_shardsafe.pipeline.rows import chunks, to_columns
from hf_shardsafe.plan.hashing import derive_key, permutation
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.plan.schedule import Remainder
from hf_shardsafe.reader.context import Context

Row = dict[str, Any]


def _numbered(child: Node, context: Context, consumer: Consumer, position: Any) -> tuple[Iterator[Any], Stream, int]:
    """The child's rows, a stream whose position also counts them, and the count so far."""
    inner, first = position or (None, 0)
    stream, count = child.stream(context, consumer, inner), first

    def rows() -> Iterator[Any]:
        nonlocal count
        for row in stream.rows:
            count += 1
            yield row

    counted = rows()
    return counted, Stream(counted, lambda: [stream.position(), count]), first


@dataclass(frozen=True, eq=False)
class Each(Node):
    child: Node
    op: RowOp

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        if self.op.indexed:
            rows, stream, first = _numbered(self.child, context, consumer, position)
        else:
            stream = self.child.stream(context, consumer, position)
            rows, first = stream.rows, 0
        results = self.op(context, rows, first)
        return stream._replace(rows=(row for row in results if row is not None) if self.op.skips else results)

    def signature(self) -> str:
        return f"indexed({self.child.signature()})" if self.op.indexed else self.child.signature()


@dataclass(frozen=True, eq=False)
class Filter(Node):
    label = "filter"
    child: Node
    keep: Callable[[Row, int], Any]
    indexed: bool

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        rows, stream, first = _numbered(self.child, context, consumer, position)
        return stream._replace(rows=(row for index, row in enumerate(rows, first) if self.keep(row, index)))


@dataclass(frozen=True, eq=False)
class Chunked(Node):
    """Turns each `size` rows into any number. A resume repeats the current chunk's work and passes what was given."""

    label = "chunks"
    child: Node
    size: int | None
    convert: Callable[[Context, list[Row], int], Iterable[Row]]
    indexed: bool = False
    #: Whether the outputs are just (some of) the inputs, so that shuffling the inputs is enough.
    row_by_row: bool = False

    def settings(self) -> list[object]:
        return [self.size]

    def outputs(self, context: Context, consumer: Consumer, chunk: list[Row], first: int) -> Iterable[Row]:
        return self.convert(context, chunk, first)

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        start, first, given = position or (None, 0, 0)
        stream = self.child.stream(context, consumer, start)

        def rows() -> Iterator[Row]:
            nonlocal start, first, given
            for chunk in chunks(stream.rows, self.size):
                for row in islice(self.outputs(context, consumer, chunk, first), given, None):
                    given += 1
                    yield row
                start, first, given = stream.position(), first + len(chunk), 0

        return Stream(rows(), lambda: [start, first, given])


def _unchanged(context: Context, rows: list[Row], first: int) -> list[Row]:
    return rows


@dataclass(frozen=True, eq=False)
class Windows(Chunked):
    """Shuffles finished rows in memory, where the order of reading cannot do it."""

    label = "windows"
    convert: Callable[[Context, list[Row], int], Iterable[Row]] = _unchanged
    shuffle: ShuffleOptions | None = None
    #: For rows that a shuffle has already ordered for the first epoch.
    later_epochs_only: bool = False

    def outputs(self, context: Context, consumer: Consumer, chunk: list[Row], first: int) -> Iterable[Row]:
        if self.later_epochs_only and context.epoch == (0,):
            return chunk
        key = derive_key(self.shuffle and self.shuffle.seed, context.epoch, consumer.index, first)
        return map(chunk.__getitem__, permutation(len(chunk), key).tolist())


@dataclass(frozen=True, eq=False)
class Groups(Node):
    """Batches of adjacent rows that agree in `columns`."""

    label = "groups"
    child: Node
    columns: tuple[str, ...]

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        stream = self.child.stream(context, consumer, position)

        def rows() -> Iterator[Row]:
            nonlocal position
            group: list[Row] = []
            before = position
            for row in stream.rows:
                if group and any(row[column] != group[0][column] for column in self.columns):
                    position = before
                    yield to_columns(group)
                    group = []
                group.append(row)
                before = stream.position()
            if group:
                position = before
                yield to_columns(group)

        return Stream(rows(), lambda: position)


@dataclass(frozen=True, eq=False)
class Dealt(Node):
    """Rows `start` to `stop` of what a lone reader gets, dealt out in turn, so the same rows on any topology."""

    label = "slice"
    child: Node
    start: int
    stop: int

    def settings(self) -> list[object]:
        return [self.start, None if self.stop == END else self.stop]

    @property
    def endless(self) -> bool:
        return self.stop == END and self.child.endless

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        if self.stop == END and consumer.count > 1 and not consumer.index:
            warn("Here skip() or shard() makes every reader read everything. Index the shards, and call it earlier.")
        rows, stream, first = _numbered(self.child, context.frozen(), Consumer(), position)
        numbered = zip(range(first, self.stop), rows, strict=False)
        turn = (self.start + consumer.index) % consumer.count
        return stream._replace(rows=(row for n, row in numbered if n >= self.start and n % consumer.count == turn))


@dataclass(frozen=True, eq=False)
class Numbered(Node):
    """Marks rows whose numbers must be those of the whole stream, which only a lone reader knows."""

    child: Node

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        if consumer.count > 1:
            raise ShardSafeError(
                "add_column cannot match values to rows that are not counted ahead once ranks or workers divide them. "
                "Index the shards, and call it before filter() and batched map()."
            )
        return self.child.stream(context, consumer, position)


@dataclass(frozen=True, eq=False)
class Rationed(Node):
    """`count` rows of an endless stream, divided among the consumers."""

    label = "ration"
    endless = False
    child: Node
    count: int

    def settings(self) -> list[object]:
        return [self.count]

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        rows, stream, first = _numbered(self.child, context, consumer, position)
        start, stop = even_part(self.count, consumer.count, consumer.index)
        return stream._replace(rows=islice(rows, stop - start - first))


@dataclass(frozen=True, eq=False)
class Bound(Node):
    """One rank's part of the child, divided among whoever reads this. `fixed`: the same part in every epoch."""

    label = "split"
    child: Node
    rank: int
    world_size: int
    remainder: Remainder
    fixed: bool = False

    def settings(self) -> list[object]:
        return [self.world_size, self.remainder, *[self.rank] * self.fixed]

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        inner = replace(consumer, rank=self.rank, world_size=self.world_size, remainder=self.remainder)
        inner = replace(inner, worker=consumer.index, num_workers=consumer.count)
        return self.child.stream(context.frozen() if self.fixed else context, inner, position)
