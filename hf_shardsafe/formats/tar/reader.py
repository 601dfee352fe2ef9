"""Reading one span of a tar: many records at a time where they are alike, and member by member where not."""

from __future__ import annotations

from collections.abc import Iterator
from operator import eq
from typing import NamedTuple

from hf_shardsafe.errors import FETCH_AGAIN, ShardError, warn
from hf_shardsafe.formats.base import (
    BULK_RECORD_BYTES,
    FAR,
    FIRST_CHUNK_BYTES,
    AlikeRecords,
    Batch,
    CorruptRecord,
    Item,
    MisalignedError,
    ParseOptions,
    Payload,
    Record,
    RecordRun,
    overrun,
)
from hf_shardsafe.formats.tar.bulk import parse_run
from hf_shardsafe.formats.tar.headers import BLOCK, FOLDER, OTHER, REGULAR, SPARSE, Headers, Member, text
from hf_shardsafe.formats.tar.indirect import Indirect
from hf_shardsafe.formats.tar.names import SeenKeys, is_note, scattered, split_name
from hf_shardsafe.storage.shard import File

_SLASH = ord("/")
_SHORTEST_RUN = 1 << 14
_MOST_COPIED_BYTES = 1 << 20  # member by member, for one batch
_END_PADDING = 10240 + BLOCK  # two end blocks, then up to tar's default record size
_MOST_REMEMBERED_FIELDS = 4096
_IGNORE_ZEROS = "If it was made by concatenating tars or with a large blocking factor, pass ignore_zeros=True."
_REPACK = "Pack the shard again without it, or leave the record out with on_error='skip'."


class _Field(NamedTuple):
    name: str
    wanted: bool


class _OpenRecord:
    """The members read so far of a record that may go on."""

    __slots__ = ("fields", "key", "payloads", "problem", "start")

    def __init__(self, key: str, start: int) -> None:
        self.key = key
        self.start = start
        self.fields: list[str] = []
        self.payloads: list[Payload] = []
        self.problem: ShardError | None = None


