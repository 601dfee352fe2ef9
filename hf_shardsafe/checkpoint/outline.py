"""A pipeline as a state stores it: its steps without their functions, and its sources as listings.

Loaded again, an outline is a *skeleton*: a pipeline that can divide rows and tell what a position stands for, but
cannot read. Steps that only choose and order rows are their real selves in it, and the others are stubs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.in_flight import Between
from hf_shardsafe.pipeline.indexed import Indexed, NodeRead, Rearranged, by_index, is_counted
from hf_shardsafe.pipeline.map import Map, awaits
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import ManyInputs, Node, OneInput, ShuffleOptions
from hf_shardsafe.pipeline.rank_split import RankSplit, is_rank_split
from hf_shardsafe.pipeline.repeat import Cycle, Repeat
from hf_shardsafe.pipeline.resumed.joins import Blend, InPhases, InTurn, Refill, RefilledMix, ResumedRepeat
from hf_shardsafe.pipeline.resumed.rest import Rest
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory
from hf_shardsafe.pipeline.slice.by_index import Slice
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.rules import Ration, SkipPast
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.pipeline.step import Step, StepState
from hf_shardsafe.pipeline.streaming import Consumer, Element, Position, Row, Stream, Streamer, storable
from hf_shardsafe.pipeline.token_packing import HeldDocuments, PackedTokens
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.relisted import Relisted, relisted
from hf_shardsafe.sources.token_blocks import TokenBlocks
from hf_shardsafe.storage.session import Session


@storable
class Outline(NamedTuple):
    """A step and its inputs as a state stores them.

    `kind` names a class of `_FIELDS`, or is "Source". `shuffle` is a seed and a buffer size.
    """

    kind: str
    fields: tuple[Any, ...] = ()
    inputs: tuple[Outline, ...] = ()
    shuffle: tuple[int, int] | None = None


@storable
class Traits(NamedTuple):
    """What a stub knows of its step. The first four are those of `Node` and `Step`."""

    label: str = ""
    settings: tuple[str, ...] = ()
    counts_rows: bool = False
    keeps_state: bool = False
    #: Whether it may skip records of an input that is counted.
    skips: bool = False
    #: Whether it is a map, which is indexed if its input is.
    is_map: bool = False
    #: Whether it is the chunks in which an async function is awaited.
    awaits: bool = False
    packs_tokens: bool = False
    #: For an `OpaqueStub`.
    length: int = 0
    token_runs: tuple[Span, ...] | None = None


def _cannot_read() -> StateError:
    return StateError("Cannot resume: what is unread depends on a function that is no longer in the pipeline.")


@dataclass(frozen=True, eq=False)
class Stub(OneInput):
    """Stands in a skeleton for a step that has a function, which a state cannot store."""

    traits: Traits

    @property
    def label(self) -> str:
        return self.traits.label

    def settings(self) -> list[object]:
        return list(self.traits.settings)

    @property
    def counts_rows(self) -> bool:
        return self.traits.counts_rows


@dataclass(frozen=True, eq=False)
class StepStub(Stub, Step, Rearranged):
    """Stands in a skeleton for a step that takes one row at a time."""

    @property
    def is_indexed(self) -> bool:
        return self.traits.is_map and self.child.is_indexed

    @property
    def is_dense(self) -> bool:
        return not self.traits.skips and self.child.is_dense

    @property
    def keeps_state(self) -> bool:
        return self.traits.keeps_state

    def length(self, session: Session, limit: int = END) -> int:
        return by_index(self.child).length(session, limit)

    def input_reads(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[NodeRead]:
        yield NodeRead(self.child, context, scope, start, stop)

    def apply(self, context: Context, rows: Iterator[Row], state: StepState) -> Iterator[Row]:
        raise _cannot_read()


@storable
class Several(NamedTuple):
    """Positions that a stub was asked to unite. It cannot, so they stay side by side until they are taken apart."""

    positions: tuple[Position, ...]


@storable
class NothingHeld(NamedTuple):
    """The `Holding` position of a step that has not begun."""

    input: Position
    rows_held: int = 0

    def held_from(self) -> list[Between]:
        return []

    def only_held(self) -> Position:
        return ()


@dataclass(frozen=True, eq=False)
class HolderStub(Stub, Streamer):
    """Stands in a skeleton for a step that holds rows, such as a batched map."""

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        below = PackedTokens.reader_of_documents(consumer) if self.traits.packs_tokens else consumer
        position = self.child.streamer.start(context, below)
        return position and NothingHeld(position)

    def stream(self, context: Context, position: Position) -> Stream:
        raise _cannot_read()

    def unread(self, context: Context, position: Position) -> float:
        return 0  # it would only decide how rows in flight are dealt out

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        if parts > 1:
            raise _cannot_read()
        return [Several(tuple(positions))]


@dataclass(frozen=True, eq=False)
class OpaqueStub(Stub, Indexed):
    """For an indexed step whose rows cannot be traced to its input without reading, such as blocks of stored tokens."""

    def length(self, session: Session, limit: int = END) -> int:
        return min(self.traits.length, limit)

    def open(self, context: Context, scope: Span, start: int, stop: int) -> Iterator[Element]:
        raise _cannot_read()


_MIX, _RESUMED_REPEAT = ("probabilities", "strategy"), ("times", "next_lap")
#: The stored fields of each class of a skeleton. Their names and their order are part of the state format.
_FIELDS: dict[type[Node], tuple[str, ...]] = {
    Shuffle: (),
    ShuffleInMemory: ("size", "later_epochs_only"),
    Slice: ("first", "end", "part", "gaps"),
    RowSlice: ("first", "end", "gaps"),
    SkipPast: ("count", "gaps"),
    Ration: ("count",),
    Cycle: ("count", "gaps"),
    RankSplit: ("rank", "world_size", "remainder", "fixed"),
    Batch: ("size", "drops_short_chunk"),
    Concat: (),
    InTurn: (),
    InPhases: (),
    Mix: _MIX,
    Blend: _MIX,
    RefilledMix: _MIX,
    Repeat: ("times",),
    ResumedRepeat: _RESUMED_REPEAT,
    Refill: _RESUMED_REPEAT,
    Rest: ("ordering", "is_counted", "positions", "stretches"),
    StepStub: ("traits",),
    HolderStub: ("traits",),
    OpaqueStub: ("traits",),
}
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in _FIELDS}
_SOURCE = "Source"


def stored_fields(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in _FIELDS[type(node)]}


def is_plain(node: Node) -> bool:
    """Whether a step has no say in what a position means, like most maps."""
    return isinstance(node, Step) and not (node.label or node.counts_rows or node.keeps_state)


def _needs_special_stub(node: Node) -> bool:
    """Whether a step is neither stored as it is, nor a source, nor one that takes a row at a time."""
    return type(node) not in _FIELDS and not isinstance(node, Step | Source)


def is_opaque(node: Node) -> bool:
    """Whether it is an `OpaqueStub`, or a step that is stored as one."""
    return isinstance(node, OpaqueStub) or (node.is_indexed and _needs_special_stub(node))


def holds_rows(node: Node) -> bool:
    """Whether a step's positions are `Holding`."""
    return not node.is_indexed and (isinstance(node, HolderStub | ShuffleInMemory | Batch) or _needs_special_stub(node))


