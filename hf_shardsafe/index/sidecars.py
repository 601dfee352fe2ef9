"""Record counts that other tools leave beside their shards."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from hf_shardsafe.errors import warn
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder

#: Never a shard, whatever a pattern matches.
_NOT_SHARDS = re.compile(r"\.(json|jsonl|parquet|idx|index|tfindex|md|txt|csv|ya?ml|py|sqlite|uuid|md5|sha256)$")
_KNOWN = re.compile(r"(_?info|sizes|shardindex|.*_stats|dataset_info|features)\.json|.*\.(idx|tfindex|index)")
_DALI_HEADER = re.compile(rb"v1\.\d+ (\d{1,14})\r?\n")
_DALI_HEADER_BYTES = 64

Counts = Iterator[tuple[str, object]]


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


class FolderSidecar(NamedTuple):
    """A file that states the counts of a folder's shards."""

    name: str
    reader: Callable[[Any], Counts]
    #: How many folders above the shards it may lie.
    height: int = 0
    #: Whether it is used even where the shards are few enough to scan. That choice shapes a shuffle's order.
    precedes_a_scan: bool = True
    #: Whether other programs use the name too, so that other content is nothing to warn of.
    has_common_name: bool = False


class CountSidecar(NamedTuple):
    """A file beside each shard that states its count."""

    suffix: str
    precedes_a_scan: bool


FOLDER_SIDECARS = [
    FolderSidecar("_info.json", _timm),
    FolderSidecar("sizes.json", _open_clip),
    FolderSidecar("shardindex.json", _wids),
    FolderSidecar(".nv-meta/.info.json", _energon, height=1),
    FolderSidecar(".nv-meta/.info.yaml", _energon, height=1),
    FolderSidecar("info.json", _timm, precedes_a_scan=False, has_common_name=True),
]
COUNT_SIDECARS = [CountSidecar("_stats.json", precedes_a_scan=True), CountSidecar(".idx", precedes_a_scan=False)]


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str) or not 0 <= int(value) < 1 << 48:
        raise ValueError(value)
    return int(value)


def read_counts(url: str, data: bytes, sidecar: FolderSidecar) -> dict[str, int]:
    try:
        document = yaml.safe_load(data) if url.endswith(".yaml") else json.loads(data)
        return {str(name).removeprefix("./"): _count(count) for name, count in sidecar.reader(document)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
        if not sidecar.has_common_name:
            warn(f"{url} does not hold record counts in a known form, and is not used.")
        return {}


def read_stated_count(session: Session, storage: StorageConfig, file: Shard) -> int | None:
    """The count in one of img2dataset's `_stats.json` files, or in the first line of DALI's `.idx` of a tar."""
    if file.name.endswith(".idx"):
        match = _DALI_HEADER.match(session.read_if_present(file, storage, _DALI_HEADER_BYTES) or b"")
        return int(match[1]) if match else None
    data = session.read_if_present(file, storage)
    try:
        return _count(json.loads(data or b"")["successes"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
