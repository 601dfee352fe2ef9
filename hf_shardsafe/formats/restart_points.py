"""Places in a compressed shard at which inflating can begin.

There are two kinds. A stream start, such as a zstd frame or a gzip member, needs nothing else. A block boundary inside
a gzip member may fall within a byte, and needs the 32 KiB that were inflated before it: its window.
"""

from __future__ import annotations

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from hf_shardsafe.errors import ShardError

STREAM_START = -1
NO_CHECKSUM = -1
WINDOW_BYTES = 1 << 15
_CHECKED_TOGETHER = 4 << 20


class RestartPoint(NamedTuple):
    """A place at which inflating can begin. Its stretch is the stored bytes from it to the next point."""

    inflated_offset: int
    stored_offset: int
    #: How many low bits of the byte at `stored_offset` belong to the block before, or STREAM_START.
    bits_before: int = STREAM_START
    #: The CRC-32 of the stretch. A reader that begins inside a gzip member cannot use the member's own.
    checksum: int = NO_CHECKSUM
    #: Where the point's compressed window ends, among those of all the points.
    window_end: int = 0


def encode_points(points: Sequence[RestartPoint]) -> bytes:
    columns = np.array(points, "<i8").T
    return zlib.compress(np.diff(columns, prepend=0).tobytes())


def decode_points(data: bytes, count: int) -> list[RestartPoint]:
    """The points that `encode_points` stored. Raises ValueError if the table is damaged."""
    width = len(RestartPoint._fields)
    steps = np.frombuffer(_unpacked(data, 8 * width * count), "<i8").reshape(width, count)
    points = list(map(RestartPoint._make, steps.cumsum(axis=1).T.tolist()))
    in_order = (steps[:2, 1:] > 0).all() and (steps[-1] >= 0).all()
    bits_exist = all(STREAM_START <= point.bits_before < 8 for point in points)
    if not in_order or not bits_exist or points[0][:3] != (0, 0, STREAM_START):
        raise ValueError("the restart points are out of order")
    return points


def _unpacked(data: bytes, most: int) -> bytes:
    stream = zlib.decompressobj()
    try:
        unpacked = stream.decompress(data, most + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if not stream.eof or len(unpacked) > most:
        raise ValueError("the data is cut or too long")
    return unpacked


@dataclass(frozen=True)
class RestartPoints:
    """The points of a shard of `size` stored bytes. `read_windows(start, stop)` fetches a part of their windows."""

    points: list[RestartPoint]
    size: int
    read_windows: Callable[[int, int], bytes]
    fetched: Mapping[int, bytes] = field(default_factory=dict)

    def before(self, inflated_offset: int) -> int:
        """The number of the last point at or before the offset."""
        return bisect_right(self.points, inflated_offset, key=attrgetter("inflated_offset")) - 1

    def stored_end(self, inflated_offset: int) -> int:
        """How much of the shard has to be read to inflate everything before the offset."""
        return self._stored_offset(bisect_left(self.points, inflated_offset, key=attrgetter("inflated_offset")))

    def _stored_offset(self, number: int) -> int:
        return self.points[number].stored_offset if number < len(self.points) else self.size

    def window(self, number: int) -> bytes:
        """The inflated bytes before a point, which the data after it may refer to. Raises ValueError if damaged."""
        if number in self.fetched:
            return self.fetched[number]
        start, stop = self.points[number - 1].window_end, self.points[number].window_end
        return _unpacked(self.read_windows(start, stop), WINDOW_BYTES) if start < stop else b""

    def ready_for(self, inflated_offset: int) -> RestartPoints:
        """The same points, with the window for this offset already fetched. Raises ValueError if it is unsound."""
        number = self.before(inflated_offset)
        return replace(self, fetched={number: self.window(number) if number else b""})

    def checked_stretches(self, number: int, read: Callable[[int, int], bytes]) -> Iterator[bytes]:
        """The stored bytes from a point on. A stretch of ordinary length is checked before any of it is given."""
        for following, point in enumerate(self.points[number:], number + 1):
            end, checksum = self._stored_offset(following), 0
            for offset in range(point.stored_offset, end, _CHECKED_TOGETHER):
                data = read(offset, min(end - offset, _CHECKED_TOGETHER))
                checksum = crc32(data, checksum)
                if offset + _CHECKED_TOGETHER >= end and checksum != point.checksum:
                    raise ShardError(
                        f"the gzip data from compressed byte {point.stored_offset} to {end} is corrupt, or is not what "
                        "was indexed. If the shard was replaced, run `hf-shardsafe index` again."
                    )
                yield data


def _bits(*fields: tuple[int, int]) -> tuple[int, int]:
    """Values with their widths, packed from the lowest bit up as deflate does. Returns the same for the whole."""
    packed = length = 0
    for value, width in fields:
        packed, length = packed | value << length, length + width
    return packed, length


#: Deflate blocks that inflate to nothing (RFC 1951, 3.2.6 and 3.2.7). One is 10 bits long, and the other 95.
_EVEN_BLOCK = _bits((0b010, 3), (0, 7))
_ODD_BLOCK = _bits(
    (0b100, 3),  # not the last block, and with codes of its own
    *[(0, 5), (1, 5), (15, 4)],  # 257 literal codes, 2 distance codes and 19 codes for their lengths
    *[(int(place in (2, 17)), 3) for place in range(19)],  # of which "a run of zeros" and "1" are used
    *[(0, 1), (1, 1), (127, 7), (1, 1), (106, 7), (0, 1)],  # literal 0 and the end take one bit, the 255 between none
    *[(0, 1), (0, 1)],  # so do both distances
    (1, 1),  # the end of the block
)


def aligned(data: bytes, bits_before: int) -> bytes:
    """Deflate data whose first block begins inside its first byte, as data that an inflater can be given.

    Python cannot hand an inflater single bits. So empty blocks, of just the right length, replace the foreign ones.
    """
    if not bits_before:
        return data
    blocks = [_ODD_BLOCK] * (bits_before % 2)
    while _bits(*blocks)[1] % 8 != bits_before:
        blocks.append(_EVEN_BLOCK)
    preface, length = _bits(*blocks, (data[0] >> bits_before, 8 - bits_before))
    return preface.to_bytes(length // 8, "little") + data[1:]
