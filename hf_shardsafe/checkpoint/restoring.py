"""From saved states to the progress that they stand for, in the pipeline that resumes them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hf_shardsafe.checkpoint import legacy
from hf_shardsafe.checkpoint.change import SavedEpoch, changed
from hf_shardsafe.checkpoint.description import SavedPipeline, description, listings_in, signature_in
from hf_shardsafe.checkpoint.listings import listing_of
from hf_shardsafe.checkpoint.matching import matched_shards, placed, what_became_of
from hf_shardsafe.checkpoint.merging import merged
from hf_shardsafe.checkpoint.outline import outline_of
from hf_shardsafe.checkpoint.progress import Course, Progress, RankProgress
from hf_shardsafe.checkpoint.reviving import Reviver
from hf_shardsafe.checkpoint.state import STATE_VERSION, State, check_kind, checked_seeds, data_of, refusal
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import StateError, printable
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import lift_splits
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import damaged_state
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.relisted import Relisted

logger = logging.getLogger("hf_shardsafe")

#: Where a rank stands in a pipeline before its first step on a topology.
Begin = Callable[[Node, Progress, Topology, RankInfo], RankProgress]

_ORDERS = ("planned", "global", "agreed")
_ONLY_THE_LOADER = "Use the same files and steps. hf_shardsafe.DataLoader also resumes after a change."


class Resumer(NamedTuple):
    """What the loader that resumes has to say."""

    written: Node
    #: Gives a pipeline with all that must be found out before it is read.
    settled: Callable[[Node], Node]
    #: This rank's seeds from before the ranks agreed on common ones.
    own_seeds: list[int]
    #: The order in which the loader would read a pipeline.
    order_of: Callable[[Node], str]
    begin: Begin
    allow_missing: bool

    def as_read(self, node: Node) -> Node:
        return (lift_splits(node) or node) if self.order_of(self.written) == "agreed" else node


class Restored(NamedTuple):
    """`seeds` is None where this rank keeps its own. `report` says what has changed, if anything."""

    progress: Progress
    seeds: list[int] | None
    report: str = ""


def restore(given: object, run: Resumer) -> Restored:
    """`given` is one state, or a list with that of every rank."""
    listed: Sequence[object] = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise StateError("Cannot resume: the list of states is empty.")
    states = [check_kind(one, "loader") for one in listed]
    ranks = [Progress.restored(legacy.with_todays_progress(one)) for one in states]
    begun = [one for one, progress in zip(states, ranks, strict=True) if progress.has_begun]
    leading, rules = _leading(begun or states[:1])
    is_over = all(progress.finished or _nothing_unread(one) for one, progress in zip(states, ranks, strict=True))

    node = run.as_read(legacy.under_rules(run.written, rules, leading["data"]))
    # A state from before the first batch holds the rank's own seeds.
    keeps_own = not begun and run.own_seeds in [list(one["seeds"]) for one in states]
    seeds = None if keeps_own or signature_in(leading) != node.signature() else checked_seeds(leading["seeds"], node)
    node = run.settled(node if seeds is None else node.with_seeds(seeds))

    def progress_in(running: Node) -> Progress:
        with_ranks = (
            {**legacy.with_todays_progress(one), "ranks": legacy.upgraded_ranks(one, running)} for one in states
        )
        ranks = list(map(Progress.restored, with_ranks))
        return (
            merged(ranks, partial(run.begin, running), planned=leading["order"] != "agreed") if ranks[1:] else ranks[0]
        )

    saved = SavedPipeline.of(leading) if leading["version"] == STATE_VERSION else None
    course = _unchanged_course(leading, saved, node, rules, may_scan=bool(begun))
    if course and run.order_of(course.node) == leading["order"]:
        progress = progress_in(course.node)
        if course.node is not node or rules != STATE_VERSION:
            progress = replace(progress, details=progress.details._replace(course=course))
        return Restored(progress, seeds)

    has_changed = (
        f"The data or the steps have changed since the state was saved ({leading['data']}; now {data_of(node)})."
    )
    if is_over or not begun:
        progress = ranks[0].ended() if is_over else ranks[0]
        return Restored(progress, seeds, f"{has_changed} Its epoch {'was over' if is_over else 'had not begun'}.")
    saved = legacy.saved_pipeline(leading, rules, node, saved)
    written = run.as_read(run.written if seeds is None else run.written.with_seeds(seeds))
    epoch = SavedEpoch(saved, leading["order"], ranks[states.index(leading)], progress_in)
    change = changed(epoch, written, run.settled, run.allow_missing)
    course = change.progress.details.course
    assert course
    if (order := run.order_of(course.node)) != leading["order"]:
        change.report.insert(-1, f"Its order was {leading['order']!r}, and is {order!r} for the rest of it.")
    heading = (
        f"The run has changed since the state was saved. Epoch {change.progress.epoch} goes on with what is unread."
    )
    return Restored(change.progress, change.seeds, "\n  ".join(map(printable, [heading, *change.report])))


def _leading(states: Sequence[State]) -> tuple[State, int]:
    """The state that says what all of them are positions in, and the version whose rules its epoch follows."""
    leading = states[0]
    if leading["order"] not in _ORDERS:
        raise damaged_state(f"its order is none of {_ORDERS}")
    for one in states:
        if one["seeds"] != leading["seeds"]:
            raise refusal("the seeds", one["seeds"], leading["seeds"], "Give all ranks the same seed.")
        if one["version"] == leading["version"] and any(
            one[name] != leading[name] for name in ("data", "steps", "order")
        ):
            raise StateError("Cannot resume: the states are from different runs. Pass one for each rank of one run.")
    return leading, legacy.rules_of_loader(leading)


def _nothing_unread(saved: State) -> bool:
    """An agreed epoch only learns that it is over when it is asked for one more batch."""
    texts = saved["ranks"]
    return bool(texts) and all(isinstance(text, str) and set(text.split("\n")[1:]) == {"null"} for text in texts)


def _has_same_shards(old: Listing, new: Listing) -> bool:
    return (old.rule, old.subset, len(old)) == (new.rule, new.subset, len(new)) and all(matched_shards(old, new) >= 0)


def _unchanged_course(
    state: State, saved: SavedPipeline | None, node: Node, rules: int, may_scan: bool
) -> Course | None:
    """The pipeline that gives the saved run's very batches. None if the steps or the shards are others."""
    if saved is None and legacy.problem_with(state, node):
        return None
    if saved and saved.outline != outline_of(placed(node)):
        return None
    listings = [listing_of(source, is_for_loader=True, may_scan=may_scan) for source in sources_of(node)]
    course: list[Node] = []
    if saved:
        leaves = [leaf for leaf in sources_of(saved.written) if isinstance(leaf, Relisted)]
        pairs = [(leaf.listing, new) for leaf, new in zip(leaves, listings, strict=True)]
        if not all(_has_same_shards(old, new) for old, new in pairs):
            return None
        is_in_order = all(old.orders_like(new) and all(np.diff(matched_shards(old, new)) > 0) for old, new in pairs)
        is_as_written = saved.running is saved.written and saved.written.seeds() == node.seeds() and is_in_order
        if may_scan and not is_as_written:
            if rules == 1 or (running := Reviver(listings).revived(saved.running, placed(node))) is None:
                return None
            course = [running, *saved.parked]
    needs_description = course or rules != STATE_VERSION
    return Course(
        course[0] if course else node, description(node, "loader", listings, course) if needs_description else {}, rules
    )


