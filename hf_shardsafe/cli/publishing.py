"""Putting files beside a dataset, on disk, in a bucket or on the Hub, and editing the header of its card."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCardData, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from hf_shardsafe.cli.source import open_builder
from hf_shardsafe.errors import ShardSafeError, StorageError, redact
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.index.row_groups import IndexedFile
from hf_shardsafe.storage.atomic import write_atomically
from hf_shardsafe.storage.filesystem import open_filesystem
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.writing.output import dataset_info

#: A file's bytes, or where they lie if they may be too many for memory.
Content = bytes | Path
_COPY_BYTES = 8 << 20
_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(?P<yaml>.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
#: What follows a key at the top level: the rest of its line, then indented lines with any comments among them.
_VALUE_LINES = r" *:.*\n(?:(?:(?:#.*)?\r?\n)*[ \t-].*\n)*"


def _write_local(path: Path, content: Content) -> None:
    if isinstance(content, bytes):
        write_atomically(path, [content])
        return
    with content.open("rb") as file:
        write_atomically(path, iter(partial(file.read, _COPY_BYTES), b""))


def _write_remote(url: str, content: Content, storage: StorageConfig) -> None:
    filesystem, path = open_filesystem(url, storage)
    if isinstance(content, bytes):
        upload = partial(filesystem.pipe_file, path, content)
    else:
        upload = partial(filesystem.put_file, str(content), path)
    RetryPolicy(url, storage.limits).run(upload)


def write_file(url: str, content: Content, storage: StorageConfig) -> None:
    try:
        if "://" in url:
            _write_remote(url, content, storage)
        else:
            _write_local(Path(url), content)
    except OSError as error:
        raise StorageError(
            f"Cannot write {redact(url)} ({error.strerror or error}). Pass --output with a writable place."
        ) from None


def remove_file(url: str, storage: StorageConfig) -> None:
    if "://" in url:
        filesystem, path = open_filesystem(url, storage)
        filesystem.rm_file(path)
    else:
        os.unlink(url)


class HubRepo:
    """A dataset repo to push to."""

    def __init__(self, name: str, revision: str | None, storage: StorageConfig) -> None:
        options = storage.options_for("hf")
        self._api = HfApi(endpoint=options["endpoint"], token=options["token"])
        self.name, self._revision = name, revision

    def file_sizes(self) -> dict[str, int] | None:
        """The size of each file, by its path. None if there is no such repo."""
        tree = self._api.list_repo_tree(self.name, recursive=True, revision=self._revision, repo_type="dataset")
        try:
            return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        except RepositoryNotFoundError:
            return None

    def create_private(self) -> None:
        self._api.create_repo(self.name, private=True, repo_type="dataset", exist_ok=True)

    def commit(self, files: Mapping[str, Content], removed: Sequence[str], message: str) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(path, content) for path, content in files.items()
        ]
        operations += [CommitOperationDelete(path) for path in removed]
        self._api.create_commit(
            self.name, operations, commit_message=message, repo_type="dataset", revision=self._revision
        )


def file_key(url: str) -> str:
    """Names a file whatever revision its URL has."""
    hub = parse_hub(url)
    return hub.path if hub else url


def read_card(root: str, lister: Lister, storage: StorageConfig) -> str:
    """Empty if the folder has none. Bytes that are not UTF-8 are kept, for `encode(errors="surrogateescape")`."""
    file = lister.find(root, "README.md")
    with Session() as session:
        content = file and session.read_if_present(file, storage)
    return (content or b"").decode(errors="surrogateescape")


def header_of(card: str) -> dict[str, Any]:
    match = _HEADER.match(card)
    header = (yaml.safe_load(match["yaml"]) if match else None) or {}
    if not isinstance(header, dict):
        raise ShardSafeError("The YAML header of README.md is not a mapping. Mend it first.")
    return header


def with_entry(card: str, key: str, value: object) -> str:
    """The card with one entry of its header replaced, or removed for None. Every other line stays as it is."""
    block = "" if value is None else yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True)
    if "\r\n" in card:
        block = block.replace("\n", "\r\n")
    match = _HEADER.match(card)
    if match is None:
        return f"---\n{block}---\n{card}"
    old_entry = re.compile(rf"^[\"']?{key}[\"']?{_VALUE_LINES}", re.MULTILINE)
    lines, replaced = old_entry.subn(lambda _: block, match["yaml"], count=1)
    if not replaced:
        lines += block
    others = {name: kept for name, kept in header_of(card).items() if name != key}
    if (yaml.safe_load(lines) or {}) != others | (yaml.safe_load(block) or {}):
        raise ShardSafeError(f"The YAML header of README.md cannot be edited safely. Remove its {key} first.")
    return card[: match.start("yaml")] + lines + card[match.end("yaml") :]


def with_dataset_info(card: str, arguments: Namespace, entries: Mapping[str, ShardIndex | IndexedFile]) -> str:
    """The card with the features and split counts of each of its configs. `entries` go by `file_key`."""
    header = header_of(card)
    names = [config["config_name"] for config in header.get("configs") or []]
    configs = {}
    for name in names or [None]:
        builder = open_builder(arguments, name)
        splits = builder.splits()
        counts = datasets.SplitDict()
        for split, shards in splits.items():
            found = [entries[file_key(shard.url)] for shard in shards]
            size, records = sum(entry.size for entry in found), sum(entry.records for entry in found)
            counts.add(datasets.SplitInfo(split, size, records))
        configs[name or "default"] = builder.settled(splits).features, counts
    before = DatasetCardData(dataset_info=header["dataset_info"]) if header.get("dataset_info") else DatasetCardData()
    return with_entry(card, "dataset_info", dataset_info(before, configs))
