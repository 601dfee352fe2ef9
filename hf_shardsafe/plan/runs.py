"""Ranges of indexes, and cutting them evenly."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hf_shardsafe.plan.hashing import Integers, permutation

Span = tuple[int, int]

#: Past the end of any dataset. It lets a lone reader start without knowing the length.
END = 1 << 62
WHOLE: Span = (0, END)


def even_part(total: int, parts: int, index: int) -> Span:
    """Part `index` of `range(total)`. The first parts take one more where it does not divide."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return start, start + size + (index < extra)


class Cut(NamedTuple):
    """The units `start` to `stop` of the item with the number `item`."""

    item: int
    start: int
    stop: int


def cut_part(ends: Sequence[int], parts: int, index: int) -> list[Cut]:
    """Part `index` of some items that are laid in a row. `ends` is the running total of their lengths."""
    start, stop = even_part(ends[-1] if ends else 0, parts, index)
    cuts = []
    for item in range(bisect_right(ends, start), len(ends)):
        first = ends[item - 1] if item else 0
        if first >= stop:
            break
        if max(start, first) < min(stop, ends[item]):
            cuts.append(Cut(item, max(start - first, 0), min(stop, ends[item]) - first))
    return cuts


def cut_evenly(lengths: Sequence[int], parts: int) -> list[list[Cut]]:
    """Lay items of these lengths in a row, and divide the row: 5 and 1 in two parts are 3, and 2 + 1."""
    ends = list(accumulate(lengths))
    return [cut_part(ends, parts, index) for index in range(parts)]


class Runs:
    """The runs `range(starts[i], starts[i] + lengths[i])`, laid end to end."""

    def __init__(self, starts: Integers, lengths: Integers) -> None:
        if not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        self.starts, self.lengths = starts, lengths
        self.ends: Integers = np.cumsum(lengths)
        self.total = int(self.ends[-1]) if len(lengths) else 0

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Runs:
        edges = np.array(list(spans), dtype=np.int64).reshape(-1, 2)
        return cls(edges[:, 0], edges[:, 1] - edges[:, 0])

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Span]:
        return zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)

    def between(self, start: int, stop: int) -> Runs:
        """The runs behind positions `start` to `stop`, trimmed at both ends."""
        stop = min(stop, self.total)
        if start >= stop:
            return Runs.of([])
        first = int(self.ends.searchsorted(start, "right"))
        last = int(self.ends.searchsorted(stop, "left"))
        starts, lengths = self.starts[first : last + 1].copy(), self.lengths[first : last + 1].copy()
        passed = start - int(self.ends[first] - lengths[0])
        starts[0] += passed
        lengths[0] -= passed
        lengths[-1] -= self.ends[last] - stop
        return Runs(starts, lengths)

    def permuted(self, key: int) -> Runs:
        order = permutation(len(self), key)
        return Runs(self.starts[order], self.lengths[order])
