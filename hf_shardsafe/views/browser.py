"""`browse`: random access to a streaming dataset."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import datasets

from hf_shardsafe.errors import ShardError, warn
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.hf.transforms.late_decoding import with_clips
from hf_shardsafe.plan.runs import END
from hf_shardsafe.views import markup
from hf_shardsafe.views.random_access import RandomAccess
from hf_shardsafe.views.rows import RECORD_ERRORS, Shown, rows_html, rows_to_show
from hf_shardsafe.views.unindexed import by_position

_ALL = range(END)
_SHOWN_OF_ALL = 12
_SHOWN_OF_A_PART = 50


class Browser(Sequence[Any]):
    """Rows by position or key. A record that `on_error="skip"` passes over is None.

    A rising range of `positions` may go past the last row, so that a view of leading rows needs no count.
    """

    def __init__(self, rows: RandomAccess, positions: Sequence[int] = _ALL) -> None:
        self._rows, self._positions = rows, positions

    def _existing(self, positions: Sequence[int]) -> Sequence[int]:
        if not isinstance(positions, range) or positions.step < 0 or not positions:
            return positions
        limit = END if positions.stop >= END else positions[-1] + 1
        return range(positions.start, self._rows.length(limit), positions.step)

    def _readable(self, positions: Sequence[int]) -> Sequence[int]:
        """The positions without those past the last row. A run of neighbours stays, since reading it finds the end."""
        return positions if isinstance(positions, range) and positions.step == 1 else self._existing(positions)

    def _read(self, positions: Sequence[int]) -> Iterator[Any]:
        present = self._rows.spec.output_format.for_rows()
        return (present(row) if present and row is not None else row for row in self._rows.read(positions))

    def __len__(self) -> int:
        return len(self._existing(self._positions))

    def __bool__(self) -> bool:
        return bool(self._existing(self._positions[:1]))

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._readable(self._positions))

    def __getitem__(self, where: Any) -> Any:
        """A row for an integer or a key, and another view for a slice."""
        if isinstance(where, slice):
            needs_the_end = any(bound is not None and bound < 0 for bound in (where.start, where.stop, where.step))
            positions = self._existing(self._positions) if needs_the_end else self._positions
            return Browser(self._rows, positions[where])
        if isinstance(where, str):
            row, present = self._rows.find(where), self._rows.spec.output_format.for_rows()
            return present(row) if present and row is not None else row
        return self.__getitems__([where])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """A batch for a torch DataLoader, fetched side by side."""
        indexes = list(map(operator.index, indexes))
        needs_the_end = min(indexes, default=0) < 0
        positions = self._existing(self._positions if needs_the_end else self._positions[: max(indexes, default=0) + 1])
        for index in indexes:
            if not -len(positions) <= index < len(positions):
                raise IndexError(f"Row {index} is out of range for {markup.count_text(len(positions), 'row')}.")
        return list(self._read([positions[index] for index in indexes]))

    def sample(self, n: int = 10, seed: int | None = None) -> Browser:
        """A view of different rows, drawn at random.

        Where counting the records would take a download, they are drawn by byte offset. That favours large
        records, and a warning says so.

        Args:
            n: How many. It gives all rows if there are fewer.
            seed: The same seed gives the same rows.

        Example:
            >>> hf_shardsafe.browse(ds).sample(12, seed=0)
        """
        if self._positions == _ALL and n > 0 and (drawn := self._rows.sample_without_scan(n, random.Random(seed))):
            warn(drawn.bias)
            return Browser(drawn, range(n))
        positions = self._existing(self._positions) if n else []
        return Browser(self._rows, random.Random(seed).sample(positions, min(n, len(positions))))

    def _cheap_length(self) -> int | None:
        with suppress(ShardError):  # a display marks the damage where it lies
            if self._rows.is_cheap_to_count or not isinstance(self._positions, range):
                return len(self)
        return None

    def __repr__(self) -> str:
        if (length := self._cheap_length()) is not None:
            return f"<browse: {markup.count_text(length, 'row')}>"
        if isinstance(self._positions, range) and self._positions.stop < END:
            return f"<browse: up to {markup.count_text(len(self._positions), 'row')}>"
        return "<browse: rows not counted yet>"

    def _shown(self, positions: Sequence[int]) -> list[Shown]:
        """The rows, with an error in the place of each one that cannot be read."""
        with suppress(*RECORD_ERRORS):
            return [row or {} for row in self._rows.read(self._readable(positions), self._rows.encoded_node)]
        shown: list[Shown] = []
        for position in positions:
            exists = False
            try:
                if exists := self._rows.length(position + 1) > position:
                    (row,) = self._rows.read([position], self._rows.encoded_node)
                    shown.append(row or {})
            except RECORD_ERRORS as error:
                shown.append(error)
            if not exists:  # the last row, or damage that hides where the next one starts
                break
        return shown

    def _repr_html_(self) -> str:
        most = rows_to_show(self._rows.node, _SHOWN_OF_ALL if self._positions == _ALL else _SHOWN_OF_A_PART)
        positions = self._positions[:most]
        rows = self._shown(positions)
        length = len(rows) if len(self._positions) == len(rows) else self._cheap_length()
        if length is None:
            title, more = (
                f"The first {markup.count_text(len(rows), 'row')}",
                "The rest is not counted until len() asks.",
            )
        else:
            title, more = markup.count_text(length, "row"), f"and {length - len(rows):,} more" * (length > len(rows))
        numbers = None if self._rows.bias else positions  # a row that was drawn by offset has no known number
        notes = [markup.note(text) for text in (more, self._rows.bias) if text]
        return markup.panel(title, rows_html(rows, numbers), *notes)


def browse(dataset: datasets.IterableDataset) -> Browser:
    """Random access to a streaming dataset. The view shows its rows in a notebook, and is a map-style torch dataset.

    With no index, leading rows and samples cost about their own bytes. `len(view)`, a key and a negative
    position take a scan, which shows its size and progress if that is a large download.

    Args:
        dataset: Streamed tar or TFRecord shards, before any `filter` or batched `map`.

    Returns:
        A sequence of rows, with `view[i]`, `view["key"]`, `view[a:b]`, `view.sample(n)` and `len(view)`.

    Example:
        >>> view = hf_shardsafe.browse(ds)
        >>> view[0]["jpg"]
        >>> view.sample(12, seed=0)
    """
    spec = spec_of(dataset, "browse").bound()
    return Browser(RandomAccess(replace(spec, node=by_position(spec.node.map_tree(with_clips)))))
