"""Building a shard's entry from its headers, or from a list of offsets that lies beside it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from hf_shardsafe.formats.base import CHUNK_BYTES, CorruptRecord, Format, ParseOptions, Record, no_field
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.formats.tar.names import scattered
from hf_shardsafe.index.entry import PAGE_RECORDS, Page, ShardIndex, checksum_keys, encode_page, fingerprint
from hf_shardsafe.storage.prefetch import FULL_READ_AHEAD
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import File, Shard, StorageConfig

_MOST_FIELDS = 1024


def _paged(offsets: Iterable[int], key_checksums: Iterable[int]) -> tuple[list[int], bytes]:
    starts, checks = np.asarray(offsets, np.int64), np.asarray(key_checksums, np.uint32)
    pages = [
        encode_page(Page(starts[first : first + PAGE_RECORDS], checks[first : first + PAGE_RECORDS]))
        for first in range(0, len(starts), PAGE_RECORDS)
    ]
    return list(accumulate(map(len, pages))), b"".join(pages)


class Measure(NamedTuple):
    """A number for each record, such as its length in tokens, to keep in place of its key's checksum."""

    name: str
    wanted: Callable[[str], bool]
    of: Callable[[Record], int]


def scan(
    session: Session,
    storage: StorageConfig,
    shard: Shard,
    shard_format: Format,
    parsing: ParseOptions,
    measure: Measure | None = None,
) -> ShardIndex:
    parsing = replace(parsing, wanted=measure.wanted if measure else no_field)
    offsets, key_checksums, layouts = array("q"), array("I"), array("I")
    coverage: dict[str, list[int]] = {}
    layout_numbers: dict[frozenset[str], int] = {}
    raw = session.open(shard, storage, FULL_READ_AHEAD)
    with shard_format.opened(raw) as file:
        for batch in shard_format.read(file, 0, None, parsing, CHUNK_BYTES):
            if parsing.skip:
                batch = [("", (), (), item.offset) if isinstance(item, CorruptRecord) else item for item in batch]
            for fields, run in groupby(batch, itemgetter(1)):
                starts = list(map(itemgetter(3), run))
                for field in fields:
                    if field in coverage or len(coverage) < _MOST_FIELDS:
                        coverage.setdefault(field, [0, len(offsets)])[0] += len(starts)
                offsets.extend(starts)
                layouts += array("I", [layout_numbers.setdefault(frozenset(fields), len(layout_numbers))]) * len(starts)
            key_checksums.extend(map(measure.of, batch) if measure else checksum_keys(list(map(itemgetter(0), batch))))
        if len(layout_numbers) > 1 and not measure:
            _check_adjacent(file, shard_format, parsing, Page(np.asarray(offsets), np.asarray(key_checksums)), layouts)
        shard = session.probe(shard, storage)
        sampled = fingerprint(raw, shard.size or 0) if shard.is_local else None
        codec = file.codec if isinstance(file, InflatedFile) else None
    page_ends, pages = _paged(offsets, key_checksums)
    entry = ShardIndex(shard.size or 0, shard.version, sampled, len(offsets), codec, coverage, page_ends, pages=pages)
    return replace(entry, marked=False, measured=sum(key_checksums)) if measure else entry


def _check_adjacent(file: File, shard_format: Format, parsing: ParseOptions, page: Page, layouts: array[int]) -> None:
    """Catch a key that returns with other fields at any distance. Checksums can collide, so suspects are read."""
    order = page.key_checksums.argsort(kind="stable")
    key_checksums, kinds = page.key_checksums[order], np.asarray(layouts)[order]
    pairs = np.flatnonzero(
        (key_checksums[1:] == key_checksums[:-1]) & (kinds[1:] != kinds[:-1]) & (key_checksums[1:] != 0)
    )
    keys: dict[int, str] = {}
    for record in sorted({*order[pairs].tolist(), *order[pairs + 1].tolist()}):
        first = next(shard_format.read(file, int(page.offsets[record]), None, parsing, 1))[0]
        keys[record] = first[0]
    for earlier, later in zip(order[pairs].tolist(), order[pairs + 1].tolist(), strict=True):
        if keys[earlier] == keys[later]:
            raise scattered(file.shard, keys[later], int(page.offsets[later]))


def from_offset_list(
    session: Session, storage: StorageConfig, shard: Shard, shard_format: Format, listing: bytes
) -> ShardIndex | None:
    """Lines of "offset length", as the tfrecord package and DALI write. None unless they tile the shard."""
    try:
        starts, lengths = np.array(listing.split(), dtype=np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError):
        return None
    shard = session.probe(shard, storage)
    with closing(session.open(shard, storage)) as file:
        codec = shard_format.compression(file)
    ends = np.cumsum(lengths)
    if codec or lengths.sum() != shard.size or (starts != ends - lengths).any() or lengths.min(initial=1) < 1:
        return None
    page_ends, pages = _paged(starts, np.zeros(len(starts)))
    return ShardIndex(shard.size or 0, shard.version, None, len(starts), None, {}, page_ends, marked=False, pages=pages)
