"""Giving a value the feature that the user chose for it."""

from __future__ import annotations

from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature
from hf_shardsafe.decode.conform import fitter
from hf_shardsafe.decode.media import MediaCodec


def as_lists(value: Any) -> Any:
    """Arrays as stock rows have them: a list along the first axis."""
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value.item()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, list) else value


def is_json(feature: Feature) -> bool:
    return compat.Json is not None and isinstance(feature, compat.Json)


def converter(feature: Feature, codec: MediaCodec | None) -> Convert:
    """Raises MisfitError for a value that the feature cannot hold. Without `codec`, media stays encoded."""
    fit = fitter(feature, declared=True)
    if getattr(feature, "shape", None):
        return lambda value: value if value is None else np.array(fit(value), feature.dtype)
    if not compat.require_decoding(feature):
        return fit
    if codec is None:
        return (lambda value: value) if is_json(feature) else fit
    if isinstance(compat.element_of(feature) or feature, compat.MEDIA):
        return lambda value: codec.decode_within(feature, fit(value))
    return _nested_converter(feature, fit, codec)


def _nested_converter(feature: Feature, fit: Convert, codec: MediaCodec) -> Convert:
    """The codec decodes the images, and `datasets` all else that needs it, such as Json."""

    def without_image_decoding(inner: Feature) -> Feature | None:
        return datasets.Image(decode=False) if isinstance(inner, datasets.Image) else None

    rest = datasets.Features({"value": feature})
    if not _has_dict_of_lists(feature):
        rest = datasets.Features(compat.visit_features(dict(rest), without_image_decoding))

    def convert(value: Any) -> Any:
        decoded = rest.decode_example({"value": fit(value)}, token_per_repo_id=codec.token_per_repo_id)
        return codec.decode_within(feature, decoded["value"])

    return convert


def _has_dict_of_lists(feature: Feature) -> bool:
    """Whether it has datasets 3's Sequence of a dict, which `MediaCodec` does not look into."""
    if isinstance(feature, dict):
        return any(map(_has_dict_of_lists, feature.values()))
    element = compat.element_of(feature)
    return hasattr(feature, "feature") if element is None else _has_dict_of_lists(element)
