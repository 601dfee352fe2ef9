"""Giving a value the feature that the user declared for it, which counts for more than the member's extension.

For example, `.cls` is usually an integer, but as a string `007` stays "007", and as a float `0.25` can be read.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature
from hf_shardsafe.decode.conform import fitter
from hf_shardsafe.decode.media import MediaCodec
from hf_shardsafe.decode.members import NPY_START, Decoder, load_json, load_npy

_BOOLEANS = {"true": True, "false": False}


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


def stored_decoder(feature: Feature, codec: MediaCodec | None) -> Convert | None:
    """Decodes a value that Arrow has stored under this feature. None if it needs no decoding.

    Without `codec`, media stays encoded.
    """
    if codec is None:
        feature = compat.visit_features(feature, _left_encoded)
    if not compat.require_decoding(feature):
        return None
    if codec and isinstance(compat.element_of(feature) or feature, compat.MEDIA):
        return partial(codec.decode_within, feature)
    return _nested_converter(feature, lambda value: value, codec or MediaCodec())


def _left_encoded(feature: Feature) -> Feature | None:
    return type(feature)(decode=False) if isinstance(feature, compat.MEDIA) else None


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


def _load_word(data: bytes) -> str:
    """A label or an id, without the line end that `echo` leaves."""
    return data.decode("utf-8-sig").strip()


def _load_scalar(data: bytes) -> int | float | str:
    word = _load_word(data)
    for parse in (int, float):
        with suppress(ValueError):
            return parse(word)
    return word


def _load_boolean(data: bytes) -> object:
    return _BOOLEANS.get(_load_word(data).lower(), _load_scalar(data))


def _load_label(data: bytes) -> int | str:
    """A class's number, or its name."""
    try:
        return int(data)
    except ValueError:
        word = _load_word(data)
    return int(word) if word.isdecimal() else word


SCALAR_DECODERS = (_load_word, _load_scalar, _load_boolean, _load_label)


def _load_structure(data: bytes) -> Any:
    return load_npy(data) if data.startswith(NPY_START) else load_json(data)


def _is_structure(feature: Feature) -> bool:
    return isinstance(feature, dict | list) or hasattr(feature, "feature") or hasattr(feature, "shape")


def decoder_for(feature: Feature, usual: Decoder | None) -> Decoder | None:
    """The decoder that suits a declared feature, given the extension's `usual` one. None leaves the bytes alone."""
    dtype: str = feature.dtype if isinstance(feature, datasets.Value) else ""
    if "binary" in dtype:
        return None
    if "string" in dtype:
        if usual is int:
            return _load_word
        return bytes.decode if usual is load_json else usual
    if usual not in (None, int, bytes.decode):  # a format that says what its values are, or the user's own decoder
        return usual
    if isinstance(feature, compat.MEDIA):
        return None if usual is int else usual
    if dtype.startswith(("int", "uint", "float")):
        return _load_scalar
    if dtype == "bool":
        return _load_boolean
    if isinstance(feature, datasets.ClassLabel):
        return usual if usual is bytes.decode else _load_label
    if _is_structure(feature) or (is_json(feature) and usual is None):
        return _load_structure
    return usual
