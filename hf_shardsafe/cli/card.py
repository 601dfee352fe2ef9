"""Changing the YAML header of a dataset card, and nothing else in it."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import datasets
import yaml
from huggingface_hub import DatasetCardData

from hf_shardsafe.cli.source import open_builder
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.writing.output import dataset_info

_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(?P<yaml>.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
#: What follows a key at the top level: the rest of its line, then indented lines with any comments among them.
_VALUE_LINES = r" *:.*\n(?:(?:(?:#.*)?\r?\n)*[ \t-].*\n)*"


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


def with_dataset_info(card: str, arguments: Namespace, entries: Mapping[str, ShardIndex]) -> str:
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
