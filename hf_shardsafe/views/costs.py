"""Keeping a look at a dataset cheap, and saying so where it cannot be."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

import datasets
from tqdm.auto import tqdm

from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.limits import Limits
from hf_shardsafe.reader.context import Context
from hf_shardsafe.views.markup import size_text

INDEX_COMMAND = '`hf-shardsafe index SOURCE --output DIR`, and load with index="DIR"'


def stored_bytes(catalog: Catalog) -> int:
    """The size of all shards. It is an estimate for a list of links."""
    return catalog.listed_bytes or catalog.typical_size * len(catalog.shards)


def frugal(context: Context, row_bytes: int, limits: Limits, records: int) -> Context:
    """The context for a read of about so many records, with buffers so small that it fetches little more."""
    wanted_bytes = max(records * row_bytes, 1)
    return replace(context, lane_records=0, sharers=max(limits.buffer_bytes // wanted_bytes, 1))


def is_costly(catalog: Catalog, size: int) -> bool:
    """Whether going through `size` bytes is more than the limits allow unasked."""
    limits = catalog.storage.limits
    return size > (limits.remote_scan_bytes if catalog.remote else limits.local_scan_bytes)


def announce(catalog: Catalog, size: int, purpose: str) -> tqdm[NoReturn]:
    """A progress bar for going through `size` bytes. If that is costly, a warning comes first, or a refusal."""
    costly = is_costly(catalog, size)
    cause = f"These shards have no index, so {purpose} goes through about {size_text(size)} of them"
    if costly and size > catalog.storage.limits.local_scan_bytes:
        raise ShardSafeError(
            f"{cause}, which is too much to do unasked. Leading rows and sample() need no index. "
            f'For the rest, run {INDEX_COMMAND}. Or load a few of the shards, or pass index="build".'
        )
    if costly:
        warn(f"{cause}. To do that only once, run {INDEX_COMMAND}.")
    is_shown = costly and not datasets.are_progress_bars_disabled()
    return tqdm(desc="Scanning", total=size, unit="B", unit_scale=True, disable=not is_shown)
