"""The narrowest feature that holds every value seen, without changing any."""

from __future__ import annotations

from functools import reduce
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hf_shardsafe import compat

#: None for nothing but nulls, a dtype's name, a list of one shape, a dict of shapes, or MIXED.
Shape = Any
MIXED = "mixed"

_SCALARS = {bool: "bool", float: "float64", str: "string", bytes: "binary", type(None): None}
_INT64, _NATURAL, _UINT64 = "int64", "natural", "uint64"  # naturals fit both of the others


def shape_of(value: Any) -> Shape:
    kind = type(value)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind is int:
        return (
            MIXED if not -(2**63) <= value < 2**64 else _INT64 if value < 0 else _NATURAL if value < 2**63 else _UINT64
        )
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()} if all(type(k) is str for k in value) else MIXED
    if isinstance(value, list | tuple):
        return [reduce(merge, map(shape_of, value), None)]
    if isinstance(value, np.ndarray | np.generic):
        shape: Shape = {"U": "string", "S": "binary"}.get(value.dtype.kind) or _arrow_name(value.dtype)
        for _ in range(value.ndim):
            shape = [shape]
        return shape
    if hasattr(value, "__array__"):
        return shape_of(np.asarray(value))
    if hasattr(value, "getexif"):
        return datasets.Image()
    try:
        return datasets.Features.from_arrow_schema(pa.schema({"x": pa.infer_type([value])}))["x"].dtype
    except (pa.ArrowException, AttributeError, ValueError):
        return MIXED


def _arrow_name(dtype: np.dtype[Any]) -> str:
    try:
        return str(datasets.Features.from_arrow_schema(pa.schema({"x": pa.from_numpy_dtype(dtype)}))["x"].dtype)
    except (pa.ArrowException, ValueError):
        return MIXED


def merge(one: Shape, other: Shape) -> Shape:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: merge(one.get(key), other.get(key)) for key in {**one, **other}}
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    if all(isinstance(s, str) and s.startswith(("int", "uint", "float", _NATURAL)) for s in (one, other)):
        if _NATURAL in (one, other):
            rest = other if one == _NATURAL else one
            return rest if rest == _UINT64 else merge(_INT64, rest)
        common = np.result_type(one, other).name
        return MIXED if common.startswith("float") and "float" not in one + other else common
    return MIXED


def to_feature(shape: Shape) -> Any:
    if isinstance(shape, dict):
        return {key: to_feature(item) for key, item in shape.items()}
    if isinstance(shape, list):
        return compat.list_of(to_feature(shape[0]))
    if shape == MIXED:
        return compat.Json() if compat.Json else datasets.Value("string")
    if shape is None or isinstance(shape, str):
        return datasets.Value(_INT64 if shape == _NATURAL else shape or "null")
    return shape
