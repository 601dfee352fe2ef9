import gzip
import struct
import zlib

import pytest

from hf_shardsafe.formats import compression
from hf_shardsafe.limits import Limits

CHECKSUM, EXTRA, NAME, COMMENT = 2, 4, 8, 16


def gzip_member(data, flags, extra=b"1234"):
    header = struct.pack("<3sBIBB", b"\x1f\x8b\x08", flags, 0, 0, 255)
    header += struct.pack("<H2sH", 4 + len(extra), b"ab", len(extra)) + extra if flags & EXTRA else b""
    header += b"data.tar\0" if flags & NAME else b""
    header += b"a comment\0" if flags & COMMENT else b""
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF) if flags & CHECKSUM else b""
    return header + gzip.compress(data)[10:]


def test_gzip_members_may_be_cut_into_pieces_anywhere(monkeypatch):
    for flags in range(0, 32, 2):
        packed = b"".join(gzip_member(data, flags) for data in (b"one ", b"", b"two"))
        assert gzip.decompress(packed) == b"one two"
        for piece_bytes in range(1, len(packed)):
            monkeypatch.setattr(compression, "_INPUT_BYTES", piece_bytes)
            assert compression.inflate_member(packed, "gzip", Limits()) == b"one two", (flags, piece_bytes)


@pytest.mark.parametrize("flags", [EXTRA | NAME, EXTRA | CHECKSUM])
def test_a_gzip_header_may_be_longer_than_a_piece(flags):
    assert compression.inflate_member(2 * gzip_member(b"one ", flags, bytes(65_531)), "gzip", Limits()) == b"one one "
