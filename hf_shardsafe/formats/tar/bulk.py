"""Runs of alike records, parsed and checked many headers at a time.

This only ever saves time: at anything unusual it declines, and the member-by-member reader decides.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.formats.base import RecordRun
from hf_shardsafe.formats.tar.headers import BLOCK, PAX_WORDS, text
from hf_shardsafe.formats.tar.names import are_plain_keys, split_name
from hf_shardsafe.plan.hashing import Integers

_MAGIC = int.from_bytes(b"star", "little")
_NUMBERS = np.array([*range(124, 135), *range(148, 154)])
_WEIGHTS = np.zeros((17, 3))  # size, stated checksum, and the part of the byte sum that the checksum's digits make
_WEIGHTS[:11, 0] = 8.0 ** np.arange(10, -1, -1)
_WEIGHTS[11:, 1] = 8.0 ** np.arange(5, -1, -1)
_WEIGHTS[11:, 2] = 1
_DIGITS_TO_SPACES = 8 * 32 - 6 * 48 - 32
_CHECKSUM_END = int.from_bytes(b"\0 ", "little")
_REGULAR, _PAX = ord("0"), ord("x")
_SHORT_NAME = 32  # a narrow column is quicker to strip of its padding


def _sound_headers(blocks: NDArray[np.uint8]) -> tuple[Integers, Integers, Integers, NDArray[np.uint8]]:
    """Block numbers, sizes, next block numbers and bytes of the chain of valid headers that begins at block 0."""
    at = (blocks[:, 258:262].view("<u4")[:, 0] == _MAGIC).nonzero()[0]
    heads = blocks.take(at, axis=0)
    digits = heads.take(_NUMBERS, axis=1)
    digits -= 48
    sizes, stated, own = (digits @ _WEIGHTS).astype(np.int64).T
    following = at + 1 + (sizes + 511 >> 9)
    flags = heads[:, 156]
    good = heads.sum(axis=1, dtype=np.uint16) - own + _DIGITS_TO_SPACES == stated
    good &= heads[:, 154:156].view("<u2")[:, 0] == _CHECKSUM_END
    good &= ((flags == _REGULAR) | (flags == _PAX)) & ((heads[:, 135] & 0xDF | heads[:, 345]) == 0)
    good &= following <= len(blocks)
    good[1:] &= following[:-1] == at[1:]
    if digits.max(initial=0) > 7:
        good &= digits.max(axis=1) <= 7
    count = 0 if not len(at) or at[0] else len(at) if good.all() else int(good.argmin())
    return at[:count], sizes[:count], following[:count], heads[:count]


def _harmless(blocks: NDArray[np.uint8], at: Integers, sizes: Integers) -> bool:
    """Whether these pax headers are whole and only hold times, owners and the like."""
    if sizes.min() < 1 or sizes.max() > BLOCK:
        return False
    bodies = blocks[at + 1, : sizes.max()]
    if (bodies[:, 0] - 48).max() > 9 or (blocks[at + 1, sizes - 1] != 10).any():
        return False
    return not any(map(bodies.tobytes().__contains__, PAX_WORDS))


def _layout(names: list[bytes]) -> tuple[str, ...]:
    """The fields of the first record."""
    first, fields = None, []
    for name in names:
        parts = split_name(text(name))
        if parts is None or first not in (None, parts[0]):
            break
        first = parts[0]
        fields.append(parts[1])
    return tuple(fields) if len(set(fields)) == len(fields) and "\0" not in "".join(fields) else ()


def _keys(names: list[bytes], fields: tuple[str, ...]) -> list[str]:
    """The keys, if the names repeat `fields` from first to last."""
    width, keys = len(fields), []
    for column, field in enumerate(fields):
        joined, suffix = text(b"\0".join(names[column::width])) + "\0", f".{field}\0"
        if not column:
            keys = joined.split(suffix)
        elif joined != suffix.join(keys):
            return []
    joined = "\0".join(keys)
    count = len(names) // width
    if keys.pop() or not len(keys) == joined.count("\0") == count or not are_plain_keys(joined, fields):
        return []
    return keys


def parse_run(data: bytes | memoryview, closed: bool, largest: int) -> RecordRun | None:
    """The whole records at the start of `data`. The caller checks that neighbours have different keys.

    `closed`: a record ends with `data`.
    """
    blocks = np.frombuffer(data, np.uint8, len(data) & -BLOCK).reshape(-1, BLOCK)
    at, sizes, following, heads = _sound_headers(blocks)
    names = np.ndarray(len(at), "S100" if heads[:, _SHORT_NAME].any() else f"S{_SHORT_NAME}", heads, 0, (BLOCK,))
    if (pax := heads[:, 156] == _PAX).any():
        if not _harmless(blocks, at[pax], sizes[pax]):
            return None
        plain = ~pax
        at, sizes, following, names = at[plain], sizes[plain], following[plain], names[plain]
    listed = names.tolist()
    if not (fields := _layout(listed)) or sizes.max() > largest:
        return None
    width = len(fields)
    closed = closed and following[-1] * BLOCK == len(data) and len(listed) % width == 0
    count = len(listed) if closed else (len(listed) - 1) // width * width
    if not count or not (keys := _keys(listed[:count], fields)):
        return None
    if not closed and (split_name(text(listed[count])) or keys[-1:])[0] == keys[-1]:  # the last record may go on
        count -= width
        keys.pop()
        if not keys:
            return None
    starts = (at[:count].reshape(-1, width) + 1) * BLOCK
    offsets = np.concatenate([[0], following[width - 1 : count : width] * BLOCK])
    return RecordRun(keys, fields, starts, starts + sizes[:count].reshape(-1, width), offsets)
