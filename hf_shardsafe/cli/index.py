"""`hf-shardsafe index`."""

from __future__ import annotations

import os
import posixpath
import signal
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from yaml import YAMLError

from hf_shardsafe.cli import Report, publishing
from hf_shardsafe.cli.publishing import Content, HubRepo, file_key, header_of, read_card, with_dataset_info
from hf_shardsafe.cli.source import all_shards, hub_repo, open_builder, root_of, storage_for
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.errors import ShardSafeError, printable, redact, warn
from hf_shardsafe.formats.base import ParseOptions, Record, no_field
from hf_shardsafe.formats.json_lines import JsonLines
from hf_shardsafe.formats.tar.layout import LayoutSurvey
from hf_shardsafe.hf.builder.json_lines import refuse_documents
from hf_shardsafe.hf.routing import BUILDERS
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.progress import progress
from hf_shardsafe.index.row_groups import ROW_GROUPS, IndexedFile, encode_row_groups, read_row_groups
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.reader.by_index import read_shard
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.parquet.footers import read_footer
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http
from hf_shardsafe.tables.indexer import Indexer, index_places, table_files
from hf_shardsafe.tables.published import METADATA
from hf_shardsafe.tables.small_fields import SmallFields
from hf_shardsafe.views.markup import count_text

_SURVEYED_RECORDS = 100


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python handles no signal while torch waits for other ranks, so leave Ctrl-C to the system meanwhile."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _launched_ranks(seconds: float) -> Iterator[tuple[int, SharedScan | None]]:
    """This process's rank, and the way to share the scan if a launcher started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield 0, None
        return
    from datetime import timedelta

    import torch.distributed as dist

    from hf_shardsafe.distributed import job

    with _ended_by_ctrl_c():
        dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
    yield dist.get_rank(), job.SharedWork.of_this_job(seconds)
    with _ended_by_ctrl_c():
        dist.barrier()  # rank 0 may hold the store
    dist.destroy_process_group()


@dataclass
class _Changes:
    """What was found, the files by URL in the order to write them, and the files to remove after that."""

    records: int
    scanned: int
    entries: dict[Shard, ShardIndex | IndexedFile] = field(default_factory=dict)
    files: dict[str, Content] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)


def _check_flags(arguments: Namespace, first: Shard) -> None:
    """Mistakes are refused before the scan, not after it."""
    on_hub, root = parse_hub(first.url), root_of(arguments)
    if arguments.card and not (hub_repo(arguments.source) or os.path.isdir(arguments.source)):
        raise ShardSafeError("--card needs a local folder or a Hub repo id as SOURCE.")
    if arguments.push is None:
        if not arguments.output and (on_hub or is_http(first.url)):
            flags = "--output or --push" if on_hub else "--output"
            raise ShardSafeError(f"Cannot write beside {redact(first.url)}. Pass {flags}.")
        if on_hub and arguments.card:
            raise ShardSafeError("The card of a Hub repo can only be changed with --push.")
        return
    if arguments.output:
        raise ShardSafeError("Pass either --output or --push.")
    is_mirror = arguments.push and root and "://" not in root
    if not on_hub and not is_mirror:
        raise ShardSafeError("--push needs a Hub source, or a local folder that mirrors a repo and --push REPO.")


def _path_in_repo(url: str, arguments: Namespace) -> str:
    return file_key(url) if parse_hub(url) else os.path.relpath(url, root_of(arguments))


def _check_mirrored(repo: HubRepo, shards: Sequence[Shard], arguments: Namespace) -> None:
    """An index is of no use in a repo that has other shards, or none."""
    sizes = repo.file_sizes() or {}
    files = {_path_in_repo(file.url, arguments): file for shard in shards for file in shard.files}
    if unlike := [path for path, file in files.items() if sizes.get(path) != file.size]:
        state = "has another size there" if unlike[0] in sizes else "is not there"
        raise ShardSafeError(
            printable(
                f"{repo.name} lacks {len(unlike):,} of the {len(files):,} shards: '{unlike[0]}' {state}. --push "
                "uploads only the index, so upload the shards first, as `hf upload --repo-type dataset` does."
            )
        )


def _destination(arguments: Namespace, shards: Sequence[Shard], storage: StorageConfig) -> HubRepo | None:
    if arguments.push is None:
        return None
    source = parse_hub(shards[0].url)
    if source and arguments.push in ("", source.repo):
        return HubRepo(source.repo, source.revision, storage)
    repo = HubRepo(arguments.push, None if source else arguments.revision, storage)
    _check_mirrored(repo, shards, arguments)
    return repo


def _output_place(arguments: Namespace) -> str | None:
    output: str | None = arguments.output
    return output and (output.rstrip("/") if "://" in output else os.path.abspath(output))


def _parsing(arguments: Namespace, card: str, storage: StorageConfig) -> tuple[ParseOptions, bool]:
    """By the flags, or else by the card, as readers will go. Also gives whether either has chosen `key_split`."""
    config = _first_config(card)
    key_split = arguments.key_split or config.get("key_split")
    ignore_zeros = arguments.ignore_zeros or config.get("ignore_zeros") is True
    parsing = ParseOptions(storage.limits, ignore_zeros=ignore_zeros)
    return replace(parsing, key_split="last" if key_split == "last" else "first"), key_split is not None


def _first_config(card: str) -> dict[str, Any]:
    try:
        return dict(header_of(card)["configs"][0])
    except (ValueError, TypeError, LookupError, YAMLError):  # an index does not need a sound card
        return {}


def _mention_dots(indexer: Indexer, records: int) -> None:
    """The index fixes the rule for keys, so this is the time to hear that it may be the wrong one."""
    catalog, survey = indexer.catalog, LayoutSurvey(indexer.parsing.key_split)
    if not any("." in name for name in catalog.entry(indexer.session, 0).coverage):
        return
    with reading() as context:
        batches = read_shard(context, catalog, 0, replace(catalog.parsing, wanted=no_field))
        for record in islice(chain.from_iterable(batches), _SURVEYED_RECORDS):
            survey.add(cast(Record, record))
    for finding in survey.findings(records):
        if finding.kind == "dots":
            warn(str(finding))


def _small_fields(arguments: Namespace, card: str, storage: StorageConfig) -> SmallFields:
    """Every field goes into the table, whichever a card selects. Its features only say how to read them."""
    if "dataset_info" not in card:
        return SmallFields(DecodeTar(limits=storage.limits))
    builder = open_builder(arguments, _first_config(card).get("config_name"))
    decode = cast(DecodeTar, builder.settled(builder.splits()))  # `run` has refused other formats
    unusual = frozenset(SmallFields(decode).unusual)
    return SmallFields(replace(decode, declared=unusual, selection="", skips=False))


def _card(arguments: Namespace, card: str, entries: Mapping[Shard, ShardIndex | IndexedFile]) -> bytes:
    by_key = {file_key(shard.url): entry for shard, entry in entries.items()}
    # `datasets` may follow links where the listing did not.
    by_key |= {os.path.realpath(shard.url): entry for shard, entry in entries.items() if shard.is_local}
    return with_dataset_info(card, arguments, by_key).encode(errors="surrogateescape")


def _index_shards(
    arguments: Namespace, indexer: Indexer, card: str, scratch: Path, *, is_key_split_open: bool
) -> _Changes | None:
    """None on all ranks but the first."""
    if is_key_split_open:
        indexer.keep_key_split()
    with _launched_ranks(indexer.storage.limits.wait_seconds) as (rank, exchange):
        scanned = indexer.scan(arguments.jobs, arguments.force, exchange)
    if rank:
        return None
    records = int(indexer.catalog.counts(indexer.session).sum())
    if is_key_split_open:
        _mention_dots(indexer, records)
    index_files, outdated = indexer.files()
    changes = _Changes(records, scanned, outdated=outdated)
    if arguments.metadata:
        small = _small_fields(arguments, card, indexer.storage)
        changes.files.update(table_files(indexer, small, scratch, arguments.jobs, force=arguments.force))
    elif scanned and not arguments.force:
        tables = (indexer.lister.find(place, METADATA) for place in indexer.places())
        if table := next(filter(None, tables), None):
            warn(f"Shards have changed, so {table.url} may be out of date. Add --metadata to renew it.")
    changes.files.update(index_files)
    for number, shard in enumerate(indexer.shards if arguments.card else ()):
        changes.entries[shard] = indexer.catalog.entry(indexer.session, number)
    return changes


def _index_parquet(
    arguments: Namespace, session: Session, storage: StorageConfig, lister: Lister, shards: Sequence[Shard]
) -> _Changes | None:
    """Only footers are read, so the first rank reads them all. None on the others."""
    if int(os.environ.get("RANK", "0")):
        return None

    def entry_of(shard: Shard) -> IndexedFile:
        footer = read_footer(session, storage, shard)
        return IndexedFile(footer.shard.size or 0, footer.shard.version, footer.group_rows)

    found = session.each(entry_of, shards, parallel=not shards[0].is_local)
    entries = list(progress(found, len(shards), "Reading footers"))
    changes = _Changes(sum(entry.records for entry in entries), 0, entries=dict(zip(shards, entries, strict=True)))
    for place, named in index_places(shards, _output_place(arguments)).items():
        earlier = read_row_groups(session, storage, lister.find(place, ROW_GROUPS)) or {}
        current = {name: entries[number] for name, number in named.items()}
        changes.scanned += sum(earlier.get(name) != entry for name, entry in current.items())
        # A run over some of a folder's files keeps what an earlier run found for the others.
        folder = posixpath.dirname(place)
        kept = {name: entry for name, entry in earlier.items() if arguments.output or lister.find(folder, name)}
        changes.files[f"{place}/{ROW_GROUPS}"] = encode_row_groups(kept | current)
    return changes


def _write(arguments: Namespace, changes: _Changes, card: str, storage: StorageConfig, *, on_hub: bool) -> None:
    """Writes what belongs on a disk or in a bucket. What belongs on the Hub is left to one commit."""
    if arguments.output or not on_hub:
        for url, content in changes.files.items():
            publishing.write_file(url, content, storage)
        for url in changes.outdated:
            publishing.remove_file(url, storage)
    if arguments.card:  # after the index is in place, which the features depend on
        url = f"{root_of(arguments)}/README.md"
        changes.files[url] = _card(arguments, card, changes.entries)
        if not on_hub:
            publishing.write_file(url, changes.files[url], storage)


def _push(repo: HubRepo, changes: _Changes, arguments: Namespace) -> None:
    files = {_path_in_repo(url, arguments): content for url, content in changes.files.items()}
    removed = [hub.path for hub in map(parse_hub, changes.outdated) if hub and hub.repo == repo.name]
    repo.commit(files, removed, "Index the shards")


def run(arguments: Namespace) -> Report:
    storage = storage_for(arguments)
    lister = Lister(storage)
    kind, shards = all_shards(arguments, lister)
    _check_flags(arguments, shards[0])
    if arguments.metadata and kind != "webdataset":
        raise ShardSafeError("--metadata needs tar shards, since other records have no keys.")
    if kind == "json":
        refuse_documents(storage, shards)
    repo = _destination(arguments, shards, storage)
    root = root_of(arguments)
    card = read_card(root, lister, storage) if root else ""
    parsing, key_split_is_explicit = _parsing(arguments, card, storage)
    with Session() as session, tempfile.TemporaryDirectory() as scratch:
        if kind == "parquet":
            changes = _index_parquet(arguments, session, storage, lister, shards)
        else:
            shard_format = JsonLines() if kind == "json" else BUILDERS[kind].FORMAT
            indexer = Indexer(session, storage, lister, shards, shard_format, parsing, _output_place(arguments))
            is_open = kind == "webdataset" and not key_split_is_explicit
            changes = _index_shards(arguments, indexer, card, Path(scratch), is_key_split_open=is_open)
        if changes is None:
            return Report({}, [])
        _write(arguments, changes, card, storage, on_hub=bool(parse_hub(shards[0].url)))
        if repo:
            _push(repo, changes, arguments)
    records, scanned = changes.records, changes.scanned
    written = list(map(redact, changes.files))
    pushed_to = repo and repo.name
    data = {"shards": len(shards), "scanned": scanned, "records": records, "files": written, "pushed_to": pushed_to}
    lines = [f"{count_text(records, 'record')} in {count_text(len(shards), 'shard')} ({scanned:,} new or changed)"]
    return Report(data, lines + [f"{'pushed' if repo else 'wrote'} {url}" for url in written])
