"""TFRecord files: each record is a length, its CRC, the data and its CRC."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from hf_shardsafe.errors import FETCH_AGAIN, ShardError, warn
from hf_shardsafe.formats.base import Batch, CorruptRecord, Format, ParseOptions, Record, as_records, overrun
from hf_shardsafe.formats.tfrecord.example_bulk import parse_examples, words_of
from hf_shardsafe.storage.shard import File

#: A record's payloads are its bytes, and then its features if they were parsed along with its neighbours'.
FIELDS = ("example",)
_HEADER, _FRAMING = 12, 16
_MASK = 0xA282EAD8
_FAR = 1 << 62
_FIRST_CHUNK = 1 << 15
_SEARCH_BYTES = 1 << 16
_unpack_header = struct.Struct("<QI").unpack_from
_unpack_crc = struct.Struct("<I").unpack_from
_CANDIDATE = re.compile(rb"(?=\0\0\0(?!\0\0\0\0)....)", re.DOTALL)


def _masked(crc: Any) -> Any:
    """A CRC as it is stored. Takes an integer or an array of uint32."""
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def _masked_crc(data: bytes) -> int:
    return int(_masked(crc32c(data)))


def _headers_in(data: bytes) -> Iterator[tuple[int, int]]:
    """Offset and length of all that passes for a header. A length below a terabyte ends in three zeros."""
    for match in _CANDIDATE.finditer(data, 5):
        length, stated = _unpack_header(data, at := match.start() - 5)
        if _masked_crc(data[at : at + 8]) == stated:
            yield at, length


class TFRecords(Format):
    name = "TFRecord"
    suffix = ".tfrecord"
    file_names = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.(gz|gzip|z|zz|zlib))?$", re.IGNORECASE)
    offset_sidecars = (".tfindex", ".index")

    def recognises(self, head: bytes) -> bool:
        return len(head) >= _HEADER and _masked_crc(head[:8]) == _unpack_header(head)[1]

    def encode(self, record: Record) -> Iterator[bytes]:
        data = record.payloads[0]
        for part in (struct.pack("<Q", len(data)), data):
            yield from (part, struct.pack("<I", _masked_crc(part)))

    def nests(self, record: Record) -> bool:
        return any(_headers_in((record.payloads[0] or b"")[:_SEARCH_BYTES]))

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        end, size = _FAR if stop is None else stop, min(chunk, _FIRST_CHUNK) if stop is None else chunk
        lengths: dict[bytes, int] = {}
        while start < end:
            batch: Batch = []
            failure, resume = None, start
            try:
                data = file.read(start, max(min(size, end - start), _HEADER))
                if not data:
                    file.check()
                    if stop is None:
                        if not start and parsing.wanted is None:
                            warn(f"{file.shard.url} is empty (0 bytes). If a download failed, fetch it again.")
                        return
                    raise overrun(file.shard, start, stop)
                resume = start + self._parse(batch, data, start, file, parsing, lengths)
                if not batch:
                    resume = self._parse_one(batch, data, start, file, parsing)
                if not parsing.skip:
                    file.check()
            except ShardError as error:
                failure = error
            if failure and parsing.skip:
                batch.append(CorruptRecord(start, failure))
                failure, resume = None, min(self.boundary(file, start + 1, parsing) or end, end)
            if failure:
                raise failure
            if stop is not None and resume > stop:
                raise overrun(file.shard, start, stop)
            yield batch
            start, size = resume, min(chunk, size * 4)

    @staticmethod
    def _parse(
        batch: Batch, data: bytes, base: int, file: File, parsing: ParseOptions, lengths: dict[bytes, int]
    ) -> int:
        """The sound records at the start of `data`. `lengths` remembers the headers that have been verified."""
        at, last = 0, len(data) - _FRAMING
        starts, stops, payloads = [], [], []
        while at <= last:
            if (length := lengths.get(header := data[at : at + _HEADER])) is None:
                length, stated = _unpack_header(header)
                if _masked_crc(header[:8]) != stated or length > parsing.limits.member_bytes:
                    break
                if len(lengths) < 4096:
                    lengths[header] = length
            if at + length > last:
                break
            starts.append(at := at + _HEADER)
            stops.append(at + length)
            payloads.append(data[at : at + length])
            at += length + 4
        if not payloads:
            return 0
        computed = np.fromiter(map(crc32c, payloads), np.uint32, len(payloads))
        sound = _masked(computed) == words_of(data)[stops]
        if not sound.all():
            count = int(sound.argmin())
            at = starts[count] - _HEADER
            del starts[count:], stops[count:], payloads[count:]
        rows = parse_examples(data, starts, stops) if parsing.wanted is None else None
        offsets = [base - _HEADER + start for start in starts]
        contents = zip(payloads, rows or repeat(None), strict=False)
        batch += as_records(zip(repeat(""), repeat(FIELDS), contents, offsets, repeat(file.shard)))
        return at

    def _parse_one(self, batch: Batch, data: bytes, start: int, file: File, parsing: ParseOptions) -> int:
        """A record that is longer than the chunk, or unsound."""

        def error(cause: str) -> ShardError:
            return ShardError(cause, shard=file.shard.url, offset=start)

        if not self.recognises(data):
            if not start and (impostor := self.foreign_start(file)):
                raise error(impostor)
            if len(data) >= _HEADER:
                what = "this is not a TFRecord file, or " if not start else ""
                raise error(f"{what}a record's length is corrupt (bad CRC). {FETCH_AGAIN}")
        else:
            length = _unpack_header(data)[0]
            if length > parsing.limits.member_bytes:
                raise error(parsing.limits.refusal("member_bytes", f"a record length of {length:,} bytes"))
            end = start + _FRAMING + length
            if end <= (file.size or _FAR):
                payload, stated = file.read(start + _HEADER, length), file.read(end - 4, 4)
                if len(stated) == 4:
                    if _masked_crc(payload) != _unpack_crc(stated)[0]:
                        raise error(f"a record's data is corrupt (bad CRC). {FETCH_AGAIN}")
                    batch.append(Record("", FIELDS, (payload, None), start, file.shard))
                    return int(end)
        file.check()
        raise error(f"the file is truncated: it ends inside a record. {FETCH_AGAIN}")

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        while len(data := file.read(offset, _SEARCH_BYTES)) >= _HEADER:
            for at, _ in _headers_in(data):
                return offset + at
            offset += len(data) - _HEADER + 1
        return None
