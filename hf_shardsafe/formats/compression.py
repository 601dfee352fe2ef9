"""Compressed shards and members, recognised by content and inflated a bounded piece at a time."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol, cast

from isal import igzip_lib

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.restart_points import (
    NO_CHECKSUM,
    STREAM_START,
    WINDOW_BYTES,
    RestartPoint,
    RestartPoints,
    aligned,
)
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.forward import Chunks, ForwardFile
from hf_shardsafe.storage.shard import File
from hf_shardsafe.storage.split_archives import advice_on_parts

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

SUFFIXES = ("gz", "bz2", "xz", "zst", "zstd", "lz4")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_CORRUPT: Any = (OSError, RuntimeError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)  # isal mistypes its error
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18
_XZ_MEMORY = 2 << 30
_ZSTD_WINDOW_LOG = zstd.DecompressionParameter.window_log_max.bounds()[1]  # `zstd --long=31`; the default is 27
_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
_SINGLE_SEGMENT = 0x20
_GZIP_TRAILER_BYTES = 8
_LONGEST_GZIP_HEADER = 1 << 20


class _Inflater(Protocol):
    """The interface that each codec's library offers for inflating one stream."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | None: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def detect(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def _decompressor(codec: str) -> _Inflater:
    if codec in ("gzip", "zlib"):
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP if codec == "gzip" else igzip_lib.DECOMP_ZLIB)
    if codec == "bzip2":
        return bz2.BZ2Decompressor()
    if codec == "xz":
        return lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
    if codec == "zstd":
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})
    try:
        from lz4.frame import LZ4FrameDecompressor
    except ImportError:
        raise ImportError("This data is compressed with lz4. Run `pip install lz4`.") from None
    return cast(_Inflater, LZ4FrameDecompressor())


def zstd_window_bytes(head: bytes) -> int:
    """The memory that inflating a zstd frame with this header takes (RFC 8878, 3.1.1.1.2). 0 if it does not say."""
    if len(head) < 6 or not head.startswith(_ZSTD_FRAME) or head[4] & _SINGLE_SEGMENT:
        return 0
    base = 1 << (10 + (head[5] >> 3))
    return base + base // 8 * (head[5] & 7)


def _pieces(read: Callable[[int, int], bytes], position: int) -> Iterator[bytes]:
    while piece := read(position, _INPUT_BYTES):
        position += len(piece)
        yield piece


def _rest_of_gzip_header(begun: bytes, pieces: Iterator[bytes]) -> bytes:
    """The further pieces that a member's header reaches into. isal loses its place in a header that comes in parts.

    zlib does not, and has passed the header once it gives a byte.
    """
    probe, piece, rest = zlib.decompressobj(zlib.MAX_WBITS | 16), begun, b""
    with suppress(zlib.error):  # the real inflater reports it
        while piece and not (probe.decompress(piece, 1) or probe.eof) and len(rest) < _LONGEST_GZIP_HEADER:
            rest += (piece := next(pieces, b""))
    return rest


def _inflate(
    codec: str,
    pieces: Iterator[bytes],
    position: int = 0,
    begun: _Inflater | None = None,
    on_stream: Callable[[int], None] | None = None,
) -> Iterator[bytes]:
    """Inflates every stream of the input in turn, and yields the bytes. Each library verifies its stream's checksum.

    The input begins at stored byte `position`. `begun` is an inflater for the rest of a gzip member, if it begins
    inside one. `on_stream` is told where each stream starts.
    """
    pending, stream, trailer = b"", begun, 0
    while True:
        if not pending and (stream is None or stream.needs_input):
            if not (pending := next(pieces, b"")):
                if stream is None:
                    return
                raise ShardError(f"the {codec} data is truncated: it ends at compressed byte {position}.")
            position += len(pending)
        if stream is None:
            pending, trailer = pending[trailer:], max(trailer - len(pending), 0)
            if not (pending := pending.lstrip(b"\0")):  # padding between streams
                continue
            stream = _decompressor(codec)
            if on_stream:
                on_stream(position - len(pending))
            if codec == "gzip":
                rest = _rest_of_gzip_header(pending, pieces)
                pending, position = pending + rest, position + len(rest)
        try:
            piece, pending = stream.decompress(pending, _OUTPUT_BYTES), b""
        except _CORRUPT as error:
            cause = f"the {codec} data is corrupt before compressed byte {position} ({error})"
            raise ShardError(f"{cause}, so anything already read from it may be wrong.") from None
        if stream.eof:
            trailer = _GZIP_TRAILER_BYTES if stream is begun else 0
            pending, stream = stream.unused_data or b"", None
        if piece:
            yield piece


def inflate_member(data: bytes, codec: str, limits: Limits) -> bytes:
    pieces, size = [], 0
    for piece in _inflate(codec, _pieces(lambda offset, length: data[offset : offset + length], 0)):
        if (size := size + len(piece)) > limits.expanded_bytes:
            raise ShardError(limits.refusal("expanded_bytes", "its expanded size"))
        pieces.append(piece)
    return b"".join(pieces)


class InflatedFile(ForwardFile):
    """The content of a compressed file, as a `File` whose offsets count inflated bytes.

    Going back means starting over, from the nearest of any `restarts`. `on_stream` is given a restart point for each
    stream that is met.
    """

    size = None

    def __init__(
        self,
        file: File,
        codec: str,
        restarts: RestartPoints | None = None,
        on_stream: Callable[[RestartPoint], None] | None = None,
    ) -> None:
        super().__init__()
        self.shard, self.codec = file.shard, codec
        self._file, self._restarts, self._on_stream = file, restarts, on_stream
        self._failure: ShardError | None = None

    def _chunks_from(self, offset: int) -> Chunks:
        restarts, self._failure = self._restarts, None
        number = restarts.before(offset) if restarts else 0
        point = restarts.points[number] if restarts else RestartPoint(0, 0)
        position = point.inflated_offset

        def note_stream(stored_offset: int) -> None:
            if self._on_stream:
                self._on_stream(RestartPoint(position, stored_offset))

        pieces, begun = _pieces(self._file.read, point.stored_offset), None
        if restarts and point.checksum != NO_CHECKSUM:
            pieces = _in_pieces(restarts.checked_stretches(number, self._file.read), point)
        if restarts and point.bits_before != STREAM_START:
            window = restarts.window(number).rjust(WINDOW_BYTES, b"\0")
            begun = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE, zdict=window)
        try:
            for piece in _inflate(self.codec, pieces, point.stored_offset, begun, note_stream):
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


def _in_pieces(stretches: Iterator[bytes], point: RestartPoint) -> Iterator[bytes]:
    """The stored bytes from `point` on, as an inflater takes them."""
    bits_before = max(point.bits_before, 0)
    for stretch in stretches:
        for at in range(0, len(stretch), _INPUT_BYTES):
            yield aligned(stretch[at : at + _INPUT_BYTES], bits_before)
            bits_before = 0
