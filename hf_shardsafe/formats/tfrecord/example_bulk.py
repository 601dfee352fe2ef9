"""Many alike Examples at once, a column at a time.

This only ever saves time: at anything unusual it declines, and protobuf parses each record.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.plan.hashing import Integers

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # tags of the length-delimited fields 1 to 3
_BYTES, _FLOATS, _INTS = _FIRST, _SECOND, _THIRD
_FEWEST_RECORDS = 32
_MOST_FEATURES = 64
_VARINT_BYTES_AT_ONCE = 1 << 17  # keeps the temporaries in the processor's cache


class _UnusualError(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _UnusualError


def words_of(data: bytes) -> NDArray[np.uint32]:
    """The four bytes that begin at each offset."""
    return np.ndarray(len(data) - 3, "<u4", data, 0, (1,))


def _varints(words: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The varint at the start of each word, and a mask of its bytes. Each must end within its word."""
    mask = ~words & 0x80808080  # a clear top bit marks a varint's last byte
    _require(mask.all())
    mask ^= mask - 1  # all bits up to the first such mark
    words = words & mask & 0x7F7F7F7F
    # Close the gaps between the groups of 7 bits: first within each pair of bytes, then between the pairs.
    words -= (words & 0x7F007F00) >> 1
    words -= (words >> 16) * 0xC000
    return words, mask


class _Cursor:
    """Reads the same field of many messages at once. `at` holds an offset for each."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._bytes = np.frombuffer(data, np.uint8)
        self._words = words_of(data)

    def field(self, at: Integers, tag: int, end: Integers | None = None) -> tuple[Integers, Integers]:
        """Where the content of the field at each offset starts and stops. With `end`, it must reach just there."""
        _require(at.max() + 1 < len(self._words) and (self._bytes[at] == tag).all())
        lengths, mask = _varints(self._words[at + 1])
        start = at + 2 + (mask > 0xFF) + (mask > 0xFFFF) + (mask > 0xFFFFFF)  # past the tag, and 1 to 4 of length
        stop = start + lengths
        _require(end is None or (stop == end).all())
        return start, stop

    def common_text(self, start: Integers, stop: Integers) -> str:
        """The text that stands in each of these places."""
        text = self.data[start[0] : stop[0]]
        _require((stop - start == len(text)).all())
        at_every_offset = np.ndarray(len(self.data) - len(text), f"S{len(text) or 1}", self.data, 0, (1,))
        _require((at_every_offset[start] == text).all())
        return text.decode()

    def slices(self, start: Integers, stop: Integers) -> list[bytes]:
        data = self.data
        return [data[a:b] for a, b in zip(start.tolist(), stop.tolist(), strict=True)]


def _apart(values: NDArray[Any], edges: Integers) -> list[Any]:
    """The values between each two edges, as copies. A view would keep, and send to other processes, all of them."""
    if edges[1] and (np.diff(edges) == edges[1]).all():
        return list(map(np.ndarray.copy, values.reshape(-1, edges[1])))
    return [values[a:b].copy() for a, b in pairwise(edges.tolist())]


def _integers(packed: list[bytes], sizes: Integers) -> list[Any]:
    """An array for each run of packed varints."""
    step = max(1, _VARINT_BYTES_AT_ONCE * len(packed) // max(int(sizes.sum()), 1))
    arrays = []
    for first in range(0, len(packed), step):
        # With a varint before the first and padding after the last, each value is the word after an end.
        joined = b"".join([b"\0", *packed[first : first + step], b"\x80\x80\x80\x80"])
        ends = (np.frombuffer(joined, np.uint8) < 128).nonzero()[0]
        edges = np.concatenate([[0], sizes[first : first + step].cumsum()])
        counts = ends.searchsorted(edges)
        _require(counts[-1] < len(ends) and (ends[counts] == edges).all())
        values = _varints(words_of(joined)[1:].take(ends[:-1]))[0]
        arrays += _apart(values.astype(np.int64), counts)
    return arrays


def _column(cursor: _Cursor, start: Integers, stop: Integers) -> list[Any]:
    """The values of one `Feature` message of each record."""
    kind = cursor.data[start[0]]
    _require(kind in (_BYTES, _FLOATS, _INTS))
    list_start, _ = cursor.field(start, kind, stop)
    start, stop = cursor.field(list_start, _FIRST, stop)
    packed, sizes = cursor.slices(start, stop), stop - start
    if kind == _BYTES:
        return [[value] for value in packed]
    if kind == _INTS:
        return _integers(packed, sizes)
    _require(not (sizes % 4).any())
    values = np.frombuffer(b"".join(packed), "<f4").astype(np.float32, copy=False)
    return _apart(values, np.concatenate([[0], sizes.cumsum() // 4]))


def parse_examples(data: bytes, starts: Sequence[int], stops: Sequence[int]) -> list[dict[str, Any]] | None:
    """What `parse_example` gives for each of these stretches of `data`, if all have the same features in order."""
    if len(starts) < _FEWEST_RECORDS:
        return None
    cursor, end = _Cursor(data), np.array(stops, dtype=np.int64)
    names: list[str] = []
    columns = []
    try:
        at = cursor.field(np.array(starts, dtype=np.int64), _FIRST, end)[0]
        while (at < end).all():
            entry, at = cursor.field(at, _FIRST)
            _require((at <= end).all() and len(names) < _MOST_FEATURES)
            key_start, key_stop = cursor.field(entry, _FIRST)
            value = cursor.field(key_stop, _SECOND, at)
            names.append(cursor.common_text(key_start, key_stop))
            columns.append(_column(cursor, *value))
        _require(names and (at == end).all())
    except (_UnusualError, UnicodeDecodeError):
        return None
    return list(map(dict, map(zip, repeat(names), zip(*columns, strict=True))))
