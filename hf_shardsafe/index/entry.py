"""What an index knows of one shard. docs/formats.md describes the stored forms."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import File, Shard

INDEX_VERSION = 1
PAGE_RECORDS = 8192
_SAMPLES, _SAMPLE_BYTES = 16, 4096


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
    """Gaps in place of offsets, and each byte of a number beside its peers, which is what compresses."""
    gaps = np.diff(page.offsets, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    key_checksums = page.key_checksums.astype("<u4").view(np.uint8).reshape(-1, 4)
    return zlib.compress(gaps.T.tobytes() + key_checksums.T.tobytes(), 1)


def decode_page(data: bytes, records: int) -> Page:
    """Raises ValueError unless the page is whole."""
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
    """`coverage` maps each field to its number of records and the first of them. `page_ends` count from `base`."""

    size: int
    version: str | None
    fingerprint: str | None
    records: int
    compression: str | None
    coverage: dict[str, list[int]]
    page_ends: list[int]
    marked: bool = True
    measured: int = 0
    pages: bytes | Shard = field(default=b"", repr=False, metadata={"stored": False})
    base: int = field(default=0, metadata={"stored": False})

    def described(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("stored", True)}
