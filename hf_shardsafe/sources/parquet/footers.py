"""The footers of a split's Parquet files, and the counts that they give."""

from __future__ import annotations

import threading
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.base import HEAD_BYTES, foreign_start, wrong_start
from hf_shardsafe.formats.parquet_pages import offset_indexes
from hf_shardsafe.index.progress import progress
from hf_shardsafe.index.sharing import SharedScan, shared_counts
from hf_shardsafe.plan.hashing import Integers, digest
from hf_shardsafe.sources.parquet.chunk_file import ChunkFile
from hf_shardsafe.storage.atomic import write_atomically
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_MAGIC = b"PAR1"
_ENDING_BYTES = 8  # the footer's length, and the magic
_FIRST_LOOK_BYTES = 8 << 10
_CHECKSUM_BYTES = 4
_PARSED_PER_STORED_BYTE = 10
#: A shuffle's blocks begin at some of a file's row groups. So many are kept in all, or else this few for each file.
_CUTS_IN_ALL, _FEWEST_CUTS = 1 << 14, 16


@dataclass(frozen=True)
class Footer:
    shard: Shard
    #: The file's last bytes, which pyarrow takes for a file with no data.
    stored: bytes
    metadata: pq.FileMetaData

    @cached_property
    def group_rows(self) -> list[int]:
        return [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]

    @cached_property
    def group_starts(self) -> Integers:
        """The number of each group's first row, and then the number of rows."""
        return np.cumsum([0, *self.group_rows])

    @property
    def rows(self) -> int:
        return int(self.group_starts[-1])

    @cached_property
    def schema(self) -> pa.Schema:
        return self._file.schema_arrow

    @cached_property
    def columns_of_leaves(self) -> list[str]:
        """Parquet stores each plain value within a nested column, a leaf, on its own. This names each one's column."""
        return [path[0] for path in self._file.reader.column_paths]

    @cached_property
    def offset_indexes(self) -> list[list[tuple[int, int]]]:
        return offset_indexes(self.stored[len(_MAGIC) :])

    def contradicts_schema(self, group: int, leaves: Sequence[int]) -> bool:
        """Whether these chunks' statistics do, so that asking pyarrow for their metadata would abort the process.

        A read meets that fault first, and raises it. Any other error only says that the file is blank.
        """
        try:
            next(self._file.reader.iter_batches(1, [group], leaves, use_threads=False), None)
        except (pa.ArrowException, OSError) as error:
            return "histogram" in str(error) or "Unencoded byte array" in str(error)
        return False

    @cached_property
    def _file(self) -> pq.ParquetFile:
        return pq.ParquetFile(ChunkFile(self.shard.size or 0), metadata=self.metadata, buffer_size=1, pre_buffer=False)


def read_footer(session: Session, storage: StorageConfig, shard: Shard) -> Footer:
    """Raises ShardError for a file that is damaged, or is no Parquet file."""
    shard = session.probe(shard, storage)
    stored = _stored_footer(session, storage, shard)
    try:
        footer = Footer(shard, stored, pq.read_metadata(pa.BufferReader(stored)))
        if min(footer.group_rows, default=0) < 0 or (not footer.schema and footer.rows):
            raise ValueError("it counts rows that have no columns, or fewer than none")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ShardError(
            f"its footer is corrupt ({str(error)[:200].strip()}). {FETCH_AGAIN}", shard=shard.url
        ) from None
    if repeated := [name for name, count in Counter(footer.schema.names).items() if count > 1]:
        raise ShardError(f"it has several columns named {repeated[0]!r}. Rename all but one.", shard=shard.url)
    return footer


def _stored_footer(session: Session, storage: StorageConfig, shard: Shard) -> bytes:
    """A remote footer is kept on disk, since each worker needs it, and again whenever a shuffle returns to the file."""
    if shard.is_local or not shard.version:
        return _fetch_footer(session, storage, shard)
    name = digest(shard.url, shard.size, shard.version)
    path = Path(storage.cache_dir, "footers", name[:2], name)
    with suppress(OSError):
        cached = path.read_bytes()
        if cached[:_CHECKSUM_BYTES] == _checksum(stored := cached[_CHECKSUM_BYTES:]):
            return stored
    stored = _fetch_footer(session, storage, shard)
    with suppress(OSError):
        write_atomically(path, [_checksum(stored), stored])
    return stored


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _fetch_footer(session: Session, storage: StorageConfig, shard: Shard) -> bytes:
    size = shard.size or 0
    if shard.is_local:
        with closing(session.open(shard, storage)) as file:
            file.check()
    tail = session.read(shard, storage, max(size - _FIRST_LOOK_BYTES, 0), size) if size else b""
    length = int.from_bytes(tail[-_ENDING_BYTES : -len(_MAGIC)], "little") + _ENDING_BYTES
    if not tail.endswith(_MAGIC) or length > size:
        head = session.read(shard, storage, 0, min(size, HEAD_BYTES)) if size else b""
        raise ShardError(_why_no_footer(head), shard=shard.url)
    if length > storage.limits.expanded_bytes:
        raise ShardError(storage.limits.refusal("expanded_bytes", "the size of its footer"), shard=shard.url)
    if length > len(tail):
        tail = session.read(shard, storage, size - length, size - len(tail)) + tail
    return _MAGIC + tail[-length:]


