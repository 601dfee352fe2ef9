"""Cutting shards whose record counts are unknown."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hf_shardsafe.plan.runs import even_part

WHOLE_SHARD = 1 << 32
_GOLDEN = 0x9E3779B9
_SHORTEST_LANE = 1 << 20
_RECORDS_PER_LANE = 48  # finding a cut costs a few records' bytes


class ByteRange(NamedTuple):
    """The part of a shard from `start / WHOLE` to `stop / WHOLE`. Fractions need no size to plan with."""

    shard: int
    start: int = 0
    stop: int = WHOLE_SHARD

    def holds(self, record: int) -> bool:
        """Whether the piece owns a record of a shard that cannot be cut by bytes. Shares come out even."""
        return self.start <= record * _GOLDEN % WHOLE_SHARD < self.stop


def cut_ranges(
    pieces: Sequence[ByteRange], sizes: Sequence[int], parts: int, index: int, *, whole: bool
) -> list[ByteRange]:
    """Part `index` of the pieces, by bytes. With `whole`, no piece is cut as long as every part gets one."""
    if whole and len(pieces) >= parts:
        return list(pieces[slice(*even_part(len(pieces), parts, index))])
    weights = [max(sizes[piece.shard], 1) for piece in pieces]
    total = sum(weight * (piece.stop - piece.start) for weight, piece in zip(weights, pieces, strict=True))
    start, stop = even_part(total, parts, index)
    mine, passed = [], 0
    for weight, piece in zip(weights, pieces, strict=True):
        length = piece.stop - piece.start
        first, end = (min(max(edge - passed, 0) // weight, length) for edge in (start, stop))
        if first < end:
            mine.append(ByteRange(piece.shard, piece.start + first, piece.start + end))
        passed += weight * length
    return mine


def widen(pieces: Sequence[ByteRange], sizes: Sequence[int], lanes: int, record_bytes: int) -> list[ByteRange]:
    """Cut a few long pieces into about `lanes`, so that a window draws on many places."""
    cut, shortest = [], max(_SHORTEST_LANE, _RECORDS_PER_LANE * record_bytes)
    for shard, start, stop in pieces:
        size = sizes[shard] * Fraction(stop - start, WHOLE_SHARD)
        parts = max(1, min(lanes // len(pieces), size // shortest))
        cut += [ByteRange(shard, *(start + edge for edge in even_part(stop - start, parts, i))) for i in range(parts)]
    return cut
