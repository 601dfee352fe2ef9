"""Changing what the decoders at the bottom of a pipeline do, where that spares a step on top."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.media import MediaCodec
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import Node, with_work, work_of
from hf_shardsafe.pipeline.source import Source

Target = Literal["python", "tensors", "arrow"]


class DecodesValues(ABC):
    """The work of a step above the decoders that adds values of its own, as a join does."""

    @abstractmethod
    def retargeted(self, target: Target) -> DecodesValues:
        """Itself, giving its values as a decoder with this `target` would."""


def decoder_of(node: Node) -> Decode | None:
    return node.op if isinstance(node, Map) and isinstance(node.op, Decode) else None


def decoders_in(node: Node) -> list[Decode]:
    return [decoder for decoder in map(decoder_of, node.walk()) if decoder]


def codec_of(node: Node, token_per_repo_id: object) -> MediaCodec:
    """The codec for media that a later step decodes. Where sources differ in `decode_size`, images keep their size."""
    sizes = {decoder.decode_size for decoder in decoders_in(node)}
    return MediaCodec(sizes.pop() if len(sizes) == 1 else None, token_per_repo_id)


def is_untouched(node: Node) -> bool:
    """Whether rows are still just as they were decoded, so that a change of features can go to the decoder."""
    return all(decoder_of(step) for step in node.walk() if step.handles_rows)


def selects_fields(node: Node) -> bool:
    """Whether some stored fields are left out on purpose."""
    return any(decoder.selection for decoder in decoders_in(node))


def with_decoder(node: Node, decoder: Decode, deferred: Callable[[str], bool] | None = None) -> Node:
    """A decoding step with another decoder, over sources that read only the fields that it wants."""
    wanted = decoder.wanted()

    def reading_less(source: Node) -> Node:
        return source.reading_only(wanted, deferred) if isinstance(source, Source) else source

    return with_work(node, decoder).with_inputs(*(child.map_tree(reading_less) for child in node.inputs))


def with_decoders(node: Node, change: Callable[[Decode], Decode]) -> Node:
    """The tree with `change` applied to every decoder."""

    def swap(step: Node) -> Node:
        decoder = decoder_of(step)
        return with_decoder(step, change(decoder)) if decoder else step

    return node.map_tree(swap)


def with_threads(node: Node, threads: int) -> Node:
    """Threads read ahead, so they are only for indexed steps, whose position is not what was read."""

    def change(step: Node) -> Node:
        if isinstance(step, Map) and step.is_indexed and (decoder := decoder_of(step)):
            return replace(step, op=replace(decoder, threads=threads))
        return step

    return node.map_tree(change)


def _ignores_values(node: Node) -> bool:
    """Whether a step works alike however the values were decoded."""
    return node.op.ignores_values if isinstance(node, Map) else isinstance(node, Batch) or not node.handles_rows


def retargeted(node: Node, target: Target) -> Node:
    """The decoders that no step above them depends on, set for a table or for tensors."""
    if isinstance(node, Map) and (decoder := decoder_of(node)):
        return replace(node, op=replace(decoder, target=target))
    if not _ignores_values(node):
        return node
    if isinstance(work := work_of(node), DecodesValues):
        node = with_work(node, work.retargeted(target))
    return node.with_inputs(*(retargeted(child, target) for child in node.inputs))
