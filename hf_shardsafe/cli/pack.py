"""`hf-shardsafe pack`."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

import datasets

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.publishing import Content, HubRepo, header_of, read_card, with_entry
from hf_shardsafe.cli.source import described, output_folder, summary
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.hf.builder.options import cache_folder
from hf_shardsafe.index.manifest import FOLDER
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.writing.loose_files import PackOptions, loose_files
from hf_shardsafe.writing.write import write_alone

_CARD = "README.md"
_DATA_ENTRIES = ("configs", "dataset_info")
#: Files of a repo that an upload replaces, or whose place in the dataset it would take.
_REPLACED = re.compile(rf"[^/]+-[^/]*\.tar|{re.escape(FOLDER)}/.*")


def _check_vacant(repo: HubRepo, present: Collection[str], card: str) -> None:
    taken = [path for path in present if _REPLACED.fullmatch(path)]
    if taken or header_of(card).keys() & set(_DATA_ENTRIES):
        example = taken[0] if taken else _CARD
        raise ShardSafeError(f"{repo.name} already holds a dataset (see {example}). Pass --overwrite to replace it.")


def _upload(repo: HubRepo, folder: Path, present: Collection[str], card: str) -> None:
    """One commit. The repo's card keeps its text, and takes what ours says of the data."""
    files: dict[str, Content] = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    ours = header_of((folder / _CARD).read_text(encoding="utf-8"))
    for key in _DATA_ENTRIES:
        card = with_entry(card, key, ours.get(key))
    files[_CARD] = card.encode(errors="surrogateescape")
    outdated = [path for path in present if _REPLACED.fullmatch(path) and path not in files]
    repo.commit(files, outdated, "Add the shards, their index and the card")


def run(arguments: Namespace) -> Report:
    source = Path(arguments.source)
    if not source.is_dir():
        raise ShardSafeError(f"FOLDER must be a local folder, and '{source}' is not. For shards, use `repack`.")
    storage = StorageConfig(endpoint=datasets.config.HF_ENDPOINT, cache_dir=cache_folder(None))
    output = output_folder(arguments, Tar(), storage)
    repo = HubRepo(arguments.push, None, storage) if arguments.push else None
    present = repo.file_sizes() if repo else None
    card = read_card(f"hf://datasets/{repo.name}", Lister(storage), storage) if repo and present else ""
    if repo and present and not arguments.overwrite:
        _check_vacant(repo, present, card)
    options = PackOptions(**{flag.name: getattr(arguments, flag.name) for flag in fields(PackOptions)})
    inputs = loose_files(source, options)
    if repo and present is None:  # before the packing, so that a missing right costs no time
        repo.create_private()
    with output:
        written = write_alone(inputs, output)
    lines = [summary(written)]
    if repo:
        _upload(repo, output.path, present or (), card)
        lines.append(f"pushed to {repo.name}" + (", a new private repo" if present is None else ""))
    return Report({**described(written), "pushed_to": arguments.push}, lines)
