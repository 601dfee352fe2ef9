"""Tar headers, one member at a time: ustar, GNU, pax and v7."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple
from zlib import adler32

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.base import wrong_start
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.shard import File
from hf_shardsafe.storage.split_archives import advice_on_parts

BLOCK = 512
ZERO_BLOCK = bytes(BLOCK)
#: The kinds of member. They are plain integers because the reader compares one for each member.
REGULAR, HARD_LINK, SYMBOLIC_LINK, SPARSE, FOLDER, OTHER = range(6)
#: The pax records that change how a member is read all hold one of these.
PAX_WORDS = (b"path=", b"size=", b"sparse")

# Where the fields of a header lie.
NAME = slice(0, 100)
SIZE_DIGITS = slice(124, 135)
SIZE_END = 135
CHECKSUM_DIGITS = slice(148, 154)
CHECKSUM_END = slice(154, 156)
TYPE_FLAG = 156
MAGIC = slice(257, 262)
PREFIX_START = 345
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_LINK_TARGET = slice(157, 257)
_PREFIX = slice(PREFIX_START, 500)
_SPARSE_MAP_GOES_ON = 482
_SPARSE_BLOCK_GOES_ON = 504

REGULAR_FLAG, PAX_FLAG, SPACE = b"0x "
_GLOBAL_FLAG, _SPARSE_FLAG, _VOLUME_FLAG = b"gSM"
_KINDS = {
    **dict.fromkeys(b"0\x007", REGULAR),
    ord("1"): HARD_LINK,
    ord("2"): SYMBOLIC_LINK,
    ord("5"): FOLDER,
    _SPARSE_FLAG: SPARSE,
}
_EXTENSION_FLAGS = b"xXgLK"
_GNU_EXTENSIONS = {ord("L"): b"path", ord("K"): b"linkpath"}
_FLAGS_WITHOUT_DATA = b"123456"
#: A checksum is taken with spaces in its own place.
BLANK_CHECKSUM = 8 * SPACE
_BASE_256 = 0x80
_PAX_LENGTH = re.compile(rb"(\d{1,9}) ([^=]+)=")
_PAX_SIZE = re.compile(rb" *0*(\d{1,19}) *")
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_READ_AHEAD_BYTES = 4096
_SEARCH_BYTES = 1 << 16
_MOST_EXTENSIONS = 16
_IMPOSSIBLE_SIZE = 1 << 62
_new_tuple = tuple.__new__


class Member(NamedTuple):
    """One file in a tar. Its bytes begin at `data_offset`, and the next member's header at `end`."""

    name: bytes
    kind: int
    data_offset: int
    size: int
    end: int
    link_target: bytes = b""

    @property
    def is_listed_again(self) -> bool:
        """GNU tar stores a file that it was given twice as a hard link to its own name."""
        return self.kind == HARD_LINK and posixpath.normpath(self.link_target) == posixpath.normpath(self.name)


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def is_header(block: bytes) -> bool:
    """Whether the block's checksum holds. Some old writers sum signed bytes."""
    if len(block) < BLOCK or not block[_CHECKSUM].strip(b"\0 "):
        return False
    summed = block[: _CHECKSUM.start] + block[_CHECKSUM.stop : BLOCK]
    unsigned = sum(summed) + BLANK_CHECKSUM
    stated = _number(block[_CHECKSUM])
    return stated == unsigned or stated == unsigned - 256 * sum(byte > 127 for byte in summed)


def _number(field: bytes) -> int | None:
    if field[0] == _BASE_256:
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def _until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _stored_name(header: bytes) -> bytes:
    name = _until_nul(header[NAME])
    if header[PREFIX_START] and header.startswith(b"ustar\0", MAGIC.start):
        return _until_nul(header[_PREFIX]) + b"/" + name
    return name


