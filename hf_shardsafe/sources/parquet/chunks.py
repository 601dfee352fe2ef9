"""The bytes of the column chunks that a read needs, fetched through our storage."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.parquet_pages import MALFORMED, Page, Read, page_by_headers, page_by_index, page_of_nulls
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import Task, run_ahead
from hf_shardsafe.sources.parquet.chunk_file import Extent
from hf_shardsafe.sources.parquet.footers import Footer
from hf_shardsafe.storage.prefetch import ReadAhead
from hf_shardsafe.storage.shard import StorageConfig

#: A chunk up to this size is fetched whole, even for a part of its rows.
_SMALL_CHUNK_BYTES = 128 << 10
_CLOSE_BYTES = 1 << 10  # a gap that is cheaper to fetch than to make another request for
_FIRST_REQUEST_BYTES = 1 << 20
_LONGEST_REQUEST_BYTES = 8 << 20
_SHORTEST_REQUEST_BYTES = 64 << 10
_SMALLEST_PAGE_WORTH_A_REQUEST = 16 << 10
_GROUPS_TOGETHER = 32


class Chunk(NamedTuple):
    """Where the values of one leaf column of one row group lie, and their size without compression."""

    leaf: int
    start: int
    stop: int
    plain_bytes: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class GroupRead(NamedTuple):
    """Rows `first` to `stop` of a row group that has `rows`, and the chunks that hold their wanted columns."""

    group: int
    first: int
    stop: int
    rows: int
    chunks: list[Chunk]

    @property
    def is_whole(self) -> bool:
        return self.stop - self.first == self.rows


def chunks_of(footer: Footer, group: int, leaves: Sequence[int]) -> list[Chunk]:
    """Empty if the footer's entry for the row group is damaged, which a read of it then reports."""
    if footer.contradicts_schema(group, leaves):
        return []
    row_group, chunks = footer.metadata.row_group(group), []
    for leaf in leaves:
        column = row_group.column(leaf)
        start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
        chunks.append(Chunk(leaf, start, start + column.total_compressed_size, column.total_uncompressed_size))
    return chunks


def _sliced(start: int, data: bytes, offset: int, size: int) -> bytes:
    return data[offset - start : offset - start + size]


