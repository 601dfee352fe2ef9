"""What the container of a sound or a video states about it, read without FFmpeg."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

#: A WAV or AVI that was written to a pipe states a size of about 2 GiB or more.
_UNKNOWN_RIFF_SIZE = 0x7FFF0000
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_PAGE = b"OggS\0"
_OGG_HEADER_BYTES = 27


class Box(NamedTuple):
    """A part of an MP4 or QuickTime file. Its content lies from `start` to `stop`."""

    kind: bytes
    start: int
    stop: int


def boxes(data: bytes, start: int, stop: int) -> Iterator[Box]:
    """The boxes that follow each other from offset `start`. In a file that is cut, the last one ends past `stop`."""
    while start + 8 <= stop:
        header = data[start : start + 16]
        size, header_size = int.from_bytes(header[:4], "big") or stop - start, 8
        if size == 1:
            size, header_size = int.from_bytes(header[8:], "big"), 16
        if size < header_size:
            return
        yield Box(header[4:8], start + header_size, start + size)
        start += size


def stated_size(data: bytes) -> int:
    """How many bytes a sound or video file must have, by its container. It is 0 where that does not say."""
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        return size if size < _UNKNOWN_RIFF_SIZE else 0
    if data[4:8] == b"ftyp":
        return max((box.stop for box in boxes(data, 0, len(data)) if box.kind in (b"mdat", b"moov")), default=0)
    if data.startswith(_MATROSKA):
        return _segment_end(data)
    if data.startswith(_OGG_PAGE):  # each page lists the lengths of its parts, after their number
        lengths = data.rfind(_OGG_PAGE) + _OGG_HEADER_BYTES
        count = sum(data[lengths - 1 : lengths])
        return lengths + count + sum(data[lengths : lengths + count])
    return 0


def _segment_end(data: bytes) -> int:
    """The end of a Matroska file. Its size has one byte more than it has leading zero bits, and all ones if unknown."""
    start = data.index(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
    length = 9 - data[start].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(data[start : start + length], "big") & unknown
    return 0 if size == unknown else start + length + size
