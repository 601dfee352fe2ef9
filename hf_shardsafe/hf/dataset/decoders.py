"""Changing what the decoders at the bottom of a pipeline do, where that spares a step on top."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node, Source


def decoder_of(node: Node) -> Decode | None:
    return node.op if isinstance(node, Map) and isinstance(node.op, Decode) else None


def is_untouched(node: Node) -> bool:
    """Whether rows are still just as they were decoded, so that a change of features can go to the decoder."""
    return all(decoder_of(step) for step in node.walk() if step.handles_rows)


def selects_fields(node: Node) -> bool:
    """Whether some stored fields are left out on purpose."""
    return any(decoder.selection for step in node.walk() if (decoder := decoder_of(step)))


def with_decoders(node: Node, change: Callable[[Decode], Decode]) -> Node:
    """Every decoder changed, and the sources below it told which fields it now wants."""

    def swap(step: Node) -> Node:
        if not isinstance(step, Map) or not (decoder := decoder_of(step)):
            return step
        decoder = change(decoder)
        wanted = decoder.wanted()

        def select(below: Node) -> Node:
            if isinstance(below, Source) and below.parsing.wanted != wanted:
                return replace(below, parsing=replace(below.parsing, wanted=wanted))
            return below

        return replace(step, op=decoder, child=step.child.map_tree(select))

    return node.map_tree(swap)


def with_threads(node: Node, threads: int) -> Node:
    """Threads read ahead, so they are only for indexed steps, whose position is not what was read."""

    def change(step: Node) -> Node:
        if isinstance(step, Map) and step.is_indexed and (decoder := decoder_of(step)):
            return replace(step, op=replace(decoder, threads=threads))
        return step

    return node.map_tree(change)


def retargeted(node: Node, target: Literal["arrow", "tensors"]) -> Node:
    """The decoders that no step above them depends on, set for a table or for tensors."""
    if isinstance(node, Map) and (decoder := decoder_of(node)):
        return replace(node, op=replace(decoder, target=target))
    if not node.ignores_values:
        return node
    return node.with_inputs(*(retargeted(child, target) for child in node.inputs))
