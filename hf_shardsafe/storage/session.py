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

from hf_shardsafe.storage.cache import CachedRemote
from hf_shardsafe.storage.failures import AccessDeniedError, RefusedError
from hf_shardsafe.storage.filesystem import file_class, open_filesystem
from hf_shardsafe.storage.http import HttpFile
from hf_shardsafe.storage.http_client import HttpClient
from hf_shardsafe.storage.hub import is_on_hub, parse_hub
from hf_shardsafe.storage.hub_client import HubClient, has_custom_client
from hf_shardsafe.storage.links import HubLink, Link, plain_link
from hf_shardsafe.storage.prefetch import NO_READ_AHEAD, PrefetchedFile, ReadAhead
from hf_shardsafe.storage.recent import RecentBytes, RecentFile, RecentRemote
from hf_shardsafe.storage.shard import File, Remote, Shard, StorageConfig, is_http
from hf_shardsafe.storage.split_archives import JoinedRemote, open_local
from hf_shardsafe.storage.stopping import StopSignal

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 32
_JOIN_SECONDS = 1.0


def _join(pools: list[ThreadPoolExecutor]) -> None:
    for pool in pools:
        pool.shutdown()


class Session:
    """Owns the thread pools, connections and remembered results of one pass over the data.

    Each starts on first use and ends with `close`, so local reading starts no thread.
    """

    def __init__(self) -> None:
        self._is_exiting = sys.is_finalizing  # module globals may be gone by the time that `close` runs
        self._stop = StopSignal()
        self._locks: dict[object, threading.Lock] = {}
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._clients: dict[StorageConfig, HttpClient] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._results: dict[object, Any] = {}
        #: If set, shards are read through it.
        self.recent: RecentBytes | None = None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        """False once the pass has ended, and in a forked process."""
        return self._stop.owner == os.getpid() and not self._stop.is_set

    def lock(self, *key: object) -> threading.Lock:
        """The same lock for all the threads of this pass that give the same key."""
        return self._locks.setdefault(key, threading.Lock())

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called only once for each `key` in this pass, whatever the thread."""
        with self.lock("once", key):
            if key not in self._results:
                self._results[key] = compute()
            return cast(T, self._results[key])

    def pool(self, purpose: str) -> ThreadPoolExecutor:
        """The thread pool for one purpose, made on first use.

        A task may wait only for tasks of another purpose, or a full pool would wait for itself.
        """
        with self.lock("pools"):
            if purpose not in self._pools:
                self._pools[purpose] = ThreadPoolExecutor(_THREADS, f"hf_shardsafe-{purpose}")
            return self._pools[purpose]

    def each(self, call: Callable[[T], R], items: Iterable[T], *, parallel: bool) -> Iterable[R]:
        """`map`, on threads if `parallel`. The results keep their order."""
        return self.pool("each").map(call, items) if parallel else map(call, items)

    def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine to its end. That is done on another thread, since a notebook's loop occupies this one."""
        self._loop = self._loop or asyncio.new_event_loop()
        return self.pool("async").submit(self._loop.run_until_complete, work).result()

    def _remote(self, shard: Shard, storage: StorageConfig) -> Remote:
        if shard.parts:
            return JoinedRemote(shard, storage.metadata_of(shard), lambda part: self._remote(part, storage))
        location = shard.location
        if is_http(location) or is_on_hub(location):
            link = self.once((storage, location), lambda: self._link(shard, storage))
            return HttpFile(shard, storage, link, self._stop)
        opened = self.once((storage, location), lambda: open_filesystem(location, storage))
        return file_class(opened.filesystem)(shard, storage, opened, self._stop)

    def _link(self, shard: Shard, storage: StorageConfig) -> Link:
        with self.lock("clients"):
            if storage not in self._clients:
                self._clients[storage] = HttpClient(storage.limits, self._stop)
        client = self._clients[storage]
        if is_http(shard.location):
            return plain_link(shard, storage, client)
        return HubLink(shard, storage, HubClient(storage.limits, self._stop) if has_custom_client() else client)

    def _cached_remote(self, shard: Shard, storage: StorageConfig) -> Remote:
        remote = self._remote(shard, storage)
        remote = CachedRemote(shard, remote, storage) if storage.shard_cache_bytes else remote
        return RecentRemote(shard, remote, self.recent) if self.recent else remote

    def open(
        self, shard: Shard, storage: StorageConfig, read_ahead: ReadAhead = NO_READ_AHEAD, stop: int | None = None
    ) -> File:
        """A file to read forward. Nothing at or past `stop` is fetched before it is asked for."""
        if shard.is_local:
            return RecentFile(open_local(shard), self.recent) if self.recent else open_local(shard)
        remote = self._cached_remote(shard, storage)
        return PrefetchedFile(shard, remote, lambda: self.pool("fetch"), read_ahead, stop)

    def read(self, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop` of a shard, fetched in one request."""
        if shard.is_local:
            with closing(open_local(shard)) as file:
                return file.read(start, stop - start)
        with closing(self._cached_remote(shard, storage)) as remote:
            return remote.fetch(start, stop)

    def read_if_present(self, shard: Shard, storage: StorageConfig, limit: int = 1 << 28) -> bytes | None:
        """The content of a small file, or None if it does not exist.

        Any other failure is raised, or ranks could reach different plans.
        """
        try:
            if shard.is_local:
                return self.read(shard, storage, 0, min(os.path.getsize(shard.url), limit))
            with closing(self._remote(shard, storage)) as remote:
                return remote.fetch(0, limit)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except RefusedError as error:
            # To those who may not list it, a bucket denies a name that is not there.
            is_guess = shard.size is None and isinstance(error, AccessDeniedError) and not parse_hub(shard.location)
            if is_guess or is_http(shard.location):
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
        self.recent = None
        # A forked copy shares its sockets with the parent. An exiting interpreter has already joined the threads.
        if self._is_exiting() or self._stop.owner != os.getpid():
            return
        self._stop.stop()
        pools = list(self._pools.values())
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        if pools:
            # A task may be in the middle of a user's function, and the caller need not wait for that.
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