def _stub_of(node: Node) -> Outline:
    traits = Traits(node.label, tuple(map(str, node.settings())), node.counts_rows)
    if isinstance(node, Step):
        skips = is_counted(node.child) and not node.is_dense
        traits = traits._replace(keeps_state=node.keeps_state, skips=skips, is_map=isinstance(node, Map))
        return Outline(StepStub.__name__, (traits,))
    if not node.is_indexed:
        traits = traits._replace(awaits=awaits(node), packs_tokens=isinstance(node, PackedTokens))
        return Outline(HolderStub.__name__, (traits,))
    with Session() as session:
        length = by_index(node).length(session) if all(source.knows_length for source in sources_of(node)) else 0
    token_runs = node.token_runs if isinstance(node, TokenBlocks) else None
    return Outline(OpaqueStub.__name__, (traits._replace(length=length, token_runs=token_runs),))


def outline_of(node: Node, number_of: Callable[[Listing], int] | None = None) -> Outline:
    """The stored form of a pipeline whose sources are `placed`. Plain steps are left out, unless they skip records.

    For a pipeline that a change has made, `number_of` gives a listing's number in the state. For one as it was written
    that is the source's place, and the seeds are left out, since ranks may differ in them.
    """
    shuffle = (node.shuffle.seed if number_of else 0, node.shuffle.buffer_size) if node.shuffle else None
    if isinstance(node, Source):
        listing = number_of(node.listing) if number_of and isinstance(node, Relisted) else node.place
        return Outline(_SOURCE, (node.place, listing), (), shuffle)
    inputs = tuple(outline_of(child, number_of) for child in node.inputs)
    if is_plain(node) and (node.is_dense or not is_counted(node.inputs[0])):
        return inputs[0]
    if type(node) not in _FIELDS:
        return _stub_of(node)._replace(inputs=inputs)
    fields = {**stored_fields(node), **({"rank": 0} if is_rank_split(node) else {})}
    return Outline(type(node).__name__, tuple(fields.values()), inputs, shuffle)


def skeleton_of(outline: Outline, listings: Sequence[Listing]) -> Node:
    shuffle = outline.shuffle and ShuffleOptions(*outline.shuffle)
    if outline.kind == _SOURCE:
        place, number = outline.fields
        return replace(relisted(listings[number], place), shuffle=shuffle)
    step, inputs = _CLASSES[outline.kind], tuple(skeleton_of(child, listings) for child in outline.inputs)
    fields = dict(zip(_FIELDS[step], outline.fields, strict=True))
    if issubclass(step, ResumedRepeat):
        fields.update(opening=inputs[0], child=inputs[1])
    else:
        fields.update({"children": inputs} if issubclass(step, ManyInputs) else {"child": inputs[0]})
    node: Node = step(**fields, shuffle=shuffle)
    return node


def is_held_documents(node: Node) -> bool:
    return node.label == HeldDocuments.label


def shape(node: Node) -> str:
    """Like `signature`, but the same for a pipeline and for its skeleton."""
    if isinstance(node, Source):
        return "records" if node.is_indexed else f"bytes({node.shuffle.buffer_size if node.shuffle else ''})"
    inputs = list(map(shape, node.inputs))
    return f"{node.label}({', '.join([*inputs, *map(str, node.settings())])})" if node.label else inputs[0]
