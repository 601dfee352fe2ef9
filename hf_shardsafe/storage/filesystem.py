"""Reading through fsspec, which serves every URL that is not HTTP or the Hub's.

After each range, the file's version is checked. S3 and Google Cloud Storage name it in their answers, and so have
classes of their own that save that request.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import fsspec
import fsspec.asyn

from hf_shardsafe.errors import StorageError, redact
from hf_shardsafe.storage.failures import TransientError
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import Shard, StorageConfig, protocol_of, server_of, traffic
from hf_shardsafe.storage.stopping import StopSignal

T = TypeVar("T")

# On GCS, the etag also changes with an object's metadata, and the generation only with its bytes.
_VERSION_KEYS = ("generation", "ETag", "etag", "md5Hash", "mtime", "LastModified", "created")
_owner = os.getpid()


class FsspecPath(NamedTuple):
    filesystem: Any
    path: str


def open_filesystem(url: str, storage: StorageConfig) -> FsspecPath:
    """The file system of a URL, and the path in it. It is safe to call after a fork."""
    global _owner  # fsspec itself keeps one instance for each process and thread
    if _owner != os.getpid():
        _owner = os.getpid()
        fsspec.asyn.reset_lock()  # older releases keep the parent's event loop, whose thread is gone
    # In a chain such as zip://a.tar::s3://bucket/all.zip, flat options are those of the last hop.
    *inner, last = [protocol_of(hop) if "/" in hop else hop for hop in url.split("::")]
    options = storage.options_for(last)
    if inner:
        given = storage.storage_options
        options = {last: options, **{protocol: given[protocol] for protocol in inner if protocol in given}}
    try:
        return FsspecPath(*fsspec.core.url_to_fs(url, **options))
    except (ImportError, ValueError) as error:
        raise StorageError(redact(f"Cannot open {url}: {error}")) from None


def version_of(info: Mapping[str, Any]) -> str | None:
    if lfs := info.get("lfs"):
        return f"sha256:{lfs['sha256'] if isinstance(lfs, dict) else lfs.sha256}"
    if blob := info.get("blob_id"):
        return f"blob:{blob}"
    if xet_hash := info.get("xet_hash"):
        return f"xet:{xet_hash}"
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key) is not None), None)


class FsspecFile:
    """A `Remote` on any fsspec file system."""

    def __init__(self, shard: Shard, storage: StorageConfig, opened: FsspecPath, stop: StopSignal) -> None:
        self.metadata = storage.metadata_of(shard)
        self.metadata.version = self.metadata.version or shard.version
        self._shard, self._storage, self._stop = shard, storage, stop
        self._filesystem, self._path = opened

    def _retried(self, call: Callable[[], T]) -> T:
        attempts = RetryPolicy(self._shard.url, self._storage.limits, self._stop, self._storage.answered)
        return attempts.run(lambda: self._stop.run(call))

    def fetch(self, start: int, stop: int) -> bytes:
        with traffic.request(self._shard):
            self.probe()
            stop = min(stop, self.metadata.size or 0)
            return self._retried(lambda: self._fetch(start, stop)) if start < stop else b""

    def _fetch(self, start: int, stop: int) -> bytes:
        data = self._read_range(start, stop)
        traffic.total += len(data)
        if len(data) == self.metadata.size:  # the range was ignored
            data = data[start:stop]
        if len(data) != stop - start:
            raise TransientError(f"got {len(data)} bytes in place of {stop - start}")
        self._storage.answered.add(server_of(self._shard.url))
        return data

    def _read_range(self, start: int, stop: int) -> bytes:
        try:
            data: bytes = self._filesystem.cat_file(self._path, start=start, end=stop)
        finally:
            self._inspect()  # after the read: file systems serve a replaced file's bytes without a word
        return data

    def _confirm(self, version: str | None) -> None:
        """Check the version that came with a range, or ask for it if none did."""
        if version:
            self.metadata.learn_version(self._shard, "version", version)
        else:
            self._inspect()

    def _inspect(self) -> None:
        self._filesystem.invalidate_cache(self._path)
        info = self._filesystem.info(self._path)
        self.metadata.learn_size(self._shard, int(info["size"]))
        if version := version_of(info):
            self.metadata.learn_version(self._shard, "version", version)

    def probe(self) -> None:
        if self.metadata.size is None:
            self._retried(self._inspect)

    def close(self) -> None:
        """Does nothing, since the file system owns the connections."""


class S3File(FsspecFile):
    def _read_range(self, start: int, stop: int) -> bytes:
        bucket, key, version_id = self._filesystem.split_path(self._path)
        where = {"Bucket": bucket, "Key": key, **({"VersionId": version_id} if version_id else {})}
        if self._filesystem.requester_pays:  # older releases of s3fs leave this to each caller
            where["RequestPayer"] = "requester"
        try:
            response = self._filesystem.call_s3("get_object", Range=f"bytes={start}-{stop - 1}", **where)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):  # the object has shrunk
                self._inspect()
            raise
        try:
            data: bytes = fsspec.asyn.sync(self._filesystem.loop, response["Body"].read)
        finally:
            self._filesystem.loop.call_soon_threadsafe(response["Body"].close)
        self._confirm(response.get("ETag", "").strip('"'))
        return data


class GcsFile(FsspecFile):
    def _read_range(self, start: int, stop: int) -> bytes:
        url, wanted = self._filesystem.url(self._path), {"Range": f"bytes={start}-{stop - 1}"}
        version = self.metadata.version or ""
        condition = {"ifGenerationMatch": version} if version.isdigit() else {}
        try:
            headers, data = self._filesystem.call("GET", url, headers=wanted, **condition)
        except FileExistsError:  # gcsfs's word for a condition that failed
            self._inspect()
            raise
        self._confirm(headers.get("X-Goog-Generation"))
        return bytes(data)


def file_class(filesystem: object) -> type[FsspecFile]:
    kinds = {kind.__name__ for kind in type(filesystem).__mro__}
    if "S3FileSystem" in kinds and hasattr(filesystem, "call_s3"):
        return S3File
    return GcsFile if "GCSFileSystem" in kinds else FsspecFile