class Headers:
    """Parses a tar's headers. Its buffer is small, so that a large payload goes from the file to its row in one copy.

    The buffer is not filled past `stop`, where a remote file would need another request.
    """

    def __init__(self, file: File, limits: Limits, stop: int = _IMPOSSIBLE_SIZE) -> None:
        self._stop = stop
        self.file = file
        self.limits = limits
        self._buffer = b""
        self._buffer_offset = 0

    def error(self, cause: str, offset: int, key: str | None = None) -> ShardError:
        return ShardError(cause, shard=self.file.shard.url, key=key, offset=offset)

    def truncated(self, where: str, offset: int, key: str | None = None) -> ShardError:
        try:
            self.check_file()
        except ShardError as cause:
            return cause
        advice = FETCH_AGAIN + advice_on_parts(self.file.shard)
        return self.error(f"the file is truncated: it ends {where}. {advice}", offset, key)

    def check_file(self) -> None:
        """Raise if the bytes read so far are unsound. Compressed data that ends early may go on in another part."""
        try:
            self.file.check()
        except ShardError as error:
            if "is truncated" not in error.cause:
                raise
            raise self.error(error.cause + advice_on_parts(self.file.shard), error.offset or 0) from None

    def _not_a_tar(self, damage: str, head: bytes) -> ShardError:
        return self.error(wrong_start("tar", damage, head) + advice_on_parts(self.file.shard), 0)

    def keep(self, data: bytes, offset: int) -> None:
        """Use bytes that were already read from `offset` as the buffer."""
        self._buffer, self._buffer_offset = data, offset

    def bytes_at(self, offset: int, size: int) -> bytes:
        at = offset - self._buffer_offset
        if at < 0 or at + size > len(self._buffer):
            if size > _READ_AHEAD_BYTES:
                return self.file.read(offset, size)
            ahead = self._stop - offset if size <= self._stop - offset < _READ_AHEAD_BYTES else _READ_AHEAD_BYTES
            self.keep(self.file.read(offset, ahead), offset)
            at = 0
        return self._buffer[at : at + size]

    def member(self, offset: int) -> Member | None:
        """The member whose first header is at `offset`, or None at a block of zeros."""
        # This runs for every member, so the common header is read here with no call to a Python function.
        # The low half of Adler-32 is the bytes' sum modulo 65521.
        at = offset - self._buffer_offset
        header = self._buffer[at : at + BLOCK] if at >= 0 else b""
        if len(header) < BLOCK:
            header = self.bytes_at(offset, BLOCK)
        try:
            checksum = (adler32(header) & 0xFFFF) - (adler32(header[_CHECKSUM]) & 0xFFFF) + BLANK_CHECKSUM
            if (
                len(header) == BLOCK
                and header[TYPE_FLAG] == REGULAR_FLAG
                and not header[PREFIX_START]
                and checksum == int(header[CHECKSUM_DIGITS], 8)
                and header[SIZE_END] <= SPACE
                and (size := int(header[SIZE_DIGITS], 8)) >= 0
            ):
                name = header[NAME].partition(b"\0")[0]
                offset += BLOCK
                return _new_tuple(Member, (name, REGULAR, offset, size, offset + ((size + 511) & -512), b""))
        except ValueError:  # a number that is not plain octal
            pass
        return None if header == ZERO_BLOCK else self._any_member(offset)

    def _checked_header(self, offset: int) -> tuple[bytes, int]:
        """A header and the size that it states."""
        header = self.bytes_at(offset, BLOCK)
        if len(header) < BLOCK:
            if not offset and header and b"\0" not in header[NAME]:  # text, where a header has a padded name
                raise self._not_a_tar("it is truncated", header)
            raise self.truncated("inside a header" if header else "without the two end blocks of a tar", offset)
        checksum = (adler32(header) & 0xFFFF) - (adler32(header[_CHECKSUM]) & 0xFFFF) + BLANK_CHECKSUM
        is_sound = header.startswith(b"%06o\0" % checksum, _CHECKSUM.start) or is_header(header)
        if is_sound and (size := _number(header[_SIZE])) is not None:
            return header, size
        if not offset:
            raise self._not_a_tar("its first header is corrupt (bad checksum or size)", header)
        raise self.error(f"a header is corrupt (bad checksum or size). {FETCH_AGAIN}", offset)

    def _any_member(self, start: int) -> Member:
        """The member at `start`, of any kind. Its extended headers come first, and overrule its own."""
        offset = start
        extended: dict[bytes, bytes] = {}
        for _ in range(_MOST_EXTENSIONS):
            header, size = self._checked_header(offset)
            flag = header[TYPE_FLAG]
            offset += BLOCK
            if flag not in _EXTENSION_FLAGS:
                return self._described(start, header, offset, size, extended)
            if size > self.limits.header_bytes:
                raise self.error(self.limits.refusal("header_bytes", f"an extended header of {size:,} bytes"), start)
            data = self.bytes_at(offset, size)
            if len(data) < size:
                raise self.truncated("inside an extended header", start)
            offset += _padded(size)
            if flag == _GLOBAL_FLAG:
                return Member(b"", OTHER, offset, 0, offset)
            if flag in _GNU_EXTENSIONS:
                extended[_GNU_EXTENSIONS[flag]] = _until_nul(data)
            else:
                extended.update(self._pax_records(data, start))
        raise self.error(f"a header is corrupt (extended headers without end). {FETCH_AGAIN}", start)

    def _described(self, start: int, header: bytes, offset: int, size: int, extended: dict[bytes, bytes]) -> Member:
        flag = header[TYPE_FLAG]
        kind = _KINDS.get(flag, OTHER)
        name = _stored_name(header)
        link_target = _until_nul(header[_LINK_TARGET])
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
            link_target = extended.get(b"linkpath", link_target)
            if b"size" in extended:
                if not (stated := _PAX_SIZE.fullmatch(extended[b"size"])):
                    raise self.error(f"a pax header is corrupt (bad size). {FETCH_AGAIN}", start)
                size = int(stated[1])
            if kind == REGULAR and any(word.startswith(b"GNU.sparse.") for word in extended):
                kind = SPARSE
        if flag == _SPARSE_FLAG and header[_SPARSE_MAP_GOES_ON]:
            offset = self._end_of_sparse_map(start, offset)
        if flag in _FLAGS_WITHOUT_DATA:
            size = 0
        elif flag == _VOLUME_FLAG:
            raise self.error("this is one volume of a multi-volume tar. Extract the set and pack it again.", start)
        if size >= _IMPOSSIBLE_SIZE:
            raise self.error(f"a header is corrupt (impossible size). {FETCH_AGAIN}", start)
        return _new_tuple(Member, (name, kind, offset, size, offset + _padded(size), link_target))

    def _end_of_sparse_map(self, start: int, offset: int) -> int:
        """The offset after the further blocks in which the old GNU form continues a sparse member's map."""
        while True:
            block = self.bytes_at(offset, BLOCK)
            if len(block) < BLOCK or offset - start > self.limits.header_bytes:
                raise self.error(f"the map of a sparse member is corrupt or truncated. {FETCH_AGAIN}", start)
            offset += BLOCK
            if not block[_SPARSE_BLOCK_GOES_ON]:
                return offset

    def _pax_records(self, data: bytes, offset: int) -> dict[bytes, bytes]:
        """The values in a pax header, by name. Each is stored as a line "LENGTH NAME=VALUE"."""
        records: dict[bytes, bytes] = {}
        data = data.rstrip(b"\0") or data
        if data[:1].isdigit() and data.endswith(b"\n") and not any(map(data.__contains__, PAX_WORDS)):
            return records  # only times, owners and the like
        at = 0
        while at < len(data):
            match = _PAX_LENGTH.match(data, at)
            end = at + int(match[1]) if match else at
            if not match or end <= match.end() or data[end - 1 : end] != b"\n":
                raise self.error(f"a pax header is corrupt. {FETCH_AGAIN}", offset)
            records[match[2]] = data[match.end() : end - 1]
            at = end
        return records

    def next_header(self, offset: int) -> int | None:
        """The first block at or after `offset` that passes for a header."""
        offset = _padded(offset)
        while len(data := self.file.read(offset, _READ_AHEAD_BYTES)) >= BLOCK:
            for at in range(0, len(data) - BLOCK + 1, BLOCK):
                # Two bytes rule out most blocks: a name's first, and one digit of the checksum.
                is_likely = data[at] and data[at + _CHECKSUM.start + 2] in b" 01234567"
                if is_likely and is_header(data[at : at + BLOCK]):
                    return offset + at
            offset += _padded(len(data))
        return None

    def zeros_end(self, offset: int) -> tuple[int, bool]:
        """Where the zeros that begin at `offset` stop, and whether the file stops there too."""
        while data := self.file.read(offset, _SEARCH_BYTES):
            if data != bytes(len(data)):
                return offset + len(data) - len(data.lstrip(b"\0")), False
            offset += len(data)
        return offset, True
