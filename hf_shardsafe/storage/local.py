"""Files on a mounted file system."""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

from hf_shardsafe.errors import MissingFileError, StorageError, printable
from hf_shardsafe.storage.shard import Shard, traffic

T = TypeVar("T")

_LONGEST_READ = 1 << 30
_USUAL_DESCRIPTORS = 2048
_holding: WeakSet[LocalFile] = WeakSet()


def with_slashes(path: str) -> str:
    """The path with forward slashes, at which the rest of the package splits paths. Windows takes those too."""
    return path.replace(os.sep, "/")


def _may_hold_another() -> bool:
    most = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else _USUAL_DESCRIPTORS
    return most < 0 or 4 * len(_holding) < most


class _SeekingReader:
    """`os.pread` and `os.preadv` for one file, on systems that lack them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def pread(self, descriptor: int, size: int, offset: int) -> bytes:
        with self._lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

    def preadv(self, descriptor: int, targets: tuple[memoryview], offset: int) -> int:
        (target,) = targets
        data = self.pread(descriptor, len(target), offset)
        target[: len(data)] = data
        return len(data)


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
        raise MissingFileError(f"'{printable(path)}' is not a file. For a folder, use a pattern such as FOLDER/*.")
    return Shard(with_slashes(path), status.st_size, _version(status))


class LocalFile:
    """A file on disk, read by offset.

    A mix of shuffled datasets reads thousands of blocks at a time. Once they hold a quarter of the descriptors that
    the process may have, further ones open their file for each call.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        try:
            self._file = open(shard.url, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _unreadable(shard.url, error) from None
        self.size = self._call(os.fstat).st_size
        self._reader = os if hasattr(os, "pread") and hasattr(os, "preadv") else _SeekingReader()
        if _may_hold_another():
            _holding.add(self)
        else:
            self._file.close()

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        traffic.latest = self.shard
        try:
            if not self._file.closed:
                return function(self._file.fileno(), *arguments)
            with open(self.shard.url, "rb", buffering=0) as file:
                return function(file.fileno(), *arguments)
        except OSError as error:
            raise _unreadable(self.shard.url, error) from None

    def read(self, offset: int, size: int) -> bytes:
        data = self._call(self._reader.pread, size if size < _LONGEST_READ else _LONGEST_READ, offset)
        got = len(data)
        traffic.total += got
        if got == size or not got or offset + got >= self.size:
            return data
        parts = [data]
        while got < size and (data := self.read(offset + got, min(size - got, _LONGEST_READ))):
            parts.append(data)
            got += len(data)
        return b"".join(parts)

    def read_into(self, offset: int, target: memoryview) -> bool:
        """Reads from `offset` into `target` with one system call. Returns whether that filled it."""
        got = self._call(self._reader.preadv, (target,), offset)
        traffic.total += got
        return got == len(target)

    def check(self) -> None:
        status = self._call(os.fstat)
        if self.shard.size not in (None, status.st_size):
            raise self.shard.changed("size", self.shard.size, status.st_size)
        if self.shard.version not in (None, _version(status)):
            raise self.shard.changed("modification time", self.shard.version, _version(status))

    def close(self) -> None:
        _holding.discard(self)
        self._file.close()
