"""The keys of a state that say what it is a position in: the data, the steps and their seeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hf_shardsafe.checkpoint.listings import dump_listings, listing_of, load_listings
from hf_shardsafe.checkpoint.matching import placed
from hf_shardsafe.checkpoint.outline import Outline, outline_of, skeleton_of
from hf_shardsafe.checkpoint.state import STATE_VERSION, State, data_of, reading_a_state
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import dump_position, expect, load_position
from hf_shardsafe.sources.listing import Listing

#: By the kind of state, and by which of the sources had been counted.
_described: WeakKeyDictionary[Node, dict[object, State]] = WeakKeyDictionary()


def description(written: Node, kind: str, listings: Sequence[Listing], course: Sequence[Node] = ()) -> State:
    """The keys of a state that describe the pipeline `written`.

    If another pipeline finishes the epoch, `course` holds that one and then its parked parts.
    """
    stored = list(listings)

    def number_of(listing: Listing) -> int:
        if listing not in stored:
            stored.append(listing)
        return stored.index(listing)

    outlines = [outline_of(placed(written))] if kind == "loader" else []
    outlines += [outline_of(node, number_of) for node in course]
    return {
        "version": STATE_VERSION,
        "kind": kind,
        "data": data_of(written),
        "shards": [dump_listings(stored)],
        "steps": "\n".join([written.signature().replace("\n", " "), *(dump_position(one, 9) for one in outlines)]),
        "seeds": written.seeds(),
    }


def copied(described: State) -> State:
    """A copy with lists of its own, since callers may change those of a state."""
    return {name: list(value) if isinstance(value, list) else value for name, value in described.items()}


def describe(node: Node, kind: str) -> State:
    """The description of a pipeline that is read as it was written. It is made once, and never scans."""
    sources = sources_of(node)
    for source in sources:
        if source.wrong_count:  # a position would mean another record
            raise StateError(source.wrong_count)
    known, key = _described.setdefault(node, {}), (kind, *(source.knows_length for source in sources))
    if key not in known:
        listings = [listing_of(source, is_for_loader=kind == "loader", may_scan=False) for source in sources]
        known[key] = description(node, kind, listings)
    return copied(known[key])


def signature_in(state: State) -> str:
    signature: str = state["steps"].partition("\n")[0]
    return signature


def listings_in(state: State) -> list[Listing]:
    with reading_a_state():
        (text,) = state["shards"]
        return load_listings(text)


class SavedPipeline(NamedTuple):
    """The pipeline of a loader's state, as skeletons."""

    outline: Outline | None
    written: Node
    #: What has read the epoch. After a change that is not `written`.
    running: Node
    #: What is unread of shards that were missing at a change.
    parked: tuple[Node, ...] = ()

    @classmethod
    def of(cls, state: State) -> SavedPipeline:
        listings = listings_in(state)
        with reading_a_state():
            outlines = [expect(Outline, load_position(line) or ()) for line in state["steps"].split("\n")[1:]]
            written, *course = (skeleton_of(outline, listings) for outline in outlines)
            if len(written.seeds()) != len(state["seeds"]):
                raise ValueError
            written = written.with_seeds(state["seeds"])
            return cls(outlines[0], written, course[0] if course else written, tuple(course[1:]))
