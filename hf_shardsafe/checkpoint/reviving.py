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
from hf_shardsafe.sources.token_blocks import TokenBlocks

#: The steps of `pipeline.resumed`. Each of their inputs stands for the same step of the written pipeline.
ADDED_BY_A_CHANGE = Rest | InTurn | InPhases | Blend | Refill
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
    inputs = map(_without_filters, node.inputs)
    return next(inputs) if _is_filter(node) else node.with_inputs(*inputs)


def _first_step(old: Node) -> Node:
    while isinstance(old, ADDED_BY_A_CHANGE) or is_plain(old):
        old = old.inputs[0]
    return old


def _input_with_sources_of(old: Node, new: ManyInputs) -> Node | None:
    return next((child for child in new.inputs if places_in(old) <= places_in(child)), None)


@dataclass
class Reviver:
    """Walks a skeleton and today's pipeline side by side, from the top down, and makes one tree of both."""

    #: Those of today's sources, by their place.
    listings: Sequence[Listing]
    #: Whether filters may come and go, as maps always may.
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
        """The numbers of the shards that a saved source should give, and that are not there."""
        return np.setdiff1d(np.flatnonzero(self.numbers(leaf.listing, leaf.place) < 0), leaf.listing.holes)

    def revived(self, old: Node, new: Node, packer: PackedTokens | None = None) -> Node | None:
        """The order and the selection of `old`, with the functions of `new`. None if their steps or shards differ.

        `packer` is the packing step right above both, if there is one.
        """
        # A packing step knows its documents by their checksums, so filters right below it may come and go.
        has_holders = any(holds_rows(step) and not is_held_documents(step) for step in old.walk())
        may_refilter = packer is not None and not has_holders
        try:
            node = replace(self, may_refilter=may_refilter)._revived(old, new, packer)
        except _MisfitError:
            return None
        shapes = {shape(_without_filters(one) if may_refilter else one) for one in (node, old)}
        return node if len(shapes) == 1 else None

    def _revived(self, old: Node, new: Node, packer: PackedTokens | None) -> Node:
        """Passes the steps that only one side has, until both stand at what must be the same step."""
        if is_plain(old) or (self.may_refilter and _is_filter(old)):
            return self._revived(old.inputs[0], new, packer)
        if not places_in(old):  # rows in flight of an earlier change, which have all been given
            return old
        if self._goes_on_top(new, old):
            return on_inputs(new, [self._revived(old, new.inputs[0], packer)])
        if isinstance(old, ADDED_BY_A_CHANGE | SHUFFLES):
            return old.with_inputs(*(self._revived(child, new, packer) for child in old.inputs))
        if is_held_documents(old) and packer:
            return HeldDocuments(self._revived(old.inputs[0], new, packer), packer.shape)
        # The old order holds. A bare source below today's cut is new shards that lie wholly inside that cut.
        if isinstance(new, SHUFFLES) or (isinstance(old, Source) and isinstance(new, Cut)):
            return self._revived(old, new.inputs[0], None)
        # A mix or a concatenation whose other inputs `old` knows nothing of.
        if isinstance(new, ManyInputs) and (len(new.inputs) > 1 or not isinstance(old, ManyInputs)):
            child = _input_with_sources_of(old, new)
            if child:
                return self._revived(old, child, None)
        return self._same_step(old, new)

    def _goes_on_top(self, new: Node, old: Node) -> bool:
        """Whether today's step leaves positions as they are, so that it is simply applied to the rows of `old`."""
        first = _first_step(old)
        if isinstance(old, Refill):  # its mix must find it right below itself
            return False
        if isinstance(first, Stub) and is_held_documents(first):  # it is applied to their input instead
            return False
        if isinstance(first, Stub) and first.traits.awaits and awaits(new):  # it is the same step, with its chunks
            return False
        return is_plain(new) or awaits(new) or (self.may_refilter and _is_filter(new))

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
        packer = new if isinstance(new, PackedTokens) else None
        inputs = [self._revived(child, new.inputs[0], packer) for child in old.inputs]
        if isinstance(old, Stub) and isinstance(new, TokenBlocks):
            return replace(new.with_inputs(*inputs), token_runs=old.traits.token_runs)
        if isinstance(old, Stub | Batch | RankSplit):  # whether it is the same step shows in the shape
            return on_inputs(new, inputs)
        if type(old) is type(new):  # which keeps what the new one has found out, such as landmarks
            return replace(new.with_inputs(*inputs), shuffle=old.shuffle, **stored_fields(old))
        if isinstance(old, Repeat) or (isinstance(old, Cut) and isinstance(new, Cut)):
            return old.with_inputs(*inputs)
        raise _MisfitError

    def _part_of(self, old: Node, new: ManyInputs) -> Node:
        if child := _input_with_sources_of(old, new):
            return self._revived(old, child, None)
        raise _MisfitError
