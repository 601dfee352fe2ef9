"""The base of every step, and what a step declares about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeVar

from hf_shardsafe.pipeline.streaming import Streamer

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


@dataclass(frozen=True, eq=False)
class Node:
    """One step of a dataset, with its inputs below it. The defaults are safe for any step.

    To be read, a subclass is also a `Streamer`, or `Indexed`, or both. Callers go through `streamer`.
    """

    #: The shuffle that this step carries out itself, if any.
    shuffle: ShuffleOptions | None = field(default=None, kw_only=True)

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
    def handles_rows(self) -> bool:
        """Whether it looks at rows or changes them. If not, it only chooses and orders them."""
        return False

    @property
    def counts_rows(self) -> bool:
        """Whether a row's number decides what becomes of it, so that it matters whether a split came first."""
        return False

    def tied_to_topology(self) -> str:
        """The name of a step, here or below, whose unread rows no other consumer can take over. Else empty."""
        return next(filter(None, (node.tied_to_topology() for node in self.inputs)), "")

    @property
    def streamer(self) -> Streamer:
        """The four operations on this node's positions."""
        assert isinstance(self, Streamer)
        return self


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


class AppliesWork(Node, ABC):
    """A step that applies a function or a `RowOp` to its rows. Rewrites such as late decoding tune that `work`."""

    @property
    @abstractmethod
    def work(self) -> object: ...

    @abstractmethod
    def with_work(self, work: Any) -> Node:
        """The same step with other `work`. It is this very node if that is the same."""


def work_of(node: Node) -> object:
    return node.work if isinstance(node, AppliesWork) else None


def with_work(node: Node, work: object) -> Node:
    return node.with_work(work) if isinstance(node, AppliesWork) else node


U = TypeVar("U", bound=OneInput)
M = TypeVar("M", bound=ManyInputs)
