"""Files on a mounted file system."""

from __future__ import annotations

import os
import stat

from hf_shardsafe.errors import MissingFileError, StorageError, printable
from hf_shardsafe.storage.shard import Shard, traffic

_LONGEST_READ = 1 << 30


def _version(status: os.stat_result) -> str:
    return f"mtime:{status.st_mtime_ns}"


def _unreadable(path: str, error: OSError) -> StorageError:
    kind = MissingFileError if isinstance(error, FileNotFoundError | NotADirectoryError) else StorageError
    return kind(f"Unable to read '{printable(path)}': {error.strerror}. Check the path and its permissions.")


def describe_local(path: str) -> Shard:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise MissingFileError(f"'{printable(path)}' is not a file. For a folder, use a pattern such as FOLDER/*.tar.")
    return Shard(path, status.st_size, _version(status))


class LocalFile:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        try:
            self._file = open(shard.url, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _unreadable(shard.url, error) from None
        self._descriptor = self._file.fileno()
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size if size < _LONGEST_READ else _LONGEST_READ, offset)
        except OSError as error:
            raise _unreadable(self.shard.url, error) from None
        got = len(data)
        traffic.total += got
        if got == size or not got or offset + got >= self.size:
            return data
        parts = [data]
        while got < size and (data := self.read(offset + got, min(size - got, _LONGEST_READ))):
            parts.append(data)
            got += len(data)
        return b"".join(parts)

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        if self.shard.size not in (None, status.st_size):
            raise self.shard.changed("size", self.shard.size, status.st_size)
        if self.shard.version not in (None, _version(status)):
            raise self.shard.changed("modification time", self.shard.version, _version(status))

    def close(self) -> None:
        self._file.close()
