"""WebDataset shards, in which adjacent tar members that share a key form a record, and how to cut one by bytes."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import Batch, CorruptRecord, Format, ParseOptions, Record, RecordRun
from hf_shardsafe.formats.tar.bulk import parse_run
from hf_shardsafe.formats.tar.headers import (
    BLOCK,
    FOLDER,
    MAGIC,
    OTHER,
    SYMBOLIC_LINK,
    Headers,
    Member,
    is_header,
    text,
)
from hf_shardsafe.formats.tar.names import split_name
from hf_shardsafe.formats.tar.reader import SpanReader
from hf_shardsafe.storage.shard import File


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
            yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
            yield data
            yield bytes(-len(data) % BLOCK)

    def parse_joined(self, data: memoryview, parsing: ParseOptions) -> RecordRun | None:
        return parse_run(data, True, parsing)

    def nests(self, record: Record) -> bool:
        extensions = (field.rpartition(".")[2] for field in record.fields)
        if any(self.file_names.match(f".{extension}") for extension in extensions):
            return True
        return any(payload and payload[MAGIC] == b"ustar" for payload in record.payloads)

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        impostor = None if start or self.recognises(file.read(0, BLOCK)) else self.foreign_start(file)
        if impostor is None:
            return SpanReader(file, start, stop, parsing).batches(chunk)
        error = ShardError(impostor, shard=file.shard.url)
        if parsing.skip:
            return iter([[CorruptRecord(0, error)]])
        file.check()
        raise error

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        return next_boundary(file, offset, parsing)


class _KeyChange:
    """Watches members go by, for the first place where one record is sure to end and another to start.

    A symbolic link is in doubt: if it leads to a folder it is no member, and may stand inside another record.
    Finding out would cost a pass over the shard, so a place is only taken if it is right either way.
    """

    def __init__(self) -> None:
        self._keys_before: set[str] = set()  # of the last sure member, and of the doubtful ones since
        self._key: str | None = None
        self._is_new = False
        self._start = 0

    def see(self, position: int, key: str, *, is_sure: bool) -> int | None:
        if key != self._key:
            self._key, self._start = key, position
            self._is_new = bool(self._keys_before) and key not in self._keys_before
        if is_sure and self._is_new:
            return self._start
        if is_sure:
            self._keys_before = {key}
        elif self._keys_before:
            self._keys_before.add(key)
        return None


def _key_of(member: Member, parsing: ParseOptions) -> str | None:
    if member.kind in (FOLDER, OTHER) or (member.is_listed_again and not parsing.keep_hidden):
        return None
    parts = split_name(text(member.name), parsing.key_split, parsing.keep_hidden)
    return parts.key if parts else None


def next_boundary(file: File, offset: int, parsing: ParseOptions) -> int | None:
    """The start of a record soon after `offset`, if any."""
    headers = Headers(file, parsing.limits)
    position = headers.next_header(offset)
    change = None
    while position is not None:
        try:
            member = headers.member(position)
        except ShardError:  # a false header, or damage that the reader before this cut will report
            member = None
        if member is None:
            position, change = headers.next_header(position + BLOCK), None
            continue
        if change is None:  # the first member's real name may be in an extended header before the cut
            change = _KeyChange()
        elif (key := _key_of(member, parsing)) is not None:
            is_sure = member.kind != SYMBOLIC_LINK or parsing.keep_hidden
            if (start := change.see(position, key, is_sure=is_sure)) is not None:
                return start
        position = member.end
    return None
