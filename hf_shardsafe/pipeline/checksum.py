"""Checksums of values and of rows, which tell whether a step gives the same rows when it runs again."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from math import ceil
from typing import Any

import numpy as np
import orjson
import xxhash

from hf_shardsafe.pipeline.held_rows import peeked
from hf_shardsafe.pipeline.origin import Origin
from hf_shardsafe.pipeline.streaming import Element, Row

_ROWS_SAMPLED = 8


def content_checksum(value: Any, running: int = 0) -> int:
    """Of text, bytes, numbers, arrays, images, and lists and dicts of those, less any `__url__`.

    Raises TypeError for an object whose content cannot be read.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            running = running if key == "__url__" else content_checksum(item, running)
        return running
    if isinstance(value, list | tuple):
        if all(type(item) in (int, float) for item in value):
            return zlib.crc32(repr(value).encode(), running)
        for item in value:
            running = content_checksum(item, running)
        return running
    if value is None or isinstance(value, str | int | float):
        return zlib.crc32(repr(value).encode(), running)
    if isinstance(value, bytes):
        return zlib.crc32(value, running)
    if (array := np.asarray(value)).dtype.hasobject:  # arrays, tensors and images are not
        raise TypeError
    return zlib.crc32(array.tobytes(), running)


def _record_name(row: Element) -> str | None:
    """What tells the row's record from others, if the row stands for one record.

    A key counts the same with and without an origin, since later steps decide whether rows have one.
    """
    origin = getattr(row, "origin", None)
    if origin and (len(origin) < len(Origin._fields) or origin.part is None):
        _, key, offset, *_ = origin
        return key or f"at {offset}"
    if not isinstance(row := peeked(row), dict):  # a record that is not decoded yet
        return f"{getattr(row, 'key', '')} at {getattr(row, 'offset', '')}"
    key = dict.get(row, "__key__")
    return str(key) if isinstance(key, str | int | list) else None


def is_text_or_tokens(value: Element) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], str | int)
    is_flat_integer_array = getattr(value, "ndim", 0) == 1 and "int" in str(value.dtype)
    return isinstance(value, str | int) or is_flat_integer_array


def _digest(value: Any) -> int:
    """Of bytes, an array, a tensor or an image. Raises for any other object."""
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    # NumPy would take a video's decoder for a sequence, and decode every frame.
    is_array = hasattr(value, "__array__") or hasattr(type(value), "__array_interface__")
    if not is_array or (array := np.asarray(value)).dtype.hasobject:
        raise TypeError
    return xxhash.xxh3_64_intdigest(array.tobytes())


def _stand_in(value: Any) -> object:
    """For what JSON cannot hold. An object that does not show its content counts as different every time."""
    with suppress(TypeError, ValueError, RuntimeError):
        return _digest(value)
    return repr(value)


def row_checksum(row: Element, running: int = 0, *, by_text: bool = False) -> int:
    """Of a row that may not be the only one of its record. Where it has a key, random augmentation does not count."""
    name = _record_name(row)
    columns = dict.items(row) if isinstance(row := peeked(row), dict) else ()
    values = [value for column, value in columns if column != "__url__"]
    if name is not None or by_text:
        values = [name, *filter(is_text_or_tokens, values)]
    try:
        return zlib.crc32(orjson.dumps(values, _stand_in, orjson.OPT_NON_STR_KEYS), running)
    except TypeError:  # such as an integer of over 64 bits
        return zlib.crc32(ascii(values).encode(), running)


def fingerprint(rows: Sequence[Element]) -> int:
    """Tells one making of a chunk from another, by all of its rows in their order."""
    names = list(map(_record_name, rows))
    if None not in names and len(set(names)) == len(names):
        return zlib.crc32(ascii(names).encode())
    texts = [row_checksum(row, by_text=True) for row in rows]
    if len(set(texts)) == len(texts):  # text and tokens tell the rows apart, so other values may be drawn anew
        return zlib.crc32(ascii(texts).encode())
    return reduce(lambda running, row: row_checksum(row, running), rows, 0)


def _without_keys(rows: Sequence[Row]) -> tuple[int, ...]:
    """A checksum of each row's values, or nothing if one of them does not show its content."""
    values = ([value for column, value in dict.items(row) if column not in ("__key__", "__url__")] for row in rows)
    try:
        return tuple(zlib.crc32(orjson.dumps(one, _digest, orjson.OPT_NON_STR_KEYS)) for one in values)
    except TypeError:
        return ()


def sample_of(rows: Sequence[Row]) -> tuple[int, ...]:
    """Checksums of a few evenly spaced rows, for `have_moved`."""
    return _without_keys(rows[:: ceil(len(rows) / _ROWS_SAMPLED)])


def have_moved(sample: tuple[int, ...], rows: Sequence[Row]) -> bool:
    """Whether the sampled values are all among `rows`, but in other places.

    `fingerprint` misses that where a function permutes its values and leaves `__key__` in place. Values that are drawn
    anew, as by augmentation, are not found again, and so do not count as moved.
    """
    return bool(sample) and sample != sample_of(rows) and set(sample) <= set(_without_keys(rows))
