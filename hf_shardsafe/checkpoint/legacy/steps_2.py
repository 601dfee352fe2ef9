"""The skeleton of a version 2 state, from its signature. It has no listings, so its shards must be today's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from hf_shardsafe.checkpoint.legacy.marks_2 import has_these_marks
from hf_shardsafe.checkpoint.listings import listing_of
from hf_shardsafe.checkpoint.outline import HolderStub, OpaqueStub, StepStub, Traits
from hf_shardsafe.checkpoint.state import State, data_of
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.mix import BLEND, WITHOUT_REPLACEMENT, Mix
from hf_shardsafe.pipeline.node import Node, ShuffleOptions
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Cycle, Repeat
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory
from hf_shardsafe.pipeline.slice.by_index import Slice
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.rules import Ration, SkipPast
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.plan.runs import END
from hf_shardsafe.sources.relisted import relisted, uncounted
from hf_shardsafe.sources.shard_files import ShardFiles

_SOURCES = ("records", "bytes", "subset")
#: How many settings follow the inputs of a step that has several.
_SETTINGS = {"interleave": 2, "alternate": 2, "concatenate": 0, "laps": 1}


class _Call(NamedTuple):
    label: str
    inputs: list[_Call]
    settings: list[str]


def _parsed(text: str) -> _Call:
    label, _, inside = text.removesuffix(")").partition("(")
    arguments, depth = [""], 0
    for token in re.split(r"(\(|\)|, )", inside):
        depth += (token == "(") - (token == ")")
        arguments[-1:] = [arguments[-1], ""] if token == ", " and not depth else [arguments[-1] + token]
    arguments = arguments if inside else []
    inputs = 0 if label in _SOURCES else len(arguments) - _SETTINGS[label] if label in _SETTINGS else 1
    return _Call(label, list(map(_parsed, arguments[:inputs])), arguments[inputs:])


def _number(text: str) -> int:
    return END if text == "None" else int(text)


class _Builder:
    """Makes every seed 0. `blends`: whether mixes with no weights that give each row once have one."""

    def __init__(self, sources: list[ShardFiles], blends: bool) -> None:
        self._sources, self._blends, self._places = sources, blends, count()

    def built(self, call: _Call) -> Node:
        label, settings = call.label, call.settings
        if label in _SOURCES:
            return self._source(call)
        inputs = tuple(map(self.built, call.inputs))
        if label in ("interleave", "alternate"):
            weights = None if settings[0] == "None" else tuple(map(float, re.findall(r"[^(), ]+", settings[0])))
            draws = weights or settings[1] == BLEND or (self._blends and settings[1] == WITHOUT_REPLACEMENT)
            return Mix(inputs, weights, settings[1], shuffle=ShuffleOptions(0, 1) if draws else None)
        if label == "concatenate" or len(inputs) != 1:
            return Concat(inputs)
        return self._step(label, inputs[0], settings)

    def _source(self, call: _Call) -> Node:
        source = self._sources[place := next(self._places)]
        if call.label == "bytes" and source.is_indexed:
            source = uncounted(source)
        listing = listing_of(source, is_for_loader=True, may_scan=True)
        leaf = relisted(replace(listing, subset=", ".join(call.settings) if call.label == "subset" else ""), place)
        return replace(leaf, shuffle=_shuffle(call.settings)) if call.label == "bytes" else leaf

    def _step(self, label: str, child: Node, settings: list[str]) -> Node:
        match label:
            case "shuffle":
                return Shuffle(child, shuffle=ShuffleOptions(0, int(settings[0])))
            case "windows":
                is_inherited = isinstance(child, RowSlice | RankSplit) and bool(child.shuffles())
                size = int(settings[0])
                return ShuffleInMemory(child, size, later_epochs_only=is_inherited, shuffle=ShuffleOptions(0, size))
            case "slice":
                first, end = map(_number, settings[:2])
                if not child.is_indexed:
                    return RowSlice(child, first, end)
                node = Slice(child, part=(first, end)) if first > end else Slice(child, first, end)
                return replace(node, shuffle=_shuffle(settings[2:]))
            case "skip":
                return SkipPast(child, int(settings[0]), shuffle=_shuffle(settings[1:]))
            case "split":
                rank = int(settings[2]) if settings[2:] else 0
                return RankSplit(child, rank, int(settings[0]), settings[1], fixed=bool(settings[2:]))  # type: ignore[arg-type]
            case "repeat" | "laps":
                return Repeat(child, None if settings[0] == "None" else int(settings[0]))
            case "cycle" | "ration":
                return (Cycle if label == "cycle" else Ration)(child, int(settings[0]))
            case "batch":
                return Batch(child, int(settings[0]), drops_short_chunk=settings[1] == "True")
        traits = Traits(label, tuple(settings))
        if label in ("filter", "groups", "indexed"):
            return StepStub(child, traits._replace(counts_rows=label == "indexed", keeps_state=label == "indexed"))
        return OpaqueStub(child, traits) if label == "token_blocks" else HolderStub(child, traits)


def _shuffle(settings: list[str]) -> ShuffleOptions | None:
    return ShuffleOptions(0, int(settings[0])) if settings else None


def _saved_sources(state: State, node: Node) -> Iterator[ShardFiles]:
    """Today's sources in the order that the state has them."""
    today = [source for source in sources_of(node) if isinstance(source, ShardFiles)]
    for place, marks in enumerate(state["shards"]):
        candidates = (
            source for source in [*today[place : place + 1], *today] if has_these_marks(source.catalog, marks)
        )
        if source := next(candidates, None):
            yield source


def skeleton_of_version_2(state: State, node: Node) -> Node | None:
    """The saved run's pipeline, rebuilt from its signature. None if `node` lacks its shards or their old counts."""
    sources = list(_saved_sources(state, node))
    if data_of(Concat(tuple(sources))) != state["data"]:
        return None
    for blends in (False, True):
        skeleton = _Builder(sources, blends).built(_parsed(state["steps"]))
        is_as_saved = skeleton.signature() == re.sub(r"subset\([^)]*\)", "records", state["steps"])
        if is_as_saved and len(skeleton.seeds()) == len(state["seeds"]):
            return skeleton.with_seeds(state["seeds"])
    return None
