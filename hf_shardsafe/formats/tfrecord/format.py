"""TFRecord files: each record is a length, its CRC, the data and its CRC."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from hf_shardsafe.errors import FETCH_AGAIN, ShardError, warn
from hf_shardsafe.formats.base import (
    FAR,
    FIRST_CHUNK_BYTES,
    Batch,
    CorruptRecord,
    Format,
    Item,
    ParseOptions,
    Record,
    as_records,
    no_field,
    overrun,
    wrong_start,
)
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.formats.tfrecord.example_bulk import parse_examples, words_of
from hf_shardsafe.storage.shard import File

#: A record's payloads are its bytes, and then its features if they were parsed along with its neighbours'.
FIELDS = ("example",)

_LENGTH_BYTES, _CRC_BYTES = 8, 4
_HEADER_BYTES = _LENGTH_BYTES + _CRC_BYTES
_FRAMING_BYTES = _HEADER_BYTES + _CRC_BYTES
_CRC_MASK = 0xA282EAD8
_SEARCH_BYTES = 1 << 16
_SEARCH_STEP_BYTES = 1 << 13  # short, since a remote search fetches all that it asks for
_MOST_REMEMBERED_HEADERS = 4096
_unpack_header = struct.Struct("<QI").unpack_from
#: A length below a terabyte has five bytes and then three zeros. A CRC follows, which is not zero.
_LOW_LENGTH_BYTES = 5
_END_OF_HEADER = re.compile(rb"(?=\0\0\0(?!\0\0\0\0)....)", re.DOTALL)

_Crc = TypeVar("_Crc", int, NDArray[Any])


def _masked(crc: _Crc) -> _Crc:
    """A CRC as it is stored."""
    masked: _Crc = ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF
    return masked


def _masked_crc(data: bytes) -> int:
    return _masked(int(crc32c(data)))


def _stated_length(data: bytes, at: int = 0) -> int | None:
    """The length in the header at `at`, if it is whole and its CRC holds."""
    if len(data) < at + _HEADER_BYTES:
        return None
    length, crc = _unpack_header(data, at)
    return int(length) if _masked_crc(data[at : at + _LENGTH_BYTES]) == crc else None


def _verify(crc: bytes, url: str, offset: int, data: bytes) -> None:
    if _masked_crc(data) != int.from_bytes(crc, "little"):
        raise ShardError(f"a record's data is corrupt (bad CRC). {FETCH_AGAIN}", shard=url, offset=offset)


def _first_header(data: bytes) -> int | None:
    """The offset of the first bytes that pass for a header."""
    for match in _END_OF_HEADER.finditer(data, _LOW_LENGTH_BYTES):
        at = match.start() - _LOW_LENGTH_BYTES
        if _stated_length(data, at) is not None:
            return at
    return None


class TFRecords(Format):
    name = "TFRecord"
    suffix = ".tfrecord"
    file_names = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.(gz|gzip|z|zz|zlib))?$", re.IGNORECASE)
    offset_sidecars = (".tfindex", ".index", ".idx")

    def recognises(self, head: bytes) -> bool:
        return _stated_length(head) is not None

    def encode(self, record: Record) -> Iterator[bytes]:
        data = record.payloads[0]
        for part in (struct.pack("<Q", len(data)), data):
            yield part
            yield struct.pack("<I", _masked_crc(part))

    def nests(self, record: Record) -> bool:
        data = record.payloads[0] or b""
        return _first_header(data[:_SEARCH_BYTES]) is not None

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        end = FAR if stop is None else stop
        # A span with no known end starts small, for a quick first record.
        size = min(chunk, FIRST_CHUNK_BYTES) if stop is None else chunk
        known_headers: dict[bytes, int] = {}
        while start < end:
            batch: list[Item] = []
            try:
                data = file.read(start, max(min(size, end - start), _HEADER_BYTES))
                if not data:
                    self._check_end(file, start, stop, parsing)
                    return
                following = start + self._parse_many(batch, data, start, file, parsing, known_headers)
                if not batch:
                    following = self._parse_one(batch, data, start, file, parsing)
                if not parsing.skip:
                    file.check()
            except ShardError as error:
                if not parsing.skip:
                    raise
                batch.append(CorruptRecord(start, error))
                following = min(self.boundary(file, start + 1, parsing) or end, end)
            if following > end:
                raise overrun(file.shard, start, end)
            yield batch
            start = following
            size = min(chunk, size * 4)

    @staticmethod
    def _check_end(file: File, offset: int, stop: int | None, parsing: ParseOptions) -> None:
        file.check()
        if stop is not None:
            raise overrun(file.shard, offset, stop)
        if not offset and parsing.wanted is not no_field:
            warn(f"{file.shard.url} is empty (0 bytes). If a download failed, fetch it again.")

    @staticmethod
    def _parse_many(
        batch: list[Item], data: bytes, base: int, file: File, parsing: ParseOptions, known_headers: dict[bytes, int]
    ) -> int:
        """Add the sound records at the start of `data`, which lies at offset `base`. Returns their size.

        Records of one length have one header, so `known_headers` saves checking its CRC again.
        """
        at, last = 0, len(data) - _FRAMING_BYTES
        starts, stops, payloads = [], [], []
        while at <= last:
            header = data[at : at + _HEADER_BYTES]
            if (length := known_headers.get(header)) is None:
                length, crc = _unpack_header(header)
                if _masked_crc(header[:_LENGTH_BYTES]) != crc or length > parsing.limits.member_bytes:
                    break
                if len(known_headers) < _MOST_REMEMBERED_HEADERS:
                    known_headers[header] = length
            if at + length > last:
                break
            at += _HEADER_BYTES
            starts.append(at)
            stops.append(at + length)
            payloads.append(data[at : at + length])
            at += length + _CRC_BYTES
        if not payloads:
            return 0

        crcs = np.fromiter(map(crc32c, payloads), np.uint32, len(payloads))
        sound = _masked(crcs) == words_of(data)[stops]
        if not sound.all():
            count = int(sound.argmin())
            at = starts[count] - _HEADER_BYTES
            del starts[count:], stops[count:], payloads[count:]
        examples = parse_examples(data, starts, stops) if parsing.wanted is None else None
        offsets = [base - _HEADER_BYTES + start for start in starts]
        contents = zip(payloads, examples or repeat(None), strict=False)
        batch += as_records(zip(repeat(""), repeat(FIELDS), contents, offsets, repeat(file.shard)))
        return at

    def _parse_one(self, batch: list[Item], data: bytes, start: int, file: File, parsing: ParseOptions) -> int:
        """Add a record that is longer than the chunk, and return its end; or say why it is unsound."""

        def error(cause: str) -> ShardError:
            return ShardError(cause, shard=file.shard.url, offset=start)

        length = _stated_length(data)
        if length is None:
            if not start and (impostor := self.foreign_start(file)):
                raise error(impostor)
            if not start and len(data) >= _HEADER_BYTES:
                raise error(wrong_start(self.name, "its first record's length is corrupt (bad CRC)", data))
            if len(data) >= _HEADER_BYTES:
                raise error(f"a record's length is corrupt (bad CRC). {FETCH_AGAIN}")
        elif length > parsing.limits.member_bytes:
            raise error(parsing.limits.refusal("member_bytes", f"a record length of {length:,} bytes"))
        elif (end := start + _FRAMING_BYTES + length) <= (file.size or FAR):
            deferred = parsing.defer_payload and parsing.defer_payload(FIELDS[0], start + _HEADER_BYTES, length)
            payload = file.read(start + _HEADER_BYTES, length) if deferred is None else deferred
            crc = file.read(end - _CRC_BYTES, _CRC_BYTES)
            if len(crc) == _CRC_BYTES:
                verify = partial(_verify, crc, file.shard.url, start)
                if isinstance(payload, Deferred):
                    payload.verify = verify
                else:
                    verify(payload)
                batch.append(Record("", FIELDS, (payload, None), start, file.shard))
                return end
        file.check()
        raise error(f"the file is truncated: it ends inside a record. {FETCH_AGAIN}")

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        while len(data := file.read(offset, _SEARCH_STEP_BYTES)) >= _HEADER_BYTES:
            if (at := _first_header(data)) is not None:
                return offset + at
            offset += len(data) - _HEADER_BYTES + 1
        return None
