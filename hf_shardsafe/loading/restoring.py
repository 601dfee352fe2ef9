"""From saved loader states to the progress that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hf_shardsafe.checkpoint import state
from hf_shardsafe.checkpoint.legacy.positions_1 import migrated
from hf_shardsafe.checkpoint.merging import merged
from hf_shardsafe.checkpoint.progress import FIELDS, KnownRanks, Progress, RankProgress
from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import StateError
from hf_shardsafe.loading.agreed import first_consumers, starting_point
from hf_shardsafe.loading.task import Order
from hf_shardsafe.loading.workload import Workload
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.streaming import damaged_state
from hf_shardsafe.reader.context import reading


class Restored(NamedTuple):
    """`seeds` is None where this rank keeps its own. `version_1` is the pipeline that finishes such a state's epoch."""

    progress: Progress
    seeds: list[int] | None
    version_1: Node | None


def restore(given: object, workload: Workload, own_seeds: list[int], order: Order) -> Restored:
    """`given` is one state, or a list with that of every rank. `own_seeds` are those from before the ranks agreed."""
    listed: Sequence[object] = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise StateError("Cannot resume: the list of states is empty.")
    states = [state.check_kind(one, "loader", FIELDS) for one in listed]
    ranks = [Progress.restored(one) for one in states]
    begun = [number for number, progress in enumerate(ranks) if progress.history]
    leading = states[begun[0] if begun else 0]
    is_over = all(progress.finished or _nothing_unread(progress) for progress in ranks)

    is_version_1 = ranks[begun[0] if begun else 0].details.rules == 1
    if is_version_1:
        node = state.as_version_1_read_it(workload.node_for_version_1(), leading)
    else:
        node = (workload.with_split_lifted if order == "agreed" else workload).node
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

    if order == "agreed":
        ranks = [_with_positions(node, one, progress) for one, progress in zip(states, ranks, strict=True)]
    if is_over and not data_is_the_same:
        progress = ranks[0].ended()
    elif len(ranks) > 1:
        progress = merged(ranks, partial(starting_point, node), planned=order != "agreed")
    else:
        (progress,) = ranks
    return Restored(progress, seeds, node if is_version_1 else None)


def _nothing_unread(progress: Progress) -> bool:
    """An agreed epoch only learns that it is over when it is asked for one more batch."""
    texts = progress.ranks()
    return bool(texts) and all(text is not None and not any(RankProgress.load(text).positions) for text in texts)


def _with_positions(node: Node, saved: State, progress: Progress) -> Progress:
    """Translate the positions of a version 1 state."""
    if saved["version"] != 1 or not progress.history or progress.finished:
        return progress
    topology, world_size = progress.history[-1].topology, len(saved["ranks"])
    texts: list[str | None] = []
    with reading(progress.epoch) as context:
        for rank, entry in enumerate(saved["ranks"]):
            if entry is None:
                texts.append(None)
                continue
            try:
                olds, turn, padded = entry
            except (TypeError, ValueError):
                raise damaged_state() from None
            me, ranks_node = RankInfo(rank, world_size), _as_rank(node, rank // topology.world_size)
            pairs = zip(first_consumers(topology, me), olds or [None] * topology.num_workers, strict=False)
            positions = tuple(migrated(ranks_node, context, consumer, old) for consumer, old in pairs)
            texts.append(RankProgress(positions, turn, padded).dump())
    return replace(progress, ranks=KnownRanks(tuple(texts)))


def _as_rank(node: Node, built_in_rank: int) -> Node:
    """The pipeline of another rank, where the split is part of it. An outer split is the lower digit of the rank."""
    if isinstance(node, RankSplit) and not node.fixed:
        built_in_rank, own = divmod(built_in_rank, node.world_size)
        node = replace(node, rank=own)
    return node.with_inputs(*(_as_rank(child, built_in_rank) for child in node.inputs))
