"""Finding restart points inside gzip members. Only this takes `indexed_gzip`; reading from them does not."""

from __future__ import annotations

import os
import struct
import tempfile
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import IO, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from hf_shardsafe.formats.restart_points import WINDOW_BYTES, RestartPoint, aligned

#: The export format of indexed_gzip, as its zran.h describes it.
_EXPORT_HEADER = struct.Struct("<5sBxQQIII")
_EXPORTED_POINT = struct.Struct("<QQB?")
_WIDEST_SPACING = 64 << 20  # the library sets aside four times this
_TRIAL_BYTES = 4 * WINDOW_BYTES
_PIECE_BYTES = 1 << 20

_PLACES = np.arange(WINDOW_BYTES)
_LOW_BYTES = (_PLACES & 255).astype(np.uint8).tobytes()
_INVERTED_LOW_BYTES = (~_PLACES & 255).astype(np.uint8).tobytes()
_HIGH_BYTES = (_PLACES >> 8).astype(np.uint8).tobytes()


class _Boundary(NamedTuple):
    point: RestartPoint
    window: bytes


@cache
def can_find_blocks() -> bool:
    return find_spec("indexed_gzip") is not None


def find_blocks(path: str, spacing: int, inflated_size: int) -> tuple[list[RestartPoint], bytes]:
    """Points about `spacing` inflated bytes apart in a sound gzip file, and their compressed windows.

    Raises OSError or ValueError if the library cannot follow the file.
    """
    points, windows = [RestartPoint(0, 0)], bytearray()
    with open(path, "rb") as file:
        for point, window in _boundaries(path, min(max(spacing, 2 * WINDOW_BYTES), _WIDEST_SPACING)):
            # The library also reports every member's start, and the end of the file.
            if not points[-1].inflated_offset + spacing // 2 < point.inflated_offset < inflated_size:
                continue
            file.seek(point.stored_offset)
            try:
                used = _used_part(window, aligned(file.read(_TRIAL_BYTES), point.bits_before))
            except zlib.error:  # no block begins here
                continue
            windows += zlib.compress(used) if used else b""
            points.append(point._replace(window_end=len(windows)))
        ends = [*(point.stored_offset for point in points[1:]), file.seek(0, 2)]
        checked = [
            point._replace(checksum=_checksum(file, point.stored_offset, end))
            for point, end in zip(points, ends, strict=True)
        ]
    return checked, bytes(windows)


def _boundaries(path: str, spacing: int) -> Iterator[_Boundary]:
    from indexed_gzip import IndexedGzipFile  # type: ignore[import-untyped,import-not-found,unused-ignore]

    with tempfile.TemporaryDirectory() as folder:
        exported = os.path.join(folder, "points")
        with IndexedGzipFile(path, spacing=spacing, buffer_size=WINDOW_BYTES, skip_crc_check=True) as file:
            file.build_full_index()
            file.export_index(exported)
        with open(exported, "rb") as export:
            yield from _read_export(export)


def _read_export(export: IO[bytes]) -> Iterator[_Boundary]:
    magic, version, _, _, _, window_bytes, count = _EXPORT_HEADER.unpack(export.read(_EXPORT_HEADER.size))
    if (magic, version, window_bytes) != (b"GZIDX", 1, WINDOW_BYTES):
        raise ValueError("this release of indexed_gzip exports an unknown format")
    table = export.read(count * _EXPORTED_POINT.size)
    for next_byte, inflated_offset, unused_bits, has_window in _EXPORTED_POINT.iter_unpack(table):
        point = RestartPoint(inflated_offset, next_byte - bool(unused_bits), -unused_bits % 8)
        yield _Boundary(point, export.read(WINDOW_BYTES) if has_window else b"")


def _used_part(window: bytes, following: bytes) -> bytes:
    """The window with zeros wherever the following data does not refer to it. Of media, that leaves next to nothing.

    Inflating with a window that spells each byte's own place shows where each byte of the output was copied from.
    """
    low, inverted, high = (_trial(stand_in, following) for stand_in in (_LOW_BYTES, _INVERTED_LOW_BYTES, _HIGH_BYTES))
    if len(low) < WINDOW_BYTES:  # later references cannot be ruled out
        return window
    copied = low != inverted
    if not copied.any():
        return b""
    if not window:
        raise zlib.error("the data refers to a window that the point lacks")
    places = high[copied].astype(np.int64) << 8 | low[copied]
    used = np.zeros(WINDOW_BYTES, np.uint8)
    used[places] = np.frombuffer(window, np.uint8)[places]
    return used.tobytes()


def _trial(window: bytes, following: bytes) -> NDArray[np.uint8]:
    """Inflates `following` after this `window`, as far as the output can refer to the window."""
    return np.frombuffer(zlib.decompressobj(-zlib.MAX_WBITS, window).decompress(following, WINDOW_BYTES), np.uint8)


def _checksum(file: IO[bytes], start: int, stop: int) -> int:
    file.seek(start)
    checksum = 0
    for offset in range(start, stop, _PIECE_BYTES):
        checksum = crc32(file.read(min(stop - offset, _PIECE_BYTES)), checksum)
    return checksum
