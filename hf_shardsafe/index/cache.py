"""What a machine has computed about its shards, kept so that it is computed once."""

from __future__ import annotations

import json
import os
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_shardsafe.errors import Once
from hf_shardsafe.index.entry import INDEX_VERSION, Page, ShardIndex
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.atomic import locked, write_atomically
from hf_shardsafe.storage.shard import Shard, StorageConfig

_RECORDS_IN_MEMORY = 1 << 20
_PAGES_IN_MEMORY = 1 << 13
_once = Once()


class PageCache:
    """The pages that a process read last, by shard number and page number."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[int, int], Page] = OrderedDict()
        self._records = 0

    def get(self, number: int, page: int) -> Page | None:
        return self._pages.get((number, page))

    def add(self, number: int, page: int, found: Page) -> None:
        self._pages[number, page] = found
        self._records += len(found.offsets)
        while self._records > _RECORDS_IN_MEMORY or len(self._pages) > _PAGES_IN_MEMORY:
            _, oldest = self._pages.popitem(last=False)
            self._records -= len(oldest.offsets)


def pack_entry(entry: ShardIndex, pages: bytes) -> bytes:
    """An entry as the cache stores it: a line of JSON with its checksum, then the pages, which carry their own."""
    line = json.dumps(entry.described()).encode()
    return b"%08x%s\n%s" % (zlib.crc32(line), line, pages)


def unpack_entry(data: bytes) -> ShardIndex:
    """The entry that `pack_entry` stored. Raises ValueError if its first line is damaged."""
    line, _, pages = data.partition(b"\n")
    if int(line[:8], 16) != zlib.crc32(line[8:]):
        raise ValueError("bad checksum")
    described: dict[str, Any] = json.loads(line[8:])
    return ShardIndex(**described, pages=pages)


class CacheSlot:
    """One cached result for one version of a shard. A shard whose version cannot be told is never cached."""

    def __init__(self, storage: StorageConfig, shard: Shard, *purpose: object) -> None:
        self._wait = storage.limits.wait_seconds
        changed = None
        if shard.is_local:  # tools restore a file's modification time, but cannot restore this one
            with suppress(OSError):
                changed = max(os.stat(file.url).st_ctime_ns for file in shard.files)
        name = digest(shard.url, shard.size, shard.version, changed, *purpose)
        self.path = Path(storage.cache_dir, f"index-v{INDEX_VERSION}", name[:2], name) if shard.version else None

    def load(self) -> ShardIndex | None:
        if self.path is None:
            return None
        try:
            with self.path.open("rb") as file:
                entry, base, size = unpack_entry(file.readline()), file.tell(), file.seek(0, 2)
        except (OSError, ValueError, TypeError):
            return None
        whole = size == base + entry.stored_bytes
        return replace(entry, pages=Shard(str(self.path)), base=base) if whole else None

    def store(self, entry: ShardIndex) -> ShardIndex:
        """Caches an entry. Returns it with its pages on disk, or still in memory if the disk refuses them."""
        if self.path is not None and isinstance(entry.pages, bytes):
            try:
                write_atomically(self.path, [pack_entry(entry, entry.pages)])
            except OSError as error:
                cause = f"Cannot write to the index cache {self.path.parents[1]} ({error.strerror})."
                _once.warn(self.path.parents[1], f"{cause} Going on in memory; set cache_dir= to a writable place.")
                return entry
        return self.load() or entry

    def discard(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                self.path.unlink()

    def get(self, build: Callable[[], ShardIndex], *, wait: bool = True) -> ShardIndex | None:
        """The cached entry, or a new one. None if another process is building it and `wait` is False."""
        if self.path is None:
            return build()
        if entry := self.load():
            return entry
        with locked(self.path, self._wait if wait else 0) as mine:
            return (self.load() or self.store(build())) if mine or wait else None
