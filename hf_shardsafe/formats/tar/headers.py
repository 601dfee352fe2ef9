"""Tar headers, one member at a time: ustar, GNU, pax and v7."""

from __future__ import annotations

import re
from zlib import adler32

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.shard import File

BLOCK = 512
ZERO_BLOCK = bytes(BLOCK)
REGULAR, HARD_LINK, SYMBOLIC_LINK, SPARSE, OTHER = range(5)
#: The pax records that change how a member is read all hold one of these.
PAX_WORDS = (b"path=", b"size=", b"sparse")

_KINDS = {**dict.fromkeys(b"0\x007", REGULAR), ord("1"): HARD_LINK, ord("2"): SYMBOLIC_LINK, ord("S"): SPARSE}
_EXTENSIONS = b"xXgLK"
_WITHOUT_DATA = b"123456"
_PAX_LENGTH = re.compile(rb"(\d{1,9}) ([^=]+)=")
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_AHEAD = 4096
_SEARCH_BYTES = 1 << 16
_MOST_EXTENSIONS = 16

#: Name, kind, offset of its data, size, offset of the next member, link target.
Member = tuple[bytes, int, int, int, int, bytes]


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # base 256
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def is_header(block: bytes) -> bool:
    """Whether the block's checksum holds. Some old writers sum signed bytes."""
    if len(block) < BLOCK or not block[148:156].strip(b"\0 "):
        return False
    summed = block[:148] + block[156:BLOCK]
    total = sum(summed) + 8 * 32
    return _number(block[148:156]) in (total, total - 256 * sum(byte > 127 for byte in summed))


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


