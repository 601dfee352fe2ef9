"""A remote file of which only headers and small members are read."""

from __future__ import annotations

from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

#: The chunk to give a parser that skims. With a longer one, it would read large members along with their headers.
SKIM_CHUNK_BYTES = 1 << 12
_NEAR = 1 << 13
_LONGEST_GUESS = 1 << 20


class SkimmedFile:
    """A remote `File` for a reader that jumps over large members. It fetches a stretch, from jump to jump, at a time.

    Records are much alike, so a stretch is guessed to be as long as the one before, and mostly takes one request.
    Nothing at or past `stop` is fetched unless it is read. `search_bytes` is for a reader that begins by searching: it
    is the guess for the first stretch, which says nothing of the later ones.
    """

    def __init__(
        self, session: Session, shard: Shard, storage: StorageConfig, stop: int | None = None, search_bytes: int = 0
    ) -> None:
        self.shard = shard
        self._session, self._storage, self._stop = session, storage, stop
        self._metadata = storage.metadata_of(shard)
        self._held, self._held_from = b"", 0
        self._stretch_start = self._stretch_end = 0
        self._guess = SKIM_CHUNK_BYTES
        self._search_bytes = min(search_bytes, _LONGEST_GUESS)

    @property
    def size(self) -> int | None:
        return self._metadata.size

    def read(self, offset: int, size: int) -> bytes:
        stop = offset + size
        is_first = not self._stretch_end
        if is_first or not self._stretch_start <= offset <= self._stretch_end + _NEAR:
            self._guess = self._next_guess(is_first)
            self._stretch_start = self._stretch_end = offset
        self._stretch_end = max(self._stretch_end, stop)
        if size > _LONGEST_GUESS:  # in one piece, since joining it to what is held would copy it
            return self._session.read(self.shard, self._storage, offset, stop)
        if offset < self._held_from or stop > self._held_from + len(self._held):
            self._fetch(offset, stop)
        return self._held[offset - self._held_from : stop - self._held_from]

    def _next_guess(self, is_first: bool) -> int:
        if self._search_bytes:
            return self._search_bytes if is_first else _NEAR
        return SKIM_CHUNK_BYTES if is_first else min(self._stretch_end - self._stretch_start, _LONGEST_GUESS)

    def _fetch(self, offset: int, stop: int) -> None:
        kept = self._held[offset - self._held_from :] if offset >= self._held_from else b""
        # A stretch that outlasts the guess grows by half at a time.
        so_far = offset - self._stretch_start
        until = max(self._stretch_start + self._guess, offset + min(so_far // 2, _LONGEST_GUESS))
        until = max(stop, until if self._stop is None else min(until, self._stop))
        self._held = kept + self._session.read(self.shard, self._storage, offset + len(kept), until)
        self._held_from = offset

    def check(self) -> None:
        """Does nothing, since each answer was checked as it came."""

    def close(self) -> None:
        self._held = b""
