"""What `split_dataset_by_node`, `interleave_datasets` and `concatenate_datasets` do with our datasets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isclose
from typing import Any
from weakref import WeakSet

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf.dataset.row_methods import RowMethods
from hf_shardsafe.hf.dataset.spec import DatasetSpec, seeded
from hf_shardsafe.hf.stock_source import adopted
from hf_shardsafe.hf.transforms.batched import MapBatches
from hf_shardsafe.hf.transforms.cast import DecodeRawMedia
from hf_shardsafe.hf.transforms.columns import Fill
from hf_shardsafe.hf.transforms.decoders import codec_of, decoders_in, is_untouched, selects_fields, with_decoders
from hf_shardsafe.hf.transforms.functions import MapRows
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import Node, work_of

#: All our datasets in this process.
_ALIVE: WeakSet[RowMethods] = WeakSet()


def split_by_node(dataset: Any, rank: int, world_size: int, *args: Any, **options: Any) -> Any:
    if not isinstance(dataset, RowMethods):
        return compat.STOCK["split"](dataset, rank, world_size, *args, **options)
    options.pop("strategy", None)  # a split by record has the merits of both stock strategies
    if _mention_unknown("split_dataset_by_node", args, options):
        return compat.STOCK["split"](*_as_stock([dataset]), rank, world_size, *args, **options)
    return dataset.derived(dataset._spec.split_again(rank, world_size))


def _mention_unknown(function: str, args: Sequence[object], options: Mapping[str, object]) -> bool:
    """Whether a later release of `datasets` has passed an argument that only the stock function can honour."""
    if args or options:
        warn(
            f"hf_shardsafe does not know the argument(s) {list(options) or len(args)} of {function}, so it gives a "
            "stock dataset. Equal steps and exact resuming end there. A newer hf_shardsafe may know them."
        )
    return bool(args or options)


def _any_ours(parts: Sequence[object]) -> bool:
    return any(isinstance(part, RowMethods) for part in parts)


def _as_stock(parts: Sequence[Any]) -> list[Any]:
    return [part.with_known_features().to_stock() if isinstance(part, RowMethods) else part for part in parts]


def _united(one: Any, other: Any, column: str) -> Any:
    null = datasets.Value("null")
    if one == other or null in (one, other):
        return other if one == null else one
    for kind in ("string", "binary"):  # pandas and Polars store the large kind, whose values are the same
        if (large := datasets.Value(f"large_{kind}")) in (one, other) and datasets.Value(kind) in (one, other):
            return large
    if isinstance(one, dict) and isinstance(other, dict):
        return {k: _united(one.get(k, null), other.get(k, null), f"{column}.{k}".lstrip(".")) for k in {**one, **other}}
    raise ShardSafeError(
        f"The features can't be aligned: '{column}' is {one} in one dataset and {other} in another. "
        "Give them one type with features= or cast_column."
    )


def _with_typed_media(spec: DatasetSpec) -> DatasetSpec:
    """As in stock, what a `map` has returned for a column of media is decoded, so that all parts give one type."""
    features = spec.features or {}
    media = {name: one for name, one in features.items() if isinstance(one, compat.MEDIA) and one.decode}
    has_function = any(isinstance(work_of(step), MapRows | MapBatches) for step in spec.node.walk())
    if not media or not has_function or spec.format or spec.media_encoded:
        return spec
    most_lenient = max(decoders_in(spec.node), key=lambda decoder: decoder.skips, default=None)
    decode = DecodeRawMedia(media, None, codec_of(spec.node, spec.token_per_repo_id), most_lenient)
    return replace(spec, node=mapped(spec.node, decode))


def _combined(parts: Sequence[Any], join: Callable[[tuple[Node, ...]], Node], info: Any, split: Any) -> Any:
    ours = next(type(part) for part in parts if isinstance(part, RowMethods))
    parts = [adopted(part, ours) for part in parts]
    specs = [_with_typed_media(part._spec) for part in parts]
    if len({spec.whole_split for spec in specs}) > 1:
        found = [tuple(spec.whole_split) for spec in specs]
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
        if is_untouched(spec.node) and not selects_fields(spec.node):
            return with_decoders(spec.node, lambda op: replace(op, features=united))
        return mapped(spec.node, Fill(tuple(united)))

    first = specs[0]
    spec = replace(
        first.with_features(united) if united else first,
        node=join(tuple(map(filled, specs))),
        format=first.format if len({spec.format for spec in specs}) == 1 else None,
        asked_remainder=next((spec.asked_remainder for spec in specs if spec.asked_remainder), None),
        batch_size=next((spec.batch_size for spec in specs if spec.batch_size), None),
        media_encoded=any(spec.media_encoded for spec in specs),
        share_scan=any(spec.share_scan for spec in specs),
        token_per_repo_id={repo: token for spec in specs for repo, token in (spec.token_per_repo_id or {}).items()},
    )
    return ours(spec, info or datasets.DatasetInfo.from_merge([p.stored_info() for p in parts]), split)


def concatenate(
    dsets: Sequence[Any], info: Any = None, split: Any = None, axis: int = 0, *args: Any, **options: Any
) -> Any:
    if axis and _any_ours(dsets):
        warn(
            "concatenate_datasets(axis=1) gives a stock dataset, which every reader must go through whole. "
            "To add columns and keep splitting by record, use hf_shardsafe.join."
        )
    if axis or not _any_ours(dsets) or _mention_unknown("concatenate_datasets", args, options):
        return compat.STOCK["concatenate"](_as_stock(dsets), info, split, axis, *args, **options)
    return _combined(dsets, Concat, info, split)


def interleave(
    datasets: Sequence[Any],
    probabilities: Sequence[float] | None = None,
    seed: Any = None,
    info: Any = None,
    split: Any = None,
    stopping_strategy: str = "first_exhausted",
    *args: Any,
    **options: Any,
) -> Any:
    if not _any_ours(datasets) or _mention_unknown("interleave_datasets", args, options):
        known = probabilities, seed, info, split, stopping_strategy
        return compat.STOCK["interleave"](_as_stock(datasets), *known, *args, **options)
    weights = None if probabilities is None else tuple(map(float, probabilities))
    if weights is not None and (
        len(weights) != len(datasets) or min(weights) < 0 or not isclose(sum(weights), 1, abs_tol=1e-6)
    ):
        raise ShardSafeError(f"probabilities must be one number for each dataset and sum to 1, not {probabilities}.")
    draws = seeded(seed, None, 1) if weights else None
    return _combined(datasets, lambda nodes: Mix(nodes, weights, stopping_strategy, shuffle=draws), info, split)


HOOKS: dict[str, Callable[..., Any]] = {"split": split_by_node, "interleave": interleave, "concatenate": concatenate}


def install() -> None:
    """Put the hooks in place of the stock functions, to which they pass on any dataset that is not ours."""
    for purpose, hook in HOOKS.items():
        setattr(*compat.HOOKS[purpose], hook)


def install_for(dataset: RowMethods) -> None:
    """Install the hooks, and keep them for as long as `dataset` lives."""
    _ALIVE.add(dataset)
    install()


def uninstall_if_unused() -> None:
    """Put the stock functions back, unless one of our datasets is alive, which they would split unevenly."""
    if _ALIVE:
        return
    for purpose, hook in HOOKS.items():
        if getattr(*compat.HOOKS[purpose]) is hook:  # or it is another library's by now
            setattr(*compat.HOOKS[purpose], compat.STOCK[purpose])