def check_dataset(state: State, node: Node, *, epoch_is_over: bool) -> None:
    """Refuse a dataset's own state for other steps, and within an epoch for other data."""
    problem = legacy.problem_with(state, node) if state["version"] < STATE_VERSION else _problem_with(state, node)
    if problem and (not epoch_is_over or signature_in(state) != node.signature()):
        raise problem
    if problem:
        message = "The data has changed since the state was saved (%s; now %s). Its epoch was over, so it is used."
        logger.warning(message, printable(state["data"]), data_of(node))


def _problem_with(state: State, node: Node) -> StateError | None:
    olds, sources = listings_in(state), sources_of(node)
    if signature_in(state) != node.signature() or len(olds) != len(sources):
        return refusal("the steps", signature_in(state), node.signature(), _ONLY_THE_LOADER)
    for old, source in zip(olds, sources, strict=True):
        new = listing_of(source, is_for_loader=False, may_scan=bool(old.counts))
        numbers = matched_shards(old, new)
        if len(missing := np.flatnonzero(numbers < 0)):
            finding = what_became_of(old, int(missing[0]), new)
            return StateError(printable(f"Cannot resume: since the state was saved, {finding}. {_ONLY_THE_LOADER}"))
        if old.rule != new.rule or not np.array_equal(numbers, np.arange(len(new))):
            return refusal("the data", state["data"], data_of(node), _ONLY_THE_LOADER)
    return None