def _joined(chunks: Iterable[Chunk]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for _, start, stop, _ in sorted(chunks, key=lambda chunk: chunk.start):
        if ranges and start - ranges[-1][1] <= _CLOSE_BYTES:
            ranges[-1] = ranges[-1][0], max(stop, ranges[-1][1])
        elif start < stop:
            ranges.append((start, stop))
    return ranges


@dataclass(frozen=True)
class Fetcher:
    """Provides the bytes of one file's row groups, in turn, with at most `room` of them in memory.

    Small row groups are fetched ahead, several in a request. A large one is streamed, each column on its own.
    """

    context: Context
    storage: StorageConfig
    footer: Footer
    room: int

    def extents(self, reads: Iterable[GroupRead]) -> Iterator[tuple[GroupRead, list[Extent]]]:
        """Each read with its bytes, which are good until the next one is taken."""
        if self.footer.shard.is_local:
            with closing(self.context.session.open(self.footer.shard, self.storage)) as file:
                for read in reads:
                    file.check()
                    yield read, [self._entered(read, chunk, file.read) for chunk in read.chunks]
            return
        pool = self.context.session.pool("row groups")
        for some, fetched in run_ahead(pool, map(self._task, self._together(reads)), self._longest * 3):
            for read in some:
                with ExitStack() as cleanup:
                    streams = [self._streamed(read, chunk, cleanup) for chunk in self._large_chunks(read)]
                    yield read, [*fetched, *streams]

    @property
    def _longest(self) -> int:
        expected = self.context.expected_bytes or _LONGEST_REQUEST_BYTES
        return max(min(self.room // 5, _LONGEST_REQUEST_BYTES, expected), _SHORTEST_REQUEST_BYTES)

    def _large_chunks(self, read: GroupRead) -> list[Chunk]:
        if read.is_whole and sum(chunk.size for chunk in read.chunks) <= self._longest:
            return []
        return [chunk for chunk in read.chunks if chunk.size > _SMALL_CHUNK_BYTES]

    def _together(self, reads: Iterable[GroupRead]) -> Iterator[list[GroupRead]]:
        """Runs of row groups that are fetched at once. They grow, so that the first rows come soon."""
        some: list[GroupRead] = []
        held, target, most = 0, min(_FIRST_REQUEST_BYTES, self._longest), 1
        for read in reads:
            size = sum(chunk.size for chunk in read.chunks)
            if some and (held + size > target or len(some) >= most):
                yield some
                some, held = [], 0
                target, most = min(2 * target, self._longest), min(4 * most, _GROUPS_TOGETHER)
            some.append(read)
            held += size
        if some:
            yield some

    def _task(self, some: list[GroupRead]) -> Task[tuple[list[GroupRead], list[Extent]]]:
        ranges = _joined(chunk for read in some for chunk in set(read.chunks).difference(self._large_chunks(read)))
        session = self.context.session

        def fetch(span: tuple[int, int]) -> Extent:
            return Extent(span[0], partial(_sliced, span[0], self._read(span[0], span[1] - span[0])))

        def run() -> tuple[list[GroupRead], list[Extent]]:
            return some, list(session.each(fetch, ranges, parallel=len(ranges) > 1))

        return Task(sum(stop - start for start, stop in ranges), run)

    def _streamed(self, read: GroupRead, chunk: Chunk, cleanup: ExitStack) -> Extent:
        share = self._longest * chunk.size // sum(other.size for other in read.chunks)
        longest = max(share, _SHORTEST_REQUEST_BYTES)
        read_ahead = ReadAhead(min(_FIRST_REQUEST_BYTES, longest), longest, 2)
        likely_end = chunk.start + chunk.size * read.stop // read.rows
        file = self.context.session.open(self.footer.shard, self.storage, read_ahead, likely_end)
        cleanup.callback(file.close)

        def stream(offset: int, size: int) -> bytes:
            """Past the likely end, only what is asked for is fetched: mostly the rest of the last page."""
            ahead = max(min(size, likely_end - offset), 0)
            return (file.read(offset, ahead) if ahead else b"") + self._read(offset + ahead, size - ahead)

        return self._entered(read, chunk, stream)

    def _entered(self, read: GroupRead, chunk: Chunk, stream: Read) -> Extent:
        """The chunk, without the pages before the first wanted row where those can be left out."""
        if chunk.size * read.first // read.rows > _SMALL_CHUNK_BYTES and self._takes_nulls(chunk.leaf):
            column = self.footer.metadata.schema.column(chunk.leaf)
            try:
                page = self._page_with(read, chunk)
                nulls = page_of_nulls(page.first_row, column.max_definition_level, column.max_repetition_level)
            except ShardSafeError:  # a failure of the storage
                raise
            except MALFORMED:  # pyarrow will say what is wrong
                return Extent(chunk.start, stream)
            if page.first_row and chunk.start + page.dictionary_bytes + len(nulls) <= page.offset < chunk.stop:
                start = self._read(chunk.start, page.dictionary_bytes) if page.dictionary_bytes > 0 else b""
                return Extent(chunk.start, partial(_spliced, chunk, start + nulls, page.offset, stream))
        return Extent(chunk.start, stream)

    def _takes_nulls(self, leaf: int) -> bool:
        """Whether nulls may stand in for a leaf's first rows. Leaves that share a list must agree on its lengths."""
        column, names = self.footer.metadata.schema.column(leaf), self.footer.columns_of_leaves
        if not column.max_repetition_level:
            return bool(column.max_definition_level)
        kinds = [str(field.type) for field in self.footer.schema if field.name == names[leaf]]
        return names.count(names[leaf]) == 1 and not any(
            "fixed_size_list" in kind or "tensor" in kind for kind in kinds
        )

    def _page_with(self, read: GroupRead, chunk: Chunk) -> Page:
        footer = self.footer
        if footer.metadata.row_group(read.group).column(chunk.leaf).has_offset_index:
            index = self._read(*footer.offset_indexes[read.group][chunk.leaf])
            return page_by_index(self._read, index, chunk.start, read.first)
        has_lists = footer.metadata.schema.column(chunk.leaf).max_repetition_level > 0
        smallest = 0 if footer.shard.is_local else _SMALLEST_PAGE_WORTH_A_REQUEST
        return page_by_headers(self._read, chunk.start, read.first, has_lists=has_lists, smallest_page=smallest)

    def _read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.footer.shard.size or 0)
        return self.context.session.read(self.footer.shard, self.storage, offset, stop) if 0 <= offset < stop else b""


def _spliced(chunk: Chunk, start: bytes, rest_offset: int, stream: Read, offset: int, size: int) -> bytes:
    """Reads a chunk that consists of `start`, and then of the file's bytes from `rest_offset` on."""
    at = offset - chunk.start
    begun = start[at : at + size]
    position = rest_offset + max(at - len(start), 0)
    missing = min(size - len(begun), chunk.stop - position)
    return begun + stream(position, missing) if missing > 0 else begun
