"""Building a shard's entry from its headers, or from a list of offsets that lies beside it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import CHUNK_BYTES, Batch, CorruptRecord, Format, ParseOptions, Record, no_field
from hf_shardsafe.formats.tar.names import scattered
from hf_shardsafe.index.entry import PAGE_RECORDS, Hidden, Page, ShardIndex, checksum_keys, encode_page, fingerprint
from hf_shardsafe.index.restarts import RestartFinder, Restarts
from hf_shardsafe.storage.prefetch import FULL_READ_AHEAD
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import File, Shard, StorageConfig
from hf_shardsafe.storage.skimming import SKIM_CHUNK_BYTES, SkimmedFile

_MOST_FIELDS = 1024


class Measure(NamedTuple):
    """A number for each record, such as its length in tokens, to keep in place of its key's checksum."""

    name: str
    wanted: Callable[[str], bool]
    of: Callable[[Record], int]


@dataclass
class _Findings:
    """What a scan has seen so far, in a few bytes for each record. A layout is a set of fields."""

    shard: Shard
    measure: Measure | None

    def __post_init__(self) -> None:
        self.offsets, self.key_checksums, self.layouts = array("q"), array("I"), array("I")
        self.coverage: dict[str, list[int]] = {}
        self.layout_numbers: dict[frozenset[str], int] = {}

    def add(self, batch: Batch) -> None:
        for fields, run in groupby(batch, attrgetter("fields")):
            starts = list(map(attrgetter("offset"), run))
            for field in fields:
                if field in self.coverage or len(self.coverage) < _MOST_FIELDS:
                    self.coverage.setdefault(field, [0, len(self.offsets)])[0] += len(starts)
            self.offsets.extend(starts)
            layout = self.layout_numbers.setdefault(frozenset(fields), len(self.layout_numbers))
            self.layouts += array("I", [layout]) * len(starts)
        if self.measure:
            self.key_checksums.extend(map(self.measure.of, batch))
        else:
            self.key_checksums.extend(checksum_keys(list(map(attrgetter("key"), batch))))

    def with_stand_ins(self, batch: Batch) -> Batch:
        """The batch with a record of no key and no fields for each damaged one, which so keeps its position."""
        return [
            Record("", (), (), item.offset, self.shard) if isinstance(item, CorruptRecord) else item for item in batch
        ]

    def check_adjacent(self, file: File, shard_format: Format, parsing: ParseOptions) -> None:
        """Catch a key that returns with other fields at any distance. Checksums can collide, so suspects are read."""
        if len(self.layout_numbers) < 2 or self.measure:
            return
        order = np.asarray(self.key_checksums).argsort(kind="stable")
        key_checksums, layouts = np.asarray(self.key_checksums)[order], np.asarray(self.layouts)[order]
        same_checksum = (key_checksums[1:] == key_checksums[:-1]) & (key_checksums[1:] != 0)
        pairs = np.flatnonzero(same_checksum & (layouts[1:] != layouts[:-1]))
        earlier_ones, later_ones = order[pairs].tolist(), order[pairs + 1].tolist()
        keys: dict[int, str] = {}
        for record in sorted({*earlier_ones, *later_ones}):
            keys[record] = next(shard_format.read(file, self.offsets[record], None, parsing, 1))[0].key
        for earlier, later in zip(earlier_ones, later_ones, strict=True):
            if keys[earlier] == keys[later]:
                raise scattered(file.shard, keys[later], self.offsets[later])


