"""`hf-shardsafe verify`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.checking import RecordChecker
from hf_shardsafe.cli.source import chosen_splits, open_builder, unexpected
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION
from hf_shardsafe.decode.members import content_type
from hf_shardsafe.errors import ShardError, ShardSafeError, redact
from hf_shardsafe.formats.base import CorruptRecord, KeySplit, Record
from hf_shardsafe.formats.tar.layout import Finding, LayoutSurvey
from hf_shardsafe.formats.tar.names import scattered
from hf_shardsafe.hf.builder.features import unmatched_features
from hf_shardsafe.hf.builder.parquet import Parquet
from hf_shardsafe.hf.builder.resolver import SourceResolver
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Discovery
from hf_shardsafe.index.entry import checksum_key
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.index.progress import progress
from hf_shardsafe.index.row_groups import IndexedFile
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.counted import ShardSpan
from hf_shardsafe.sources.parquet.source import ParquetFiles
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.tables.small_fields import key_array
from hf_shardsafe.views.markup import count_text

_REINDEX = "Run `hf-shardsafe index --force`."
_EXAMPLES = 5


@dataclass
class _Sightings:
    """What is seen in one shard. `tables` packs it, at about 20 bytes a key."""

    hashes_media: bool
    keys: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    def add(self, record: Record) -> None:
        self.keys.append(record.key)
        for name, data in zip(record.fields, record.payloads, strict=True) if self.hashes_media else ():
            if content_type(name)[0] in MEDIA_BY_EXTENSION:
                self.members.append(f"{record.key}.{name}")
                self.hashes.append(xxh3_128_digest(data))

    def tables(self) -> tuple[pa.Table, pa.Table]:
        """The keys and the media. Each has a `name` to show, and a `value` that may repeat."""
        keys, members = key_array(self.keys).cast(pa.large_string()), key_array(self.members).cast(pa.large_string())
        hashes = pa.array(self.hashes, pa.binary(16))
        return pa.table({"name": keys, "value": keys}), pa.table({"name": members, "value": hashes})


@dataclass
class _Repeats:
    """Groups the equal values of many shards' tables."""

    urls: list[str] = field(default_factory=list)
    tables: list[pa.Table] = field(default_factory=list)

    def add(self, url: str, table: pa.Table) -> None:
        self.urls.append(redact(url))
        self.tables.append(table)

    def groups(self) -> tuple[int, Iterator[list[dict[str, str]]]]:
        """How many values repeat, and for each the `name` and the `shard` of every place that has it."""
        if not sum(map(len, self.tables)):
            return 0, iter(())
        table = pa.concat_tables(self.tables)
        codes = np.concatenate([chunk.indices for chunk in pc.dictionary_encode(table["value"]).chunks])
        counts = np.bincount(codes)
        rows = np.flatnonzero(counts[codes] > 1)
        rows = rows[codes[rows].argsort(kind="stable")]
        sizes = counts[counts > 1]
        shard_ends = np.cumsum(list(map(len, self.tables)))

        def place(row: int) -> dict[str, str]:
            return {"name": table["name"][row].as_py(), "shard": self.urls[shard_ends.searchsorted(row, "right")]}

        spans = zip(sizes.cumsum() - sizes, sizes.cumsum(), strict=True)
        return len(sizes), (list(map(place, rows[start:stop].tolist())) for start, stop in spans)


def _places_text(group: Sequence[dict[str, str]]) -> str:
    shown = ", ".join(f"'{place['name']}' in {place['shard']}" for place in group[:3])
    return shown + (f" and {len(group) - 3:,} more" if len(group) > 3 else "")


class _Place(NamedTuple):
    """What an index holds of a record."""

    offset: int
    key_checksum: int


@dataclass
class _ShardResult:
    records: int
    problems: list[ShardError]
    survey: LayoutSurvey
    fields: set[str]
    keys: pa.Table
    media: pa.Table


