"""Runs of alike records, parsed and checked many headers at a time.

This only ever saves time: at anything unusual it declines, and the member-by-member reader decides.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.formats.base import KeySplit, ParseOptions, RecordRun
from hf_shardsafe.formats.tar import headers
from hf_shardsafe.formats.tar.headers import BLOCK, PAX_FLAG, PAX_WORDS, REGULAR_FLAG, SPACE, TYPE_FLAG, text
from hf_shardsafe.formats.tar.names import Fields, are_plain_keys, split_name
from hf_shardsafe.plan.hashing import Integers

Blocks = NDArray[np.uint8]  # a row of 512 bytes for each

_ZERO, _NEWLINE = b"0\n"
_MAGIC_TAIL = slice(headers.MAGIC.start + 1, headers.MAGIC.stop)  # four bytes of "ustar" compare as one number
_STAR = int.from_bytes(b"star", "little")
_NUL_AND_SPACE = int.from_bytes(b"\0 ", "little")
_SHORT_NAME = 32  # a narrow column is quicker to strip of its padding

# One matrix product turns a header's 11 size digits and 6 checksum digits into three numbers:
# the size, the stated checksum, and the sum of the checksum's own digits.
_DIGIT_PLACES = np.r_[headers.SIZE_DIGITS, headers.CHECKSUM_DIGITS]
_WEIGHTS = np.zeros((17, 3))
_WEIGHTS[:11, 0] = 8.0 ** np.arange(10, -1, -1)
_WEIGHTS[11:, 1] = 8.0 ** np.arange(5, -1, -1)
_WEIGHTS[11:, 2] = 1
#: What a header's sum gains when spaces replace the checksum "000000\0 ".
_BLANKING = headers.BLANK_CHECKSUM - 6 * _ZERO - SPACE


class _Chain(NamedTuple):
    """Headers of which each begins where the member before it ends. Places are block numbers."""

    places: Integers
    sizes: Integers
    next_places: Integers
    blocks: Blocks


def _sound_headers(blocks: Blocks) -> _Chain:
    """The chain of valid, ordinary headers that begins at block 0."""
    places = (blocks[:, _MAGIC_TAIL].view("<u4")[:, 0] == _STAR).nonzero()[0]
    heads = blocks.take(places, axis=0)
    digits = heads.take(_DIGIT_PLACES, axis=1)
    digits -= _ZERO
    sizes, stated_checksums, digit_sums = (digits @ _WEIGHTS).astype(np.int64).T
    next_places = places + 1 + ((sizes + BLOCK - 1) >> 9)
    flags = heads[:, TYPE_FLAG]

    good = heads.sum(axis=1, dtype=np.uint16) - digit_sums + _BLANKING == stated_checksums
    good &= heads[:, headers.CHECKSUM_END].view("<u2")[:, 0] == _NUL_AND_SPACE
    good &= (flags == REGULAR_FLAG) | (flags == PAX_FLAG)
    size_goes_on = heads[:, headers.SIZE_END] & (0xFF - SPACE)
    good &= (size_goes_on | heads[:, headers.PREFIX_START]) == 0
    good &= next_places <= len(blocks)
    good[1:] &= next_places[:-1] == places[1:]
    if digits.max(initial=0) > 7:
        good &= digits.max(axis=1) <= 7

    good[:1] &= places[:1] == 0
    count = len(places) if good.all() else int(good.argmin())
    return _Chain(places[:count], sizes[:count], next_places[:count], heads[:count])


def _are_harmless(blocks: Blocks, places: Integers, sizes: Integers) -> bool:
    """Whether these pax headers are whole and only hold times, owners and the like."""
    if sizes.min() < 1 or sizes.max() > BLOCK:
        return False
    bodies = blocks[places + 1, : sizes.max()]
    begin_with_digits = (bodies[:, 0] - _ZERO).max() <= 9
    end_their_lines = (blocks[places + 1, sizes - 1] == _NEWLINE).all()
    return bool(begin_with_digits and end_their_lines) and not any(map(bodies.tobytes().__contains__, PAX_WORDS))


def _first_fields(names: list[bytes], key_split: KeySplit) -> Fields:
    """The fields of the first record, or none if it is unusual."""
    key, fields = None, []
    for name in names:
        parts = split_name(text(name), key_split)
        if parts is None or key not in (None, parts.key):
            break
        key = parts.key
        fields.append(parts.field)
    if len(set(fields)) < len(fields) or "\0" in "".join(fields):
        return ()
    return tuple(fields)


def _keys(names: list[bytes], fields: Fields, key_split: KeySplit) -> list[str]:
    """The keys, if the names repeat `fields` from first to last.

    Each field's names are handled as one string, "0.jpg\\0" "1.jpg\\0" and so on, which saves a loop in Python.
    """
    width, keys = len(fields), []
    for column, field in enumerate(fields):
        joined = text(b"\0".join(names[column::width])) + "\0"
        suffix = f".{field}\0"
        if not column:
            keys = joined.split(suffix)
        elif joined != suffix.join(keys):
            return []
    joined = "\0".join(keys)
    leftover = keys.pop()
    if leftover or not len(keys) == joined.count("\0") == len(names) // width:
        return []
    return keys if are_plain_keys(joined, fields, key_split) else []


def parse_run(data: bytes | memoryview, closed: bool, parsing: ParseOptions) -> RecordRun | None:
    """The whole records at the start of `data`. The caller checks that neighbours have different keys.

    `closed` says that a record ends where `data` does.
    """
    blocks = np.frombuffer(data, np.uint8, len(data) & -BLOCK).reshape(-1, BLOCK)
    places, sizes, next_places, heads = _sound_headers(blocks)
    name_width = headers.NAME.stop if heads[:, _SHORT_NAME].any() else _SHORT_NAME
    name_column = np.ndarray(len(places), f"S{name_width}", heads, 0, (BLOCK,))
    is_pax = heads[:, TYPE_FLAG] == PAX_FLAG
    if is_pax.any():
        if not _are_harmless(blocks, places[is_pax], sizes[is_pax]):
            return None
        plain = ~is_pax
        places, sizes, next_places, name_column = places[plain], sizes[plain], next_places[plain], name_column[plain]

    names = name_column.tolist()
    fields = _first_fields(names, parsing.key_split)
    if not fields or sizes.max() > parsing.limits.member_bytes:
        return None
    width = len(fields)
    closed = closed and next_places[-1] * BLOCK == len(data) and len(names) % width == 0
    members = len(names) if closed else (len(names) - 1) // width * width
    keys = _keys(names[:members], fields, parsing.key_split) if members else []
    if keys and not closed:
        following = split_name(text(names[members]), parsing.key_split)
        if following is None or following.key == keys[-1]:  # the last record may go on
            members -= width
            keys.pop()
    if not keys:
        return None

    starts = (places[:members].reshape(-1, width) + 1) * BLOCK
    stops = starts + sizes[:members].reshape(-1, width)
    offsets = np.concatenate([[0], next_places[width - 1 : members : width] * BLOCK])
    return RecordRun(keys, fields, starts, stops, offsets)
