"""`hf-shardsafe repack`."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path

import yaml

from hf_shardsafe.cli import Report, publishing
from hf_shardsafe.cli.source import chosen_splits, open_builder
from hf_shardsafe.errors import ShardError, ShardSafeError
from hf_shardsafe.formats.base import CorruptRecord, MisalignedError, ParseOptions, Record
from hf_shardsafe.index.catalog import Catalog, progress
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import reading
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.tables.indexer import Indexer


@dataclass
class _Input:
    catalog: Catalog
    scratch: Path
    unsorted: set[int] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)

    def _stored(self, number: int, report: bool) -> Iterator[Record]:
        with reading() as context:
            for batch in read_shard(context, self.catalog, number, replace(self.catalog.parsing, unsorted=True)):
                self.skipped += [str(item.error) for item in batch if report and isinstance(item, CorruptRecord)]
                yield from (item for item in batch if not isinstance(item, CorruptRecord))

    def _gathered(self, number: int, report: bool) -> Iterator[Record]:
        """An unsorted shard's records, each where its first member was. Members wait on disk, not in memory."""
        shard = self.catalog.shards[number]
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            closing(sqlite3.connect(f"{folder}/members")) as db,
            open(f"{folder}/bytes", "w+b") as spool,
        ):
            db.execute("CREATE TABLE members (key BLOB, field BLOB, start INT, size INT, PRIMARY KEY (key, field))")
            for key, fields, payloads, offset, _ in self._stored(number, report):
                for name, data in zip(fields, payloads, strict=True):
                    try:
                        db.execute(
                            "INSERT INTO members VALUES (?, ?, ?, ?)",
                            (os.fsencode(key), os.fsencode(name), spool.tell(), len(data)),
                        )
                    except sqlite3.IntegrityError:
                        error = ShardError(
                            f"duplicate member {key}.{name}. --on-error skip keeps the first.",
                            shard=shard.url,
                            key=key,
                            offset=offset,
                        )
                        if not self.catalog.parsing.skip:
                            raise error from None
                        self.skipped += [str(error)] * report
                    spool.write(data)
            spool.flush()
            query = "SELECT key, field, start, size FROM members ORDER BY min(rowid) OVER (PARTITION BY key), rowid"
            for stored_key, rows in groupby(db.execute(query), lambda row: row[0]):
                names, contents = [], []
                for _, stored_name, start, size in rows:
                    spool.seek(start)
                    names.append(os.fsdecode(stored_name))
                    contents.append(spool.read(size))
                yield Record(os.fsdecode(stored_key), tuple(names), contents, 0, shard)

    def records(self, number: int, report: bool = False) -> Iterator[Record]:
        return (self._gathered if number in self.unsorted else self._stored)(number, report)

    def measure(self, session: Session, number: int) -> tuple[int, int]:
        """Records, and about how many bytes they take uncompressed."""
        catalog = self.catalog
        try:
            entry = catalog.entry(session, number)
            if not catalog.parsing.skip:
                inflated = entry.compression and entry.records and catalog.locate(session, number, entry.records - 1)[0]
                return entry.records, max(entry.size, int(inflated or 0))
        except MisalignedError:
            self.unsorted.add(number)
        count = size = 0
        for record in self.records(number):
            count, size = count + 1, size + sum(map(len, catalog.shard_format.encode(record)))
        return count, size


def _write_split(source: _Input, split: str, arguments: Namespace) -> tuple[list[Path], int]:
    shard_format, numbers = source.catalog.shard_format, range(len(source.catalog.shards))
    with Session() as session:
        measures = [source.measure(session, number) for number in progress(numbers, len(numbers), f"Counting {split}")]
    total, size = sum(count for count, _ in measures), sum(size for _, size in measures)
    parts = min(total, arguments.shards or max(1, round(size / arguments.shard_size)))
    records = (
        record._replace(key=f"{number:06d}/{record.key}") if arguments.prefix_keys else record
        for number in numbers
        for record in source.records(number, report=True)
    )
    paths = [source.scratch / f"{split}-{part:06d}{shard_format.suffix}" for part in range(parts)]
    for part, path in enumerate(progress(paths, parts, f"Writing {split}")):
        start, stop = even_part(total, parts, part)
        with path.open("xb") as file:
            for record in islice(records, stop - start):
                file.writelines(shard_format.encode(record))
            file.write(shard_format.trailer)
    if next(records, None):
        raise ShardSafeError("The input changed while it was being read. Run repack again.")
    return paths, total


def _card(counts: dict[str, int], suffix: str) -> str:
    """File names alone would not keep splits such as test_clean and test_other apart."""
    files = [{"split": split, "path": f"{split}-*{suffix}" if count else []} for split, count in counts.items()]
    return f"---\n{yaml.safe_dump({'configs': [{'config_name': 'default', 'data_files': files}]})}---\n"


def run(arguments: Namespace) -> Report:
    output = Path(arguments.output).resolve()
    if "://" in arguments.output or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise ShardSafeError(f"OUTPUT must be a local folder that is new or empty, and '{arguments.output}' is not.")
    if os.path.isdir(arguments.source) and output.is_relative_to(Path(arguments.source).resolve()):
        raise ShardSafeError(
            "OUTPUT lies inside SOURCE, which would then hold every record twice. Choose another place."
        )
    builder = open_builder(arguments, on_error=arguments.on_error)
    resolver = builder.resolver
    written: list[Path] = []
    skipped: list[str] = []
    counts = {}
    output.mkdir(parents=True, exist_ok=True)
    # Nothing appears under its final name until all of it has been written and read back.
    with tempfile.TemporaryDirectory(prefix=".repack-", dir=output) as scratch, Session() as session:
        for split, shards in chosen_splits(builder, arguments).items():
            source = _Input(replace(resolver.open(shards)[0], known=IndexInfo("offsets")), Path(scratch))
            paths, counts[split] = _write_split(source, split, arguments)
            written, skipped = written + paths, skipped + source.skipped
        if not written:
            raise ShardSafeError("The input holds no readable record.")
        made = [describe_local(str(path)) for path in written]
        indexer = Indexer(
            session,
            resolver.storage,
            resolver.lister,
            made,
            resolver.shard_format,
            ParseOptions(resolver.storage.limits),
        )
        try:
            indexer.scan(arguments.jobs)
        except ShardError as error:
            raise ShardSafeError(f"The key '{error.key}' is in several input shards. Pass --prefix-keys.") from None
        if indexer.catalog.counts(session).sum() != sum(counts.values()):
            raise ShardSafeError("Records of different input shards have the same key. Pass --prefix-keys.")
        for url, content in indexer.files()[0].items():
            publishing.write_file(url, content, resolver.storage)
        Path(scratch, "README.md").write_text(_card(counts, resolver.shard_format.suffix))
        for path in Path(scratch).iterdir():
            path.rename(output / path.name)
    lines = [f"skipped {problem}" for problem in skipped]
    lines.append(f"wrote {sum(counts.values()):,} records in {len(written):,} shards to {output}")
    return Report({"output": str(output), "shards": len(written), "records": counts, "skipped": skipped}, lines)