@dataclass(frozen=True)
class _ShardChecker:
    catalog: Catalog
    decode: Decode
    field_names: Callable[[Record], Iterable[str]]
    hashes_media: bool

    def __call__(self, number: int) -> _ShardResult:
        catalog, shard = self.catalog, self.catalog.shards[number]
        checker = RecordChecker(self.decode)
        survey, sightings = LayoutSurvey(catalog.parsing.key_split), _Sightings(self.hashes_media)
        problems: list[ShardError] = []
        first_fields: dict[str, frozenset[str]] = {}
        places: list[_Place] = []
        fields: set[str] = set()
        is_whole = True
        try:
            with reading() as context:
                for batch in read_shard(context, catalog, number, replace(catalog.parsing, unsorted=True)):
                    for record in batch:
                        if isinstance(record, CorruptRecord):
                            problems.append(record.error)
                            is_whole = False
                            continue
                        places.append(_Place(record.offset, checksum_key(record.key)))
                        if first_fields.setdefault(record.key, frozenset(record.fields)) != set(record.fields):
                            problems.append(scattered(shard, record.key, record.offset))
                        else:
                            survey.add(record)
                            sightings.add(record)
                        fields.update(self.field_names(record))
                        if problem := checker.problem(record):
                            problems.append(problem)
                if is_whole and (disagreement := self._disagreement(context.session, number, places)):
                    problems.append(ShardError(disagreement, shard=shard.url))
        except ShardSafeError as error:
            problems.append(error if isinstance(error, ShardError) else ShardError(str(error), shard=shard.url))
        return _ShardResult(len(places), problems, survey, fields, *sightings.tables())

    def _disagreement(self, session: Session, number: int, places: list[_Place]) -> str | None:
        """How a published count or index differs from what was read."""
        catalog = self.catalog
        stated = catalog.stated(session, number)
        if stated not in (None, len(places)):
            _, file = catalog.known.counts[number]
            return f"it has {len(places)} records, but {file} says {stated}. Correct that file."
        entry = catalog.known.listed.get(number)
        if entry is None:
            return None
        indexed: list[_Place] = []
        try:
            for page_number in range(len(entry.page_ends)):
                page = Offsets(catalog, session).read_page(entry, page_number)
                indexed += map(_Place, page.offsets.tolist(), page.key_checksums.tolist())
        except ValueError:
            return f"its offsets in the index are corrupt. {_REINDEX}"
        if indexed != places or catalog.shards[number].size not in (None, entry.size):
            return f"its index is stale. {_REINDEX}"
        return None


@dataclass(frozen=True)
class _ParquetChecker:
    source: ParquetFiles
    decode: Decode
    published: Mapping[int, IndexedFile]

    def __call__(self, number: int) -> _ShardResult:
        source, shard, checker = self.source, self.source.shards[number], RecordChecker(self.decode)
        result = _ShardResult(0, [], LayoutSurvey("first"), set(), *_Sightings(hashes_media=False).tables())
        try:
            with reading() as context:
                footer = source.footers.footer(context.session, number)
                result.fields.update(footer.schema.names)
                entry = self.published.get(number)
                if entry and (entry.group_rows != footer.group_rows or not entry.fits(shard)):
                    result.problems.append(ShardError(f"its index is stale. {_REINDEX}", shard=shard.url))
                for record in source.read_spans(context, [ShardSpan(number, 0, footer.rows, footer.rows)]):
                    if isinstance(record, CorruptRecord):
                        result.problems.append(record.error)
                    elif isinstance(record, Record):
                        result.records += 1
                        result.problems += filter(None, [checker.problem(record)])
        except ShardSafeError as error:
            result.problems.append(error if isinstance(error, ShardError) else ShardError(str(error), shard=shard.url))
        return result


