"""Record counts that other tools leave beside their shards."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import yaml

from hf_shardsafe.errors import warn
from hf_shardsafe.storage.shard import split_folder

#: Never a shard, whatever a pattern matches.
_NOT_SHARDS = re.compile(r"\.(json|jsonl|parquet|idx|index|tfindex|md|txt|csv|ya?ml|py|sqlite|uuid|md5|sha256)$")
_KNOWN = re.compile(r"(_info|sizes|shardindex|.*_stats|dataset_info|features)\.json|.*\.(idx|tfindex|index)")

Counts = Iterator[tuple[str, Any]]


def is_sidecar(url: str) -> bool:
    return bool(_NOT_SHARDS.search(split_folder(url)[1]))


def without_known_sidecars(urls: Sequence[str], shards: Sequence[str]) -> list[str]:
    """Leave out only what is known to accompany `shards`, so that other data still decides a folder's format."""
    tables = {f"{stem(shard)}.parquet" for shard in shards}  # img2dataset's metadata
    return [url for url in urls if url not in tables and not _KNOWN.fullmatch(split_folder(url)[1])]


def stem(url: str) -> str:
    return url.rpartition(".")[0]


def _timm(document: Any) -> Counts:
    for split in document["splits"].values():
        yield from zip(split["filenames"], split["shard_lengths"], strict=True)


def _open_clip(document: Any) -> Counts:
    yield from document.items()


def _wids(document: Any) -> Counts:
    for shard in document["shardlist"]:
        yield shard["url"], shard["nsamples"]


def _energon(document: Any) -> Counts:
    yield from document["shard_counts"].items()


#: File name, reader, and how many folders above the shards it may lie.
FOLDER_SIDECARS: list[tuple[str, Callable[[Any], Counts], int]] = [
    ("_info.json", _timm, 0),
    ("sizes.json", _open_clip, 0),
    ("shardindex.json", _wids, 0),
    (".nv-meta/.info.json", _energon, 1),
    (".nv-meta/.info.yaml", _energon, 1),
]


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str) or not 0 <= int(value) < 1 << 48:
        raise ValueError(value)
    return int(value)


def read_counts(url: str, data: bytes, reader: Callable[[Any], Counts]) -> dict[str, int]:
    try:
        document = yaml.safe_load(data) if url.endswith(".yaml") else json.loads(data)
        return {str(name).removeprefix("./"): _count(count) for name, count in reader(document)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
        warn(f"{url} does not hold record counts in a known form, and is not used.")
        return {}


def read_stats(data: bytes | None) -> int | None:
    """The count in one of img2dataset's `_stats.json` files."""
    try:
        return _count(json.loads(data or b"")["successes"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
