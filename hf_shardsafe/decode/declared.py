"""How to read a member whose feature the user declared. The feature counts for more than the extension.

For example, `.cls` is usually an integer, but as a string `007` stays "007", and as a float `0.25` can be read.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.convert import is_json
from hf_shardsafe.decode.members import NPY_START, Decoder, load_json, load_npy

_BOOLEANS = {"true": True, "false": False}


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
    """`usual` is the extension's decoder. None stands for the bytes as they are."""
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
