"""Compressed shards and members, recognised by content and inflated a bounded piece at a time."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from isal import igzip_lib

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.forward import Chunks, ForwardFile
from hf_shardsafe.storage.part_names import advice_on_parts
from hf_shardsafe.storage.shard import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = ("gz", "bz2", "xz", "zst", "zstd", "lz4")
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]"),
}
_CORRUPT: Any = (OSError, RuntimeError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18
_XZ_MEMORY = 2 << 30


def detect(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


def _decompressor(codec: str) -> Any:
    if codec in ("gzip", "zlib"):
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP if codec == "gzip" else igzip_lib.DECOMP_ZLIB)
    if codec == "bzip2":
        return bz2.BZ2Decompressor()
    if codec == "xz":
        return lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
    if codec == "zstd":
        return zstd.ZstdDecompressor()
    try:
        from lz4.frame import LZ4FrameDecompressor
    except ImportError:
        raise ImportError("This data is compressed with lz4. Run `pip install lz4`.") from None
    return LZ4FrameDecompressor()


def _inflate(codec: str, read: Callable[[int, int], bytes]) -> Iterator[bytes]:
    """Every stream of the input in turn. Each library verifies its stream's checksum."""
    position, pending, stream = 0, b"", None
    while True:
        if not pending and (stream is None or stream.needs_input):
            if not (pending := read(position, _INPUT_BYTES)):
                if stream is None:
                    return
                raise ShardError(f"the {codec} data is truncated: it ends at compressed byte {position}.")
            position += len(pending)
        if stream is None:
            if not (pending := pending.lstrip(b"\0")):  # padding between streams
                continue
            stream = _decompressor(codec)
        try:
            piece, pending = stream.decompress(pending, _OUTPUT_BYTES), b""
        except _CORRUPT as error:
            cause = f"the {codec} data is corrupt before compressed byte {position} ({error})"
            raise ShardError(f"{cause}, so anything already read from it may be wrong.") from None
        if stream.eof:
            pending, stream = stream.unused_data or b"", None
        if piece:
            yield piece


def inflate_member(data: bytes, codec: str, limits: Limits) -> bytes:
    pieces, size = [], 0
    for piece in _inflate(codec, lambda offset, length: data[offset : offset + length]):
        if (size := size + len(piece)) > limits.expanded_bytes:
            raise ShardError(limits.refusal("expanded_bytes", "its expanded size"))
        pieces.append(piece)
    return b"".join(pieces)


class InflatedFile(ForwardFile):
    """Offsets count inflated bytes. Going back means starting over."""

    size = None

    def __init__(self, file: File, codec: str) -> None:
        super().__init__()
        self.shard, self.codec = file.shard, codec
        self._file = file
        self._failure: ShardError | None = None

    def _chunks_from(self, offset: int) -> Chunks:
        position, self._failure = 0, None
        try:
            for piece in _inflate(self.codec, self._file.read):
                yield position, piece
                position += len(piece)
        except ShardError as error:  # kept for `check`, so that what came before it can still be read
            advice = advice_on_parts(self.shard) if self.shard.parts and "truncated" in error.cause else ""
            self._failure = ShardError(f"{error.cause} {FETCH_AGAIN}{advice}", shard=self.shard.url, offset=position)

    def check(self) -> None:
        self._file.check()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        super().close()
        self._file.close()
