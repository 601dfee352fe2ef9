"""Estimates of how much of a record a pass needs. They choose how bytes are fetched, never which records."""

from __future__ import annotations

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.limits import Limits

#: Passing over fewer bytes than this does not pay for the request that it takes.
WORTH_SKIPPING_BYTES = 128 << 10
#: Records below this size come slowly if each takes a read of its own.
SLOW_ONE_BY_ONE_BYTES = 32 << 10
#: From this size on, a member is worth a request to pass over, and several for a clip of it.
LONG_MEMBER_BYTES = 4 << 20
_RECORD_OBJECT_BYTES = 400
_MEMBER_FRAME_BYTES = 768  # a tar header, and the mean padding


def _unread_bytes(catalog: Catalog, parsing: ParseOptions) -> int:
    wanted = parsing.wanted
    return sum(size for field, size in catalog.field_bytes.items() if wanted and not wanted(field))


def _deferred_bytes(catalog: Catalog, parsing: ParseOptions) -> int:
    wanted, deferred = parsing.wanted, parsing.deferred
    needed = {field: size for field, size in catalog.field_bytes.items() if wanted is None or wanted(field)}
    return sum(size for field, size in needed.items() if deferred and deferred(field))


def leaves_most_unread(catalog: Catalog, parsing: ParseOptions) -> bool:
    """Whether so much of each record is unwanted, or only read on demand, that it pays to read around it."""
    if catalog.compressed or not catalog.serves_ranges:
        return False
    left = _unread_bytes(catalog, parsing) + _deferred_bytes(catalog, parsing)
    return left >= max(WORTH_SKIPPING_BYTES, sum(catalog.field_bytes.values()) // 2)


def has_long_members(catalog: Catalog) -> bool:
    return max(catalog.field_bytes.values(), default=0) >= LONG_MEMBER_BYTES


def held_bytes(catalog: Catalog, parsing: ParseOptions, stored_bytes: int) -> int:
    """The memory that a record of `stored_bytes` takes once it is parsed."""
    if not (sampled := sum(catalog.field_bytes.values())):
        return stored_bytes + _RECORD_OBJECT_BYTES
    kept = sampled - _unread_bytes(catalog, parsing)
    return stored_bytes * kept // (sampled + _MEMBER_FRAME_BYTES * len(catalog.field_bytes)) + _RECORD_OBJECT_BYTES


def spill_notice(limits: Limits) -> str:
    return (
        f"A shuffle window does not fit in its share of the limit buffer_bytes ({limits.buffer_bytes / 2**20:,.0f} "
        "MiB), so the rest of it waits in a temporary file. To spare that, lower the shuffle's buffer_size, or raise "
        "limits={'buffer_bytes': ...}."
    )


def mention_large_window(catalog: Catalog, window_bytes: int, consequence: str) -> None:
    limit = catalog.storage.limits.buffer_bytes
    catalog.once.warn(
        "window",
        f"A shuffle window of these records takes about {window_bytes / 2**20:,.0f} MiB, which does not fit in its "
        f"share of the limit buffer_bytes ({limit / 2**20:,.0f} MiB). {consequence} "
        "Lower the shuffle's buffer_size, or raise limits={'buffer_bytes': ...}.",
    )