class Headers:
    """Reads through a small buffer, so that a large payload goes from the file to its row in one copy."""

    def __init__(self, file: File, limits: Limits) -> None:
        self.file, self.limits = file, limits
        self.buffer, self.base = b"", 0

    def error(self, cause: str, offset: int, key: str | None = None) -> ShardError:
        return ShardError(cause, shard=self.file.shard.url, key=key, offset=offset)

    def truncated(self, where: str, offset: int, key: str | None = None) -> ShardError:
        try:
            self.file.check()
        except ShardError as cause:
            return cause
        return self.error(f"the file is truncated: it ends {where}. {FETCH_AGAIN}", offset, key)

    def bytes_at(self, offset: int, size: int) -> bytes:
        at = offset - self.base
        if at < 0 or at + size > len(self.buffer):
            if size > _AHEAD:
                return self.file.read(offset, size)
            self.buffer, self.base, at = self.file.read(offset, _AHEAD), offset, 0
        return self.buffer[at : at + size]

    def member(self, offset: int) -> Member | None:
        """The member whose first header is at `offset`, or None at a block of zeros."""
        at = offset - self.base
        header = self.buffer[at : at + BLOCK] if at >= 0 else b""
        if len(header) < BLOCK:
            header = self.bytes_at(offset, BLOCK)
        # The common header, without a loop in Python: the low half of Adler-32 is the bytes' sum modulo 65521.
        try:
            if (
                header[156] == 48
                and not header[345]
                and (adler32(header) & 0xFFFF) - (adler32(header[148:156]) & 0xFFFF) + 256 == int(header[148:154], 8)
                and header[135] <= 32
                and (size := int(header[124:135], 8)) >= 0
                and len(header) == BLOCK
            ):
                offset += BLOCK
                return header[:100].partition(b"\0")[0], REGULAR, offset, size, offset + (size + 511 & -512), b""
        except (ValueError, IndexError):
            pass
        return None if header == ZERO_BLOCK else self._any_member(offset)

    def _checked(self, offset: int) -> tuple[bytes, int]:
        header = self.bytes_at(offset, BLOCK)
        if len(header) < BLOCK:
            raise self.truncated("inside a header" if header else "without the two end blocks of a tar", offset)
        total = (adler32(header) & 0xFFFF) - (adler32(header[148:156]) & 0xFFFF) + 256
        if (header[148:155] != b"%06o\0" % total and not is_header(header)) or (
            size := _number(header[124:136])
        ) is None:
            what = "this is not a tar file, or its first header is corrupt" if not offset else "a header is corrupt"
            raise self.error(f"{what} (bad checksum or size). {FETCH_AGAIN}", offset)
        return header, size

    def _any_member(self, start: int) -> Member:
        offset = start
        extended: dict[bytes, bytes] = {}
        for _ in range(_MOST_EXTENSIONS):
            header, size = self._checked(offset)
            flag, offset = header[156], offset + BLOCK
            if flag not in _EXTENSIONS:
                break
            if size > self.limits.header_bytes:
                raise self.error(self.limits.refusal("header_bytes", f"an extended header of {size:,} bytes"), start)
            if len(data := self.bytes_at(offset, size)) < size:
                raise self.truncated("inside an extended header", start)
            offset += size + 511 & -512
            if flag == ord("g"):
                return b"", OTHER, offset, 0, offset, b""
            if flag in b"LK":
                extended[b"path" if flag == ord("L") else b"linkpath"] = data.partition(b"\0")[0]
            else:
                extended.update(self._pax(data, start))
        else:
            raise self.error(f"a header is corrupt (extended headers without end). {FETCH_AGAIN}", start)

        name, link = header[:100].partition(b"\0")[0], header[157:257].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        kind = _KINDS.get(flag, OTHER)
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
            link = extended.get(b"linkpath", link)
            if (stated := extended.get(b"size")) is not None:
                if not stated.isdigit() or len(stated) > 19:
                    raise self.error(f"a pax header is corrupt (bad size). {FETCH_AGAIN}", start)
                size = int(stated)
            if kind == REGULAR and any(word.startswith(b"GNU.sparse.") for word in extended):
                kind = SPARSE
        if flag == ord("S"):
            more = header[482]
            while more:  # the old GNU form continues its map in further blocks
                if len(block := self.bytes_at(offset, BLOCK)) < BLOCK or offset - start > self.limits.header_bytes:
                    raise self.error(f"the map of a sparse member is corrupt or truncated. {FETCH_AGAIN}", start)
                more, offset = block[504], offset + BLOCK
        if flag in _WITHOUT_DATA:
            size = 0
        elif flag == ord("M"):
            raise self.error("this is one volume of a multi-volume tar. Extract the set and pack it again.", start)
        if size >= 1 << 62:
            raise self.error(f"a header is corrupt (impossible size). {FETCH_AGAIN}", start)
        return name, kind, offset, size, offset + (size + 511 & -512), link

    def _pax(self, data: bytes, offset: int) -> dict[bytes, bytes]:
        records: dict[bytes, bytes] = {}
        at, data = 0, data.rstrip(b"\0") or data
        if data[:1].isdigit() and data.endswith(b"\n") and not any(map(data.__contains__, PAX_WORDS)):
            return records
        while at < len(data):
            match = _PAX_LENGTH.match(data, at)
            if not match or (end := at + int(match[1])) <= match.end() or data[end - 1 : end] != b"\n":
                raise self.error(f"a pax header is corrupt. {FETCH_AGAIN}", offset)
            records[match[2]], at = data[match.end() : end - 1], end
        return records

    def next_header(self, offset: int) -> int | None:
        """The first block at or after `offset` that passes for a header."""
        offset = offset + 511 & -512
        while len(data := self.file.read(offset, _SEARCH_BYTES)) >= BLOCK:
            for at in range(0, len(data) - BLOCK + 1, BLOCK):
                if data[at] and data[at + 150] in b" 01234567" and is_header(data[at : at + BLOCK]):
                    return offset + at
            offset += len(data) + 511 & -512
        return None

    def zeros_end(self, offset: int) -> tuple[int, bool]:
        """Where the zeros that begin at `offset` stop, and whether the file stops there too."""
        while data := self.file.read(offset, _SEARCH_BYTES):
            if data != bytes(len(data)):
                return offset + len(data) - len(data.lstrip(b"\0")), False
            offset += len(data)
        return offset, True
