"""Writing features and split counts into a dataset card."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Mapping

import datasets
import yaml
from huggingface_hub import DatasetCardData

from hf_shardsafe.cli.source import open_builder
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.index.entry import ShardIndex
from hf_shardsafe.storage.hub import parse_hub

_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_INFO_BLOCK = re.compile(r"^[\"']?dataset_info[\"']? *:.*\n(?:(?:(?:#.*)?\r?\n)*[ \t-].*\n)*", re.MULTILINE)


def file_key(url: str) -> str:
    """Names a file whatever revision its URL has."""
    return hub.path if (hub := parse_hub(url)) else url


def updated_card(text: str, arguments: Namespace, entries: Mapping[str, ShardIndex]) -> str:
    """The card with a new `dataset_info`. Every other line stays as it is."""
    header = _HEADER.match(text)
    before = (yaml.safe_load(header[1]) if header else None) or {}
    if not isinstance(before, dict):
        raise ShardSafeError("The YAML header of README.md is not a mapping. Mend it first.")
    infos = datasets.info.DatasetInfosDict()
    for name in [config["config_name"] for config in before.get("configs") or []] or ["default"]:
        builder = open_builder(arguments, name if before.get("configs") else None)
        splits, counts = builder.splits(), datasets.SplitDict()
        for split, shards in splits.items():
            found = [entries[file_key(shard.url)] for shard in shards]
            counts.add(datasets.SplitInfo(split, sum(e.size for e in found), sum(e.records for e in found)))
        size = sum(split.num_bytes for split in counts.values())
        features = builder.settled(splits).features
        infos[name] = datasets.DatasetInfo(features=features, splits=counts, download_size=size, dataset_size=size)
    data = DatasetCardData(dataset_info=before["dataset_info"]) if before.get("dataset_info") else DatasetCardData()
    infos.to_dataset_card_data(data)
    block = yaml.safe_dump({"dataset_info": data["dataset_info"]}, sort_keys=False, allow_unicode=True)
    if "\r\n" in text:
        block = block.replace("\n", "\r\n")
    if header is None:
        return f"---\n{block}---\n{text}"
    lines, replaced = _INFO_BLOCK.subn(lambda _: block, header[1], count=1)
    lines += block * (not replaced)
    if yaml.safe_load(lines) != {**before, **yaml.safe_load(block)}:
        raise ShardSafeError("The YAML header of README.md cannot be edited safely. Remove its dataset_info first.")
    return text[: header.start(1)] + lines + text[header.end(1) :]
