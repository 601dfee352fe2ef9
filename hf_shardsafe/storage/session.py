"""The threads and connections of one pass over the data."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar, cast

from hf_shardsafe.errors import MissingFileError
from hf_shardsafe.storage.cache import CachedRemote
from hf_shardsafe.storage.filesystem import FsspecFile, open_filesystem
from hf_shardsafe.storage.http import HttpFile
from hf_shardsafe.storage.http_client import HttpClient
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.joined import JoinedRemote, open_local
from hf_shardsafe.storage.prefetch import NO_READ_AHEAD, PrefetchedFile, ReadAhead
from hf_shardsafe.storage.retry import RefusedError
from hf_shardsafe.storage.shard import File, Remote, Shard, StorageConfig, is_http

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 32
_JOIN_SECONDS = 2.0


def _join(pools: list[ThreadPoolExecutor]) -> None:
    for pool in pools:
        pool.shutdown()


class Session:
    """Everything starts on first use and ends with `close`, so local reading starts no thread."""

    def __init__(self) -> None:
        self._owner, self._exiting = os.getpid(), sys.is_finalizing
        self._stopped = threading.Event()
        self._locks: dict[object, threading.Lock] = {}
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._clients: dict[StorageConfig, HttpClient] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._results: dict[object, Any] = {}

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def lock(self, *key: object) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """One result for all the threads of this pass that need it."""
        with self.lock("once", key):
            if key not in self._results:
                self._results[key] = compute()
            return cast(T, self._results[key])

    def pool(self, purpose: str) -> ThreadPoolExecutor:
        """A task may wait only for tasks of another purpose, or a full pool would wait for itself."""
        with self.lock("pools"):
            if purpose not in self._pools:
                self._pools[purpose] = ThreadPoolExecutor(_THREADS, f"hf_shardsafe-{purpose}")
            return self._pools[purpose]

    def each(self, call: Callable[[T], R], items: Iterable[T], *, parallel: bool) -> Iterable[R]:
        return self.pool("each").map(call, items) if parallel else map(call, items)

    def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        """On another thread, since a notebook's own loop is already running on this one."""
        self._loop = self._loop or asyncio.new_event_loop()
        return self.pool("async").submit(self._loop.run_until_complete, work).result()

    def _remote(self, shard: Shard, storage: StorageConfig) -> Remote:
        if shard.parts:
            return JoinedRemote(shard, storage.metadata_of(shard), lambda part: self._remote(part, storage))
        location = shard.location
        if is_http(location) or parse_hub(location):
            client = self._clients.setdefault(storage, HttpClient(storage.limits, self._stopped))
            return HttpFile(shard, storage, client, self._stopped, self.lock("resolve", location))
        opened = self.once((storage, location), lambda: open_filesystem(location, storage))
        return FsspecFile(shard, storage, self._stopped, opened)

    def open(
        self, shard: Shard, storage: StorageConfig, read_ahead: ReadAhead = NO_READ_AHEAD, stop: int | None = None
    ) -> File:
        if shard.is_local:
            return open_local(shard)
        remote = self._remote(shard, storage)
        if storage.shard_cache_bytes:
            remote = CachedRemote(shard, remote, storage)
        return PrefetchedFile(shard, remote, lambda: self.pool("fetch"), read_ahead, stop)

    def read(self, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes:
        """One range, in one request."""
        with closing(self.open(shard, storage, ReadAhead(stop - start, stop - start, 0), stop)) as file:
            return file.read(start, stop - start)

    def read_if_present(self, shard: Shard, storage: StorageConfig, limit: int = 1 << 28) -> bytes | None:
        """A small file that need not exist. Any other failure is raised, or ranks could reach different plans."""
        try:
            if shard.is_local:
                return self.read(shard, storage, 0, min(os.path.getsize(shard.url), limit))
            with closing(self._remote(shard, storage)) as remote:
                return remote.fetch(0, limit)
        except (FileNotFoundError, NotADirectoryError, MissingFileError):
            return None
        except RefusedError:
            if is_http(shard.location):  # how buckets answer for a name that is not there
                return None
            raise

    def probe(self, shard: Shard, storage: StorageConfig) -> Shard:
        """The shard with its size and version, which a list of HTTP links does not give."""
        if shard.size is not None:
            return shard
        with closing(self._remote(shard, storage)) as remote:
            remote.probe()
            return shard._replace(size=remote.metadata.size, version=remote.metadata.version)

    def close(self) -> None:
        # A forked copy shares its sockets with the parent. An exiting interpreter has already joined the threads.
        if self._exiting() or self._owner != os.getpid():
            return
        self._stopped.set()
        for client in list(self._clients.values()):
            client.interrupt()
        pools = list(self._pools.values())
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        if pools:
            # A request that still waits for its headers ends at the stall limit; the caller need not wait for it.
            joiner = threading.Thread(target=_join, args=(pools,), daemon=True)
            try:
                joiner.start()
                joiner.join(_JOIN_SECONDS)
            except RuntimeError:  # the interpreter is exiting, and joins them itself
                pass
        for client in list(self._clients.values()):
            client.close()
        if self._loop and not self._loop.is_running():
            self._loop.close()
