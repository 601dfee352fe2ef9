"""Collecting a compressed shard's restart points while it is scanned."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

from hf_shardsafe.errors import Once
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.formats.gzip_blocks import can_find_blocks, find_blocks
from hf_shardsafe.formats.restart_points import RestartPoint, encode_points
from hf_shardsafe.storage.shard import File

_POINTS_WANTED = 256  # 32 readers of one shard then read about an eighth more than it holds
_MOST_POINTS = 8192
_NARROWEST_SPACING = 1 << 16
_WIDEST_SPACING = 2 << 20
_LARGE_RECORD_BYTES = 256 << 10
_once = Once()


class Restarts(NamedTuple):
    """A shard's restart points as an index stores them: their number, their table and their windows."""

    points: int = 0
    table: bytes = b""
    windows: bytes = b""


def point_spacing(size: int, records: int) -> int:
    """How many stored bytes lie between restart points.

    Large records get more points, so that a shuffle can fetch them one by one.
    """
    spacing = min(size // _POINTS_WANTED, _WIDEST_SPACING)
    if (record_bytes := size // max(records, 1)) >= _LARGE_RECORD_BYTES:
        spacing = min(spacing, record_bytes // 2)
    return max(spacing, _NARROWEST_SPACING, size // _MOST_POINTS)


class _Copied:
    """A file that is written to `copy` as it is first read. A full disk only ends the copying."""

    def __init__(self, file: File, copy: IO[bytes]) -> None:
        self.shard, self.check, self.close = file.shard, file.check, file.close
        self._file, self._copy = file, copy
        self.copied = 0

    @property
    def size(self) -> int | None:
        return self._file.size

    def read(self, offset: int, size: int) -> bytes:
        data = self._file.read(offset, size)
        if offset <= self.copied < offset + len(data):
            try:
                self.copied += self._copy.write(data[self.copied - offset :])
            except OSError:
                self.copied = -1
        return data


class RestartFinder:
    """Collects restart points while the caller scans `file`, which is the shard inflated. `finish` returns them.

    Finding blocks inside gzip members is a second pass, for which a remote shard is copied to a temporary file.
    `cleanup` removes that.
    """

    def __init__(self, raw: File, codec: str, cleanup: ExitStack) -> None:
        self._shard, self._streams = raw.shard, [RestartPoint(0, 0)]
        self._seeks_blocks = codec == "gzip" and can_find_blocks()
        self._path = raw.shard.url
        self._copied: _Copied | None = None
        self._needs_copy = not raw.shard.is_local or bool(raw.shard.parts)
        if self._seeks_blocks and self._needs_copy:
            with suppress(OSError):  # `finish` reports it
                path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "shard.gz")
                raw = self._copied = _Copied(raw, cleanup.enter_context(path.open("wb", buffering=0)))
                self._path = str(path)
        self.file = InflatedFile(raw, codec, on_stream=self._note_stream)

    def _note_stream(self, point: RestartPoint) -> None:
        last = self._streams[-1]
        if (
            point.stored_offset >= last.stored_offset + _NARROWEST_SPACING // 2
            and point.inflated_offset > last.inflated_offset
        ):
            self._streams.append(point)

    def finish(self, size: int, inflated_size: int, records: int) -> Restarts:
        spacing = point_spacing(size, records)
        points, windows = _thinned(self._streams, spacing, inflated_size), b""
        if self._seeks_blocks and size > 2 * spacing * len(points):
            try:
                if self._needs_copy and not (self._copied and self._copied.copied == size):
                    raise OSError("no room for a temporary copy")
                points, windows = find_blocks(self._path, spacing * inflated_size // size, inflated_size)
            except (OSError, ValueError) as error:
                cause = f"No restart points were found in {self._shard.url} ({error})"
                _once.warn(type(error), f"{cause}, so each reader of a part of it inflates what comes before.")
        return Restarts(len(points), encode_points(points), windows) if len(points) > 1 else Restarts()


def _thinned(points: list[RestartPoint], spacing: int, inflated_size: int) -> list[RestartPoint]:
    kept = points[:1]
    for point in points:
        if point.stored_offset >= kept[-1].stored_offset + spacing // 2 and point.inflated_offset < inflated_size:
            kept.append(point)
    return kept
