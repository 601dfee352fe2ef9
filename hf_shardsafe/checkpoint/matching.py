"""Which of today's shards and sources are those of a saved run. They are known by content, not by place."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from hf_shardsafe.checkpoint.listings import VERSIONS, with_digests
from hf_shardsafe.checkpoint.outline import is_opaque, is_plain, shape
from hf_shardsafe.errors import StateError, printable
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.slice.by_index import Slice
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.pipeline.slice.rules import Ration, SkipPast
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import END, Span
from hf_shardsafe.sources.listing import Listing

# Shards.


def _pair_up(
    numbers: Integers, olds: Iterable[int], news: Iterable[int], *columns: tuple[Sequence[object], ...]
) -> None:
    """Match the shards that are still single and agree in all `columns`, each of which is an old and a new list."""
    taken, free = set(numbers.tolist()), defaultdict[object, deque[int]](deque)
    old_keys, new_keys = (list(zip(*side, strict=True)) for side in zip(*columns, strict=True))
    for new in news:
        if new not in taken:
            free[new_keys[new]].append(new)
    for old in olds:
        if numbers[old] < 0 and (candidates := free.get(old_keys[old])):
            numbers[old] = candidates.popleft()


def matched_shards(old: Listing, new: Listing) -> Integers:
    """For each old shard its number among the new ones, or -1 if it is gone or rewritten."""
    new = with_digests(new) if old.has_digests else new
    numbers, olds, news = np.full(len(old), -1), range(len(old)), range(len(new))
    alike: list[tuple[Sequence[object], ...]] = [(old.names, new.names)]
    if old.sizes and new.sizes:
        alike.append((old.sizes, new.sizes))
    marks: list[tuple[Sequence[object], ...]] = []
    if old.marks and new.marks and old.mark_kind == new.mark_kind:
        digits = min(len(old.marks[0]), len(new.marks[0]))
        marks.append(([mark[:digits] for mark in old.marks], [mark[:digits] for mark in new.marks]))
    # With no marks to go by, the sample that a source's identity covers is all that shows other content.
    samples_differ = old.names == new.names and old.identity != new.identity and old.rule == new.rule
    if marks or not samples_differ:
        _pair_up(numbers, olds, news, *alike, *marks, (old.places, new.places))
    if (numbers < 0).any():
        moved_olds, moved_news = list(olds), list(news)
        if not marks or old.mark_kind == VERSIONS:  # only a folder that is no longer there can have moved
            marks, stayed = [], set(old.places) & set(new.places)
            moved_olds = [number for number in olds if old.places[number] not in stayed and not samples_differ]
            moved_news = [number for number in news if new.places[number] not in stayed]
        _pair_up(numbers, moved_olds, moved_news, *alike, *marks, (old.folders, new.folders))
        _pair_up(numbers, moved_olds, moved_news, *alike, *marks)
    if old.counts and new.counts:
        before, now = old.layout.counts, new.layout.counts[numbers]
        # A sidecar's count may be higher than what a scan finds after damage.
        numbers[(now > before) if old.level == "counts" and new.level == "offsets" else (now != before)] = -1
    return numbers


def what_became_of(old: Listing, number: int, new: Listing | None) -> str:
    """Words for an error about an old shard that has no match, such as "data/7.tar has another size"."""
    names = (with_digests(new) if old.has_digests else new).names if new else []
    namesakes = [at for at, name in enumerate(names) if name == old.names[number]]
    if new and (old.places[number] in new.places or len(namesakes) > 1):
        namesakes = [at for at in namesakes if new.folders[at] == old.folders[number]]
    if not new or not namesakes:
        return f"{old.name_of(number)} is gone"
    at = namesakes[0]
    if old.sizes and new.sizes and old.sizes[number] != new.sizes[at]:
        return f"{new.name_of(at)} has another size"
    if old.counts and new.counts and old.counts[number] != new.counts[at]:
        return f"{new.name_of(at)} has another number of records"
    return f"{new.name_of(at)} has other content"


# Sources.


def placed(node: Node) -> Node:
    """The pipeline with its sources numbered."""
    numbers = count()
    return with_sources(node, lambda source: replace(source, place=next(numbers)))


def with_sources(node: Node, change: Callable[[Source], Node]) -> Node:
    if isinstance(node, Source):
        return change(node)
    return node.with_inputs(*(with_sources(child, change) for child in node.inputs))


def places_in(node: Node) -> frozenset[int]:
    return frozenset(source.place for source in sources_of(node))


def selects(node: Node) -> bool:
    """Whether a step chooses or makes its rows by their place in all of its input."""
    is_cut = isinstance(node, Cut) and not isinstance(node, Ration)
    return is_cut or is_opaque(node) or (isinstance(node, RankSplit) and node.fixed)


def numbers_rows(node: Node) -> bool:
    """Whether a step gives a function the indices of its rows."""
    return node.counts_rows and not isinstance(node, Cut | RankSplit)


def bounds_of(node: Node) -> Span | None:
    """The rows that a `take` or a `skip` keeps."""
    if isinstance(node, SkipPast):
        return node.count, END
    return (node.first, node.end) if isinstance(node, RowSlice) or (isinstance(node, Slice) and not node.part) else None


def _in_stored_order(node: Node) -> str | None:
    """A description of cuts and filters on unshuffled shards, which keep the same rows with or without an index."""
    if isinstance(node, Source):
        return None if node.shuffle else "shards"
    if node.shuffle or len(node.inputs) != 1 or (below := _in_stored_order(node.inputs[0])) is None:
        return None
    if bounds := bounds_of(node):
        return _cut_of(below, bounds)
    return below if is_plain(node) else f"{below}.filter()" if node.label == "filter" and not node.counts_rows else None


def _cut_of(below: str, bounds: Span) -> str:
    first, end = bounds
    return below + (f".skip({first})" if first else "") + (f".take({end - first})" if end != END else "")


def _described(unit: Node) -> str:
    """All that decides which rows a step selects or how it numbers them, apart from the shards and the seeds."""
    (child,) = unit.inputs
    if bounds := bounds_of(unit):
        return _cut_of(_in_stored_order(child) or shape(child), bounds)
    if numbers_rows(unit):
        return f"{shape(child)}.{unit.label or 'map'}(with_indices=True)"
    if is_opaque(unit):  # blocks of stored tokens, whose size may change
        return f"{shape(child)}.{unit.label}({unit.settings()[0]})"
    settings = unit.part if isinstance(unit, Slice) else unit.settings()
    name = {"slice": "shard", "split": "shard", "cycle": "repeat(None).take"}.get(unit.label, unit.label)
    return f"{shape(child)}.{name}({', '.join(map(str, settings or ()))})"


class Entry(NamedTuple):
    """A source of a pipeline, with the steps above it that count its rows."""

    listing: Listing
    #: The topmost step that `selects`, and the topmost that `numbers_rows`.
    selector: Node | None
    numberer: Node | None
    #: The count of each `take` of an endless input.
    rations: tuple[int, ...]
    #: Where it stands among the sources of its selector or numberer.
    rank_in_unit: int

    @property
    def selection(self) -> str:
        described = _described(self.selector) if self.selector else "all records"
        return f"{described} of the subset ({self.listing.subset})" if self.listing.subset else described

    @property
    def numbering(self) -> str:
        return _described(self.numberer) if self.numberer else ""


def paths_to_sources(node: Node, above: tuple[Node, ...] = ()) -> Iterator[tuple[Source, tuple[Node, ...]]]:
    """Each source with the steps above it, from the top down."""
    if isinstance(node, Source):
        yield node, above
        return
    for child in node.inputs:
        yield from paths_to_sources(child, (*above, node))


def entries_of(node: Node, listing_of: Callable[[Source], Listing]) -> dict[int, Entry]:
    entries = {}
    for source, steps in paths_to_sources(node):
        unit = next((step for step in steps if selects(step) or numbers_rows(step)), source)
        entries[source.place] = Entry(
            listing=listing_of(source),
            selector=next(filter(selects, steps), None),
            numberer=next(filter(numbers_rows, steps), None),
            rations=tuple(step.count for step in steps if isinstance(step, Ration)),
            rank_in_unit=sources_of(unit).index(source),
        )
    return entries


def _smallest_with(node: Node, places: set[int]) -> Node:
    below = (child for child in node.inputs if places <= places_in(child) and not isinstance(node, Source))
    return _smallest_with(child, places) if (child := next(below, None)) else node


def matched_sources(olds: Mapping[int, Entry], news: Mapping[int, Entry], old: Node, new: Node) -> dict[int, int]:
    """The new place of each old source that has one. `old` and `new` are the pipelines as they were written."""

    @cache
    def likeness(before: int, now: int) -> int:
        """Highest for the same shards in the same folders, and lowest where only names are left to go by."""
        one, other = olds[before].listing, news[now].listing
        names = (with_digests(other) if one.has_digests else other).names
        if set(one.names).isdisjoint(names):
            return 0
        same_folder = not set(one.places).isdisjoint(other.places)
        found = int((matched_shards(one, other) >= 0).sum())
        if not found:
            return int(same_folder)
        same_selection = olds[before].selection == news[now].selection
        return 2 + 4 * same_selection + 2 * same_folder + (found == len(one) == len(other))

    places: dict[int, int] = {}
    for level in range(9, 0, -1):
        candidates = {
            before: [now for now in news if now not in places.values() and likeness(before, now) == level]
            for before in olds
            if before not in places
        }
        for before, nows in candidates.items():
            rivals = [other for other, theirs in candidates.items() if not set(theirs).isdisjoint(nows)]
            if not nows or before in places:
                continue
            if len(rivals) + len(nows) > 2:
                are_twins = len(rivals) == len(nows) and all(candidates[other] == nows for other in rivals)
                if not are_twins or shape(_smallest_with(old, set(rivals))) != shape(_smallest_with(new, set(nows))):
                    raise _ambiguous(olds[before].listing)
            places.update(zip(rivals, nows, strict=True))
    return places


def _ambiguous(listing: Listing) -> StateError:
    return StateError(
        printable(
            f"Cannot resume: several sources hold {listing.name_of(0)} or its neighbours, and the steps that join them "
            "have changed, so it is unclear which source goes on where. Keep those steps as they were until the epoch "
            "ends, or give each source shards of its own."
        )
    )
