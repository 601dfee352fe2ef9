"""Building the files of an index and its table of metadata, for `hf-shardsafe index` and for the writer."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from hf_shardsafe.errors import MissingFileError, ShardSafeError, StaleIndexError
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Discovery, IndexInfo
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.manifest import FOLDER, PACK_NAME, encode_index
from hf_shardsafe.index.offsets import Offsets
from hf_shardsafe.index.progress import progress
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder
from hf_shardsafe.tables.files import version_of
from hf_shardsafe.tables.published import (
    METADATA,
    ListedShard,
    PublishedTable,
    Rows,
    indexed_checksums,
    reading_rules,
    sha256_of,
    write_table,
)
from hf_shardsafe.tables.scanning import on_each_shard
from hf_shardsafe.tables.small_fields import Scanner, SmallFields

_Described = tuple[ListedShard, Sequence[Rows]]


def _scanned(catalog: Catalog, number: int) -> ShardIndex:
    """The shard's entry. It also goes into the machine's cache, from which an interrupted run continues."""
    with Session() as session:
        return catalog.entry(session, number)


def index_places(shards: Sequence[Shard], output: str | None) -> dict[str, dict[str, int]]:
    """Where each index goes, and the number of the shard behind each name in it."""
    folders = [split_folder(shard.url)[0] for shard in shards]
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    common = sum(len(names[0]) + 1 for names in takewhile(lambda names: len(set(names)) == 1, levels))
    places: dict[str, dict[str, int]] = defaultdict(dict)
    for number, (folder, shard) in enumerate(zip(folders, shards, strict=True)):
        name = f"{folder}/{shard.name}"[common:] if output else shard.name
        if shards[places[output or f"{folder}/{FOLDER}"].setdefault(name, number)] != shard:
            raise ShardSafeError(f"Several URLs have the file name '{name}', and an index tells shards apart by it.")
    return places


@dataclass
class Indexer:
    """Builds the index files of some shards: for `output`, or else for each of their folders."""

    session: Session
    storage: StorageConfig
    lister: Lister
    shards: Sequence[Shard]
    shard_format: Format
    parsing: ParseOptions
    output: str | None = None

    def __post_init__(self) -> None:
        remote = not all(shard.is_local for shard in self.shards)
        self.shards = list(
            self.session.each(lambda s: self.session.probe(s, self.storage), self.shards, parallel=remote)
        )
        self._discovery = Discovery(self.session, self.storage, self.lister, self.shards, self.shard_format)
        self.catalog = Catalog(self.shards, self.shard_format, self.storage, self.parsing, IndexInfo("offsets"))

    def keep_key_split(self) -> None:
        """Take over the `key_split` of an earlier index, if there is one."""
        with suppress(MissingFileError):
            if entry := next(iter(self._discovery.listed(self.output).values()), None):
                self.parsing = self.catalog.parsing = replace(self.parsing, key_split=entry.key_split)

    def scan(self, jobs: int, force: bool = False, exchange: SharedScan | None = None) -> int:
        """Scan the shards that have no current entry, and return how many there were."""
        catalog = self.catalog
        with suppress(MissingFileError):
            if not force:
                listed = self._discovery.listed(self.output)
                catalog.known.entries = listed.only([self._is_current(*found) for found in listed.items()])
        wanted = [number for number in range(len(self.shards)) if number not in catalog.known.entries]
        for number in wanted if force else ():
            catalog.slot(self.session, number).discard()
        if exchange:
            catalog.counts(self.session, exchange)
        else:
            entries = on_each_shard(partial(_scanned, catalog), catalog, wanted, "Scanning", jobs, may_spawn=True)
            for number, entry in entries.items():
                catalog.adopt(number, entry)
        return len(wanted)

    def _is_current(self, number: int, entry: ShardIndex) -> bool:
        shard = self.shards[number]
        unchanged = shard.version is not None and (shard.size, shard.version) == (entry.size, entry.version)
        return unchanged and entry.key_split == self.parsing.key_split

    def places(self) -> dict[str, dict[str, int]]:
        return index_places(self.shards, self.output)

    def _entries(self, place: str, named: dict[str, int]) -> Iterator[tuple[str, ShardIndex, bytes]]:
        for name, number in named.items():
            pages = Offsets(self.catalog, self.session).all_pages(number)
            yield name, self.catalog.entry(self.session, number), pages
        # A run over some of a folder's shards keeps what an earlier run found for the others.
        for name, entry in (self._discovery.manifest(place, "") or {}).items():
            if name not in named and (self.output or self.lister.find(posixpath.dirname(place), name)):
                yield name, entry, Offsets(self.catalog, self.session).stored(entry, 0, entry.stored_bytes)

    def files(self) -> tuple[dict[str, bytes], list[str]]:
        """What to write, in order, and what to remove. The last pack stays, for the jobs that are reading it."""
        files, outdated = {}, []
        for place, named in self.places().items():
            entries = sorted(self._entries(place, named), key=lambda found: found[0])
            made = encode_index(entries, self.shard_format.name)
            files.update({f"{place}/{name}": content for name, content in made.items()})
            current = {
                e.pages.name for e in (self._discovery.manifest(place, "") or {}).values() if isinstance(e.pages, Shard)
            }
            present = (
                self.lister.folder(place) or {} if "://" in place else os.listdir(place) if os.path.isdir(place) else []
            )
            outdated += [
                f"{place}/{name}" for name in present if PACK_NAME.fullmatch(name) and name not in {*made, *current}
            ]
        return files, outdated


def _still_current(indexer: Indexer, small: SmallFields, place: str, named: Mapping[str, int]) -> dict[str, _Described]:
    """The rows of an earlier table for shards that have not changed, and for those that this run leaves alone."""
    file, table = indexer.lister.find(place, METADATA), None
    with suppress(StaleIndexError):
        table = file and PublishedTable.at(indexer.session, indexer.storage, file, keys_only=False)
    if not table or (table.rules, table.unusual) != (reading_rules(indexer.catalog.parsing), small.unusual):
        return {}
    checksums = indexed_checksums(indexer.session, indexer.catalog, [named[n] for n in table.shards if n in named])
    kept: dict[str, _Described] = {}
    for name, listed in table.shards.items():
        if name in named:
            shard, of_keys = indexer.shards[named[name]], next(checksums)
            unchanged = (shard.size, version_of(shard), len(of_keys)) == (listed.size, listed.version, listed.records)
            current = bool(shard.version) and unchanged and table.is_in_order(listed, of_keys)
        else:
            is_there = bool(indexer.output or indexer.lister.find(posixpath.dirname(place), name))
            current = is_there and table.is_in_order(listed)
        if current:
            kept[name] = listed, table.rows_of(listed)
    return kept


def table_files(indexer: Indexer, small: SmallFields, scratch: Path, jobs: int, *, force: bool) -> dict[str, Path]:
    """Where each table belongs, and the file in `scratch` that holds it."""
    session, storage, shards = indexer.session, indexer.storage, indexer.shards
    places = indexer.places()
    described = {place: _still_current(indexer, small, place, named) for place, named in places.items()}
    numbers = [
        n for place, named in places.items() for name, n in named.items() if force or name not in described[place]
    ]
    pieces = Scanner(indexer.catalog, small, scratch).scan(numbers, jobs)
    hashing = session.each(lambda number: sha256_of(session, storage, shards[number]), numbers, parallel=True)
    hashes = dict(zip(numbers, progress(hashing, len(numbers), "Hashing"), strict=True))
    files = {}
    for place, named in places.items():
        for name, number in named.items():
            if number in pieces:
                records = sum(piece.records for piece in pieces[number])
                described[place][name] = ListedShard.of(name, shards[number], hashes[number], records), pieces[number]
        in_order = [described[place][name] for name in sorted(described[place])]
        path = files[f"{place}/{METADATA}"] = scratch / f"{uuid.uuid4().hex}.parquet"
        write_table(path, in_order, indexer.catalog.parsing, small.unusual)
    return files
