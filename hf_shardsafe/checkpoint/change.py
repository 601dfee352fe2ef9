"""A resume after a change: what has changed, whether the epoch can go on, and the pipeline that finishes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from hf_shardsafe.checkpoint.continuing import Continuation
from hf_shardsafe.checkpoint.description import SavedPipeline, description
from hf_shardsafe.checkpoint.differences import differences
from hf_shardsafe.checkpoint.listings import listing_of, with_digests
from hf_shardsafe.checkpoint.matching import (
    Entry,
    bounds_of,
    entries_of,
    matched_sources,
    placed,
    places_in,
    what_became_of,
    with_sources,
)
from hf_shardsafe.checkpoint.outline import is_opaque, outline_of, shape, skeleton_of
from hf_shardsafe.checkpoint.progress import Course, Details, Progress, RankProgress, streams_in_turn
from hf_shardsafe.checkpoint.reviving import Reviver
from hf_shardsafe.checkpoint.state import checked_seeds, refusal
from hf_shardsafe.checkpoint.stops import Stops
from hf_shardsafe.errors import StateError, printable
from hf_shardsafe.pipeline.in_flight import Between
from hf_shardsafe.pipeline.indexed import UnreadIndexes, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import has_split, lift_splits
from hf_shardsafe.pipeline.resumed.rest import Rest
from hf_shardsafe.pipeline.source import Source, sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Position, damaged_state
from hf_shardsafe.plan.runs import END
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.relisted import Relisted, bound, relisted

_SHARDS_NAMED = 3
_UNTIL_THE_END = "Keep it as it was until the epoch ends."


class Change(NamedTuple):
    """How a changed run goes on. `report` has a sentence for each change, and `cost` says which records come twice."""

    progress: Progress
    seeds: list[int]
    report: list[str]
    cost: str


def _listing(leaf: Source) -> Listing:
    assert isinstance(leaf, Relisted)
    return leaf.listing


def _first_shard(listing: Listing) -> str:
    return listing.name_of(0) if len(listing) else "(no shards)"


def _named(listing: Listing) -> str:
    return f"the source that begins with {listing.name_of(0)}" if len(listing) else "an empty source"


def _has_a_rewritten_shard(old: Listing, missing: list[int], new: Listing) -> bool:
    """Whether the file of one of the `missing` shards is still there."""
    new = with_digests(new) if old.has_digests else new
    files = set(zip(new.folders, new.names, strict=True))
    return any((old.folders[number], old.names[number]) in files for number in missing)


def _cost(records_taken_back: int, rereads_a_shard: bool) -> str:
    costs = []
    if records_taken_back:
        costs.append(f"About {records_taken_back:,} records are read again for rows in flight, and some come twice.")
    if rereads_a_shard:
        costs.append("A rewritten shard is read whole, so records that it has kept may come twice.")
    return " ".join(costs) or "No record comes twice."


def _unread_positions(running: Node, context: Context, progress: Progress, order: str) -> list[Position | None]:
    if not progress.history:
        return [running.streamer.start(context, Consumer())]
    if order != "agreed":
        total = by_index(running).length(context.session)
        plan = (GlobalPlan if order == "global" else EpochPlan)(total, progress.history, Topology(batch_size=total + 1))
        return [UnreadIndexes(tuple(plan.reads(0, 0, 0)))]
    if not (texts := progress.ranks()):
        raise damaged_state()
    if None in texts:
        held = [rank for rank, text in enumerate(texts) if text is not None]
        fix = "Without a process group, a state only holds its own rank. Pass the list of all ranks' states."
        raise refusal("the rank", held, "a change", fix)
    # With `num_streams`, this order is the same for any world size that has saved them.
    ranks = {rank: RankProgress.load(text or "") for rank, text in enumerate(texts)}
    return [ranks[rank].positions[stream] for rank, stream in streams_in_turn(ranks)]


def _advice_on_selection(old: Entry, new: Entry) -> str:
    """What to do where other rows are selected. Whether tokens are counted ahead can change with no visible step."""
    if "token_blocks(" in old.selection and "token_blocks(" not in new.selection:
        return (
            "The saved blocks were counted ahead, and must be until the epoch ends. Keep token_blocks() with no step "
            'and no on_error="skip" before it. If the data has outgrown the scan limits, load it with index="build".'
        )
    if "token_blocks(" in new.selection and "token_blocks(" not in old.selection:
        return (
            "These blocks would be counted ahead, which cannot begin within an epoch. "
            "To pack them on the fly, put map(lambda row: row) before token_blocks()."
        )
    return (
        "Steps that pick rows by their place, such as take(), skip(), shard(), subset() or an inner join(), and "
        "the steps before them, cannot change within an epoch. To leave records out, add a filter() after them."
    )


def _check_counting_steps(old: Entry, new: Entry) -> None:
    """Refuse a change after which a position of one source would stand for other records."""

    def refused(before: str, now: str, fix: str) -> StateError:
        finding = f"for {_named(old.listing)}, the saved run had {before}, and this run has {now}"
        return StateError(printable(f"Cannot resume: {finding}. {fix}"))

    def takes(entry: Entry) -> str:
        return " and ".join(f"take({rows}) of endless data" for rows in entry.rations) or "no take()"

    if old.listing.rule != new.listing.rule:
        raise refused(old.listing.rule, new.listing.rule, _UNTIL_THE_END)
    if old.selection != new.selection or (old.selector and old.rank_in_unit != new.rank_in_unit):
        raise refused(old.selection, new.selection, _advice_on_selection(old, new))
    if new.rations not in (old.rations, ()):
        raise refused(takes(old), takes(new), _UNTIL_THE_END)
    if new.numbering not in (old.numbering, ""):
        fix = "A step with indices, and the steps before it, cannot be added or changed within an epoch."
        raise refused(old.numbering or "no step with indices", new.numbering, fix)


def _with_saved_seeds(new: Node, olds: Mapping[int, Entry], news: Mapping[int, Entry]) -> Node:
    """`new` with the saved seeds below each step that counts rows, since they decide which rows that step gets."""
    seeds: dict[Node, list[int]] = {}
    for place, old in olds.items():
        for before, now in ((old.selector, news[place].selector), (old.numberer, news[place].numberer)):
            if before and now:
                seeds[now.inputs[0]] = checked_seeds(before.inputs[0].seeds(), now.inputs[0])
    return new.map_tree(lambda node: node.with_seeds(seeds[node]) if node in seeds else node)


class _Comparison:
    """The sources of a saved run beside those of today. Old sources that are gone get the places after today's."""

    def __init__(self, saved: SavedPipeline, new: Node) -> None:
        self.listings = [listing_of(source, is_for_loader=True, may_scan=True) for source in sources_of(new)]
        self.news = entries_of(new, lambda source: self.listings[source.place])
        written = entries_of(saved.written, _listing)
        olds = {place: entry for node in reversed(saved.parked) for place, entry in entries_of(node, _listing).items()}
        olds.update(written)
        places, unused = matched_sources(olds, self.news, saved.written, new), count(len(self.listings))
        places.update({place: next(unused) for place in olds if place not in places})

        def renumbered(node: Node) -> Node:
            return with_sources(node, lambda leaf: replace(leaf, place=places[leaf.place]))

        self.written, self.running = renumbered(saved.written), renumbered(saved.running)
        self.parked = list(map(renumbered, saved.parked))
        #: The old sources that are still there or are back, and those that the saved run was reading.
        self.olds = {places[place]: entry for place, entry in olds.items() if places[place] in self.news}
        self.in_use = entries_of(self.written, _listing)
        self.reviver = Reviver(self.listings)
        self.report: list[str] = []
        #: Whether a shard that has other content now is read from its beginning.
        self.rereads_a_shard = False

    def is_the_same(self, place: int) -> bool:
        if place not in self.in_use or place not in self.news:
            return False
        numbers = self.reviver.numbers(self.in_use[place].listing, place)
        return len(numbers) == len(self.listings[place]) and bool((numbers >= 0).all())

    def check_missing(self, allow_missing: bool) -> list[Node]:
        """Refuse missing shards unless they are allowed. Returns the saved steps that have any, to be parked."""
        findings, total, steps = [], 0, []
        for leaf in sources_of(self.written):
            entry, now = self.in_use[leaf.place], self.news.get(leaf.place)
            missing = np.flatnonzero(self.reviver.numbers(entry.listing, leaf.place) < 0).tolist()
            findings += [what_became_of(entry.listing, at, now and now.listing) for at in missing[:_SHARDS_NAMED]]
            total += len(missing)
            if now and missing:
                self.rereads_a_shard |= _has_a_rewritten_shard(entry.listing, missing, now.listing)
            steps += [entry.selector or entry.numberer or leaf] if missing else []
        if total:
            more = f"; and {total - _SHARDS_NAMED:,} more" if total > _SHARDS_NAMED else ""
            finding = "; ".join(findings[:_SHARDS_NAMED]) + more
            if not allow_missing:
                raise StateError(
                    printable(
                        f"Cannot resume: since the state was saved, {finding}. Check that all the data is there. To go "
                        "on without it, pass allow_missing=True to the DataLoader. A rewritten shard then counts as "
                        "new."
                    )
                )
            self.report.append(f"{total:,} shard(s) are left out, with their unread records: {finding}.")
        return list(dict.fromkeys(steps))

    def new_shards(self, place: int) -> list[int]:
        """The numbers of the shards that a known source has gained. Refuses them where they would shift its rows."""
        leaves = [leaf for node in (self.written, *self.parked) for leaf in sources_of(node) if leaf.place == place]
        known = [self.reviver.numbers(_listing(leaf), place) for leaf in leaves]
        numbers: list[int] = np.setdiff1d(np.arange(len(self.listings[place])), np.concatenate(known)).tolist()
        old, new = self.olds[place], self.news[place]
        if not (unit := new.selector or new.numberer) and not old.listing.subset:
            return numbers
        in_place = np.array_equal(self.reviver.numbers(old.listing, place), np.arange(len(old.listing)))
        if in_place and not numbers:
            return []
        if self._blocks_of_tokens(place) and (self.reviver.numbers(old.listing, place) >= 0).all():
            return numbers
        # Shards that are added at the end lie wholly on one side of a cut.
        is_plain_cut = unit and not new.numberer and isinstance(unit.inputs[0], Source) and not unit.inputs[0].shuffle
        if in_place and unit and is_plain_cut and not old.listing.subset and (bounds := bounds_of(unit)):
            if bounds[1] == END:
                return numbers
            if bounds[1] <= sum(old.listing.counts):
                return []
        raise StateError(
            printable(
                f"Cannot resume: {_named(old.listing)} has other shards, so {new.numbering or new.selection} means "
                "other rows. Keep its shards until the epoch ends, and add new ones as a source of their own."
            )
        )

    def _blocks_of_tokens(self, place: int) -> Node | None:
        """The step that cuts a source's stored tokens into blocks, if no other counts them."""
        entry = self.news[place]
        return entry.selector if entry.selector and is_opaque(entry.selector) and not entry.numberer else None

    def added(self, new: Node) -> dict[int, Node]:
        """For each known source that has new shards, the records or the blocks of tokens of just those."""
        added: dict[int, Node] = {}
        for source in sources_of(new):
            now = self.listings[source.place]
            if source.place not in self.olds:
                self.report.append(f"New, and read from its beginning: {_named(now)}.")
                continue
            if source.place not in self.in_use:
                self.report.append(f"Back, and read from where it was: {_named(now)}.")
            if (before := self.olds[source.place].listing.level) != now.level:
                self.report.append(f"The index level of {_named(now)} was {before!r}, and is {now.level!r}.")
            if numbers := self.new_shards(source.place):
                part = relisted(now.only(numbers), source.place)
                shards, blocks = bound(part, source, now, np.array(numbers)), self._blocks_of_tokens(source.place)
                added[source.place] = blocks.with_inputs(shards) if blocks else shards
                self.report.append(f"{len(numbers):,} new shard(s), from {now.name_of(numbers[0])} on, are blended in.")
        return added


