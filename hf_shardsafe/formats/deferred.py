"""Payloads that stay out of memory until they are needed: in their shard, or in a temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TypeVar

from hf_shardsafe.errors import Once
from hf_shardsafe.stopwatch import READ, timed

T = TypeVar("T")

#: A `Deferred` takes about as much memory as a payload of this size.
SMALLEST_DEFERRED = 512


@dataclass(eq=False, slots=True)
class Deferred:
    """Stands in `Record.payloads` for `size` bytes at `offset`. It stays good after the pass that made it.

    `fetch(start, stop)` reads a range of the shard. `verify` raises ShardError if the bytes are unsound.

    >>> shard = b"..a caption.."
    >>> payload = Deferred(2, 9, lambda start, stop: shard[start:stop])
    >>> len(payload), payload[2:5], payload.read()
    (9, b'cap', b'a caption')
    """

    offset: int
    size: int
    fetch: Callable[[int, int], bytes]
    verify: Callable[[bytes], None] | None = None
    #: Whether the decoder takes it as it is, and reads it only as far as it is used.
    on_demand: bool = False
    #: The bytes of memory that `fetch` keeps alive.
    held: int = 0
    __iter__ = None  # so that code which takes it for bytes fails at once

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        """Fetch only a part, such as a header. It is not verified."""
        start, stop, _ = part.indices(self.size)
        return timed(READ, self.fetch, self.offset + start, self.offset + stop) if start < stop else b""

    def read(self) -> bytes:
        """Fetch the payload. Nothing is kept, so each call fetches it again."""
        data = timed(READ, self.fetch, self.offset, self.offset + self.size)
        if self.verify:
            self.verify(data)
        return data


#: Given a payload's field, offset and size: what stands in for it, or None if the parser is to read it now.
DeferPayload = Callable[[str, int, int], Deferred | None]


class Spill:
    """A temporary file for payloads that have no room in memory and cannot be read from their shard again.

    The file is made on first use, and is gone with the last payload that refers to it.
    """

    def __init__(self, warnings: Once) -> None:
        self.warnings = warnings
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._has_failed = False

    def put(self, payload: T) -> T | Deferred:
        """What stands in for a payload from now on. It is the payload itself if that is not worth writing."""
        if not isinstance(payload, bytes) or len(payload) < SMALLEST_DEFERRED or self._has_failed:
            return payload
        try:
            return Deferred(self._write(payload), len(payload), self._read)
        except OSError as error:
            self._has_failed = True
            cause = f"A shuffle cannot write its temporary file ({error}), so its window is held past buffer_bytes."
            self.warnings.warn("spill failed", f"{cause} Set TMPDIR to a folder with room.")
            return payload

    def take(self, payload: T) -> T | bytes:
        """The reverse of `put`."""
        return payload.read() if isinstance(payload, Deferred) and payload.fetch == self._read else payload

    def _write(self, data: bytes) -> int:
        with self._lock:
            if self._file is None:  # unbuffered, so that a full disk shows at once and spoils no later read
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset, rest = self._file.seek(0, os.SEEK_END), memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            return offset

    def _read(self, start: int, stop: int) -> bytes:
        assert self._file is not None
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(start)
            return file.read(stop - start)
