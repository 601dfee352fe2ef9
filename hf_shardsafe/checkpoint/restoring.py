"""From saved loader states to the progress that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hf_shardsafe.checkpoint import legacy, state
from hf_shardsafe.checkpoint.merging import merged
from hf_shardsafe.checkpoint.progress import Course, Progress, RankProgress
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import lift_splits
from hf_shardsafe.plan.schedule import Topology

#: Where a rank stands in a pipeline before its first step on a topology.
Begin = Callable[[Node, Progress, Topology, RankInfo], RankProgress]


class Restored(NamedTuple):
    """`seeds` is None where this rank keeps its own."""

    progress: Progress
    seeds: list[int] | None


class Resumer(NamedTuple):
    """What the loader that resumes has to say."""

    written: Node
    #: This rank's seeds from before the ranks agreed on common ones.
    own_seeds: list[int]
    #: The order in which the loader would read a pipeline.
    order_of: Callable[[Node], str]
    begin: Begin


def restore(given: object, run: Resumer) -> Restored:
    """`given` is one state, or a list with that of every rank."""
    written, own_seeds, order, begin = run.written, run.own_seeds, run.order_of(run.written), run.begin
    listed: Sequence[object] = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise StateError("Cannot resume: the list of states is empty.")
    olds = [state.check_kind(one, "loader") for one in listed]
    leader = next((number for number, one in enumerate(olds) if one.get("history")), 0)
    rules = legacy.rules_of_loader(olds[leader])
    node = legacy.under_rules(written, rules, olds[leader]["data"])
    if order == "agreed":
        node = lift_splits(node) or node
    states = [legacy.upgraded_loader_state(one, node) for one in olds]
    ranks = [Progress.restored(one) for one in states]
    begun = [number for number, progress in enumerate(ranks) if progress.history]
    leading = states[leader]
    is_over = all(progress.finished or _nothing_unread(one) for one, progress in zip(olds, ranks, strict=True))

    for one in [states[number] for number in begun] or [leading]:
        data_is_the_same = state.check_pipeline(one, node, epoch_is_over=is_over)
        if one["order"] != order and data_is_the_same:
            raise state.refusal("the order", one["order"], order, "Use the same global_order and on_error.")
        if begun and one["seeds"] != leading["seeds"]:
            raise state.refusal("the seeds", one["seeds"], leading["seeds"], "Give all ranks the same seed.")

    # A state from before the first batch holds the rank's own seeds.
    keeps_own = not begun and own_seeds in [list(one["seeds"]) for one in states]
    seeds = None if keeps_own else state.checked_seeds(leading["seeds"], node)
    node = node if seeds is None else node.with_seeds(seeds)

    ranks = [
        Progress.restored({**new, "ranks": legacy.upgraded_ranks(old, node)})
        for old, new in zip(olds, states, strict=True)
    ]
    if is_over and not data_is_the_same:
        progress = ranks[0].ended()
    elif len(ranks) > 1:
        progress = merged(ranks, partial(begin, node), planned=order != "agreed")
    else:
        (progress,) = ranks
    if rules != state.STATE_VERSION:
        progress = replace(progress, details=progress.details._replace(course=Course(node, rules)))
    return Restored(progress, seeds)


def _nothing_unread(saved: state.State) -> bool:
    """An agreed epoch only learns that it is over when it is asked for one more batch."""
    texts = saved["ranks"]
    return bool(texts) and all(isinstance(text, str) and set(text.split("\n")[1:]) == {"null"} for text in texts)
