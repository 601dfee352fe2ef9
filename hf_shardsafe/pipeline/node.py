"""The base of every step, and what a step declares about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.indexed_streaming import IndexedStreamer
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Stream, Streamer
from hf_shardsafe.plan.runs import END, WHOLE, Runs, Span
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.plan.shuffle import even_blocks
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session

N = TypeVar("N", bound="Node")


@dataclass(frozen=True)
class ShuffleOptions:
    seed: int
    buffer_size: int
    seed_is_explicit: bool = True


class OnShuffle(Enum):
    """What a later `shuffle()` does at a step. `shuffle.py` has the rule for each, with an example."""

    STAY_ABOVE = auto()
    MOVE_BELOW = auto()
    BELOW_AND_ABOVE = auto()
    ABSORB = auto()
    EACH_INPUT = auto()
    BLEND_INPUTS = auto()


class NodeRead(NamedTuple):
    """The arguments of one call of `Node.open`."""

    node: Node
    context: Context
    scope: Span
    start: int
    stop: int

    def open(self) -> Iterator[Element]:
        return self.node.open(self.context, self.scope, self.start, self.stop)


@dataclass(frozen=True, eq=False)
class Node(Streamer):
    """One step of a dataset, with its inputs below it. The defaults are safe for any step.

    A node that `is_indexed` implements `length` and `open`, and is streamed through them. Any other implements the
    methods of `Streamer`. Callers go through `streamer`, and need not know which it is.
    """

    #: The shuffle that this step carries out itself, if any.
    shuffle: ShuffleOptions | None = field(default=None, kw_only=True)
    #: The state version whose rules divide the rows. It is 1 only while an epoch of such a state is finished.
    version: int = field(default=2, kw_only=True)

    # The tree.

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self: N, *inputs: Node) -> N:
        """The same step on other inputs. It is this very node if they are the same, which keeps its caches."""
        return self

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs:
            yield from node.walk()

    def map_tree(self, change: Callable[[Node], Node]) -> Node:
        """The tree with `change` applied to every step, in the order of `walk`."""
        node = change(self)
        return node.with_inputs(*(child.map_tree(change) for child in node.inputs))

    def shuffles(self) -> list[ShuffleOptions]:
        return [node.shuffle for node in self.walk() if node.shuffle]

    def seeds(self) -> list[int]:
        return [shuffle.seed for shuffle in self.shuffles()]

    def with_seeds(self, seeds: Sequence[int]) -> Node:
        if list(seeds) == self.seeds():
            return self
        supply = iter(seeds)

        def change(node: Node) -> Node:
            return replace(node, shuffle=replace(node.shuffle, seed=next(supply))) if node.shuffle else node

        return self.map_tree(change)

    # What saved states record, so that they are only loaded into the same pipeline.

    @property
    def label(self) -> str:
        """The step's name. One with none does not affect what a position means."""
        return ""

    def settings(self) -> list[object]:
        """The arguments that affect what a position means."""
        return []

    def signature(self) -> str:
        inputs = [node.signature() for node in self.inputs]
        if not self.label:
            return inputs[0]
        parts = [*inputs, *map(str, self.settings())]
        return f"{self.label}({', '.join(parts)})" if parts else self.label

    # What others need to know of the step.

    @property
    def is_indexed(self) -> bool:
        """Whether it has a length, and can be read from any index."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether every index gives a row, and none is a skipped record."""
        return all(node.is_dense for node in self.inputs)

    @property
    def is_endless(self) -> bool:
        return any(node.is_endless for node in self.inputs)

    @property
    def on_shuffle(self) -> OnShuffle:
        return OnShuffle.STAY_ABOVE

    @property
    def maps_each_row(self) -> bool:
        """Whether it makes one row of each row, wherever that stands. Slices and splits then move below it."""
        return False

    @property
    def judges_each_row(self) -> bool:
        """Whether it keeps or drops each row, wherever that stands."""
        return False

    @property
    def only_rearranges(self) -> bool:
        """Whether a read of it is just its `input_reads`, one after another."""
        return False

    @property
    def handles_rows(self) -> bool:
        """Whether it looks at rows or changes them. If not, it only chooses and orders them."""
        return False

    @property
    def ignores_values(self) -> bool:
        """Whether it works alike however the values were decoded."""
        return not self.handles_rows

    @property
    def rows_per_batch(self) -> int:
        """How many input rows it collates into one."""
        return 1

    @property
    def counts_rows(self) -> bool:
        """Whether a row's number decides what becomes of it, so that it matters whether a split came first."""
        return False

    @property
    def is_rank_split(self) -> bool:
        return False

    @property
    def fixed_part(self) -> list[object] | None:
        """For `shard()`: which part it selects."""
        return None

    @property
    def work(self) -> object:
        """The function or `RowOp` that it applies to its rows, for rewrites that tune those. None if it has none."""
        return None

    def with_work(self, work: Any) -> Node:
        """The same step with other `work`. It is this very node if that is the same."""
        return self

    def selecting_seeds(self) -> list[int]:
        """The seeds below that decide which records this step holds, and not just their order."""
        return []

    def tied_to_topology(self) -> str:
        """The name of a step, here or below, whose unread rows no other consumer can take over. Else empty."""
        return next(filter(None, (node.tied_to_topology() for node in self.inputs)), "")

    # Reading by index.

    def length(self, session: Session, limit: int = END) -> int:
        """The number of indexes, or `limit` if there are more. A small limit avoids a scan."""
        raise NotImplementedError

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        """One element for each index from `start` to `stop`, which lie within `scope`.

        The scope is the share that the indexes were first dealt out in. A seed only moves records within a scope,
        so disjoint scopes hold disjoint records for any seeds, and whoever takes over a read needs its scope.
        """
        raise NotImplementedError

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        """What lies behind a read, one step further down. `explain` follows these to the shards."""
        raise NotImplementedError

    def blocks(self, session: Session, ranks: int) -> tuple[Runs, bool]:
        """The runs of indexes that a shuffle moves, and whether single ones are cheap to seek to."""
        sources = catalogs(self)
        seekable = not self.shuffles() and all(c.known.level == "offsets" and not c.compressed for c in sources)
        length = self.length(session)
        return even_blocks(length, ranks) if seekable else Runs.of([(0, length)]), seekable

    def concrete(self, session: Session, scope: Span, stop: int) -> tuple[Span, int]:
        """The scope and the stop with the real length in place of END."""
        scope = (0, self.length(session)) if scope == WHOLE else scope
        return scope, min(stop, scope[1])

    def read(self, context: Context, reads: Iterable[Read]) -> Iterator[Element]:
        return chain.from_iterable(self.open(context, *read) for read in reads)

    # Streaming.

    @property
    def streamer(self) -> Streamer:
        return IndexedStreamer(self) if self.is_indexed else self

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        raise NotImplementedError

    def stream(self, context: Context, position: Position) -> Stream:
        raise NotImplementedError

    def unread(self, context: Context, position: Position) -> float:
        raise NotImplementedError

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class IndexedNode(Node):
    """A node that is indexed whatever lies below it."""

    @property
    def is_indexed(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Source(Node):
    """A leaf: the records of some shards."""

    catalog: Catalog
    parsing: ParseOptions


def catalogs(node: Node) -> list[Catalog]:
    return [step.catalog for step in node.walk() if isinstance(step, Source)]


@dataclass(frozen=True, eq=False)
class OneInput(Node):
    child: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.child,)

    def with_inputs(self: U, *inputs: Node) -> U:
        (child,) = inputs
        return self if child is self.child else replace(self, child=child)


@dataclass(frozen=True, eq=False)
class ManyInputs(Node):
    children: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.children

    def with_inputs(self: M, *inputs: Node) -> M:
        return self if inputs == self.children else replace(self, children=inputs)

    @property
    def is_indexed(self) -> bool:
        return all(child.is_indexed for child in self.children)


U = TypeVar("U", bound=OneInput)
M = TypeVar("M", bound=ManyInputs)
