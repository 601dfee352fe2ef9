"""The shards at the bottom of a streaming dataset, and narrowing it to some of their records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.mix import BLEND, Mix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.subset import Selection, Subset
from hf_shardsafe.tables.shard_rows import ShardSet
from hf_shardsafe.tables.small_fields import SmallFields


@dataclass(frozen=True)
class Leaf:
    """A source step, and its shards."""

    node: ShardFiles
    shard_set: ShardSet

    @property
    def selection(self) -> Selection | None:
        return self.node.selection if isinstance(self.node, Subset) else None


def _with_decoders(node: Node, decode: Decode | None) -> Iterator[tuple[Node, Decode | None]]:
    if isinstance(node, Map) and isinstance(node.op, Decode):
        decode = node.op
    if not node.inputs:
        yield node, decode
    for child in node.inputs:
        yield from _with_decoders(child, decode)


def leaves(spec: DatasetSpec, user: str) -> list[Leaf]:
    """The dataset's sources, in the order of `Node.walk`. `user` names the function that asks, for errors."""
    found = []
    for node, decode in _with_decoders(spec.node, None):
        if not isinstance(node, ShardFiles) or not isinstance(decode, DecodeTar):
            raise ShardSafeError(
                f"{user} needs the records of tar shards. Other records and token blocks have no keys."
            )
        found.append(Leaf(node, ShardSet(node.catalog, SmallFields(decode), may_scan=spec.share_scan)))
    return found


def check_narrowable(spec: DatasetSpec, user: str) -> None:
    """Raise unless records can be left out at the source without changing what the steps above it do."""
    if any(step.counts_rows for step in spec.node.walk()):
        raise ShardSafeError(
            f"Call {user} before take(), skip(), shard() and steps with indices: they count rows, "
            "so they would pick other records once some are left out."
        )
    if any(isinstance(step, Source) and not isinstance(step, IndexedShards) for step in spec.node.walk()):
        raise ShardSafeError(
            f"{user} seeks to its records, and these shards have no index. Run `hf-shardsafe index SOURCE --metadata` "
            'once (with --output PLACE and index=PLACE if you cannot write there), or load with index="build".'
        )


def narrowed(spec: DatasetSpec, chosen: Sequence[NDArray[np.bool_]], user: str) -> DatasetSpec:
    """The dataset with only the `chosen` records. An earlier subset stays in force.

    `chosen` has, for each leaf, a flag for each position of its shards.
    """
    masks = iter(chosen)

    def narrow(node: Node) -> Node:
        if not isinstance(node, ShardFiles):
            return node
        mask = next(masks)
        if isinstance(node, Subset):
            return replace(node, selection=Selection(mask & node.selection.mask()))
        return Subset(node.catalog, node.parsing, selection=Selection(mask))

    def is_empty(node: Node) -> bool:
        return not any(step.selection.total for step in node.walk() if isinstance(step, Subset))

    node = spec.node.map_tree(narrow)
    if is_empty(node):
        raise ShardSafeError(f"{user} leaves no record: those that the table names are outside an earlier subset.")
    for step in node.walk():
        if isinstance(step, Mix) and step.strategy != BLEND and any(map(is_empty, step.inputs)):
            raise ShardSafeError(f"{user} leaves one of the interleaved datasets empty. Call it before interleaving.")
    return replace(spec, node=node)
