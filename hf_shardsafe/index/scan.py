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

from hf_shardsafe.formats.base import CHUNK_BYTES, Damage, Format, Parsing, Record, no_field
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.formats.tar.names import scattered
from hf_shardsafe.index.entry import PAGE_RECORDS, Entry, Page, encode_page, fingerprint, key_marks
from hf_shardsafe.storage.prefetch import ALONE
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Access, File, Shard

_MOST_FIELDS = 1024


def _paged(offsets: Iterable[int], marks: Iterable[int]) -> tuple[list[int], bytes]:
    starts, checks = np.asarray(offsets, np.int64), np.asarray(marks, np.uint32)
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
    session: Session, access: Access, shard: Shard, form: Format, parsing: Parsing, measure: Measure | None = None
) -> Entry:
    parsing = replace(parsing, wanted=measure.wanted if measure else no_field)
    offsets, marks, layouts = array("q"), array("I"), array("I")
    coverage: dict[str, list[int]] = {}
    layout_numbers: dict[frozenset[str], int] = {}
    raw = session.open(shard, access, ALONE)
    with form.opened(raw) as file:
        for batch in form.read(file, 0, None, parsing, CHUNK_BYTES):
            if parsing.skip:
                batch = [("", (), (), item.offset) if isinstance(item, Damage) else item for item in batch]
            for fields, run in groupby(batch, itemgetter(1)):
                starts = list(map(itemgetter(3), run))
                for field in fields:
                    if field in coverage or len(coverage) < _MOST_FIELDS:
                        coverage.setdefault(field, [0, len(offsets)])[0] += len(starts)
                offsets.extend(starts)
                layouts += array("I", [layout_numbers.setdefault(frozenset(fields), len(layout_numbers))]) * len(starts)
            marks.extend(map(measure.of, batch) if measure else key_marks(list(map(itemgetter(0), batch))))
        if len(layout_numbers) > 1 and not measure:
            _check_adjacent(file, form, parsing, Page(np.asarray(offsets), np.asarray(marks)), layouts)
        shard = session.probe(shard, access)
        sampled = fingerprint(raw, shard.size or 0) if shard.is_local else None
        codec = file.codec if isinstance(file, InflatedFile) else None
    page_ends, pages = _paged(offsets, marks)
    entry = Entry(shard.size or 0, shard.version, sampled, len(offsets), codec, coverage, page_ends, pages=pages)
    return replace(entry, marked=False, measured=sum(marks)) if measure else entry


def _check_adjacent(file: File, form: Format, parsing: Parsing, page: Page, layouts: array[int]) -> None:
    """Catch a key that returns with other fields at any distance. Checksums can collide, so suspects are read."""
    order = page.marks.argsort(kind="stable")
    marks, kinds = page.marks[order], np.asarray(layouts)[order]
    pairs = np.flatnonzero((marks[1:] == marks[:-1]) & (kinds[1:] != kinds[:-1]) & (marks[1:] != 0))
    keys: dict[int, str] = {}
    for record in sorted({*order[pairs].tolist(), *order[pairs + 1].tolist()}):
        first = next(form.read(file, int(page.offsets[record]), None, parsing, 1))[0]
        keys[record] = first[0]
    for earlier, later in zip(order[pairs].tolist(), order[pairs + 1].tolist(), strict=True):
        if keys[earlier] == keys[later]:
            raise scattered(file.shard, keys[later], int(page.offsets[later]))


def from_offset_list(session: Session, access: Access, shard: Shard, form: Format, listing: bytes) -> Entry | None:
    """Lines of "offset length", as the tfrecord package and DALI write. None unless they tile the shard."""
    try:
        starts, lengths = np.array(listing.split(), dtype=np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError):
        return None
    shard = session.probe(shard, access)
    with closing(session.open(shard, access)) as file:
        codec = form.compression(file)
    ends = np.cumsum(lengths)
    if codec or lengths.sum() != shard.size or (starts != ends - lengths).any() or lengths.min(initial=1) < 1:
        return None
    page_ends, pages = _paged(starts, np.zeros(len(starts)))
    return Entry(shard.size or 0, shard.version, None, len(starts), None, {}, page_ends, marked=False, pages=pages)
