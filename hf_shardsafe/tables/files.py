"""Local and remote files as Arrow opens them."""

from __future__ import annotations

import io
import os
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig


def version_of(shard: Shard) -> str | None:
    """A text that changes whenever the file does, or None if the storage gives none."""
    if shard.is_local and shard.version:
        with suppress(OSError):  # tools restore a file's modification time, but cannot restore this one
            return f"{shard.version} ctime:{os.stat(shard.url).st_ctime_ns}"
    return shard.version


class _RangeFile(io.RawIOBase):
    """A remote file for Arrow. Each read is one request, with the package's retries and checks."""

    def __init__(self, session: Session, storage: StorageConfig, file: Shard) -> None:
        self._session, self._storage = session, storage
        self._file = session.probe(file, storage)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size or 0}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start, end = self._position, self._file.size or 0
        stop = end if size < 0 else min(start + size, end)
        data = self._session.read(self._file, self._storage, start, stop) if start < stop else b""
        self._position += len(data)
        return data


def open_file(session: Session, storage: StorageConfig, file: Shard) -> pa.NativeFile:
    if file.is_local:
        return pa.OSFile(describe_local(file.url).url)  # for its error, if the file is not there
    return pa.PythonFile(_RangeFile(session, storage, file), "r")


def open_parquet(session: Session, storage: StorageConfig, file: Shard) -> pq.ParquetFile:
    # With pre_buffer, Arrow asks for neighbouring columns in one range.
    opened = open_file(session, storage, file)
    return pq.ParquetFile(opened, pre_buffer=not file.is_local, page_checksum_verification=True)
