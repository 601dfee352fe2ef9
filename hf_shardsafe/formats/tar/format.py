"""WebDataset shards: adjacent tar members that share a key form a record."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from itertools import repeat
from operator import eq
from typing import Any

from hf_shardsafe.errors import FETCH_AGAIN, ShardError, warn
from hf_shardsafe.formats.base import (
    BULK_RECORD_BYTES,
    Batch,
    CorruptRecord,
    Format,
    MisalignedError,
    ParseOptions,
    Record,
    RecordRun,
    as_records,
    overrun,
)
from hf_shardsafe.formats.tar.bulk import parse_run
from hf_shardsafe.formats.tar.headers import BLOCK, OTHER, REGULAR, Headers, is_header, text
from hf_shardsafe.formats.tar.indirect import Indirect
from hf_shardsafe.formats.tar.names import SeenKeys, is_note, scattered, split_name
from hf_shardsafe.storage.shard import File

_FAR = 1 << 62
_FIRST_CHUNK = 1 << 15
_SHORTEST_RUN = 1 << 14
_END_PADDING = 10240 + BLOCK  # two end blocks, then up to tar's default record size
_IGNORE_ZEROS = "If it was made by concatenating tars or with a large blocking factor, pass ignore_zeros=True."


class Tar(Format):
    name = "tar"
    suffix = ".tar"
    trailer = bytes(2 * BLOCK)
    parses_joined = True
    file_names = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)

    def recognises(self, head: bytes) -> bool:
        return is_header(head)

    def encode(self, record: Record) -> Iterator[bytes]:
        for field, data in zip(record.fields, record.payloads, strict=True):
            header = tarfile.TarInfo(f"{record.key}.{field}")
            header.size = len(data)
            yield from (header.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % BLOCK))

    def parse_joined(self, data: memoryview, parsing: ParseOptions) -> RecordRun | None:
        return parse_run(data, True, parsing.limits.member_bytes)

    def nests(self, record: Record) -> bool:
        _, fields, payloads, *_ = record
        return any(self.file_names.match(f".{field.rpartition('.')[2]}") for field in fields) or any(
            payload and payload[257:262] == b"ustar" for payload in payloads
        )

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        impostor = None if start or self.recognises(file.read(0, BLOCK)) else self.foreign_start(file)
        if impostor is None:
            return _Reader(file, start, stop, parsing).batches(chunk)
        error = ShardError(impostor, shard=file.shard.url)
        if parsing.skip:
            return iter([[CorruptRecord(0, error)]])
        file.check()
        raise error

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        headers = Headers(file, parsing.limits)
        position, key, first = headers.next_header(offset), None, True
        while position is not None:
            try:
                member = headers.member(position)
            except ShardError:  # a false header, or damage that the reader before this cut will report
                member = None
            if member is None:
                position, key, first = headers.next_header(position + BLOCK), None, True
                continue
            # The first member's real name may be in an extended header before the cut.
            if not first and member[1] != OTHER and (parts := split_name(text(member[0]))):
                if key not in (None, parts[0]):
                    return position
                key = parts[0]
            position, first = member[4], False
        return None


class _Reader:
    """One span. A record starts where the member before it ends, so spans tile the file."""

    def __init__(self, file: File, start: int, stop: int | None, parsing: ParseOptions) -> None:
        self._file, self._parsing = file, parsing
        self._position, self._stop = start, _FAR if stop is None else stop
        self._headers = Headers(file, parsing.limits)
        self._indirect = Indirect(self._headers)
        self._seen = SeenKeys()
        self._fields: dict[bytes, tuple[str, bool]] = {}
        self._whole = not start and stop is None
        self._after_damage = self._found = self._strays = False

    def batches(self, chunk: int) -> Iterator[Batch]:
        # A span with no known end starts small, for a quick first record.
        size = chunk if self._stop < _FAR else min(chunk, _FIRST_CHUNK)
        small = size == chunk
        while self._position < self._stop:
            batch: Batch = []
            start, failure = self._position, None
            try:
                if not (small and not self._after_damage and self._run(batch, size)):
                    self._walk(batch, start + size)
            except ShardError as error:
                failure = error
            try:
                self._file.check()
            except ShardError:  # when skipping, this is reported where the data ends
                if not self._parsing.skip:
                    raise
            if batch:
                self._found = True
                yield batch
                small = self._position - start < min(BULK_RECORD_BYTES, chunk // 8) * len(batch)
            if failure:
                raise failure
            size = min(chunk, size * 4)
        if self._whole and self._strays and not self._found:
            warn(f"{self._file.shard.url} holds files but no record. Members must be named KEY.FIELD, as in 0001.jpg.")

    def _run(self, batch: Batch, size: int) -> bool:
        start, parsing, left = self._position, self._parsing, self._stop - self._position
        if left < _SHORTEST_RUN:
            return False
        closed = left <= size + size // 2
        data = self._file.read(start, left if closed else size)
        run = parse_run(data, closed and len(data) == left, parsing.limits.member_bytes)
        worthwhile = run and (run.offsets[-1] >= len(data) // 4 or left - run.offsets[-1] <= size)
        if run and worthwhile and self._take(batch, run, data):
            return True
        self._headers.buffer, self._headers.base = data, start
        return False

    def _take(self, batch: Batch, run: RecordRun, data: bytes) -> bool:
        keys, shard = run.keys, self._file.shard
        if any(map(eq, keys, keys[1:])):  # one record with duplicate members
            return False
        offsets = (run.offsets + self._position).tolist()
        if not self._parsing.unsorted and (key := self._seen.conflict(keys, run.fields)):
            raise scattered(shard, key, offsets[keys.index(key)])
        batch += as_records(zip(keys, repeat(run.fields), run.payloads(data, self._parsing), offsets, repeat(shard)))
        self._position = offsets[-1]
        return True

    def _field(self, suffix: bytes) -> tuple[str, bool]:
        if len(self._fields) > 4096:
            self._fields.clear()
        field, wanted = text(suffix), self._parsing.wanted
        self._fields[suffix] = known = field, wanted is None or wanted(field)
        return known

    def _walk(self, batch: Batch, until: int) -> None:
        """Member by member, to the first record that starts at or after `until`."""
        headers, known, stop = self._headers, self._fields, self._stop
        member_at, bytes_at, largest = headers.member, headers.bytes_at, headers.limits.member_bytes
        position = start = self._position
        key, prefix = "", b"\0"
        fields: list[str] = []
        payloads: list[Any] = []
        problem: ShardError | None = None
        try:
            while position < stop:
                if (member := member_at(position)) is None:
                    position = self._pass_zeros(position)
                    continue
                name, kind, offset, size, end, _ = member
                if kind == OTHER:
                    position = end
                    continue
                if not name.startswith(prefix) or 47 in (suffix := name[len(prefix) :]):
                    if (parts := split_name(name.decode("utf-8", "surrogateescape"))) is None:
                        position, self._strays = end, True
                        continue
                    if fields:
                        self._emit(batch, key, fields, payloads, start, problem)
                        fields, payloads, problem = [], [], None
                        if position >= until:
                            break
                    key, start = parts[0], position
                    prefix = key.encode("utf-8", "surrogateescape") + b"."
                    suffix = name[len(prefix) :]
                field, wanted = known.get(suffix) or self._field(suffix)
                if field in fields:
                    fix = "Pack the shard again without it, or leave the record out with on_error='skip'."
                    problem = headers.error(f"duplicate member {text(name)}. {fix}", position, key)
                fields.append(field)
                if kind == REGULAR and size <= largest and end <= (self._file.size or _FAR):
                    payloads.append(data := bytes_at(offset, size) if wanted else None)
                    if (len(data) < size) if data is not None else not self._file.size and not bytes_at(end - 1, 1):
                        raise (problem := headers.truncated(f"inside {text(name)}", position, key))
                elif end > (self._file.size or _FAR):
                    raise (problem := headers.truncated(f"inside {text(name)} ({size:,} bytes)", position, key))
                else:
                    try:
                        payloads.append(self._indirect.payload(position, member, key, wanted))
                    except ShardError as error:
                        problem = error
                if problem and not self._parsing.skip:
                    raise problem
                position = end
            if stop < position < _FAR:
                raise overrun(self._file.shard, start, stop)
            if fields:
                self._emit(batch, key, fields, payloads, start, problem)
            self._position = position
        except ShardError as error:
            if not self._parsing.skip or isinstance(error, MisalignedError):
                raise
            if fields and not problem and frozenset(fields) == self._parsing.usual:
                self._emit(batch, key, fields, payloads, start, None)
                doubt = f"The record before it, '{key[:200]}', is kept, and may lack an optional member."
                error, fields = headers.error(f"{error.cause} {doubt}", error.offset or position, error.key), []
            if not self._after_damage:
                batch.append(CorruptRecord(start if fields else position, error))
            resumed = headers.next_header(position + BLOCK)
            self._position, self._after_damage = stop if resumed is None else resumed, True

    def _emit(
        self, batch: Batch, key: str, names: list[str], payloads: list[Any], start: int, problem: ShardError | None
    ) -> None:
        fields, shard = tuple(names), self._file.shard
        if self._after_damage:
            self._after_damage = False
            if (
                frozenset(fields) != self._parsing.usual
            ):  # its first members may be lost: it counts as part of the damage
                return
        if problem:
            batch.append(CorruptRecord(start, problem))
        elif len(fields) > 1 or not is_note(key, fields):
            if self._seen.conflict((key,), fields) and not self._parsing.unsorted:
                raise scattered(shard, key, start)
            batch.append(Record(key, fields, payloads, start, shard))

    def _pass_zeros(self, position: int) -> int:
        """Tar has no other sign of a range that a download never wrote, so only the usual end is taken for one."""
        headers = self._headers
        end, last = headers.zeros_end(position)
        if not last:
            if self._parsing.ignore_zeros:
                return min(end & -BLOCK, max(self._stop, position + BLOCK))
            cause = "data follows after the end-of-archive marker: part of the file is zeroed (corrupt)."
            raise headers.error(f"{cause} {FETCH_AGAIN} {_IGNORE_ZEROS}", position)
        self._file.check()
        if end - position > _END_PADDING and not self._parsing.ignore_zeros:
            cause = f"{end - position:,} trailing zero bytes: the rest of the file was never written (corrupt)."
            raise headers.error(f"{cause} {FETCH_AGAIN} {_IGNORE_ZEROS}", position)
        if self._stop < _FAR:
            raise overrun(self._file.shard, position, self._stop)
        return _FAR
