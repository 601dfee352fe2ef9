"""Byte ranges and listings from any other fsspec file system."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.asyn

from hf_shardsafe.errors import StorageError, redact
from hf_shardsafe.storage.retry import RetryPolicy, TransientError
from hf_shardsafe.storage.shard import Shard, StorageConfig, protocol_of, traffic

_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "xet_hash", "mtime", "LastModified", "created")
_owner = os.getpid()


def open_filesystem(url: str, storage: StorageConfig) -> tuple[Any, str]:
    """fsspec keeps one instance per process and thread, so none that is returned has crossed a fork."""
    global _owner
    if _owner != os.getpid():
        _owner = os.getpid()
        fsspec.asyn.reset_lock()  # older releases keep the parent's event loop, whose thread is gone
    protocols = [protocol_of(hop) if "://" in hop or hop.count("/") else hop for hop in url.split("::")]
    options = {protocol: storage.options_for(protocol) for protocol in protocols[-1:]}
    options.update({p: storage.storage_options[p] for p in protocols[:-1] if p in storage.storage_options})
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **(options if len(protocols) > 1 else options[protocols[0]]))
    except (ImportError, ValueError) as error:
        raise StorageError(redact(f"Cannot open {url}: {error}")) from None
    return filesystem, path


def version_of(info: Mapping[str, Any]) -> str | None:
    if lfs := info.get("lfs"):
        return f"sha256:{lfs['sha256'] if isinstance(lfs, dict) else lfs.sha256}"
    if blob := info.get("blob_id"):
        return f"blob:{blob}"
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key) is not None), None)


class FsspecFile:
    def __init__(self, shard: Shard, storage: StorageConfig, stopped: threading.Event, opened: tuple[Any, str]) -> None:
        self.metadata = storage.metadata_of(shard)
        self.metadata.version = self.metadata.version or shard.version
        self._shard, self._limits, self._stopped = shard, storage.limits, stopped
        self._filesystem, self._path = opened

    def fetch(self, start: int, stop: int) -> bytes:
        self.probe()
        stop = min(stop, self.metadata.size or 0)
        if start >= stop:
            return b""
        return RetryPolicy(self._shard.url, self._limits, self._stopped).run(lambda: self._fetch(start, stop))

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            data: bytes = self._filesystem.cat_file(self._path, start=start, end=stop)
        finally:
            self._inspect()  # after the read: file systems serve a replaced file's bytes without a word
        traffic.total += len(data)
        if len(data) == self.metadata.size:
            return data[start:stop]
        if len(data) != stop - start:
            raise TransientError(f"got {len(data)} bytes in place of {stop - start}")
        return data

    def _inspect(self) -> None:
        self._filesystem.invalidate_cache(self._path)
        info = self._filesystem.info(self._path)
        size, version = int(info["size"]), version_of(info)
        if self.metadata.size not in (None, size):
            raise self._shard.changed("size", self.metadata.size, size)
        if self.metadata.version and version and self.metadata.version != version:
            raise self._shard.changed("version", self.metadata.version, version)
        self.metadata.size, self.metadata.version = size, version

    def probe(self) -> None:
        if self.metadata.size is None:
            RetryPolicy(self._shard.url, self._limits, self._stopped).run(self._inspect)

    def close(self) -> None:
        """The file system owns the connections."""
