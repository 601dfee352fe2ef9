"""Where a split among ranks goes."""

from __future__ import annotations

from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.plan.schedule import Remainder


def split_below_maps(node: Node, rank: int, world_size: int, remainder: Remainder) -> Node:
    """`split(map(f))` becomes `split().map(f)`."""
    if node.maps_each_row:
        return node.with_inputs(split_below_maps(node.inputs[0], rank, world_size, remainder))
    return RankSplit(node, rank, world_size, remainder)


def lift_splits(node: Node) -> Node | None:
    """`split(ds).filter(f).batch(8)` becomes `ds.filter(f).batch(8)`, for a loader that then does the split itself.

    Its ranks can then take over each other's rows. None where a step such as `take` counts one rank's rows.
    """
    if any(step.counts_rows and _has_split(step) for step in node.walk()):
        return None
    return _without_splits(node)


def _has_split(node: Node) -> bool:
    return any(step.is_rank_split for step in node.walk())


def _without_splits(node: Node) -> Node:
    inputs = [_without_splits(child) for child in node.inputs]
    return inputs[0] if node.is_rank_split else node.with_inputs(*inputs)
