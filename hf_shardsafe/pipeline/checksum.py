"""A number that stands for a value, where the value itself cannot be kept."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np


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
