"""The two kinds of step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

from hf_shardsafe.plan.runs import Span
from hf_shardsafe.plan.schedule import Read, Remainder, Schedule, Topology
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

#: Past the end of any line. It lets a lone reader start without knowing the length.
END = 1 << 62
WHOLE: Span = (0, END)

N = TypeVar("N", bound="Node")


@dataclass(frozen=True)
class Consumer:
    """One worker of one rank."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    num_workers: int = 1
    batch_size: int = 1
    remainder: Remainder = "keep"

    @property
    def count(self) -> int:
        return self.world_size * self.num_workers

    @property
    def index(self) -> int:
        return self.worker * self.world_size + self.rank


class Stream(NamedTuple):
    """`position()` is JSON, and a stream opened with it continues after the last row taken from this one."""

    rows: Iterator[Any]
    position: Callable[[], Any]


@dataclass(frozen=True)
class ShuffleOptions:
    """`seed_is_explicit` is False for a seed that the user left open."""

    seed: int
    buffer_size: int
    seed_is_explicit: bool = True


class RowOp(ABC):
    """Turns each row into one row, or into None for a record that is skipped. None passes through."""

    #: Whether a row's result depends on its position, which keeps reordering steps from moving below it.
    indexed = False
    #: Whether it only moves values about, so that it does not matter in what form they were decoded.
    ignores_values = False
    reads_ahead = False
    skips = False

    @abstractmethod
    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]: ...


@dataclass(frozen=True, eq=False)
class Node(ABC):
    #: The step's name in saved states. Steps with none do not affect what a position means.
    label: ClassVar[str] = ""

    @abstractmethod
    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        """The consumer's rows, from the start if `position` is None."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (child,) if (child := getattr(self, "child", None)) else getattr(self, "children", ())

    @property
    def endless(self) -> bool:
        return any(node.endless for node in self.inputs)

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs:
            yield from node.walk()

    def map_tree(self, change: Callable[[Any], Any]) -> Any:
        """The tree with `change` applied to every step, in the order of `walk`."""
        node = change(self)
        return node.with_inputs(*(child.map_tree(change) for child in node.inputs))

    def with_inputs(self: N, *inputs: Node) -> N:
        """The same step on other inputs."""
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        changes: dict[str, Any] = {"child": inputs[0]} if hasattr(self, "child") else {"children": inputs}
        return replace(self, **changes)

    def settings(self) -> list[object]:
        return []

    def signature(self) -> str:
        inputs = [node.signature() for node in self.inputs]
        if not self.label:
            return inputs[0]
        parts = [*inputs, *map(str, self.settings())]
        return f"{self.label}({', '.join(parts)})" if parts else self.label

    def shuffles(self) -> list[ShuffleOptions]:
        return [shuffle for node in self.walk() if (shuffle := getattr(node, "shuffle", None))]

    def reseeded(self: N, seeds: list[int]) -> N:
        if seeds == [shuffle.seed for shuffle in self.shuffles()]:
            return self
        supply = iter(seeds)

        def change(node: Any) -> Any:
            shuffle = getattr(node, "shuffle", None)
            return replace(node, shuffle=replace(shuffle, seed=next(supply))) if shuffle else node

        tree: N = self.map_tree(change)
        return tree


@dataclass(frozen=True, eq=False)
class IndexedNode(Node):
    @abstractmethod
    def length(self, session: Session, limit: int = END) -> int:
        """The number of positions, or `limit` if there are more. A small limit avoids a scan."""

    @abstractmethod
    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Any]:
        """One item for each position from `start` to `stop`, which lie within `scope`.

        Shuffling by a seed only moves items within the scope, so disjoint scopes hold disjoint records for any seeds.
        """

    @property
    def is_dense(self) -> bool:
        """Whether every position gives a row."""
        return not any(getattr(getattr(node, "op", None), "skips", False) for node in self.walk())

    def concrete(self, session: Session, scope: Span, stop: int) -> tuple[Span, int]:
        """The scope and the stop with the real length in place of END."""
        scope = (0, self.length(session)) if scope == WHOLE else scope
        return scope, min(stop, scope[1])

    def read(self, context: Context, reads: Iterator[Read] | list[Read]) -> Iterator[Any]:
        return chain.from_iterable(self.open(context, *read) for read in reads)

    def stream(self, context: Context, consumer: Consumer, position: Any) -> Stream:
        used, missing = position or (0, 0)

        def rows() -> Iterator[Any]:
            nonlocal used, missing
            reads, refill = [Read(WHOLE, used, END)], False
            if consumer.count > 1:
                shape = Topology(consumer.world_size, consumer.num_workers, consumer.batch_size, consumer.remainder)
                schedule = Schedule(self.length(context.session), shape, shorten=False)
                reads = schedule.reads(consumer.rank, consumer.worker, used)
                refill = consumer.world_size > 1 and consumer.remainder == "pad"
            for row in self.read(context, reads):
                used += 1
                if row is None:
                    missing += 1
                else:
                    yield row
            if refill and missing:  # repeat records in place of the skipped ones, which keeps the ranks level
                share = schedule.share(consumer.rank, consumer.worker)
                spent = used - int(schedule.delivered(consumer.rank)[consumer.worker])
                spare = [Read(share, share[0] + spent, share[1]), Read(WHOLE, max(spent - share[1] + share[0], 0), END)]
                for row in self.read(
                    replace(context, error_budget=ErrorBudget(quiet=True)), [r for r in spare if r.start < r.stop]
                ):
                    used += 1
                    if row is not None:
                        missing -= 1
                        yield row
                    if not missing:
                        return

        return Stream(rows(), lambda: [used, missing])
