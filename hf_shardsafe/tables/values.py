"""Python values of a known shape in Arrow columns that Parquet can store too.

Where no Arrow type holds all values (a number here, a string there), that part is stored as JSON text.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.convert import is_json
from hf_shardsafe.decode.inference import LONG, MIXED, Shape, merge, shape_of, to_feature
from hf_shardsafe.errors import ShardSafeError, printable

#: An object with more keys than this uses them as data (a map from ids to scores), and is no struct.
_MOST_KEYS = 512


def _bounded(shape: Shape) -> Shape:
    if isinstance(shape, dict):
        return {key: _bounded(item) for key, item in shape.items()} if len(shape) <= _MOST_KEYS else MIXED
    return [_bounded(shape[0])] if isinstance(shape, list) else shape


def common_shape(shapes: Iterable[Shape]) -> Shape:
    common = previous = None
    for shape in shapes:
        if shape != previous:
            common, previous = _bounded(merge(common, shape)), shape
    return common


def common_columns(tables: Iterable[Mapping[str, Shape]]) -> dict[str, Shape]:
    """The shapes that hold the columns of all the tables."""
    columns: dict[str, Shape] = {}
    for shapes in tables:
        if shapes != columns:
            columns.update({name: common_shape([columns.get(name), shape]) for name, shape in shapes.items()})
    return columns


def holds_json_text(shape: Shape) -> bool:
    if isinstance(shape, dict):
        return not shape or any(map(holds_json_text, shape.values()))
    return holds_json_text(shape[0]) if isinstance(shape, list) else bool(shape == MIXED)


def _with_json_as(shape: Shape, replacement: str) -> Shape:
    if shape in (MIXED, {}):  # Parquet has no struct without fields
        return replacement
    if isinstance(shape, dict):
        return {key: _with_json_as(item, replacement) for key, item in shape.items()}
    return [_with_json_as(shape[0], replacement)] if isinstance(shape, list) else shape


def stored_shape(shape: Shape) -> Shape:
    """The shape as a published table records it, which does not tell long integers from others."""
    if isinstance(shape, dict):
        return {key: stored_shape(item) for key, item in shape.items()}
    return [stored_shape(shape[0])] if isinstance(shape, list) else shape and shape.removeprefix(LONG)


def feature_of(shape: Shape) -> Any:
    """The feature for a shape. JSON text is a `Json` feature, or a string where `datasets` has none."""
    return to_feature(_with_json_as(shape, MIXED))


class _ExactJson(compat.Json or object):  # type: ignore[misc]
    """A `Json` feature that gives back what was stored. The parser of `datasets` rounds floats and long integers."""

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Any:
        return None if example_data is None else json.loads(example_data)

    def __eq__(self, other: object) -> bool:
        return is_json(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return repr(datasets.Json(self.decode))


def with_exact_json(features: datasets.Features) -> datasets.Features:
    """Equal features, whose `Json` values are decoded with all their digits."""

    def exact(feature: Any) -> Any:
        return _ExactJson() if is_json(feature) and feature.decode else feature

    return datasets.Features(compat.visit_features(dict(features), exact))


def stored_type(shape: Shape) -> pa.DataType:
    plain = datasets.Features({"value": to_feature(_with_json_as(shape, "string"))})
    return plain.arrow_schema.field(0).type


def _converted(value: Any, shape: Shape, convert: Any) -> Any:
    if value is None:
        return None
    if shape in (MIXED, {}):
        return convert(value)
    if isinstance(shape, dict):
        return {key: _converted(item, shape[key], convert) for key, item in value.items()}
    return [_converted(item, shape[0], convert) for item in value] if isinstance(shape, list) else value


def to_array(values: Sequence[Any], shape: Shape) -> pa.Array:
    if holds_json_text(shape):
        values = [_converted(value, shape, json.dumps) for value in values]
    return pa.array(values, stored_type(shape))


def from_array(array: pa.Array | pa.ChunkedArray, shape: Shape) -> list[Any]:
    values: list[Any] = array.to_pylist()
    return [_converted(value, shape, json.loads) for value in values] if holds_json_text(shape) else values


def infer_array(values: Sequence[Any]) -> tuple[pa.Array, Shape]:
    shape = common_shape(map(shape_of, values))
    try:
        return to_array(values, shape), shape
    except (pa.ArrowException, UnicodeError, OverflowError):  # such as a lone surrogate
        return to_array(values, MIXED), MIXED


def reshaped(table: pa.Table, own: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> dict[str, Any]:
    """The table's columns in the `wanted` shapes, which hold its `own`."""
    columns = {}
    for name, shape in wanted.items():
        if name not in own:
            columns[name] = pa.nulls(len(table), stored_type(shape))
        elif own[name] == shape and table[name].type == stored_type(shape):  # equal shapes may differ in order
            columns[name] = table[name]
        else:
            try:
                columns[name] = to_array(from_array(table[name], own[name]), shape)
            except pa.ArrowInvalid as error:
                cause = f"The published field '{name}' cannot be united with that of the other shards ({error})."
                fix = "Run `hf-shardsafe index --metadata --force` on all the shards at once."
                raise ShardSafeError(printable(f"{cause} {fix}")) from None
    return columns


def with_features(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The same values under the `arrow_schema` of some features, which `datasets` then reads from the table."""
    return pa.Table.from_arrays([table[field.name].cast(field.type) for field in schema], schema=schema)
