"""Keys and permutations that no Python or numpy release can change."""

from __future__ import annotations

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def digest(*parts: object) -> str:
    """Sixteen hex digits that name a list of JSON values."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).hexdigest()


def derive_key(*parts: object) -> int:
    return int(digest(*parts), 16)


def permutation(size: int, key: int) -> Integers:
    """A permutation of `range(size)` that `key` fixes. It sorts a SplitMix64 stream, whose values never tie."""
    mixed = np.arange(size, dtype=np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed.argsort().astype(np.int64, copy=False)
