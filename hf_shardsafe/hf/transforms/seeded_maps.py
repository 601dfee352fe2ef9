"""The seeded maps of a pipeline."""

from __future__ import annotations

from numbers import Integral

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.transforms.batched import MapBatches
from hf_shardsafe.hf.transforms.functions import MapRows
from hf_shardsafe.hf.transforms.seeds import Seeds, namesakes_among
from hf_shardsafe.pipeline.node import Node, catalogs


def count_seeded_maps(node: Node) -> int:
    works = (step.work for step in node.walk())
    return sum(isinstance(work, MapRows | MapBatches) and work.call.seeds is not None for work in works)


def seeds_for_map(seed: int | None, node: Node) -> Seeds | None:
    """For a map on top of `node`."""
    if seed is None:
        return None
    if not isinstance(seed, Integral) or isinstance(seed, bool):
        raise ShardSafeError(f"seed must be an integer, not {seed!r}.")
    shards = (shard for catalog in catalogs(node) for shard in catalog.shards)
    return Seeds(int(seed), count_seeded_maps(node), namesakes_among(shards))
