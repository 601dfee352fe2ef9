"""`hf-shardsafe repack`."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.checking import RecordChecker
from hf_shardsafe.cli.source import (
    all_shards,
    chosen_splits,
    described,
    open_builder,
    output_folder,
    summary,
    unexpected,
)
from hf_shardsafe.errors import Once, ShardError, ShardSafeError, printable, warn
from hf_shardsafe.formats.base import CorruptRecord, MisalignedError, Record
from hf_shardsafe.formats.tar.layout import LayoutSurvey
from hf_shardsafe.hf.builder.base import ShardBuilder
from hf_shardsafe.hf.builder.json_lines import JsonLinesBuilder
from hf_shardsafe.hf.builder.parquet import Parquet
from hf_shardsafe.hf.builder.selection import some_of
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.progress import progress
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.writing.members import leaves_the_folder
from hf_shardsafe.writing.output import MergedRecordsError

_CREATE = "CREATE TABLE members (key BLOB, field BLOB, offset INT, start INT, size INT, PRIMARY KEY (key, field))"
_INSERT = "INSERT INTO members VALUES (?, ?, ?, ?, ?)"
_BY_FIRST_MEMBER = "SELECT * FROM members ORDER BY min(rowid) OVER (PARTITION BY key), rowid"


def _gathered(pieces: Iterable[Record], scratch: Path, on_duplicate: Callable[[ShardError], None]) -> Iterator[Record]:
    """One shard's whole records, each where its first member was. Members wait on disk, not in memory."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        closing(sqlite3.connect(f"{folder}/members")) as database,
        open(f"{folder}/bytes", "w+b") as store,
    ):
        database.row_factory = sqlite3.Row
        database.execute(_CREATE)
        for piece in pieces:
            for name, data in zip(piece.fields, piece.payloads, strict=True):
                # Names need not be UTF-8, so they are kept as bytes.
                member = os.fsencode(piece.key), os.fsencode(name), piece.offset, store.tell(), len(data)
                try:
                    database.execute(_INSERT, member)
                except sqlite3.IntegrityError:
                    cause = f"duplicate member {piece.key}.{name}. --on-error skip keeps the first."
                    on_duplicate(ShardError(cause, shard=piece.shard.url, key=piece.key, offset=piece.offset))
                store.write(data)
        for key, group in groupby(database.execute(_BY_FIRST_MEMBER), itemgetter("key")):
            members, payloads = list(group), []
            for row in members:
                store.seek(row["start"])
                payloads.append(store.read(row["size"]))
            fields = tuple(os.fsdecode(row["field"]) for row in members)
            yield Record(os.fsdecode(key), fields, payloads, members[0]["offset"], piece.shard)


@dataclass
class _Input:
    """One split's records. With a `checker`, what is damaged goes into `skipped`; without, it is an error."""

    catalog: Catalog
    scratch: Path
    checker: RecordChecker | None
    prefix_keys: bool
    skipped: list[ShardError] = field(default_factory=list)
    once: Once = field(default_factory=Once)

    def __post_init__(self) -> None:
        self.survey = LayoutSurvey(self.catalog.parsing.key_split)

    def _skip(self, error: ShardError) -> None:
        if self.checker is None:
            raise error
        self.skipped.append(error)

    def _stored(self, context: Context, number: int) -> Iterator[Record]:
        for batch in read_shard(context, self.catalog, number, replace(self.catalog.parsing, unsorted=True)):
            for item in batch:
                if isinstance(item, CorruptRecord):
                    self._skip(item.error)
                else:
                    yield item

    def _sorted(self, context: Context, number: int) -> Iterator[Record]:
        try:
            self.catalog.entry(context.session, number)
        except MisalignedError:
            return _gathered(self._stored(context, number), self.scratch, self._skip)
        return self._stored(context, number)

    def records(self, split: str) -> Iterator[Record]:
        numbers = range(len(self.catalog.shards))
        with reading() as context:
            for number in progress(numbers, len(numbers), f"Reading {split}"):
                for record in self._sorted(context, number):
                    self.survey.add(record)
                    if self.checker and (problem := self.checker.problem(record)):
                        self._skip(problem)
                    else:
                        yield record._replace(key=self._key(record.key, number))

    def _key(self, key: str, number: int) -> str:
        if leaves_the_folder(key):
            inside = "/".join(name for name in key.split("/") if name not in ("", ".."))
            self.once.warn("key", f"Keys such as '{key}' would be unpacked outside the folder, so it is '{inside}'.")
            key = inside
        return f"{number:06d}/{key}" if self.prefix_keys else key


def _refuse_to_leave_out(builder: ShardBuilder, arguments: Namespace) -> None:
    """Raise if SOURCE has shards that the dataset does not take, as its card or the names of its splits may cause."""
    causes = [str(finding) for finding in builder.findings if finding.kind == "left_out"]
    if not causes and os.path.isdir(arguments.source):
        taken = {os.path.realpath(shard.url) for shards in builder.splits().values() for shard in shards}
        _, shards = all_shards(arguments, Lister(builder.resolver.storage))
        if others := [shard.url for shard in shards if os.path.realpath(shard.url) not in taken]:
            causes.append(printable(f"No split has {some_of(others)}."))
    if causes:
        raise ShardSafeError(
            f"{causes[0]} The output would lack their records, so nothing was written. Rename or move them, "
            "name the shards with a pattern such as 'data/*.tar', or choose with --split or --config."
        )


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments, on_error=arguments.on_error)
    if isinstance(builder, Parquet | JsonLinesBuilder):
        raise ShardSafeError(
            "repack is for tar and TFRecord shards. To make tars of these rows, use hf_shardsafe.write."
        )
    resolver = builder.resolver
    output = output_folder(arguments, resolver.shard_format, resolver.storage)
    decode = builder.settled(builder.splits())
    if not arguments.split and not arguments.config:
        _refuse_to_leave_out(builder, arguments)
    output.path.mkdir(parents=True, exist_ok=True)
    checker = RecordChecker(decode) if arguments.on_error == "skip" else None
    key_split = resolver.parsing.key_split
    skipped: list[str] = []
    with output:
        for split, shards in chosen_splits(builder, arguments).items():
            catalog, _ = resolver.open(shards)
            if shards:
                key_split = catalog.parsing.key_split  # which an index may have chosen
            # Only a scan notices members that lie apart, so no index or count is taken on trust.
            source = _Input(
                replace(catalog, known=IndexInfo("offsets")), output.scratch, checker, arguments.prefix_keys
            )
            output.add_split(split, [output.spool(source.records(split))])
            skipped += map(str, source.skipped)
            for finding in unexpected(source.survey.findings(), arguments):
                warn(str(finding))
        try:
            features = decode.features if decode.selection == "card" else None  # such as the names of classes
            written = output.finish(features, key_split, arguments.jobs)
        except ShardError as error:
            raise ShardSafeError(f"The key '{error.key}' is in several input shards. Pass --prefix-keys.") from None
        except MergedRecordsError:
            raise ShardSafeError("Records of different input shards have the same key. Pass --prefix-keys.") from None
    lines = [f"skipped {problem}" for problem in skipped]
    return Report({**described(written), "skipped": skipped}, [*lines, summary(written)])
