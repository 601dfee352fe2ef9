"""Which rank reads which part of which shard, as an SVG of bounded size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.views.extents import Extent
from hf_shardsafe.views.markup import escaped

_CELLS, _MOST_BANDS, _SHADES = 320, 32, 4
_LEFT, _TOP, _CELL_WIDTH = 96, 8, 2
_WIDTH = _CELLS * _CELL_WIDTH
_COLOURS = ("#3b82f6", "#e8890c", "#10a37f", "#d6559b")  # legible on light and dark pages
_LETTER_WIDTH = 6


class Picture:
    """Shards lie side by side, as wide as they are large. Each row is a rank, or a band of ranks."""

    def __init__(self, catalogs: Sequence[Catalog], world_size: int) -> None:
        self._first_shard: dict[Catalog, int] = {}
        self._names: list[str] = []
        sizes = [0]
        for catalog in dict.fromkeys(catalogs):
            self._first_shard[catalog] = len(self._names)
            self._names += [shard.name for shard in catalog.shards]
            sizes += [shard.size or catalog.typical_size or 1 for shard in catalog.shards]
        self._edges: list[float] = (np.cumsum(sizes) * (_CELLS / max(sum(sizes), 1))).tolist()
        self._world_size, self._band = world_size, -(-world_size // _MOST_BANDS)
        self._cover = np.zeros((-(-world_size // self._band), _CELLS + 1))

    def add(self, rank: int, extents: Iterable[Extent]) -> None:
        row = self._cover[rank // self._band]
        for catalog, shard, first, stop, total, chosen in extents:
            number = self._first_shard[catalog] + shard
            left, right = self._edges[number : number + 2]
            start, end = (min(left + (right - left) * at / total, _CELLS) for at in (first, stop))
            share = 1 if chosen is None else len(chosen) / (stop - first)
            row[int(start) : int(end)] += share
            row[int(start)] -= share * (start % 1)
            row[int(end)] += share * (end % 1)

    def _rows(self, height: int) -> Iterable[str]:
        darkest = max(min(float(self._cover.max()), 1.0), 1e-12)
        for band, row in enumerate(self._cover):
            first, last = band * self._band, min((band + 1) * self._band, self._world_size) - 1
            y, x = _TOP + band * height, _LEFT
            label = f"rank {first}" if first == last else f"ranks {first}-{last}"
            yield f'<text x="{_LEFT - 6}" y="{y + height / 2 + 3}" text-anchor="end">{label}</text>'
            yield f'<g fill="{_COLOURS[band % len(_COLOURS)]}">'
            for shade, cells in groupby(np.ceil(np.minimum(row[:_CELLS] / darkest, 1) * _SHADES - 1e-6).tolist()):
                width = len(list(cells)) * _CELL_WIDTH
                if shade > 0:
                    place = f'x="{x}" y="{y + 1}" width="{width}" height="{height - 2}"'
                    yield f'<rect {place} opacity="{shade / _SHADES}"/>'
                x += width
            yield "</g>"

    def _shards(self, bottom: int) -> Iterable[str]:
        """Dividers and names, where there is room for them."""
        roomy = len(self._names) <= _WIDTH // 8
        for number, name in enumerate(self._names if roomy else ()):
            left, right = (_LEFT + edge * _CELL_WIDTH for edge in self._edges[number : number + 2])
            yield f'<path d="M{left:.1f} {_TOP}V{bottom + 4}" stroke="currentColor" opacity=".45"/>'
            label = next(
                (text for text in (name, f"#{number}", str(number)) if len(text) * _LETTER_WIDTH <= right - left), ""
            )
            yield f'<text x="{(left + right) / 2:.1f}" y="{bottom + 14}" text-anchor="middle">{escaped(label)}</text>'
        if not roomy:
            yield f'<text x="{_LEFT}" y="{bottom + 14}">{escaped(self._names[0], 40)}</text>'
            last = escaped(self._names[-1], 40)
            yield f'<text x="{_LEFT + _WIDTH}" y="{bottom + 14}" text-anchor="end">{last}</text>'

    def legend(self) -> str:
        reader = "one rank reads" if self._band == 1 else f"up to {self._band:,} ranks read"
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
