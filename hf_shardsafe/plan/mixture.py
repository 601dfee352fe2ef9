"""Which source each position of a mix comes from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count
from math import ceil, floor

import numpy as np

from hf_shardsafe.plan.hashing import Integers, derive_key, permutation
from hf_shardsafe.plan.runs import Span

_PERIOD = 4096


class Mixture:
    """The order of a mix of counted sources, as a row of phases.

    In each phase, source `i` supplies `phase[i]` records at an even rate. The counts at the edges of a scope need no
    seed, which only orders the draws inside it.
    """

    def __init__(self, phases: Sequence[Sequence[int]]) -> None:
        self._phases = phases
        self.total = sum(map(sum, phases))

    @classmethod
    def of(cls, lengths: Sequence[int], probabilities: Sequence[float] | None, strategy: str) -> Mixture:
        if strategy == "all_exhausted_without_replacement":
            return cls(_until_all_end(list(lengths), probabilities))
        pick = min if strategy == "first_exhausted" else max
        if probabilities is None:
            # As in datasets, the last round stops with the source that decides the end.
            rounds = pick(lengths)
            last = pick(i for i, length in enumerate(lengths) if length == rounds)
            live = [length > 0 and rounds > 0 for length in lengths]
            return cls([[(rounds - 1) * on for on in live], [int(on and i <= last) for i, on in enumerate(live)]])
        weights = [Fraction(p).limit_denominator(10**12) for p in probabilities]
        draws = pick(length / weight for length, weight in zip(lengths, weights, strict=True) if weight)
        rounded = floor if pick is min else ceil
        return cls([[rounded(draws * w) if length else 0 for length, w in zip(lengths, weights, strict=True)]])

    def counts(self, position: int) -> list[int]:
        """Records taken from each source before `position`, at the even rate."""
        taken = [0] * len(self._phases[0])
        for phase in self._phases:
            total = sum(phase)
            left = min(position, total)
            position -= left
            for source, supply in enumerate(phase):
                if supply:
                    drawn = -(-left * supply // total)
                    taken[source] += drawn
                    left, total = left - drawn, total - supply
        return taken

    def _period(self, scope: Span, start: int, key: int | None) -> Integers:
        stop = min(start + _PERIOD, scope[1])
        if key is None:
            return self._in_turn(start, stop)
        sizes = np.subtract(self.counts(stop), self.counts(start))
        return np.repeat(np.arange(len(sizes)), sizes)[permutation(stop - start, derive_key(key, start))]

    def _in_turn(self, start: int, stop: int) -> Integers:
        turns, first = [], 0
        for phase in self._phases:
            end = first + sum(phase)
            if max(start, first) < min(stop, end):
                live = np.flatnonzero(phase)
                turns.append(live[(np.arange(max(start, first), min(stop, end)) - first) % len(live)])
            first = end
        return np.concatenate(turns)

    def taken(self, scope: Span, position: int, key: int | None) -> list[int]:
        """Records taken from each source before `position`, in the order that `draws` gives."""
        start = position - (position - scope[0]) % _PERIOD
        if key is None or position in (start, scope[1]):
            return self.counts(position)
        before = self.counts(start)
        within = np.bincount(self._period(scope, start, key)[: position - start], minlength=len(before))
        return [a + int(b) for a, b in zip(before, within, strict=True)]

    def draws(self, scope: Span, start: int, stop: int, key: int | None) -> Iterator[int]:
        """The source of each position. With no key, sources of equal supply take turns."""
        for first in range(start - (start - scope[0]) % _PERIOD, stop, _PERIOD):
            yield from self._period(scope, first, key)[max(start - first, 0) : stop - first].tolist()


def endless_draws(
    probabilities: Sequence[float] | None, sources: int, key: tuple[object, ...] | None, first: int
) -> Iterator[int]:
    """The source of each row from number `first` on, where lengths are unknown. With no key, they take turns."""
    if key is None:
        yield from (draw % sources for draw in count(first))
        return
    edges = np.cumsum(probabilities or [1 / sources] * sources)
    for period in count(first // _PERIOD):
        period_key = derive_key(*key, period)
        # Evenly spaced points in random order, so that every period has the exact shares.
        points = (permutation(_PERIOD, period_key) + period_key % 1024 / 1024) / _PERIOD * edges[-1]
        yield from edges.searchsorted(points, "right")[max(first - period * _PERIOD, 0) :].tolist()


def _until_all_end(left: list[int], probabilities: Sequence[float] | None) -> list[list[int]]:
    weights = [Fraction(p) for p in probabilities or [1] * len(left)]
    phases = [[0] * len(left)]
    while ends := [rows / weight for rows, weight in zip(left, weights, strict=True) if rows and weight]:
        phases.append([min(rows, floor(min(ends) * weight)) for rows, weight in zip(left, weights, strict=True)])
        left = [rows - used for rows, used in zip(left, phases[-1], strict=True)]
    return phases
