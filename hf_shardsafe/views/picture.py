"""Which rank reads which part of which shard, as an SVG of bounded size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import ceil

import numpy as np

from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.views.extents import Extent
from hf_shardsafe.views.markup import escaped

#: All shards together are divided into this many cells, each of which is shaded by how much of it a rank reads.
_CELLS = 320
_SHADES = 4
_MOST_BANDS = 32
# In pixels:
_LEFT = 96
_TOP = 8
_CELL_WIDTH = 2
_WIDTH = _CELLS * _CELL_WIDTH
_COLOURS = ("#3b82f6", "#e8890c", "#10a37f", "#d6559b")  # legible on light and dark pages
_LETTER_WIDTH = 6


class Picture:
    """Shards lie side by side, as wide as they are large. Each row is a rank, or a band of ranks."""

    def __init__(self, sources: Sequence[Source], world_size: int) -> None:
        self._first_shard: dict[int, int] = {}
        self._names: list[str] = []
        sizes = [0]
        for source in {id(source.shards): source for source in sources}.values():  # two may share their shards
            self._first_shard[id(source.shards)] = len(self._names)
            self._names += [shard.name for shard in source.shards]
            sizes += [source.shard_bytes(number) or 1 for number in range(len(source.shards))]
        #: Where each shard begins, in cells, and then where the last one ends.
        self._edges: list[float] = (np.cumsum(sizes) * (_CELLS / max(sum(sizes), 1))).tolist()
        self._world_size = world_size
        self._ranks_per_band = ceil(world_size / _MOST_BANDS)
        #: For each band and cell, the share that is read. A spare cell takes what ends at the very edge.
        self._cover = np.zeros((ceil(world_size / self._ranks_per_band), _CELLS + 1))

    def add(self, rank: int, extents: Iterable[Extent]) -> None:
        row = self._cover[rank // self._ranks_per_band]
        for source, shard, first, stop, total, chosen in extents:
            number = self._first_shard[id(source.shards)] + shard
            left, right = self._edges[number : number + 2]
            start = min(left + (right - left) * first / total, _CELLS)
            end = min(left + (right - left) * stop / total, _CELLS)
            share = 1 if chosen is None else len(chosen) / (stop - first)
            row[int(start) : int(end)] += share
            # The cells at both ends are only partly covered.
            row[int(start)] -= share * (start % 1)
            row[int(end)] += share * (end % 1)

    def _rows(self, height: int) -> Iterable[str]:
        darkest = max(min(float(self._cover.max()), 1.0), 1e-12)
        for band, row in enumerate(self._cover):
            first = band * self._ranks_per_band
            last = min(first + self._ranks_per_band, self._world_size) - 1
            y, x = _TOP + band * height, _LEFT
            label = f"rank {first}" if first == last else f"ranks {first}-{last}"
            yield f'<text x="{_LEFT - 6}" y="{y + height / 2 + 3}" text-anchor="end">{label}</text>'
            yield f'<g fill="{_COLOURS[band % len(_COLOURS)]}">'
            shares = np.minimum(row[:_CELLS] / darkest, 1)
            shades = np.ceil(shares * _SHADES - 1e-6)  # a rounding error must not shade a cell
            for shade, cells in groupby(shades.tolist()):
                width = len(list(cells)) * _CELL_WIDTH
                if shade > 0:
                    place = f'x="{x}" y="{y + 1}" width="{width}" height="{height - 2}"'
                    yield f'<rect {place} opacity="{shade / _SHADES}"/>'
                x += width
            yield "</g>"

    def _shards(self, bottom: int) -> Iterable[str]:
        """Dividers and names, where there is room for them."""
        if len(self._names) > _WIDTH // 8:
            first, last = escaped(self._names[0], 40), escaped(self._names[-1], 40)
            yield f'<text x="{_LEFT}" y="{bottom + 14}">{first}</text>'
            yield f'<text x="{_LEFT + _WIDTH}" y="{bottom + 14}" text-anchor="end">{last}</text>'
            return
        for number, name in enumerate(self._names):
            left, right = (_LEFT + edge * _CELL_WIDTH for edge in self._edges[number : number + 2])
            yield f'<path d="M{left:.1f} {_TOP}V{bottom + 4}" stroke="currentColor" opacity=".45"/>'
            fitting = [text for text in (name, f"#{number}", str(number)) if len(text) * _LETTER_WIDTH <= right - left]
            label = escaped(fitting[0]) if fitting else ""
            yield f'<text x="{(left + right) / 2:.1f}" y="{bottom + 14}" text-anchor="middle">{label}</text>'

    def legend(self) -> str:
        reader = "one rank reads" if self._ranks_per_band == 1 else f"up to {self._ranks_per_band:,} ranks read"
        return f"The shards lie side by side, as wide as they are large. Each row marks what {reader}."

    def svg(self) -> str:
        height = 22 if len(self._cover) <= 8 else 13
        bottom = _TOP + height * len(self._cover)
        frame = f'<rect x="{_LEFT}" y="{_TOP}" width="{_WIDTH}" height="{bottom - _TOP}" fill="#8881" stroke="#888"/>'
        drawing = "".join([frame, *self._rows(height), *self._shards(bottom)])
        return (
            f'<div><svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="the parts that each rank reads" '
            f'viewBox="0 0 {_LEFT + _WIDTH + 8} {bottom + 22}" width="{_LEFT + _WIDTH + 8}" style="max-width:100%" '
            f'font-size="10" fill="currentColor">{drawing}</svg></div>'
        )
