"""`hf-shardsafe index`."""

from __future__ import annotations

import os
import posixpath
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from hf_shardsafe.cli import Report, publishing
from hf_shardsafe.cli.card import file_key, updated_card
from hf_shardsafe.cli.scanning import launched_ranks, scan_all
from hf_shardsafe.cli.source import all_shards, hub_repo, root_of, storage_for
from hf_shardsafe.errors import MissingFileError, ShardSafeError, redact
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.hf.registration import BUILDERS
from hf_shardsafe.index.catalog import Catalog, SharedScan
from hf_shardsafe.index.discovery import Discovery, IndexInfo
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.manifest import FOLDER, PACK_NAME, encode_index
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, split_folder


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

    def scan(self, jobs: int, force: bool = False, exchange: SharedScan | None = None) -> int:
        """Returns how many shards had no current entry."""
        catalog, listed = self.catalog, {}
        with suppress(MissingFileError):
            listed = {} if force else self._discovery.listed(self.output)
        for number, entry in listed.items():
            shard = self.shards[number]
            if shard.version and (shard.size, shard.version) == (entry.size, entry.version):
                catalog.known.entries[number] = entry
        wanted = [number for number in range(len(self.shards)) if number not in catalog.known.entries]
        for number in wanted if force else ():
            catalog.slot(self.session, number).discard()
        if exchange:
            catalog.counts(self.session, exchange)
        else:
            scan_all(catalog, wanted, jobs)
        return len(wanted)

    def _named(self) -> dict[str, dict[str, int]]:
        folders = [split_folder(shard.url)[0] for shard in self.shards]
        levels = zip(*(folder.split("/") for folder in folders), strict=False)
        common = sum(len(names[0]) + 1 for names in takewhile(lambda names: len(set(names)) == 1, levels))
        places: dict[str, dict[str, int]] = defaultdict(dict)
        for number, (folder, shard) in enumerate(zip(folders, self.shards, strict=True)):
            name = f"{folder}/{shard.name}"[common:] if self.output else shard.name
            if self.shards[places[self.output or f"{folder}/{FOLDER}"].setdefault(name, number)] != shard:
                raise ShardSafeError(
                    f"Several URLs have the file name '{name}', and an index tells shards apart by it."
                )
        return places

    def _entries(self, place: str, named: dict[str, int]) -> Iterator[tuple[str, ShardIndex, bytes]]:
        for name, number in named.items():
            pages = self.catalog.all_pages(self.session, number)
            yield name, self.catalog.entry(self.session, number), pages
        # A run over some of a folder's shards keeps what an earlier run found for the others.
        for name, entry in (self._discovery.manifest(place, "") or {}).items():
            if name not in named and (self.output or self.lister.find(posixpath.dirname(place), name)):
                yield name, entry, self.catalog.stored(self.session, entry, 0, (entry.page_ends or [0])[-1])

    def files(self) -> tuple[dict[str, bytes], list[str]]:
        """What to write, in order, and what to remove. The last pack stays, for the jobs that are reading it."""
        files, outdated = {}, []
        for place, named in self._named().items():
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


def _destination(arguments: Namespace, shards: Sequence[Shard]) -> str | None:
    """The repo to push to. Mistakes are refused before the scan, not after it."""
    hub, root = parse_hub(shards[0].url), root_of(arguments)
    if arguments.card and not (hub_repo(arguments.source) or os.path.isdir(arguments.source)):
        raise ShardSafeError("--card needs a local folder or a Hub repo id as SOURCE.")
    if arguments.push is None:
        if not arguments.output and (hub or is_http(shards[0].url)):
            raise ShardSafeError(
                f"Cannot write beside {redact(shards[0].url)}. Pass --output{' or --push' * bool(hub)}."
            )
        if hub and arguments.card:
            raise ShardSafeError("The card of a Hub repo can only be changed with --push.")
        return None
    if arguments.output:
        raise ShardSafeError("Pass either --output or --push.")
    if not hub and not (arguments.push and root and "://" not in root):
        raise ShardSafeError("--push needs a Hub source, or a local folder that mirrors a repo and --push REPO.")
    return str(arguments.push or (hub and hub.repo))


def run(arguments: Namespace) -> Report:
    storage = storage_for(arguments)
    lister = Lister(storage)
    kind, shards = all_shards(arguments, lister)
    repo, root, output = _destination(arguments, shards), root_of(arguments), arguments.output
    output = output and (output.rstrip("/") if "://" in output else os.path.abspath(output))
    parsing = ParseOptions(storage.limits, ignore_zeros=arguments.ignore_zeros)
    with Session() as session:
        indexer = Indexer(session, storage, lister, shards, BUILDERS[kind].FORMAT, parsing, output)
        with launched_ranks(storage.limits.wait_seconds) as (rank, exchange):
            scanned = indexer.scan(arguments.jobs, arguments.force, exchange)
        if rank:
            return Report({}, [])
        files, outdated = indexer.files()
        entries = {file_key(shard.url): indexer.catalog.entry(session, n) for n, shard in enumerate(shards)}
        on_hub = parse_hub(shards[0].url)
        for url, content in files.items() if output or not on_hub else ():
            publishing.write_file(url, content, storage)
        for url in outdated if output or not on_hub else ():
            publishing.remove_file(url, storage)
        if arguments.card and root:
            card = lister.find(root, "README.md")
            text = (card and session.read_if_present(card, storage)) or b""
            entries |= {file_key(os.path.realpath(url)): entry for url, entry in entries.items() if not on_hub}
            files[f"{root}/README.md"] = content = updated_card(text.decode(), arguments, entries).encode()
            if not on_hub:
                publishing.write_file(f"{root}/README.md", content, storage)
    if repo:
        in_repo = {url: file_key(url) if on_hub else os.path.relpath(url, root) for url in [*files, *outdated]}
        removed = [in_repo[url] for url in outdated if on_hub and on_hub.repo == repo]
        revision = on_hub.revision if on_hub else arguments.revision
        publishing.push(repo, revision, {in_repo[url]: content for url, content in files.items()}, removed, storage)
    records = sum(indexer.catalog.entry(session, number).records for number in range(len(shards)))
    written = list(map(redact, files))
    data = {"shards": len(shards), "scanned": scanned, "records": records, "files": written, "pushed_to": repo}
    lines = [f"{records:,} records in {len(shards):,} shards ({scanned:,} new or changed)"]
    return Report(data, lines + [f"{'pushed' if repo else 'wrote'} {url}" for url in written])
