"""Where a shuffle goes. Each step chooses its rule in `on_shuffle`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from hf_shardsafe.pipeline.mix import BLEND, WITHOUT_REPLACEMENT, Mix
from hf_shardsafe.pipeline.node import Node, OnShuffle, ShuffleOptions
from hf_shardsafe.pipeline.shuffle import Shuffle, ShuffleInMemory
from hf_shardsafe.plan.hashing import derive_key


def shuffled(node: Node, options: ShuffleOptions) -> Node:
    return _RULES[node.on_shuffle](node, options)


def stay_above(node: Node, options: ShuffleOptions) -> Node:
    """`map(f, with_indices=True).shuffle()` stays as it is, since the indices must be those from before."""
    if node.is_indexed:
        return Shuffle(node, shuffle=options)
    return ShuffleInMemory(node, options.buffer_size, shuffle=options)


def move_below(node: Node, options: ShuffleOptions) -> Node:
    """`map(f).shuffle()` becomes `shuffle().map(f)`, so that the buffer holds records as they are stored."""
    return node.with_inputs(shuffled(node.inputs[0], options))


def below_and_above(node: Node, options: ShuffleOptions) -> Node:
    """`map(pack, batched=True).shuffle()` becomes `shuffle().map(pack, batched=True).shuffle()`.

    The lower one mixes the shards, and the upper one parts the rows that came out of one chunk.
    """
    return stay_above(move_below(node, options), options)


def absorb(node: Node, options: ShuffleOptions) -> Node:
    """`shuffle(seed=1).shuffle(seed=2)` becomes `shuffle(seed=2)`. Slices and unindexed shards shuffle themselves."""
    return replace(node, shuffle=options)


def each_input(node: Node, options: ShuffleOptions) -> Node:
    """`interleave([a, b]).shuffle()` becomes `interleave([a.shuffle(), b.shuffle()])`, with half a buffer each."""
    size = max(1, options.buffer_size // len(node.inputs))
    inputs = []
    for number, child in enumerate(node.inputs):
        seed = derive_key(options.seed, number) >> 11  # JSON holds 53 bits
        inputs.append(shuffled(child, replace(options, seed=seed, buffer_size=size)))
    return node.with_inputs(*inputs)


def blend_inputs(node: Node, options: ShuffleOptions) -> Node:
    """`concatenate([a, b]).shuffle()` becomes a random interleave of `a.shuffle()` and `b.shuffle()`, each row once."""
    strategy = BLEND if node.is_indexed else WITHOUT_REPLACEMENT
    return Mix(each_input(node, options).inputs, None, strategy, shuffle=options, version=node.version)


_RULES: dict[OnShuffle, Callable[[Node, ShuffleOptions], Node]] = {
    OnShuffle.STAY_ABOVE: stay_above,
    OnShuffle.MOVE_BELOW: move_below,
    OnShuffle.BELOW_AND_ABOVE: below_and_above,
    OnShuffle.ABSORB: absorb,
    OnShuffle.EACH_INPUT: each_input,
    OnShuffle.BLEND_INPUTS: blend_inputs,
}


def inherited_shuffle(node: Node) -> ShuffleOptions | None:
    """The shuffle below a step that fixes its order, with a buffer of about as many records."""
    if not (shuffles := node.shuffles()):
        return None
    records_per_row = prod(step.rows_per_batch for step in node.walk())
    return replace(shuffles[0], buffer_size=max(2, shuffles[0].buffer_size // records_per_row))
