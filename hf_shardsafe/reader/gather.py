"""Short slices from many places in local shards, read into one buffer and parsed at once.

This only ever saves time. Unless every offset and key is the one in the index, `read_span` reads the slices again.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, pairwise, repeat, starmap
from typing import Any

import numpy as np

from hf_shardsafe.formats.base import BULK_RECORD_BYTES, Batch, Item, ParseOptions, as_records
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.entry import Page, checksum_keys
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.reader.by_index import read_span
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.local import LocalFile
from hf_shardsafe.storage.split_archives import JoinedFile, open_local

_BUNCH_BYTES = 4 << 20  # spreads the cost of a parse, and still fits the processor's cache
_SUCCESSES_PER_REFUSAL = 8


def _bunches(sizes: Integers) -> list[slice]:
    """Neighbouring slices that together come to about `_BUNCH_BYTES`."""
    filled = sizes.cumsum() // _BUNCH_BYTES
    cuts = np.flatnonzero(filled[1:] > filled[:-1]) + 1
    return list(starmap(slice, pairwise([0, *cuts.tolist(), len(sizes)])))


def _writable_bytes(size: int) -> Any:
    """Unlike a bytearray's, its slices are bytes."""
    return (ctypes.c_char * size).from_buffer(np.empty(size, np.uint8).data)


class Gatherer:
    """Reads the slices of a shuffle's windows in bunches, each parsed at once.

    If more than a few bunches in a pass have to be read twice, `suits` turns false.
    """

    def __init__(self, context: Context, catalog: Catalog, parsing: ParseOptions) -> None:
        self._context, self._catalog, self._parsing = context, catalog, parsing
        self._buffer: Any = b""
        self._credit = 0

    def suits(self, numbers: list[int]) -> bool:
        entries = [self._catalog.entry(self._context.session, number) for number in set(numbers)]
        return self._credit >= 0 and all(
            entry.has_key_checksums
            and not entry.compression
            and entry.size < entry.records * BULK_RECORD_BYTES
            and all(records == entry.records for records, _ in entry.coverage.values())
            for entry in entries
        )

    def batches(self, numbers: list[int], edges: Integers) -> Iterator[Batch]:
        """The slices between each row of `edges` and the next. A column counts records of its shard in `numbers`."""
        catalog, session = self._catalog, self._context.session
        entries = [catalog.entry(session, number) for number in numbers]
        totals = np.array([entry.records for entry in entries])
        # The index does not say where a shard's last record ends, and `read_span` must check what follows it.
        inner = np.minimum(edges, totals - 1)
        spans = zip(numbers, inner[0].tolist(), (inner[-1] + 1).tolist(), strict=True)
        pages = [page for span in spans for page in Offsets(catalog, session).locate_all(*span)]
        index = Page(*map(np.concatenate, zip(*pages, strict=True)))
        lengths = inner[-1] + 1 - inner[0]
        places = inner - inner[0] + lengths.cumsum() - lengths

        def general(lane: int, first: int, stop: int) -> Batch:
            span = numbers[lane], first, stop, entries[lane].records
            return list(chain.from_iterable(read_span(self._context, catalog, *span, self._parsing)))

        def bunch(row: int, lanes: slice) -> Iterator[Batch]:
            usable = sound and self._credit >= 0
            batch = self._parse(files[lanes], index, places[row, lanes], places[row + 1, lanes]) if usable else None
            self._credit += -_SUCCESSES_PER_REFUSAL if batch is None else 1
            begins, ends = edges[row, lanes], edges[row + 1, lanes]
            if batch is None:
                for lane in np.flatnonzero(begins < ends).tolist():
                    yield general(lanes.start + lane, int(begins[lane]), int(ends[lane]))
                return
            for lane in np.flatnonzero((begins < ends) & (ends == totals[lanes])).tolist():
                at = int((ends - begins)[: lane + 1].sum()) - 1
                batch[at:at] = general(lanes.start + lane, int(ends[lane]) - 1, int(ends[lane]))
            yield batch

        with ExitStack() as stack:
            files = [stack.enter_context(closing(open_local(catalog.shards[number]))) for number in numbers]
            sound = all(file.size == entry.size for file, entry in zip(files, entries, strict=True))
            for row, sizes in enumerate(np.diff(index.offsets[places], axis=0)):
                for lanes in _bunches(sizes):
                    yield from bunch(row, lanes)

    def _parse(
        self, files: list[LocalFile | JoinedFile], index: Page, first: Integers, stop: Integers
    ) -> list[Item] | None:
        """The records from `first` to `stop` in `index`, for each of the files."""
        offsets, key_checksums = index
        counts, starts = stop - first, offsets[first]
        sizes = offsets[stop] - starts
        ends = sizes.cumsum()
        if not counts.any():
            return []
        if (size := int(ends[-1])) > 2 * _BUNCH_BYTES or sizes.min() < 0:
            return None
        if size > len(self._buffer):
            self._buffer = _writable_bytes(size + size // 8)
        view, at = memoryview(self._buffer).cast("B"), 0
        for file, start, end in zip(files, starts.tolist(), ends.tolist(), strict=True):
            if at < end and not file.read_into(start, view[at:end]):
                return None
            at = end
        for file in files:
            file.check()
        run = self._catalog.shard_format.parse_joined(view[:size], self._parsing)
        lanes = np.arange(len(files)).repeat(counts)
        places = np.arange(len(lanes)) + (stop - counts.cumsum())[lanes]
        found = offsets[places]
        if (
            run is None
            or run.offsets[-1] != size
            or not np.array_equal(run.offsets[:-1], found + (ends - sizes - starts)[lanes])
            or checksum_keys(run.keys) != key_checksums[places].tolist()
        ):
            return None
        shards = chain.from_iterable(map(repeat, [file.shard for file in files], counts.tolist()))
        payloads = zip(*run.columns(self._buffer, self._parsing), strict=True)
        return list(as_records(zip(run.keys, repeat(run.fields), payloads, found.tolist(), shards)))
