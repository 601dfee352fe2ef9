"""Another block size for stored tokens that were counted ahead: the tokens of the unread blocks are cut anew."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hf_shardsafe.checkpoint.outline import OpaqueStub
from hf_shardsafe.pipeline.indexed import NodeRead, UnreadIndexes, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.resumed.rest import Rest
from hf_shardsafe.pipeline.shuffle import Shuffle, shuffled
from hf_shardsafe.plan.runs import WHOLE, Span
from hf_shardsafe.plan.schedule import Read
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.token_blocks import TokenBlocks


def _below_shuffle(node: Node) -> Node:
    return node.child if isinstance(node, Shuffle) else node


def with_saved_block_size(anchor: Node, old: Node) -> Node:
    """Today's `anchor` with the block size of the saved step `old`, whose positions count blocks of that size."""
    saved, blocks = _below_shuffle(old), _below_shuffle(anchor)
    if not isinstance(saved, OpaqueStub) or not isinstance(blocks, TokenBlocks):
        return anchor
    _, size = saved.traits.settings
    return replace(blocks, shape=replace(blocks.shape, size=int(size)))


def _token_runs(read: NodeRead) -> Iterator[Span]:
    node, context, scope, start, stop = read
    if isinstance(node, TokenBlocks):
        yield from node.tokens_of(start, stop)
        return
    for below in by_index(node).input_reads(context, scope, start, stop):
        yield from _token_runs(below)


def with_todays_block_size(rest: Rest, anchor: Node, context: Context) -> Rest:
    """The same tokens in blocks of the size that `anchor` gives, less those after the last whole one."""
    saved, today = _below_shuffle(rest.child), _below_shuffle(anchor)
    if not isinstance(saved, TokenBlocks) or not isinstance(today, TokenBlocks) or saved.shape == today.shape:
        return rest
    runs: list[Span] = []
    for start, stop in sorted(_token_runs(NodeRead(rest, context, WHOLE, 0, rest.length(context.session)))):
        if runs and runs[-1][1] == start:
            start, _ = runs.pop()
        runs.append((start, stop))
    blocks = replace(saved, shape=today.shape, token_runs=tuple(runs))
    length = blocks.length(context.session)
    positions = (UnreadIndexes((Read((0, length), 0, length),)),) if length else ()
    return replace(rest, child=shuffled(blocks, anchor.shuffle) if anchor.shuffle else blocks, positions=positions)