class SpanReader:
    """Reads the records of a tar from offset `start` to `stop`.

    A record starts where the member before it ends, so neighbouring spans leave no gap.
    """

    def __init__(self, file: File, start: int, stop: int | None, parsing: ParseOptions) -> None:
        self._file = file
        self._parsing = parsing
        self._position = start
        self._stop = FAR if stop is None else stop
        self._is_whole_file = not start and stop is None
        self._headers = Headers(file, parsing.limits, self._stop)
        self._indirect = Indirect(self._headers)
        self._seen_keys = SeenKeys()
        self._known_fields: dict[bytes, _Field] = {}
        self._after_damage = False
        self._found_records = False
        self._stray_name: str | None = None

    def batches(self, chunk: int) -> Iterator[Batch]:
        # A span with no known end starts small, for a quick first record.
        size = chunk if self._stop < FAR else min(chunk, FIRST_CHUNK_BYTES)
        records_are_small, declined_until = size == chunk, 0
        while self._position < self._stop:
            items: list[Item] = []
            batch: Batch = items
            start, failure = self._position, None
            try:
                if start >= declined_until:
                    if records_are_small and not self._after_damage:
                        batch = self._read_in_bulk(size) or items
                    declined_until = start + size if batch is items else 0
                if batch is items:
                    self._read_members(items, min(declined_until, start + _MOST_COPIED_BYTES))
            except ShardError as error:
                failure = error  # the sound records before it come first
            try:
                self._headers.check_file()
            except ShardError:  # when skipping, this is reported where the data ends
                if not self._parsing.skip:
                    raise
            if batch:
                self._found_records = True
                yield batch
                records_are_small = self._position - start < min(BULK_RECORD_BYTES, chunk // 8) * len(batch)
            if failure:
                raise failure
            size = min(chunk, size * 4)
        if self._is_whole_file and self._stray_name and not self._found_records:
            warn(
                f"{self._file.shard.url} holds files, such as '{self._stray_name[:200]}', but no record. "
                "Members must be named KEY.FIELD, as in 0001.jpg, and must not begin with a dot."
            )

    def _read_in_bulk(self, size: int) -> AlikeRecords | None:
        """A run of alike records. Returns None if it finds none, and `_read_members` must read on."""
        start = self._position
        left = self._stop - start
        if left < _SHORTEST_RUN:
            return None
        is_last = left <= size + size // 2
        data = self._file.read(start, left if is_last else size)
        run = parse_run(data, is_last and len(data) == left, self._parsing)
        # After a short run, most of `data` would be read and parsed again.
        is_long = run and (run.offsets[-1] >= len(data) // 4 or left - run.offsets[-1] <= size)
        if run and is_long and (records := self._take_run(run, data)):
            return records
        self._headers.keep(data, start)
        return None

    def _take_run(self, run: RecordRun, data: bytes) -> AlikeRecords | None:
        keys, shard = run.keys, self._file.shard
        if any(map(eq, keys, keys[1:])):  # one record with duplicate members
            return None
        offsets = (run.offsets + self._position).tolist()
        if not self._parsing.unsorted and (key := self._seen_keys.conflict(keys, run.fields)):
            raise scattered(shard, key, offsets[keys.index(key)], run.fields)
        self._position = offsets.pop()
        return AlikeRecords(keys, run.fields, run.columns(data, self._parsing), offsets, shard)

    def _read_members(self, batch: list[Item], until: int) -> None:
        """Adds records to `batch` member by member, up to the first that starts at or after `until`.

        The loop is hot, so it looks names up only once.
        """
        member_at, known_fields, stop = self._headers.member, self._known_fields, self._stop
        key_split, keep_hidden = self._parsing.key_split, self._parsing.keep_hidden
        keys_hold_dots = key_split == "last"
        position = self._position
        record = _OpenRecord("", position)
        prefix = b"\0"  # the open record's key and a dot
        try:
            while position < stop:
                if (member := member_at(position)) is None:
                    position = self._pass_zeros(position)
                    continue
                name, kind, _, _, end, _ = member
                if kind != REGULAR and self._holds_no_data(position, member):
                    position = end
                    continue
                suffix = name[len(prefix) :]
                # Most names show by their first bytes that they go on with the open record.
                if keys_hold_dots or not name.startswith(prefix) or _SLASH in suffix:
                    if (parts := split_name(text(name), key_split, keep_hidden)) is None:
                        self._note_stray(text(name))
                        position = end
                        continue
                    if parts.key != record.key:
                        self._close(batch, record)
                        if record.fields and position >= until:
                            self._position = position
                            return
                        record = _OpenRecord(parts.key, position)
                        prefix = parts.key.encode("utf-8", "surrogateescape") + b"."
                    suffix = name[len(prefix) :]
                self._add(record, position, member, known_fields.get(suffix) or self._field(suffix))
                position = end
            if stop < position < FAR:
                raise overrun(self._file.shard, record.start, stop)
            self._close(batch, record)
            self._position = position
        except ShardError as error:
            if not self._parsing.skip or isinstance(error, MisalignedError):
                raise
            self._skip_damage(batch, record, position, error)

    def _holds_no_data(self, position: int, member: Member) -> bool:
        if member.kind in (FOLDER, OTHER):
            return True
        if member.kind == SPARSE or self._parsing.keep_hidden:
            return False
        # The name is looked at first, because following a link costs a pass over the headers.
        name = text(member.name)
        if split_name(name) is None or not self._indirect.adds_nothing(position, member):
            return False
        if self._parsing.on_hidden:
            self._parsing.on_hidden(name)
        return True

    def _note_stray(self, name: str) -> None:
        self._stray_name = name
        if self._parsing.on_hidden and split_name(name, keep_hidden=True):
            self._parsing.on_hidden(name)

    def _field(self, suffix: bytes) -> _Field:
        if len(self._known_fields) > _MOST_REMEMBERED_FIELDS:
            self._known_fields.clear()
        name, wanted = text(suffix), self._parsing.wanted
        field = self._known_fields[suffix] = _Field(name, wanted is None or wanted(name))
        return field

    def _add(self, record: _OpenRecord, position: int, member: Member, field: _Field) -> None:
        """Adds a member to the open record. Raises if the file ends too early.

        Other problems spoil only this record, which matters when skipping.
        """
        headers, parsing, file_size = self._headers, self._parsing, self._file.size
        name, kind, data_offset, size, end, _ = member
        field_name, wanted = field
        if field_name in record.fields:
            record.problem = headers.error(f"duplicate member {text(name)}. {_REPACK}", position, record.key)
        record.fields.append(field_name)
        payload: Payload = None
        if file_size and end > file_size:
            raise self._cut(record, position, member)
        if kind != REGULAR or size > parsing.limits.member_bytes:
            try:
                payload = self._indirect.payload(position, member, record.key, wanted)
            except ShardError as error:
                record.problem = error
        elif not wanted:
            if not file_size and not headers.bytes_at(end - 1, 1):
                raise self._cut(record, position, member)
            payload = size
        elif not parsing.defer_payload or (payload := parsing.defer_payload(field_name, data_offset, size)) is None:
            payload = headers.bytes_at(data_offset, size)
            # A cut in the padding counts too, as it does for a scan, which reads no payload.
            if len(payload) < size or (not file_size and not headers.bytes_at(end - 1, 1)):
                raise self._cut(record, position, member)
        record.payloads.append(payload if wanted or parsing.sizes else None)
        if record.problem and not parsing.skip:
            raise record.problem

    def _cut(self, record: _OpenRecord, position: int, member: Member) -> ShardError:
        where = f"inside {text(member.name)} ({member.size:,} bytes)"
        record.problem = self._headers.truncated(where, position, record.key)
        return record.problem

    def _close(self, batch: list[Item], record: _OpenRecord) -> None:
        if not record.fields:
            return
        key, fields, shard = record.key, tuple(record.fields), self._file.shard
        if self._after_damage:
            self._after_damage = False
            if frozenset(fields) != self._parsing.usual:  # its first members may be lost: it is part of the damage
                return
        if record.problem:
            batch.append(CorruptRecord(record.start, record.problem))
        elif len(fields) > 1 or not is_note(key, fields):
            if self._seen_keys.conflict((key,), fields) and not self._parsing.unsorted:
                raise scattered(shard, key, record.start, fields)
            batch.append(tuple.__new__(Record, (key, fields, record.payloads, record.start, shard)))

    def _skip_damage(self, batch: list[Item], record: _OpenRecord, position: int, error: ShardError) -> None:
        """Go on at the next sound header. The open record is kept only if it has all the usual fields."""
        damage_start = record.start if record.fields else position
        if record.fields and not record.problem and frozenset(record.fields) == self._parsing.usual:
            self._close(batch, record)
            doubt = f"The record before it, '{record.key[:200]}', is kept, and may lack an optional member."
            error = self._headers.error(f"{error.cause} {doubt}", error.offset or position, error.key)
            damage_start = position
        if not self._after_damage:
            batch.append(CorruptRecord(damage_start, error))
        resumed = self._headers.next_header(position + BLOCK)
        self._position = self._stop if resumed is None else resumed
        self._after_damage = True

    def _pass_zeros(self, position: int) -> int:
        """Where reading goes on after a block of zeros. Raises unless they are the usual end of a tar.

        Zeros are the only sign of a range that a download never wrote, so nothing else passes without `ignore_zeros`.
        """
        headers = self._headers
        end, file_ends_there = headers.zeros_end(position)
        if not file_ends_there:
            if self._parsing.ignore_zeros:
                return min(end & -BLOCK, max(self._stop, position + BLOCK))
            cause = "data follows after the end-of-archive marker: part of the file is zeroed (corrupt)."
            raise headers.error(f"{cause} {FETCH_AGAIN} {_IGNORE_ZEROS}", position)
        self._headers.check_file()
        if end - position > _END_PADDING and not self._parsing.ignore_zeros:
            cause = f"{end - position:,} trailing zero bytes: the rest of the file was never written (corrupt)."
            raise headers.error(f"{cause} {FETCH_AGAIN} {_IGNORE_ZEROS}", position)
        if self._stop < FAR:
            raise overrun(self._file.shard, position, self._stop)
        return FAR