def scan(
    session: Session,
    storage: StorageConfig,
    shard: Shard,
    shard_format: Format,
    parsing: ParseOptions,
    measure: Measure | None = None,
    segments: int = 0,
) -> ShardIndex:
    """Makes a shard's entry by reading its headers.

    With `segments`, only the headers of a remote shard are fetched, in that many places at once.
    """
    hidden_names: set[str] = set()
    parsing = replace(parsing, wanted=measure.wanted if measure else no_field, on_hidden=hidden_names.add)
    findings, restarts, inflated_size = _Findings(shard, measure), Restarts(), None
    with ExitStack() as cleanup:
        raw = cleanup.enter_context(closing(session.open(shard, storage, FULL_READ_AHEAD)))
        codec = shard_format.compression(SkimmedFile(session, shard, storage) if segments else raw)
        finder = RestartFinder(raw, codec, cleanup) if codec else None
        file = finder.file if finder else raw
        skimmed = _skim(session, storage, shard, shard_format, parsing, segments) if segments and not codec else None
        for batch in skimmed or shard_format.read(file, 0, None, parsing, CHUNK_BYTES):
            findings.add(findings.with_stand_ins(batch) if parsing.skip else list(batch))
        shard, records = session.probe(shard, storage), len(findings.offsets)
        if finder:
            inflated_size = finder.file.reached
            if _is_sound(file):
                restarts = finder.finish(shard.size or 0, inflated_size, records)
        findings.check_adjacent(file, shard_format, parsing)
        sampled = fingerprint(raw, shard.size or 0) if shard.is_local else None
    page_ends, pages = _paged(findings.offsets, findings.key_checksums)
    hidden: Hidden = "kept" if parsing.keep_hidden else "skipped" if hidden_names else "none"
    return ShardIndex(
        size=shard.size or 0,
        version=shard.version,
        fingerprint=sampled,
        records=records,
        compression=codec,
        coverage=findings.coverage,
        page_ends=page_ends,
        key_split=parsing.key_split,
        hidden=hidden,
        inflated_size=inflated_size,
        restart_points=restarts.points,
        restart_table_bytes=len(restarts.table),
        restart_window_bytes=len(restarts.windows),
        has_key_checksums=measure is None,
        measured=sum(findings.key_checksums) if measure else 0,
        pages=pages + restarts.table + restarts.windows,
    )


def _is_sound(file: File) -> bool:
    """Whether the file passed its checks. A scan that skips damage also gets to the end of a corrupt one."""
    try:
        file.check()
    except ShardError:
        return False
    return True


def _skim(
    session: Session, storage: StorageConfig, shard: Shard, shard_format: Format, parsing: ParseOptions, segments: int
) -> list[Batch] | None:
    """The records of a remote shard, from its headers alone, which are fetched in several places at once.

    Returns None at any error. A scan from the start then tells a misplaced cut from damage.
    """
    size, pool = session.probe(shard, storage).size or 0, session.pool("skim")

    def cut(segment: int) -> int | None:
        return shard_format.boundary(SkimmedFile(session, shard, storage), size * segment // segments, parsing)

    def read(span: tuple[int | None, int | None]) -> list[Batch]:
        file = SkimmedFile(session, shard, storage, span[1])
        return list(shard_format.read(file, span[0] or 0, span[1], parsing, SKIM_CHUNK_BYTES))

    try:
        cuts = sorted({offset for offset in pool.map(cut, range(1, segments)) if offset})
        return list(chain.from_iterable(pool.map(read, pairwise([0, *cuts, None]))))
    except ShardError:
        return None


def _paged(offsets: Iterable[int], key_checksums: Iterable[int]) -> tuple[list[int], bytes]:
    starts, checks = np.asarray(offsets, np.int64), np.asarray(key_checksums, np.uint32)
    pages = [
        encode_page(Page(starts[first : first + PAGE_RECORDS], checks[first : first + PAGE_RECORDS]))
        for first in range(0, len(starts), PAGE_RECORDS)
    ]
    return list(accumulate(map(len, pages))), b"".join(pages)


def from_offset_list(
    session: Session, storage: StorageConfig, shard: Shard, shard_format: Format, listing: bytes
) -> ShardIndex | None:
    """A shard's entry from lines of "offset length", as the tfrecord package and DALI write them.

    Returns None unless they cover the shard exactly.
    """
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
    return ShardIndex(
        size=shard.size or 0,
        version=shard.version,
        fingerprint=None,
        records=len(starts),
        compression=None,
        coverage={},
        page_ends=page_ends,
        has_key_checksums=False,
        pages=pages,
    )
