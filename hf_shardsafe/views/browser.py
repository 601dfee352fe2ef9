"""`browse`: random access to a streaming dataset."""

from __future__ import annotations

import operator
import os
import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.entry import PAGE_RECORDS, checksum_key
from hf_shardsafe.pipeline.byte_range_shards import ByteRangeShards
from hf_shardsafe.pipeline.concat import Concat
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.map import Map
from hf_shardsafe.pipeline.node import WHOLE, Node
from hf_shardsafe.pipeline.optimize.shuffling import shuffled
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import in_turn
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views import markup

_SHOWN = 10
_FETCHES_AHEAD = 16


def _counted(node: Node) -> Node:
    """Random access needs offsets, so shards that would be cut by bytes are scanned, within the limit."""
    if isinstance(node, Map):
        return node.with_inputs(_counted(node.child))
    if not isinstance(node, ByteRangeShards):
        return node
    catalog, limits = node.catalog, node.catalog.storage.limits
    if (catalog.listed_bytes or catalog.typical_size * len(catalog.shards)) > limits.local_scan_bytes:
        raise ShardSafeError(
            "browse needs an index, and there is too much data to scan unasked. "
            'Run `hf-shardsafe index`, load a few of the shards, or pass index="build".'
        )
    source = IndexedShards(replace(catalog, known=IndexInfo("offsets")), node.parsing)
    return shuffled(source, node.shuffle) if node.shuffle else source


class _Rows:
    """Reads positions of one dataset, with connections that last as long as it does in this process."""

    def __init__(self, spec: DatasetSpec) -> None:
        self.spec = spec
        self._sessions: dict[int, Session] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec,)

    @property
    def session(self) -> Session:
        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = session = Session()
            weakref.finalize(self, session.close)
        return self._sessions[os.getpid()]

    def line(self, output_format: OutputFormat) -> Node:
        node = self.spec.decoded_for(output_format).node
        if not node.is_indexed:
            raise ShardSafeError("browse needs rows that can be counted. Call it before filter() or a batched map().")
        return node

    def read(self, line: Node, positions: Sequence[int]) -> Iterator[Any]:
        line.length(self.session)  # with the offsets at hand, every read is a seek
        context = Context(self.session, lane_records=1)
        if isinstance(positions, range) and positions.step == 1:
            return line.open(context, WHOLE, positions.start, max(positions.start, positions.stop))
        return in_turn((line.open(context, WHOLE, at, at + 1) for at in positions), _FETCHES_AHEAD)

    def find(self, key: str) -> Any:
        line = self.line(self.spec.output_format).map_tree(
            lambda node: node.child if isinstance(node, Shuffle) else node
        )
        if not all(isinstance(node, IndexedShards | Concat | Map) for node in line.walk()):
            raise ShardSafeError("Keys are looked up in the whole dataset. Call browse before take, skip or a split.")
        first = 0
        for source in (node for node in line.walk() if isinstance(node, IndexedShards)):
            for position in self._suspects(source, checksum_key(key)):
                if getattr(record := next(self.read(source, [position])), "error", None) is None and record.key == key:
                    return next(self.read(line, [first + position]))
            first += source.length(self.session)
        raise KeyError(key)

    def _suspects(self, source: IndexedShards, mark: int) -> Iterator[int]:
        catalog, session, first = source.catalog, self.session, 0
        for number, count in enumerate(catalog.counts(session).tolist()):
            for page in range(len(entry.page_ends) if (entry := catalog.entry(session, number)).marked else 0):
                hits = np.flatnonzero(catalog.page(session, number, page).key_checksums == mark)
                yield from source.indexes_of(hits + first + page * PAGE_RECORDS).tolist()
            first += count


class Browser(Sequence[Any]):
    """Rows by position or key, each by a ranged read. A record that `on_error="skip"` passes over is None."""

    def __init__(self, rows: _Rows, positions: Sequence[int] | None = None) -> None:
        self._rows, self._chosen = rows, positions
        self._output_format = rows.spec.output_format
        self._line = rows.line(self._output_format)

    @property
    def _positions(self) -> Sequence[int]:
        return range(self._line.length(self._rows.session)) if self._chosen is None else self._chosen

    def __len__(self) -> int:
        return len(self._positions)

    def _read(self, positions: Sequence[int]) -> Iterator[Any]:
        present = self._output_format.for_rows()
        return (present(row) if present and row else row for row in self._rows.read(self._line, positions))

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._positions)

    def __getitem__(self, where: Any) -> Any:
        """A row for an integer or a key, and another view for a slice."""
        if isinstance(where, slice):
            return Browser(self._rows, self._positions[where])
        if isinstance(where, str):
            return next(self._output_format.rows(iter([self._rows.find(where)])))
        return self.__getitems__([where])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """A batch for a torch DataLoader, fetched side by side."""
        positions = self._positions
        if outside := [index for index in indexes if not -len(positions) <= operator.index(index) < len(positions)]:
            raise IndexError(f"Row {outside[0]} is out of range for {len(positions)} rows.")
        return list(self._read([positions[index] for index in indexes]))

    def sample(self, n: int = _SHOWN, seed: int | None = None) -> Browser:
        """A view of `n` different rows, drawn at random."""
        return Browser(self._rows, random.Random(seed).sample(self._positions, min(n, len(self))))

    def __repr__(self) -> str:
        return f"<browse: {markup.count_text(len(self), 'row')}>"

    def _repr_html_(self) -> str:
        positions = self._positions[: _SHOWN if self._chosen is None else 5 * _SHOWN]
        rows = [row or {} for row in self._rows.read(self._rows.line(OutputFormat("arrow")), positions)]
        more = markup.note(f"and {len(self) - len(rows):,} more") * (len(self) > len(rows))
        return markup.panel(markup.count_text(len(self), "row"), markup.rows_table(rows, positions), more)


def browse(dataset: Any) -> Browser:
    """Random access: `len(view)`, `view[i]`, `view["key"]`, `view[a:b]` and `view.sample(n)`.

    The view shows its rows in a notebook, and serves as a map-style torch dataset. Without an index,
    first use scans the shards' headers.
    """
    spec = spec_of(dataset, "browse")
    return Browser(_Rows(replace(spec, node=_counted(spec.node)).bound()))
