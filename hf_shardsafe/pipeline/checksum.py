"""Checksums of rows, which tell whether a step gives the same rows when it runs again.

Rows in flight are saved as where they came from, and made again after a resume or when they change hands. If that
gives other rows, the reader says so, and the loader stops moving rows for the rest of the epoch.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_shardsafe.errors import warn
from hf_shardsafe.pipeline.held_rows import brought_back
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.reader.context import Context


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


_ROWS_SAMPLED = 4


def _record_key(row: Element) -> str | None:
    if not isinstance(row, dict):
        return None
    if (origin := origin_of(row)) and origin.part is None and origin.key:
        return origin.key
    key = dict.get(row, "__key__")
    return key if isinstance(key, str) else None


def _is_text_or_tokens(value: Element) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], str | int)
    is_flat_integer_array = getattr(value, "ndim", 0) == 1 and "int" in str(value.dtype)
    return isinstance(value, str | int) or is_flat_integer_array


def _identity(row: Element, *, is_new: bool) -> object:
    """Random augmentation changes a row's pixels or samples without making it another row."""
    try:
        values = {name: value for name, value in dict.items(row) if is_new or _is_text_or_tokens(value)}
        return _record_key(row) or content_checksum(values)
    except (TypeError, ValueError, RuntimeError):
        return None


def fingerprint(inputs: Sequence[Element], outputs: Sequence[Element]) -> int:
    """Tells one making of a chunk from another. As many outputs as inputs, with no keys, count as those inputs."""
    is_new = len(inputs) != len(outputs)
    rows = outputs if is_new or _record_key(brought_back(outputs[0])) else inputs
    sample = [rows[(len(rows) - 1) * part // (_ROWS_SAMPLED - 1)] for part in range(_ROWS_SAMPLED)]
    return content_checksum([len(rows), *(_identity(brought_back(row), is_new=is_new) for row in sample)])


def _findings(context: Context) -> list[str]:
    return context.session.once("unrepeatable", list)


def note_unrepeatable(context: Context, step: str, effect: str) -> None:
    if not _findings(context):
        warn(
            f"{step}, or a step before it, gave other rows when it was run again for a resume or to even out the "
            f"ranks. {effect}, and ranks no longer take over each other's rows in this epoch. Draw random numbers in "
            "map(seed=0), and keep nothing between calls."
        )
    _findings(context).append(step)


def found_unrepeatable(context: Context) -> bool:
    return bool(_findings(context))
