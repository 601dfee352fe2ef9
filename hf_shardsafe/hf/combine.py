"""What `split_dataset_by_node`, `interleave_datasets` and `concatenate_datasets` do with our datasets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isclose
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.functions import Fill
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, seeded, spec_of
from hf_shardsafe.pipeline import compose
from hf_shardsafe.pipeline.node import Node


def split_by_node(dataset: Any, rank: int, world_size: int, **stock_options: Any) -> Any:
    """A split by record has the merits of both stock strategies, so it serves for either."""
    if not isinstance(dataset, StreamingDataset):
        return compat.STOCK["split"](dataset, rank=rank, world_size=world_size, **stock_options)
    return dataset.derived(spec_of(dataset, "split").split_again(rank, world_size))


def _as_stock(parts: Sequence[Any]) -> list[Any]:
    return [part.with_known_features().to_stock() if isinstance(part, StreamingDataset) else part for part in parts]


def _united(one: Any, other: Any, column: str) -> Any:
    null = datasets.Value("null")
    if one == other or null in (one, other):
        return other if one == null else one
    if isinstance(one, dict) and isinstance(other, dict):
        return {k: _united(one.get(k, null), other.get(k, null), f"{column}.{k}".lstrip(".")) for k in {**one, **other}}
    raise ShardSafeError(
        f"The features can't be aligned: '{column}' is {one} in one dataset and {other} in another. "
        "Give them one type with features= or cast_column."
    )


def _combined(parts: Sequence[StreamingDataset], join: Callable[[list[Node]], Node], info: Any, split: Any) -> Any:
    specs = [spec_of(part, "combine") for part in parts]
    if len({spec.whole_split for spec in specs}) > 1:
        found = [spec.whole_split for spec in specs]
        raise ShardSafeError(f"Datasets must be split by node alike before they are combined, but have {found}.")
    if len({spec.split for spec in specs}) > 1:
        specs = [spec.bound() for spec in specs]
    features: dict[str, Any] = {}
    for part, spec in zip(parts, specs, strict=True):
        if not spec.borrowed:
            features = _united(features, dict(part.with_known_features().features), "")
    united = datasets.Features(features)

    def filled(spec: DatasetSpec) -> Node:
        if spec.features is not None and spec.features.keys() == united.keys():
            return spec.node
        if spec.untouched and not spec.selects:
            return spec.redecoded(lambda op: replace(op, features=united)).node
        return compose.mapped(spec.node, Fill(tuple(united)))

    first = specs[0]
    spec = replace(
        first.with_features(united) if united else first,
        node=join(list(map(filled, specs))),
        format=first.format if len({spec.format for spec in specs}) == 1 else None,
        asked_remainder=next((spec.asked_remainder for spec in specs if spec.asked_remainder), None),
        batch_size=next((spec.batch_size for spec in specs if spec.batch_size), None),
        media_encoded=any(spec.media_encoded for spec in specs),
        share_scan=any(spec.share_scan for spec in specs),
        token_per_repo_id={repo: token for spec in specs for repo, token in (spec.token_per_repo_id or {}).items()},
    )
    return StreamingDataset(spec, info or datasets.DatasetInfo.from_merge([p.stored_info() for p in parts]), split)


def concatenate(dsets: Sequence[Any], info: Any = None, split: Any = None, axis: int = 0) -> Any:
    if axis or not all(isinstance(part, StreamingDataset) for part in dsets):
        return compat.STOCK["concatenate"](_as_stock(dsets), info=info, split=split, axis=axis)
    return _combined(dsets, compose.concatenated, info, split)


def interleave(
    parts: Sequence[Any],
    probabilities: Sequence[float] | None = None,
    seed: Any = None,
    info: Any = None,
    split: Any = None,
    stopping_strategy: str = "first_exhausted",
) -> Any:
    if not all(isinstance(part, StreamingDataset) for part in parts):
        options = {"info": info, "split": split, "stopping_strategy": stopping_strategy}
        return compat.STOCK["interleave"](_as_stock(parts), probabilities, seed, **options)
    weights = None if probabilities is None else tuple(map(float, probabilities))
    if weights is not None and (
        len(weights) != len(parts) or min(weights) < 0 or not isclose(sum(weights), 1, abs_tol=1e-6)
    ):
        raise ShardSafeError(f"probabilities must be one number for each dataset and sum to 1, not {probabilities}.")
    draws = seeded(seed, None, 1) if weights else None
    return _combined(parts, lambda nodes: compose.interleaved(nodes, weights, stopping_strategy, draws), info, split)


def install() -> None:
    """These only act on our datasets, so they are put in place whenever one is made."""
    for purpose, hook in (("split", split_by_node), ("interleave", interleave), ("concatenate", concatenate)):
        setattr(*compat.HOOKS[purpose], hook)
