"""Giving a skeleton today's functions and shards, so that it reads what the saved run would have read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hf_shardsafe.checkpoint.matching import matched_shards, places_in
from hf_shardsafe.checkpoint.outline import Stub, holds_rows, is_held_documents, is_plain, shape, stored_fields
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.map import RowOp, awaits, mapped
from hf_shardsafe.pipeline.node import ManyInputs, Node, work_of
from hf_shardsafe.pipeline.rank_split import RankSplit
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.resumed.joins import Blend, InPhases, InTurn, Refill
from hf_shardsafe.pipeline.resumed.rest import Rest
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.pipeline.step import Step
from hf_shardsafe.pipeline.token_packing import HeldDocuments, PackedTokens
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.relisted import Relisted, bound

#: Steps that a change has put in. Each of their inputs stands for the same step of the written pipeline.
ALTERNATIVES = Rest | InTurn | InPhases | Blend | Refill
SHUFFLES = Shuffle | ShuffleInMemory


class _MisfitError(Exception):
    """The two pipelines have other steps."""


def on_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """The same step on inputs that may no longer be indexed, or may now be."""
    if awaits(node) and isinstance(op := work_of(node), RowOp):
        return mapped(inputs[0], op)
    return node.with_inputs(*inputs)


def _is_filter(node: Node) -> bool:
    """Whether it is a filter with no position of its own, or the stub of one."""
    return node.label == Filter.label and not node.counts_rows


def _without_filters(node: Node) -> Node:
    return (
        _without_filters(node.inputs[0]) if _is_filter(node) else node.with_inputs(*map(_without_filters, node.inputs))
    )


def _first_step(old: Node) -> Node:
    while isinstance(old, ALTERNATIVES) or is_plain(old):
        old = old.inputs[0]
    return old


@dataclass
class Reviver:
    """`listings` are those of today's sources, by their place."""

    listings: Sequence[Listing]
    may_refilter: bool = False
    _numbers: dict[tuple[Listing, int], Integers] = field(default_factory=dict)

    def numbers(self, listing: Listing, place: int) -> Integers:
        """Where each shard of an old listing is in today's source, or -1."""
        if place >= len(self.listings):
            return np.full(len(listing), -1)
        if (listing, place) not in self._numbers:
            self._numbers[listing, place] = matched_shards(listing, self.listings[place])
        return self._numbers[listing, place]

    def missing(self, leaf: Relisted) -> Integers:
        """The numbers of the shards that it should give, and that are not there."""
        return np.setdiff1d(np.flatnonzero(self.numbers(leaf.listing, leaf.place) < 0), leaf.listing.holes)

    def revived(self, old: Node, new: Node, packer: PackedTokens | None = None) -> Node | None:
        """The order and the selection of `old`, with the functions of `new`. None if their steps or shards differ."""
        # A packing step knows its documents by their checksums, so filters right below it may come and go.
        may_refilter = packer is not None and not any(
            holds_rows(step) and not is_held_documents(step) for step in old.walk()
        )
        try:
            node = replace(self, may_refilter=may_refilter)._revived(old, new, packer)
        except _MisfitError:
            return None
        shapes = {shape(_without_filters(one) if may_refilter else one) for one in (node, old)}
        return node if len(shapes) == 1 else None

    def _revived(self, old: Node, new: Node, packer: PackedTokens | None) -> Node:
        """`packer` is the packing step right above, if there is one."""
        if is_plain(old) or (self.may_refilter and _is_filter(old)):
            return self._revived(old.inputs[0], new, packer)
        if not places_in(old):
            return old
        first = _first_step(old)
        is_transparent = is_plain(new) or awaits(new) or (self.may_refilter and _is_filter(new))
        if isinstance(first, Stub) and (is_held_documents(first) or (first.traits.awaits and awaits(new))):
            is_transparent = False
        if is_transparent and not isinstance(old, Refill):
            return on_inputs(new, [self._revived(old, new.inputs[0], packer)])
        if isinstance(old, ALTERNATIVES | SHUFFLES):
            return old.with_inputs(*(self._revived(child, new, packer) for child in old.inputs))
        if is_held_documents(old) and packer:
            return HeldDocuments(self._revived(old.inputs[0], new, packer), packer.shape)
        if isinstance(new, SHUFFLES) or (isinstance(old, Source) and isinstance(new, Cut)):
            return self._revived(old, new.inputs[0], None)
        if isinstance(new, ManyInputs) and (len(new.inputs) > 1 or not isinstance(old, ManyInputs)):
            for child in new.inputs:
                if places_in(old) <= places_in(child):
                    return self._revived(old, child, None)
        return self._same_step(old, new)

    def _same_step(self, old: Node, new: Node) -> Node:
        if isinstance(old, Relisted) and isinstance(new, Source):
            if old.place != new.place or len(self.missing(old)):
                raise _MisfitError
            return bound(old, new, self.listings[new.place], self.numbers(old.listing, old.place))
        if isinstance(old, Source) or isinstance(new, Source) or old.counts_rows != new.counts_rows:
            raise _MisfitError
        if isinstance(old, Step) and isinstance(new, Step) and old.keeps_state != new.keeps_state:
            raise _MisfitError
        if isinstance(old, ManyInputs) and isinstance(new, ManyInputs):
            return old.with_inputs(*(self._part_of(child, new) for child in old.inputs))
        if len(new.inputs) != 1 or isinstance(old, ManyInputs) or isinstance(old, Repeat) != isinstance(new, Repeat):
            raise _MisfitError
        inputs = [
            self._revived(child, new.inputs[0], new if isinstance(new, PackedTokens) else None) for child in old.inputs
        ]
        if isinstance(old, Stub | Batch | RankSplit):  # whether it is the same step shows in the shape
            return on_inputs(new, inputs)
        if type(old) is type(new):  # which keeps what the new one has found out, such as landmarks
            return replace(new.with_inputs(*inputs), shuffle=old.shuffle, **stored_fields(old))
        if isinstance(old, Repeat) or (isinstance(old, Cut) and isinstance(new, Cut)):
            return old.with_inputs(*inputs)
        raise _MisfitError

    def _part_of(self, old: Node, new: ManyInputs) -> Node:
        for child in new.inputs:
            if places_in(old) <= places_in(child):
                return self._revived(old, child, None)
        raise _MisfitError
