"""A stream of chunks, presented as a file."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator

_HISTORY = 1 << 16  # a parser steps back over the headers that it peeked at
_LARGE_READ = 8 << 20

Chunks = Generator[tuple[int, bytes], None, None]


class ForwardFile(ABC):
    """A `File` over a stream of chunks. Reading forward is cheap, and going far back starts the stream again."""

    def __init__(self) -> None:
        self._chunks: Chunks | None = None
        self._held: deque[tuple[int, bytes]] = deque()
        self._start = self._end = 0

    @abstractmethod
    def _chunks_from(self, offset: int) -> Chunks:
        """The stream, as adjacent (position, bytes) pairs. The first begins at or before `offset`."""

    @property
    def reached(self) -> int:
        """The offset up to which the stream has been read."""
        return self._end

    def _worth_jumping(self, distance: int) -> bool:
        return False

    def read(self, offset: int, size: int) -> bytes:
        held, stop = self._held, offset + size
        if size > _LARGE_READ:
            return self._read_large(offset, stop)
        if self._chunks is None or offset < self._start or self._worth_jumping(offset - self._end):
            self._drop()
            self._chunks, self._start, self._end = self._chunks_from(offset), offset, offset
        while True:
            while len(held) > 1 and held[1][0] <= offset - _HISTORY:
                held.popleft()
            if held:
                self._start = held[0][0]
            if self._end >= stop or (chunk := next(self._chunks, None)) is None:
                break
            held.append(chunk)
            self._end = chunk[0] + len(chunk[1])
        if held and (position := held[-1][0]) <= offset:
            return held[-1][1][offset - position : stop - position]
        return b"".join([memoryview(data)[max(offset - at, 0) : stop - at] for at, data in held if at < stop])

    def _read_large(self, offset: int, stop: int) -> bytes:
        """Reads a long range piece by piece, so that its bytes are in memory only once."""
        whole = io.BytesIO()
        while offset < stop and (piece := self.read(offset, min(stop - offset, _LARGE_READ // 8))):
            offset += whole.write(piece)
        return whole.getvalue()  # hands the buffer over without a copy

    def _drop(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = None
        self._held.clear()

    def close(self) -> None:
        self._drop()
