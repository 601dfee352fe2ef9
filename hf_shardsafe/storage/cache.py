"""An opt-in copy of remote bytes on the local disk, shared by a machine's processes."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from isal.isal_zlib import crc32

from hf_shardsafe.errors import Once
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.atomic import locked, write_atomically
from hf_shardsafe.storage.shard import Remote, Shard, StorageConfig

_PAGE = 1 << 20
_LOCK_SECONDS = 10
_CHECKSUM_BYTES = 4
_once = Once()


def _checksum(page: bytes) -> bytes:
    return crc32(page).to_bytes(_CHECKSUM_BYTES, "little")


class CachedRemote:
    """A remote file whose bytes are kept on disk in aligned pages, which an epoch in any order can reuse."""

    def __init__(self, shard: Shard, remote: Remote, storage: StorageConfig) -> None:
        self.metadata = remote.metadata
        self._shard, self._remote = shard, remote
        self._folder, self._limit = Path(storage.cache_dir, "pages"), storage.shard_cache_bytes

    def fetch(self, start: int, stop: int) -> bytes:
        self._remote.probe()
        version = self._shard.version or self.metadata.version
        stop = min(stop, self.metadata.size or 0)
        if version is None:
            _once.warn("version", f"{self._shard.url} has no ETag or date to tell its versions apart: not cached.")
        if version is None or start >= stop:
            return self._remote.fetch(start, stop)
        name = digest(self._shard.url, self.metadata.size, version)
        pages = self._pages(name, range(start // _PAGE, (stop - 1) // _PAGE + 1))
        wanted = []
        for number, page in pages.items():
            base = number * _PAGE
            wanted.append(memoryview(page)[max(start - base, 0) : stop - base])
        return b"".join(wanted)

    def _pages(self, name: str, numbers: range) -> dict[int, bytes]:
        """The pages with these numbers. Each run of pages that the disk lacks is fetched in one request."""
        pages = {number: self._load(f"{name}-{number}") for number in numbers}
        runs = [list(run) for is_held, run in groupby(numbers, lambda number: bool(pages[number])) if not is_held]
        for run in runs:
            data = self._remote.fetch(run[0] * _PAGE, (run[-1] + 1) * _PAGE)
            for index, number in enumerate(run):
                pages[number] = data[index * _PAGE : (index + 1) * _PAGE]
                self._store(f"{name}-{number}", pages[number])
        return pages

    def _load(self, name: str) -> bytes:
        """A page from the disk, or no bytes if it is absent or damaged."""
        try:
            stored = (self._folder / name).read_bytes()
            os.utime(self._folder / name)
        except OSError:
            return b""
        page, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        return page if _checksum(page) == checksum else b""

    def _store(self, name: str, page: bytes) -> None:
        size = len(page) + _CHECKSUM_BYTES
        ledger = self._folder.with_suffix(".size")
        try:
            with locked(self._folder, _LOCK_SECONDS) as mine:
                if not mine or size > self._limit:
                    return
                used = self._limit
                with suppress(OSError, ValueError):
                    used = int(ledger.read_text())
                if used + size > self._limit:
                    used = self._make_room(size)
                ledger.write_text(str(used + size))  # first, so that a crash can only overcount
                write_atomically(self._folder / name, [page, _checksum(page)])
        except OSError as error:
            _once.warn("write", f"Cannot write to the shard cache in {self._folder} ({error.strerror}): reading on.")

    def _make_room(self, size: int) -> int:
        """Count the pages again, and remove the least recently used if they really do not fit."""
        pages = {path: path.stat() for path in self._folder.glob("*")}
        used = sum(status.st_size for status in pages.values())
        if used + size <= self._limit:
            return used
        for path in sorted(pages, key=lambda path: pages[path].st_mtime_ns):
            if used + size <= self._limit * 0.9:  # some slack, so that listing the folder stays rare
                break
            path.unlink(missing_ok=True)
            used -= pages[path].st_size
        return used

    def probe(self) -> None:
        self._remote.probe()

    def close(self) -> None:
        self._remote.close()