class SavedEpoch(NamedTuple):
    pipeline: SavedPipeline
    order: str
    #: That of one rank. `progress_in` gives the whole job's, with its positions in a pipeline.
    progress: Progress
    progress_in: Callable[[Node], Progress]


def changed(epoch: SavedEpoch, written: Node, settled: Callable[[Node], Node], allow_missing: bool) -> Change:
    """Plan how `written`, today's pipeline, finishes a saved epoch. Raises StateError if that cannot be exact."""
    saved, order, progress = epoch.pipeline, epoch.order, epoch.progress
    lifted = lift_splits(written)
    obstacle = (lifted or written).tied_to_topology()
    if not lifted or obstacle or (has_split(saved.running) and (order == "agreed" or not lift_splits(saved.running))):
        fix = f"After {obstacle or 'a step that counts the rows of one rank'}, nothing may change within an epoch."
        raise refusal("the steps or the data of", shape(saved.written), shape(written), fix)
    new = placed(lifted)
    sources = _Comparison(saved, new)
    for place, old in sources.olds.items():
        _check_counting_steps(old, sources.news[place])
    remembering = sources.check_missing(allow_missing)
    new = _with_saved_seeds(new, sources.olds, sources.news)
    seeds, new = new.seeds(), settled(new)
    skeleton = skeleton_of(outline_of(new), sources.listings)
    steps = list(differences(sources.written, skeleton, lambda place: _first_shard(sources.listings[place])))

    unchanged = frozenset(filter(sources.is_the_same, places_in(new)))
    stops = Stops(new, sources.written, sources.reviver, unchanged)
    with reading(progress.epoch, progress.details.shuffled_for) as context:
        continuation = Continuation(
            stops=stops,
            context=context,
            known=frozenset(sources.olds),
            added=sources.added(new),
            unused_lap=progress.rows_delivered + 1,
        )
        for step in remembering:
            continuation.add(stops.marked(step), context, [])
        for parked in sources.parked:
            assert isinstance(parked, Rest)
            spans = [*parked.stretches, *(Between(position, None) for position in parked.positions)]
            continuation.add(stops.marked(parked.child), parked.ordering.applied(context), spans)
        running = stops.marked(sources.running)
        progress = epoch.progress_in(running)
        positions = _unread_positions(running, context, progress, order)
        continuation.add(running, context, [Between(position, None) for position in positions if position])
        node = continuation.pipeline()

    cost = _cost(continuation.records_taken_back, sources.rereads_a_shard)
    as_written = settled(written.with_seeds(seeds))
    course = Course(node, description(as_written, "loader", sources.listings, [node, *continuation.parked]))
    kept = {name: getattr(progress.details, name) for name in ("shuffled_for", "repeated", "fixed_epoch", "fixed_step")}
    details = Details(course, **kept, rows_before=progress.rows_delivered)
    return Change(Progress(progress.epoch, details=details), seeds, [*steps, *sources.report], cost)
