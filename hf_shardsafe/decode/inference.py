"""The narrowest feature that holds every value seen, without changing any."""

from __future__ import annotations

from functools import reduce
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature

#: None for nothing but nulls, a dtype's name, a list of one shape, a dict of shapes, a media feature, or MIXED.
Shape = Any
MIXED = "mixed"

_SCALARS = {bool: "bool", str: "string", bytes: "binary", type(None): None}
_INT64, _UINT64, _FLOAT64 = "int64", "uint64", "float64"
#: Integers that fit both int64 and uint64.
_NATURAL = "natural"
#: Stands before the shape of integers that a float would round.
LONG = "long "
#: Nothing but NaN, which is a float among numbers, and pandas' missing value among anything else.
_NAN = "nan"


def shape_of(value: Any) -> Shape:
    """What a value holds. For example, `{"a": [1.5]}` gives `{"a": ["float64"]}`."""
    kind = type(value)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind is float:
        return _FLOAT64 if value == value else _NAN
    if kind is int:
        return _integer_shape(value)
    if isinstance(value, dict):
        if any(type(key) is not str for key in value):
            return MIXED
        return {key: shape_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [reduce(merge, map(shape_of, value), None)]
    if isinstance(value, np.ndarray | np.generic):
        return _array_shape(value)
    if hasattr(value, "__array__"):
        return _array_shape(np.asarray(value))
    if hasattr(value, "getexif"):
        return datasets.Image()
    try:
        return _dtype_name(pa.infer_type([value]))
    except (pa.ArrowException, AttributeError, ValueError):
        return MIXED


def _integer_shape(value: int) -> str:
    if not -(2**63) <= value < 2**64:
        return MIXED
    shape = _INT64 if value < 0 else _NATURAL if value < 2**63 else _UINT64
    return LONG + shape if abs(value) > 2**53 else shape


def _array_shape(array: np.ndarray[Any, Any] | np.generic) -> Shape:
    shape: Shape = {"U": "string", "S": "binary"}.get(array.dtype.kind)
    try:
        shape = shape or _dtype_name(pa.from_numpy_dtype(array.dtype))
    except (pa.ArrowException, ValueError):
        shape = MIXED
    for _ in range(array.ndim):
        shape = [shape]
    return shape


def _dtype_name(kind: pa.DataType) -> str:
    return str(datasets.Features.from_arrow_schema(pa.schema({"x": kind}))["x"].dtype)


def _is_number(shape: Shape) -> bool:
    return isinstance(shape, str) and shape.startswith(("int", "uint", "float", _NATURAL, LONG))


def merge(one: Shape, other: Shape) -> Shape:
    """The narrowest shape that holds both."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if _NAN in (one, other):
        rest = other if one == _NAN else one
        return merge(_FLOAT64, rest) if _is_number(rest) else rest
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: merge(one.get(key), other.get(key)) for key in {**one, **other}}
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    return _merge_numbers(one, other) if _is_number(one) and _is_number(other) else MIXED


def _merge_numbers(one: str, other: str) -> Shape:
    if one.startswith(LONG) or other.startswith(LONG):
        common = merge(one.removeprefix(LONG), other.removeprefix(LONG))
        return MIXED if common == MIXED or common.startswith("float") else LONG + common
    if _NATURAL in (one, other):
        rest = other if one == _NATURAL else one
        return rest if rest == _UINT64 else merge(_INT64, rest)
    common = np.result_type(one, other).name
    # numpy joins int64 and uint64 as float64, which would round them.
    integers_as_float = common.startswith("float") and "float" not in one + other
    return MIXED if integers_as_float else common


def to_feature(shape: Shape) -> Feature:
    if isinstance(shape, dict):
        return {key: to_feature(item) for key, item in shape.items()}
    if isinstance(shape, list):
        return compat.list_of(to_feature(shape[0]))
    if shape == MIXED:
        return compat.Json() if compat.Json else datasets.Value("string")
    if shape is None or isinstance(shape, str):
        shape = shape and shape.removeprefix(LONG)
        return datasets.Value({None: "null", _NATURAL: _INT64, _NAN: _FLOAT64}.get(shape, shape))
    return shape
