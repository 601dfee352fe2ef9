"""Fitting a value to a feature. Whatever would change the value is an error."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature

Fit = Callable[[Any], Any]


class MisfitError(Exception):
    """A value does not fit its feature. `path` gathers the keys above it as the error rises."""

    def __init__(self, value: Any, expected: object) -> None:
        super().__init__()
        self.path: list[str] = []
        self._what = f"{repr(value)[:80]} does not fit {expected}"

    def __str__(self) -> str:
        return f"at '{'.'.join(self.path)}', {self._what}" if self.path else self._what


def _plain(value: Any) -> Any:
    """Tensors and numpy scalars as the values that they hold."""
    if isinstance(value, np.generic) or (hasattr(value, "__array__") and getattr(value, "ndim", 1) == 0):
        return value.item()
    return value


def _is_nan(value: object) -> bool:
    """pandas writes NaN for a missing value, also where text, a flag, a list or an object is usual."""
    return isinstance(value, float) and value != value


def _integer(value: Any, declared: bool) -> int | None:
    is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    is_digits = isinstance(value, str) and value.strip().lstrip("-").isdecimal()
    return int(value) if declared and (is_whole or is_digits) else None


def _real(value: Any, declared: bool) -> float | None:
    if type(value) is int and abs(value) < 2**1023 and float(value) == value:
        return float(value)
    try:
        return float(value) if declared and isinstance(value, bool | str) else None
    except ValueError:
        return None


def _text(value: Any, declared: bool) -> str | None:
    if not declared:
        return None
    try:
        if isinstance(value, bytes):
            return value.decode()
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
    except (UnicodeDecodeError, TypeError):
        return None


def _flag(value: Any, declared: bool) -> bool | None:
    return bool(value) if declared and isinstance(value, int | float) and value in (0, 1) else None


def _binary(value: Any, declared: bool) -> bytes | None:
    return value.encode() if declared and isinstance(value, str) else None


class _ScalarRule(NamedTuple):
    """For the dtypes that begin so: the Python type that fits, and a conversion that gives None if it cannot."""

    prefixes: tuple[str, ...]
    kind: type
    convert: Callable[[Any, bool], Any]


_SCALAR_RULES = (
    _ScalarRule(("int", "uint"), int, _integer),
    _ScalarRule(("float",), float, _real),
    _ScalarRule(("string", "large_string"), str, _text),
    _ScalarRule(("bool",), bool, _flag),
    _ScalarRule(("binary", "large_binary"), bytes, _binary),
    _ScalarRule(("null",), type(None), lambda *_: None),
)


def _scalar(feature: Feature, declared: bool) -> Fit:
    dtype: str = feature.dtype
    rule = next((rule for rule in _SCALAR_RULES if dtype.startswith(rule.prefixes)), None)
    if rule is None:  # dates, times and decimals: Arrow refuses what does not fit
        return _plain
    _, kind, convert = rule
    bounds = np.iinfo(dtype) if kind is int else None
    low, high = (int(bounds.min), int(bounds.max)) if bounds else (0, 0)
    narrow = np.dtype(dtype).type if dtype in ("float16", "float32") and not declared else None
    nan_is_missing = kind in (str, bool, bytes)

    def fit(value: Any) -> Any:
        result = value
        if type(value) is not kind:
            value = _plain(value)
            if value is None or (nan_is_missing and _is_nan(value)):
                return None
            result = value if type(value) is kind else convert(value, declared)
            if result is None:
                raise MisfitError(value, dtype)
        if bounds and not low <= result <= high:
            raise MisfitError(value, dtype)
        if narrow and float(narrow(result)) != result and not _is_nan(result):
            raise MisfitError(value, dtype)
        return result

    return fit


def _array(array: Any, dtype: np.dtype[Any], declared: bool) -> Any:
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        cast_back = cast.astype(array.dtype)
        same = np.array_equal(cast, array, equal_nan=True) and np.array_equal(cast_back, array, equal_nan=True)
    may_round = declared and dtype.kind == "f"
    if not same and not may_round:
        raise MisfitError(array, f"a list of {dtype}")
    return cast


def _sequence(element: Feature, length: int, declared: bool) -> Fit:
    fit_item = fitter(element, declared)
    numeric = isinstance(element, datasets.Value) and element.dtype.startswith(("int", "uint", "float", "bool"))
    dtype = np.dtype(element.dtype) if numeric else None

    def fit(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            if value is None or _is_nan(value):
                return None
            if hasattr(value, "__array__"):
                value = np.asarray(value)
            if not isinstance(value, np.ndarray) or not value.ndim:
                raise MisfitError(value, "a list")
        if length >= 0 and len(value) != length:
            raise MisfitError(value, f"a list of length {length}")
        if dtype is not None and isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iufb":
            return _array(value, dtype, declared)
        return [fit_item(item) for item in value]

    return fit


def _structure(feature: dict[str, Feature], declared: bool) -> Fit:
    members = [(name, fitter(member, declared)) for name, member in feature.items()]
    names = set(feature)

    def fit(value: Any) -> Any:
        if not isinstance(value, dict):
            if value is None or _is_nan(value):
                return None
            raise MisfitError(value, "an object")
        if not declared and not names.issuperset(value):
            unknown = next(key for key in value if key not in names)
            raise MisfitError(unknown, f"among the known keys {list(feature)[:20]}")
        result, name = {}, ""
        try:
            for name, fit_member in members:
                result[name] = fit_member(value.get(name))
        except MisfitError as error:
            error.path.insert(0, name)
            raise
        return result

    return fit


def _json(feature: Feature) -> Fit:
    decode = type(feature)().decode_example

    def fit(value: Any) -> Any:
        if value is None or _is_nan(value):
            return None
        try:
            text = json.dumps(value, ensure_ascii=False)
            if json.dumps(decode(text), ensure_ascii=False) == text and json.loads(text) == value:
                return text
        except (ValueError, TypeError, OverflowError):
            pass
        raise MisfitError(value, "Json, which would not give it back unchanged")

    return fit


def _encoded(feature: Feature) -> Fit:
    def fit(value: Any) -> Any:
        if value is None or (isinstance(value, dict) and value.keys() == {"path", "bytes"}):
            return value
        if isinstance(feature, compat.MEDIA) and isinstance(value, bytes):
            return {"bytes": value, "path": None}
        try:
            return feature.encode_example(compat.plain_objects(value))
        except (ValueError, TypeError, AttributeError):
            raise MisfitError(value, type(feature).__name__) from None

    return fit


def fitter(feature: Feature, declared: bool) -> Fit:
    """Gives the value as Arrow stores it. `declared`: the user chose the feature, so it selects and converts."""
    if isinstance(feature, dict):
        return _structure(feature, declared)
    if (element := compat.element_of(feature)) is not None:
        return _sequence(element, getattr(feature, "length", -1), declared)
    if isinstance(inner := getattr(feature, "feature", None), dict):
        return _structure({name: compat.list_of(member) for name, member in inner.items()}, declared)
    if isinstance(feature, datasets.Value):
        return _scalar(feature, declared)
    if compat.Json and isinstance(feature, compat.Json):
        return _json(feature)
    if shape := getattr(feature, "shape", None):  # Array2D and its kin
        nested = datasets.Value(feature.dtype)
        for length in reversed(shape):
            nested = datasets.Sequence(nested, length=-1 if length is None else length)
        return fitter(nested, declared)
    return _encoded(feature) if hasattr(feature, "encode_example") else _plain


def has_unknown_keys(value: Any, feature: Feature) -> bool:
    """Whether fitting the value to a declared feature would drop a key."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return any(key not in feature or has_unknown_keys(item, feature[key]) for key, item in value.items())
    element = compat.element_of(feature)
    return isinstance(value, list) and isinstance(element, dict) and any(has_unknown_keys(v, element) for v in value)


def storage_type(kind: pa.DataType) -> pa.DataType:
    """The type with every extension type in it replaced by what stores it."""
    if isinstance(kind, pa.BaseExtensionType):
        return storage_type(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(storage_type(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(storage_type(kind.value_type), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(storage_type(kind.value_type))
    return kind
