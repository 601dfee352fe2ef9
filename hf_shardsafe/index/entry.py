"""What an index knows of one shard. docs/index-format.md describes the stored forms."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.formats.base import KeySplit
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import File, Shard

INDEX_VERSION = 2
PAGE_RECORDS = 8192
_SAMPLES, _SAMPLE_BYTES = 16, 4096

#: What became of a shard's hidden members: it has none, they were skipped, or any that it has count, as in version 1.
Hidden = Literal["none", "skipped", "kept"]


class Page(NamedTuple):
    """Where each record starts, and a checksum of its key."""

    offsets: Integers
    key_checksums: NDArray[np.uint32]


def checksum_key(key: str) -> int:
    return zlib.crc32(key.encode("utf-8", "surrogateescape"))


def checksum_keys(keys: list[str]) -> list[int]:
    try:
        return list(map(zlib.crc32, map(str.encode, keys)))
    except UnicodeEncodeError:
        return list(map(checksum_key, keys))


def encode_page(page: Page) -> bytes:
    """A page as it is stored. So that it compresses, offsets become gaps, and numbers are laid out byte by byte."""
    gaps = np.diff(page.offsets, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    key_checksums = page.key_checksums.astype("<u4").view(np.uint8).reshape(-1, 4)
    return zlib.compress(gaps.T.tobytes() + key_checksums.T.tobytes(), 1)


def decode_page(data: bytes, records: int) -> Page:
    """The page that `encode_page` stored. Raises ValueError if it is damaged."""
    stream = zlib.decompressobj()
    try:
        planes = np.frombuffer(stream.decompress(data, 12 * records + 1), np.uint8).reshape(12, records)
    except zlib.error as error:
        raise ValueError(error) from None
    gaps = planes[:8].T.copy().view("<i8")[:, 0]
    if not stream.eof or gaps.min() < 0:
        raise ValueError("the page is cut or out of order")
    return Page(gaps.cumsum(), planes[8:].T.copy().view("<u4")[:, 0])


def fingerprint(file: File, size: int) -> str:
    """A hash of 64 KiB spread over the file: cheap, and the same after a copy."""
    hasher = hashlib.blake2b(digest_size=8)
    if size <= _SAMPLES * _SAMPLE_BYTES:
        hasher.update(file.read(0, size))
    else:
        for sample in range(_SAMPLES):
            hasher.update(file.read(sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1), _SAMPLE_BYTES))
    return hasher.hexdigest()


@dataclass(frozen=True)
class ShardIndex:
    """One shard's entry. Its pages, its table of restart points and their windows lie end to end in `pages`."""

    size: int
    version: str | None
    fingerprint: str | None
    records: int
    compression: str | None
    #: For each field, how many records have it, and the first that does.
    coverage: dict[str, list[int]]
    #: Where each page ends, counted from `base`.
    page_ends: list[int]
    key_split: KeySplit = "first"
    hidden: Hidden = "none"
    inflated_size: int | None = None
    restart_points: int = 0
    restart_table_bytes: int = 0
    restart_window_bytes: int = 0
    #: False where the offsets came from a list, or a scan kept other numbers in the checksums' place.
    has_key_checksums: bool = True
    #: The sum of those numbers.
    measured: int = 0
    pages: bytes | Shard = field(default=b"", repr=False, metadata={"stored": False})
    base: int = field(default=0, metadata={"stored": False})

    @property
    def page_bytes(self) -> int:
        return self.page_ends[-1] if self.page_ends else 0

    @property
    def stored_bytes(self) -> int:
        return self.page_bytes + self.restart_table_bytes + self.restart_window_bytes

    def described(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("stored", True)}
