"""Reading some rows of one Parquet file, in bounded memory."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_shardsafe.errors import FETCH_AGAIN, Once, SchemaError, ShardError, is_machine_fault, printable, redact
from hf_shardsafe.formats.base import AlikeRecords, CorruptRecord, Record
from hf_shardsafe.formats.deferred import Deferred, Spill
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.parquet.chunk_file import ChunkFile, Extent
from hf_shardsafe.sources.parquet.chunks import Chunk, Fetcher, GroupRead, chunks_of
from hf_shardsafe.sources.parquet.filters import LEFT_OUT, Condition
from hf_shardsafe.sources.parquet.footers import Footer
from hf_shardsafe.storage.shard import StorageConfig

_BUFFER_BYTES = 64 << 10
_BATCH_BYTES = 3 << 19
_FIRST_BATCH_ROWS = 16
_MOST_BATCH_ROWS = 4096
#: A number of 4 bytes in a list takes ten times that as an object of Python's.
_PYTHON_BYTES_PER_BYTE = 10
#: Writers end a page after 1 MiB, but pyarrow looks at its size only once in so many values.
_PAGE_BYTES, _PAGE_VALUES = 1 << 20, 1024
#: A reader holds a page as it is stored, the same page inflated, and a dictionary.
_PAGES_HELD = 3
_UNREADABLE = (pa.ArrowException, OSError, ValueError, OverflowError)


@dataclass(frozen=True)
class ReadOptions:
    #: Gives the values of a column, by its name. Raises SchemaError if they do not fit its feature.
    values: Callable[[str, pa.Array], Sequence[Any]]
    #: Which columns to read, if not all.
    wanted: Callable[[str], bool] | None = None
    condition: Condition | None = None
    #: Give a `CorruptRecord` for damage, and read on.
    skips: bool = False


def lost_rows(error: ShardError, first: int, stop: int) -> Iterator[Element]:
    """Stands for rows that one damaged stretch has taken. They count as one failure, however many they are."""
    return chain([CorruptRecord(first, error)], repeat(None, stop - first - 1))


class SpanReader:
    """Gives one element for each row: a `Record`, `LEFT_OUT`, or when skipping, what `lost_rows` gives."""

    def __init__(self, context: Context, storage: StorageConfig, footer: Footer, options: ReadOptions) -> None:
        self._context, self._footer, self._options = context, footer, options
        self._room = context.buffer_bytes(storage.limits)
        self._batch_bytes = min(self._room // 8 // _PYTHON_BYTES_PER_BYTE, _BATCH_BYTES)
        self._batch_rows = _FIRST_BATCH_ROWS
        self._fetcher = Fetcher(context, storage, footer, self._room // 4)
        self._file = ChunkFile(footer.shard.size or 0)
        settings = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        self._reader = pq.ParquetFile(self._file, metadata=footer.metadata, **settings).reader
        self._names = tuple(filter(options.wanted or (lambda _: True), footer.schema.names))
        needed = set(self._names)
        self._possible: set[int] | None = None
        if condition := options.condition:
            key = condition, footer.schema.remove_metadata().to_string(truncate_metadata=False)
            needed |= context.session.once(key, lambda: condition.columns(footer))
            self._possible = condition.possible_groups(footer)
        self._leaves = [leaf for leaf, name in enumerate(footer.columns_of_leaves) if name in needed]

    def read(self, first: int, stop: int) -> Iterator[Iterable[Element]]:
        """Rows `first` to `stop` of the file, some at a time."""
        with closing(self._fetcher.extents(self._group_reads(first, stop))) as fetched:  # type: ignore[type-var]
            for read, extents in fetched:
                yield from self._group(read, extents)

    def _is_ruled_out(self, group: int) -> bool:
        return self._possible is not None and group not in self._possible

    def _group_reads(self, first: int, stop: int) -> Iterator[GroupRead]:
        starts = self._footer.group_starts
        while first < stop:
            group = int(starts.searchsorted(first, "right")) - 1
            base, end = starts[group : group + 2].tolist()
            chunks = self._chunks(group, from_start=first == base)
            yield GroupRead(group, first - base, min(stop, end) - base, end - base, chunks)
            first = end

    def _chunks(self, group: int, *, from_start: bool) -> list[Chunk]:
        """Where nothing is fetched, passed over or shuffled, one chunk may span the file, which is quicker to make."""
        if self._is_ruled_out(group):
            return []
        footer = self._footer
        takes_all = from_start and len(self._leaves) == len(footer.columns_of_leaves)
        if takes_all and footer.shard.is_local and not self._context.lane_records:
            return [Chunk(0, 0, footer.shard.size or 0, footer.metadata.row_group(group).total_byte_size)]
        return chunks_of(footer, group, self._leaves)

    def _group(self, read: GroupRead, extents: list[Extent]) -> Iterator[Iterable[Element]]:
        base = int(self._footer.group_starts[read.group])
        row, stop = base + read.first, base + read.stop
        if self._is_ruled_out(read.group):
            yield repeat(LEFT_OUT, stop - row)
            return
        if not self._leaves:
            yield self._empty_records(range(row, stop))
            return
        try:
            for batch in self._within_room(read, self._batches(read, extents)):
                yield self._elements(batch, row)
                row += len(batch)
        except SchemaError as misfit:
            place = f"{redact(self._footer.shard.url)}, from row {row}"
            raise SchemaError(printable(f"{place}: {misfit}. Pass features= with a type that holds it.")) from None
        except _UNREADABLE as cause:
            if self._file.failure or is_machine_fault(cause):
                raise (self._file.failure or cause) from None
            rows = f"rows {row} to {stop - 1} (of row group {read.group})"
            why = " ".join(str(cause)[:200].split()).rstrip(".")
            error = ShardError(f"{rows} cannot be read: {why}. {FETCH_AGAIN}", shard=self._footer.shard.url)
            if not self._options.skips:
                raise error from None
            yield lost_rows(error, row, stop)

    def _batches(self, read: GroupRead, extents: list[Extent]) -> Iterator[pa.RecordBatch]:
        """A dictionary may make rows any size, so each batch is sized by the one before it."""
        self._file.serve(extents)
        row_bytes = sum(chunk.plain_bytes for chunk in read.chunks) // read.rows
        position, most = 0, max(min(self._batch_bytes // max(row_bytes, 1), _MOST_BATCH_ROWS), 1)
        for batch in self._reader.iter_batches(
            min(self._batch_rows, most), [read.group], self._leaves, use_threads=False
        ):
            start, position = position, position + len(batch)
            fitting = self._batch_bytes * len(batch) // max(batch.get_total_buffer_size(), 1)
            self._batch_rows = max(min(fitting, 8 * self._batch_rows, most), 1)
            self._reader.set_batch_size(min(self._batch_rows, max(read.stop - position, 1)))
            if position > read.first:
                yield batch[max(read.first - start, 0) : read.stop - start]
            if position >= read.stop:
                return
        raise ValueError("it has fewer rows than the footer says")

    def _within_room(self, read: GroupRead, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """A shuffle has many row groups open, and the pages of each may take more than its share of the memory."""
        if not self._context.lane_records or self._context.sharers == 1:
            return batches
        pages = (max(_PAGE_BYTES, chunk.plain_bytes * _PAGE_VALUES // read.rows) for chunk in read.chunks)
        held = sum(
            min(page * _PAGES_HELD, chunk.plain_bytes * 2) for page, chunk in zip(pages, read.chunks, strict=True)
        )
        room = self._room // 2
        if held <= room:
            return batches
        return self._read_at_once(batches, room if sum(chunk.plain_bytes for chunk in read.chunks) <= room else 0)

    def _read_at_once(self, batches: Iterator[pa.RecordBatch], room: int) -> Iterator[pa.RecordBatch]:
        """Frees the pages by reading to the end, one row group at a time. What has no room waits in a file."""
        waiting: deque[pa.RecordBatch | bytes | Deferred] = deque()
        session, failure = self._context.session, None
        spill = Spill(session.once("shuffle warnings", Once))
        with session.lock("large pages"):
            try:
                for batch in batches:
                    room -= batch.get_total_buffer_size()
                    waiting.append(batch if room >= 0 else spill.put(_serialized(batch)))
            except _UNREADABLE as error:  # the rows before it come first
                failure = error
        while waiting:
            item = spill.take(waiting.popleft())
            yield pa.ipc.open_stream(item).read_next_batch() if isinstance(item, bytes) else item
        if failure:
            raise failure

    def _elements(self, batch: pa.RecordBatch, first: int) -> Iterable[Element]:
        numbers = range(first, first + len(batch))
        if (condition := self._options.condition) is None:
            return self._records(batch, list(numbers))
        matches = condition.matches(batch)
        try:
            kept = batch.filter(pa.array(matches, pa.bool_()))
        except pa.ArrowNotImplementedError:  # for some types, such as string_view
            records: Iterator[Element] = compress(self._records(batch, list(numbers)), matches)
        else:
            records = iter(self._records(kept, list(compress(numbers, matches))))
        return [next(records) if is_match else LEFT_OUT for is_match in matches]

    def _records(self, batch: pa.RecordBatch, numbers: list[int]) -> Iterable[Element]:
        if not self._names:
            return self._empty_records(numbers)
        columns = [self._options.values(name, batch[name]) for name in self._names]
        return AlikeRecords([""] * len(numbers), self._names, columns, numbers, self._footer.shard)

    def _empty_records(self, numbers: Iterable[int]) -> Iterator[Record]:
        return (Record("", (), (), number, self._footer.shard) for number in numbers)


def _serialized(batch: pa.RecordBatch) -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
