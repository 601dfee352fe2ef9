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
_once = Once()


class CachedRemote:
    """Keeps aligned pages, so that a differently shuffled epoch finds them too."""

    def __init__(self, shard: Shard, remote: Remote, storage: StorageConfig) -> None:
        self.metadata = remote.metadata
        self._shard, self._remote = shard, remote
        self._folder, self._limit = Path(storage.cache_dir, "pages"), storage.shard_cache_bytes

    def fetch(self, start: int, stop: int) -> bytes:
        self._remote.probe()
        version, stop = self._shard.version or self.metadata.version, min(stop, self.metadata.size or 0)
        if version is None:
            _once.warn("version", f"{self._shard.url} has no ETag or date to tell its versions apart: not cached.")
        if version is None or start >= stop:
            return self._remote.fetch(start, stop)
        name = digest(self._shard.url, self.metadata.size, version)
        numbers = range(start // _PAGE, -(-stop // _PAGE))
        pages = {number: self._load(f"{name}-{number}") for number in numbers}
        for missing, run in groupby(numbers, lambda number: not pages[number]):
            if missing:
                wanted = list(run)
                data = self._remote.fetch(wanted[0] * _PAGE, (wanted[-1] + 1) * _PAGE)
                for index, number in enumerate(wanted):
                    pages[number] = data[index * _PAGE : (index + 1) * _PAGE]
                    self._store(f"{name}-{number}", pages[number])
        return b"".join(pages.values())[start % _PAGE :][: stop - start]

    def _load(self, name: str) -> bytes:
        try:
            stored = (self._folder / name).read_bytes()
            os.utime(self._folder / name)
        except OSError:
            return b""
        page = stored[:-4]
        return page if crc32(page).to_bytes(4, "little") == stored[-4:] else b""

    def _store(self, name: str, page: bytes) -> None:
        size, ledger = len(page) + 4, self._folder.with_suffix(".size")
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
                write_atomically(self._folder / name, [page, crc32(page).to_bytes(4, "little")])
        except OSError as error:
            _once.warn("write", f"Cannot write to the shard cache in {self._folder} ({error.strerror}): reading on.")

    def _make_room(self, size: int) -> int:
        """Count the pages again, and remove the least recently used if they really do not fit."""
        pages = sorted(((path.stat(), path) for path in self._folder.glob("*")), key=lambda page: page[0].st_mtime_ns)
        used = sum(status.st_size for status, _ in pages)
        if used + size > self._limit:
            for status, path in pages:
                if used + size <= self._limit * 0.9:  # some slack, so that listing the folder stays rare
                    break
                path.unlink(missing_ok=True)
                used -= status.st_size
        return used

    def probe(self) -> None:
        self._remote.probe()

    def close(self) -> None:
        self._remote.close()