def _why_no_footer(head: bytes) -> str:
    if head.startswith(_MAGIC):
        return f"the file is truncated: it has no footer, without which no row can be read. {FETCH_AGAIN}"
    if head.startswith(b"PARE"):
        return "the file is encrypted. Write it again without encryption."
    return foreign_start("Parquet", head) or wrong_start("Parquet", "both of its ends are damaged", head)


class _Recent:
    """The footers that a pass used last, within a number of bytes."""

    def __init__(self) -> None:
        self._footers: OrderedDict[int, Footer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, number: int) -> Footer | None:
        return self._footers.get(number)

    def add(self, number: int, footer: Footer, room: int) -> None:
        with self._lock:
            self._footers[number] = footer
            self._bytes += len(footer.stored) * _PARSED_PER_STORED_BYTE
            while self._bytes > room and len(self._footers) > 1:
                self._bytes -= len(self._footers.popitem(last=False)[1].stored) * _PARSED_PER_STORED_BYTE


@dataclass(eq=False)
class Footers:
    """A split's files and their counts, shared by its readers. Counts are found once, and travel to the workers."""

    shards: Sequence[Shard]
    storage: StorageConfig
    #: Whether a file whose footer is damaged counts as one record, which a reader then skips.
    skips: bool
    #: For each file that is counted, the rows in each run of row groups that a shuffle may move.
    _runs: dict[int, Integers] = field(default_factory=dict, init=False)
    _counts: Integers | None = field(default=None, init=False)

    def __deepcopy__(self, _: dict[int, object]) -> Footers:
        return self

    @cached_property
    def remote(self) -> bool:
        return not all(shard.is_local for shard in self.shards)

    @property
    def counted(self) -> bool:
        return len(self._runs) == len(self.shards)

    def footer(self, session: Session, number: int) -> Footer:
        recent = session.once((self, "recent"), _Recent)
        with session.lock(self, number):
            if (footer := recent.get(number)) is None:
                footer = read_footer(session, self.storage, self.shards[number])
                recent.add(number, footer, self.storage.limits.buffer_bytes // 32)
        return footer

    def adopt(self, number: int, group_rows: Sequence[int]) -> None:
        """Take the sizes of a file's row groups as known."""
        rows = np.array([count for count in group_rows if count], np.int64)
        most = max(_CUTS_IN_ALL // len(self.shards), _FEWEST_CUTS)
        self._runs[number] = rows if len(rows) <= most else np.add.reduceat(rows, np.arange(most) * len(rows) // most)

    def _group_rows(self, session: Session, number: int) -> list[int]:
        try:
            return self.footer(session, number).group_rows
        except ShardError:
            if not self.skips:
                raise
            return [1]

    def count(self, session: Session, number: int) -> int:
        if number not in self._runs:
            self.adopt(number, self._group_rows(session, number))
        return self.known_count(number)

    def known_count(self, number: int) -> int:
        """0 for a file that is not counted yet."""
        return int(self._runs[number].sum()) if number in self._runs else 0

    def counts(self, session: Session, exchange: SharedScan | None = None) -> Integers:
        """Every file's count. With `exchange`, the ranks that call this divide the footers among them."""
        if self._counts is None:
            if exchange is not None and not self.counted:
                self._share(session, exchange)
            numbers, parallel = range(len(self.shards)), self.remote and not self.counted
            counts = session.each(lambda number: self.count(session, number), numbers, parallel=parallel)
            self._counts = np.fromiter(progress(counts, len(numbers), "Reading footers"), np.int64, len(numbers))
        return self._counts

    def _share(self, session: Session, exchange: SharedScan) -> None:
        def runs_of(number: int) -> list[int]:
            self.count(session, number)
            runs: list[int] = self._runs[number].tolist()
            return runs

        def read(numbers: Sequence[int]) -> Iterable[list[int]]:
            return session.each(runs_of, numbers, parallel=self.remote)

        name = digest("footers", self.skips, [(shard.url, shard.size, shard.version) for shard in self.shards])
        for number, runs in shared_counts(exchange, name, range(len(self.shards)), read).items():
            self.adopt(number, runs)

    def runs(self, session: Session) -> Integers:
        """The rows in each run of row groups that a shuffle may move, file after file."""
        self.counts(session)
        return np.concatenate([np.zeros(0, np.int64), *(self._runs[number] for number in range(len(self.shards)))])
