"""From saved states to the progress that they stand for, in the pipeline that resumes them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hf_shardsafe.checkpoint import legacy
from hf_shardsafe.checkpoint.change import Change, SavedEpoch, changed
from hf_shardsafe.checkpoint.description import SavedPipeline, description, listings_in, signature_in
from hf_shardsafe.checkpoint.listings import listing_of
from hf_shardsafe.checkpoint.matching import matched_shards, placed, what_became_of
from hf_shardsafe.checkpoint.merging import merged
from hf_shardsafe.checkpoint.outline import outline_of
from hf_shardsafe.checkpoint.progress import Course, Progress, RankProgress
from hf_shardsafe.checkpoint.reviving import Reviver
from hf_shardsafe.checkpoint.state import STATE_VERSION, State, check_kind, checked_seeds, data_of, refusal, seeds_fit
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
_HAS_CHANGED = "The run has changed since the state was saved."
_ONLY_THE_LOADER = "Use the same files and steps. hf_shardsafe.DataLoader also resumes after a change."


class Resumer(NamedTuple):
    """What `restore` needs to know of the loader that resumes."""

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
    """Where a loader goes on. `seeds` is None where this rank keeps its own. `report` says what has changed."""

    progress: Progress
    seeds: list[int] | None
    report: str = ""


def restore(given: object, run: Resumer) -> Restored:
    """Work out where a loader goes on. `given` is one state, or a list with that of every rank."""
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
    has_same_steps = signature_in(leading) == node.signature()
    takes_new_seeds = has_same_steps and (is_over or not begun) and not seeds_fit(leading["seeds"], node)
    seeds = checked_seeds(leading["seeds"], node) if has_same_steps and not (keeps_own or takes_new_seeds) else None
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
    course = None if takes_new_seeds else _unchanged_course(leading, saved, node, rules, may_scan=bool(begun))
    if course and run.order_of(course.node) == leading["order"]:
        progress = progress_in(course.node)
        if course.node is not node or rules != STATE_VERSION:
            progress = replace(progress, details=progress.details._replace(course=course))
        notes = [] if progress.finished else _notes_on_order(run, node, course.node)
        return Restored(progress, seeds, " ".join(notes))

    if is_over:
        return Restored(ranks[0].ended(), seeds, f"{_HAS_CHANGED} Its epoch was over, so the next one is read whole.")
    if not begun:
        return Restored(ranks[0], seeds, f"{_HAS_CHANGED} Its epoch had not begun, so it is read whole.")
    saved = legacy.saved_pipeline(leading, rules, node, saved)
    written = run.as_read(run.written if seeds is None else run.written.with_seeds(seeds))
    epoch = SavedEpoch(saved, leading["order"], ranks[states.index(leading)], progress_in)
    change = changed(epoch, written, run.settled, run.allow_missing)
    course = change.progress.details.course
    assert course
    return Restored(change.progress, change.seeds, _report(change, _notes_on_order(run, written, course.node)))


def _notes_on_order(run: Resumer, written: Node, running: Node) -> list[str]:
    """A sentence where the rest of an epoch is uncounted although a whole one would not be, as after a new index."""
    as_written = run.order_of(written)
    if as_written == "agreed" or run.order_of(running) != "agreed":
        return []
    lost = ", and global_order does not hold" if as_written == "global" else ""
    return [f"The rest of this epoch cannot be counted ahead. Until it ends, several ranks need a process group{lost}."]


def _report(change: Change, notes: list[str]) -> str:
    details, number = change.progress.details, change.progress.epoch
    what = f"Pass {number} over the data" if details.fixed_epoch or details.fixed_step else f"Epoch {number}"
    heading = f"{_HAS_CHANGED} {what} goes on with what is unread."
    changes = change.report or [
        "It has the same shards and kinds of steps, but they are arranged or divided otherwise."
    ]
    return "\n  ".join(map(printable, [heading, *changes, *notes, change.cost]))


def _leading(states: Sequence[State]) -> tuple[State, int]:
    """The state whose description of the pipeline holds for all, and the version whose rules its epoch follows."""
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
    """Whether no worker of any rank has a position left.

    Such a state may not be marked as finished, since an agreed epoch only learns that when asked for one more batch.
    """
    texts = saved["ranks"]
    return bool(texts) and all(isinstance(text, str) and set(text.split("\n")[1:]) == {"null"} for text in texts)


def _are_alike(old: Listing, new: Listing) -> bool:
    return (old.rule, old.subset, len(old)) == (new.rule, new.subset, len(new))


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
        if not all(_are_alike(old, new) for old, new in pairs):
            return None
        reviver = Reviver(listings)
        matches = [reviver.numbers(leaf.listing, place) for place, leaf in enumerate(leaves)]
        if any((numbers < 0).any() for numbers in matches):
            return None
        has_moved = any((np.diff(numbers) <= 0).any() for numbers in matches)
        is_in_order = not has_moved and all(old.orders_like(new) for old, new in pairs)
        is_as_written = saved.running is saved.written and saved.written.seeds() == node.seeds() and is_in_order
        if may_scan and not is_as_written:
            if legacy.forbids_changes(rules):
                return None
            if (running := reviver.revived(saved.running, placed(node))) is None:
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