def _with_stated_counts(catalog: Catalog, resolver: SourceResolver) -> Catalog:
    """A reader that skips damage has no use for other tools' counts, but they are to be checked too."""
    unindexed = [number for number in range(len(catalog.shards)) if number not in catalog.known.entries]
    if not unindexed:
        return catalog
    with Session() as session:
        discovery = Discovery(session, resolver.storage, resolver.lister, catalog.shards, resolver.shard_format)
        stated = discovery.counted(unindexed)
    if stated is None:
        return catalog
    return replace(catalog, known=replace(catalog.known, counts=stated.counts, stats=stated.stats))


@dataclass
class _Totals:
    shards: int = 0
    records: int = 0
    problems: list[ShardError] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)
    keys_by_split: dict[str, _Repeats] = field(default_factory=dict)
    #: Over all splits, since a test picture among the training ones matters most.
    media: _Repeats = field(default_factory=_Repeats)

    def add_split(
        self, split: str, shards: Sequence[Shard], results: Iterable[_ShardResult], key_split: KeySplit | None
    ) -> None:
        """Add up the results of one split's shards. `key_split` is None for records that have no keys."""
        survey, keys = LayoutSurvey(key_split or "first"), _Repeats()
        for shard, result in zip(shards, results, strict=True):
            self.shards += 1
            self.records += result.records
            self.problems += result.problems
            self.fields |= result.fields
            survey.merge(result.survey)
            keys.add(shard.url, result.keys)
            self.media.add(shard.url, result.media)
        self.findings += survey.findings()
        if key_split:
            self.keys_by_split[split] = keys

    def report(self, *, with_media: bool) -> Report:
        problems = self.problems + [
            ShardError(finding.message, shard=finding.shard, key=finding.key) for finding in self.findings
        ]
        described = [{"shard": p.shard, "key": p.key, "offset": p.offset, "problem": redact(p.cause)} for p in problems]
        data: dict[str, Any] = {"shards": self.shards, "records": self.records, "problems": described}
        lines = [redact(str(problem)) for problem in problems]
        for split, keys in self.keys_by_split.items():
            count, groups = keys.groups()
            if examples := list(islice(groups, _EXAMPLES)):
                data.setdefault("repeated_keys", {})[split] = {"count": count, "examples": examples}
                lines.append(
                    f"note: keys repeat in the split {split}, {count:,} in all, such as {_places_text(examples[0])}. "
                    "`subset` and `join` then need __url__ too; `repack --prefix-keys` makes them unique."
                )
        if with_media:
            count, groups = self.media.groups()
            identical = data["identical_media"] = list(groups)
            lines += [f"identical: {_places_text(group)}" for group in identical]
            lines.append(f"note: {count_text(count, 'group')} of identical media")
        records, shards = count_text(self.records, "record"), count_text(self.shards, "shard")
        lines.append(f"{records} in {shards}: {count_text(len(problems), 'problem')}")
        return Report(data, lines, int(bool(problems)))


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments, on_error="skip")
    if arguments.duplicates and isinstance(builder, Parquet):
        raise ShardSafeError("--duplicates compares the members of tar shards, and Parquet files have none.")
    decode = builder.settled(builder.splits())
    totals = _Totals()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for split, shards in chosen_splits(builder, arguments).items():
            check: _ShardChecker | _ParquetChecker
            if isinstance(builder, Parquet):
                check, key_split = (
                    _ParquetChecker(builder.source(shards, decode, {}), decode, builder.published(shards)),
                    None,
                )
            else:
                catalog = _with_stated_counts(builder.resolver.open(shards)[0], builder.resolver)
                check = _ShardChecker(catalog, decode, builder.field_names, arguments.duplicates)
                key_split = catalog.parsing.key_split if catalog.shard_format.name == "tar" else None
            results = progress(pool.map(check, range(len(shards))), len(shards), f"Verifying {split}")
            totals.add_split(split, shards, results, key_split)
    totals.findings += builder.findings
    if unmatched := unmatched_features(decode, totals.fields, complete=arguments.split is None):
        totals.findings.append(unmatched)
    totals.findings = unexpected(totals.findings, arguments)
    return totals.report(with_media=arguments.duplicates)
