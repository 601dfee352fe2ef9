"""A file for pyarrow that holds only the bytes which we have chosen to fetch."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from hf_shardsafe.formats.parquet_pages import Read


class Extent(NamedTuple):
    """Serves the file's bytes from `start` on. `read` takes an offset in the file and a size."""

    start: int
    read: Read


class ChunkFile(io.RawIOBase):
    """A Parquet file to pyarrow, of which only the current `extents` can be read."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0
        self._extents: list[Extent] = []
        #: What a read raised. pyarrow turns that into an error of its own, which would pass for damage.
        self.failure: BaseException | None = None

    def serve(self, extents: Iterable[Extent]) -> None:
        self._extents = sorted(extents, key=lambda extent: extent.start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        place = bisect_right(self._extents, self._position, key=lambda extent: extent.start)
        try:
            data = self._extents[place - 1].read(self._position, size) if place else b""
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(data)
        return data
