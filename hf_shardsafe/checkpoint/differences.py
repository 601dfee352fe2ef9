"""Sentences for the log that say how today's steps and weights differ from those of a saved run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import prod

from hf_shardsafe.checkpoint.matching import paths_to_sources
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.pipeline.source import Source

_WEIGHTS_NAMED = 5
#: What users call a step, by its label. The braces take its settings.
_CALLS = {
    "filter": "filter()",
    "chunks": "a step that takes {} rows at a time",
    "batch": "batch({})",
    "groups": "batch(by_column=...)",
    "buckets": "bucket_batches()",
    "packed_tokens": "token_blocks()",
    "token_blocks": "token_blocks({}, {})",
    "ration": "take({})",
}


def _call(step: Node) -> str:
    """How a user would name a step. Empty for one that users do not write themselves, or that cannot have changed."""
    if isinstance(step, Source | Shuffle):
        return f"shuffle(buffer_size={step.shuffle.buffer_size})" if step.shuffle else ""
    if isinstance(step, Mix):
        return f"a mix ({step.strategy})"
    if isinstance(step, Repeat):
        return f"repeat({step.times})"
    if isinstance(step, Concat):
        return "concatenate_datasets()"
    return _CALLS.get(step.label, "").format(*step.settings())


def _calls_by_source(node: Node) -> dict[int, Counter[str]]:
    return {
        source.place: Counter(filter(None, map(_call, (source, *reversed(above)))))
        for source, above in paths_to_sources(node)
    }


def _only_in(these: Mapping[int, Counter[str]], those: Mapping[int, Counter[str]]) -> str:
    calls = (call for place in these if place in those for call in these[place] - those[place])
    return ", ".join(dict.fromkeys(calls))


def _weights(node: Node) -> dict[int, float]:
    """By its place, the share of each source that lies in a mix with probabilities."""
    weights = {}
    for source, above in paths_to_sources(node):
        factors = [
            step.probabilities[step.inputs.index(child)]
            for step, child in zip(above, (*above, source)[1:], strict=True)
            if isinstance(step, Mix) and step.probabilities
        ]
        if factors:
            weights[source.place] = prod(factors)
    return weights


def differences(old: Node, new: Node, name_of: Callable[[int], str]) -> Iterator[str]:
    """Both pipelines are skeletons, in which the same source has the same place. `name_of` names a source of `new`."""
    before, now = _calls_by_source(old), _calls_by_source(new)
    if removed := _only_in(before, now):
        yield f"Steps removed: {removed}."
    if added := _only_in(now, before):
        yield f"Steps added: {added}."
    if old.is_indexed and new.is_indexed and old.is_dense != new.is_dense:
        yield f"Records that fail are {'no longer' if new.is_dense else 'now'} skipped."

    old_weights = _weights(old)
    changes = [
        f"{name_of(place)} {weight:.3g}" + (f" (was {old_weights[place]:.3g})" if place in old_weights else "")
        for place, weight in _weights(new).items()
        if weight != old_weights.get(place)
    ]
    if changes:
        more = f", and {len(changes) - _WEIGHTS_NAMED} more" if len(changes) > _WEIGHTS_NAMED else ""
        yield f"New weights, by each source's first shard: {', '.join(changes[:_WEIGHTS_NAMED])}{more}."
    elif old_weights and not _weights(new) and len(now) > 1:
        yield "The sources no longer have weights."
