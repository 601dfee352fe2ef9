"""JSON Lines files: each line that is not blank is a record. Its JSON is only parsed when it is decoded."""

from __future__ import annotations

import io
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE
from collections.abc import Iterator
from itertools import accumulate, compress

from hf_shardsafe.errors import ShardError, warn
from hf_shardsafe.formats.base import (
    FAR,
    FIRST_CHUNK_BYTES,
    HEAD_BYTES,
    AlikeRecords,
    Batch,
    CorruptRecord,
    Format,
    ParseOptions,
    Record,
    no_field,
    overrun,
)
from hf_shardsafe.formats.compression import SUFFIXES
from hf_shardsafe.storage.shard import File

#: A record's only payload is its line.
FIELDS = ("line",)

_SEARCH_STEP_BYTES = 1 << 13  # short, since a remote search fetches all that it asks for
_COUNTED_BYTES = 1 << 20
_LONGEST_CHUNK_BYTES = 3 << 16  # lines are parsed while they are still in the processor's cache


class JsonLines(Format):
    name = "JSON Lines"
    suffix = ".jsonl"
    file_names = re.compile(rf"\.(jsonl?|ndjson)(\.({'|'.join(SUFFIXES)}))?$", re.IGNORECASE)

    def recognises(self, head: bytes) -> bool:
        return head.removeprefix(BOM_UTF8).lstrip().startswith(b"{")

    def encode(self, record: Record) -> Iterator[bytes]:
        yield record.payloads[0].removeprefix(BOM_UTF8).strip() + b"\n"

    def foreign_start(self, file: File) -> str | None:
        head = file.read(0, HEAD_BYTES)
        if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE, b"{\0", b"\0{")):
            return "this is UTF-16 or UTF-32 text, and JSON Lines must be UTF-8. Save the file as UTF-8."
        return super().foreign_start(file) if head else None

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        offset = start
        try:
            if not start and (impostor := self.foreign_start(file)):
                raise ShardError(impostor, shard=file.shard.url, offset=0)
            for lines in _lines(file, start, stop, parsing, min(chunk, _LONGEST_CHUNK_BYTES)):
                batch, offset = _records(lines, offset, file)
                if parsing.defer_payload and max(map(len, lines)) > chunk:
                    batch = [_deferred_if_long(record, parsing, chunk) for record in batch]
                if batch:
                    yield batch
        except ShardError as error:
            if not parsing.skip:
                raise
            yield [CorruptRecord(offset, error)]
            return
        if not offset and stop is None and parsing.wanted is not no_field:
            warn(f"{file.shard.url} is empty. If a download failed, fetch it again.")

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        while data := file.read(offset, _SEARCH_STEP_BYTES):
            if (at := data.find(b"\n")) >= 0:
                return offset + at + 1
            offset += len(data)
        return None


def _lines(file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[list[bytes]]:
    """Whole lines with their ends, a chunk at a time. The last line of a file needs no end."""
    position, end = start, FAR if stop is None else stop
    size = min(chunk, FIRST_CHUNK_BYTES) if stop is None else chunk  # small at first, for a quick first record
    begun: list[bytes] = []
    begun_bytes = 0
    while position < end and (data := file.read(position, min(size, end - position))):
        position += len(data)
        size = min(chunk, size * 4)
        lines = io.BytesIO(data).readlines()
        unfinished = b"" if data.endswith(b"\n") else lines.pop()
        if lines:
            lines[0], begun, begun_bytes = b"".join([*begun, lines[0]]), [], 0
            if not parsing.skip:
                file.check()
            yield lines
        if unfinished:
            begun.append(unfinished)
            begun_bytes += len(unfinished)
        if begun_bytes > parsing.limits.expanded_bytes:
            cause = parsing.limits.refusal("expanded_bytes", "the length of a line")
            raise ShardError(cause, shard=file.shard.url, offset=position - begun_bytes)
    if position < end:
        file.check()
    if stop is not None and (begun or position < stop):
        raise overrun(file.shard, position - begun_bytes, stop)
    if begun:
        yield [b"".join(begun)]


def _records(lines: list[bytes], offset: int, file: File) -> tuple[Batch, int]:
    """The records of lines that begin at `offset`, and the offset after them."""
    offsets = list(accumulate(map(len, lines), initial=offset))
    if not offset and lines[0].startswith(BOM_UTF8):
        lines[0] = b" " * len(BOM_UTF8) + lines[0][len(BOM_UTF8) :]
    end = offsets.pop()
    if any(map(bytes.isspace, lines)):
        kept = [not line.isspace() for line in lines]
        lines, offsets = list(compress(lines, kept)), list(compress(offsets, kept))
    return AlikeRecords([""] * len(lines), FIELDS, [lines], offsets, file.shard), end


def _deferred_if_long(record: Record, parsing: ParseOptions, chunk: int) -> Record:
    size = len(record.payloads[0])
    if parsing.defer_payload and size > chunk and (deferred := parsing.defer_payload(FIELDS[0], record.offset, size)):
        return record._replace(payloads=(deferred,))
    return record


def line_ends_between(file: File, start: int, stop: int) -> int:
    steps = range(start, stop, _COUNTED_BYTES)
    return sum(file.read(at, min(_COUNTED_BYTES, stop - at)).count(b"\n") for at in steps)
