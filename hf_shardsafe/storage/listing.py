"""From names and patterns to shards, with no request per shard."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from math import prod
from typing import Any
from urllib.parse import urlsplit

from braceexpand import braceexpand

from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.filesystem import open_filesystem, version_of
from hf_shardsafe.storage.hub import as_hub_url, parse_hub, pin
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.part_names import is_part, parse_part
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, protocol_of, split_folder
from hf_shardsafe.storage.split_archives import join_parts

_CHAINED = re.compile(r"(zip|tar|gzip|bz2|xz|zstd|lz4|libarchive)://|(simplecache|filecache|blockcache|cached)::")
_RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?(\d{1,30}))?\}")
_FEW = 4


def expand(pattern: str, limits: Limits) -> list[str]:
    """Apply `::` lists and brace ranges."""
    if pattern.lstrip().startswith("pipe:"):
        raise ShardSafeError(
            "pipe: URLs run a shell command, and are never run here. Give the shard's own URL instead "
            "(s3://, gs://, https://, hf:// or a path), with credentials in storage_options."
        )
    if _CHAINED.match(pattern):
        return [pattern]
    if len(parts := re.split(r"::(?![0-9a-fA-F:]*\])", pattern)) > 1:  # not inside an IPv6 address
        return [name for part in parts for name in expand(part, limits)]
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    most = limits.brace_names
    ranges = [
        abs(int(last) - int(first)) // max(int(step or 1), 1) + 1 for first, last, step in _RANGE.findall(pattern)
    ]
    try:
        if (max(ranges, default=1) if "," in pattern else prod(ranges)) <= most:
            names = list(islice(braceexpand(pattern, escape=False), most + 1))
            if len(names) <= most:
                return names
    except ValueError:  # unbalanced braces are part of the name
        return [pattern]
    raise ShardSafeError(limits.refusal("brace_names", f"The number of names in '{redact(pattern)}'"))


def _is_pattern(url: str) -> bool:
    return glob.has_magic(urlsplit(url).path if is_http(url) else url)


def _hidden_parts(path: str) -> int:
    *folders, name = path.split("/")
    return name.startswith(".") + sum(part.startswith((".", "__")) and part.strip(".") != "" for part in folders)


class Lister:
    """Lists for one load. It remembers folders, so that looking for sidecars costs nothing more."""

    def __init__(self, storage: StorageConfig) -> None:
        self._storage = storage
        self._commits: dict[tuple[str, str], str] = {}
        self._folders: dict[str, dict[str, Shard | None]] = {}

    def resolve(self, patterns: Iterable[str], base: str) -> list[Shard]:
        """Patterns keep their order and each one's matches are sorted. One that matches nothing is an error."""
        urls = []
        for given in patterns:
            for pattern in expand(os.fspath(given), self._storage.limits):
                pattern = pattern.removeprefix("file://")
                if "://" not in pattern and "::" not in pattern:
                    relative = not os.path.isabs(pattern := os.path.expanduser(pattern))
                    if relative and "://" in base:
                        pattern = f"{base.rstrip('/')}/{pattern}"
                    elif relative:
                        pattern = os.path.normpath(os.path.join(os.path.abspath(base), pattern))
                pattern = as_hub_url(pattern, self._storage)
                urls += self._glob(pattern) if _is_pattern(pattern) and not os.path.isfile(pattern) else [pattern]
        return self.describe(urls)

    def _glob(self, pattern: str) -> list[str]:
        if "://" not in pattern:
            found = [
                path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path) or os.path.islink(path)
            ]
        else:
            pinned = pin(pattern, self._storage, self._commits)
            filesystem, path = self._fresh_filesystem(pinned)
            try:
                infos = RetryPolicy(pattern, self._storage.limits).run(lambda: filesystem.glob(path, detail=True))
            except MissingFileError:
                infos = {}
            found = [self._spell(pattern, name) for name, info in infos.items() if info["type"] == "file"]
        hidden = _hidden_parts(pattern)
        found = [url for url in found if _hidden_parts(url) <= hidden] if glob.has_magic(pattern) else found
        if not found:
            raise MissingFileError(f"Unable to find '{printable(redact(pattern))}': the pattern matches no file.")
        return sorted(found)

    def _fresh_filesystem(self, url: str) -> tuple[Any, str]:
        filesystem, path = open_filesystem(url, self._storage)
        if not parse_hub(url):  # a commit's listing cannot go stale
            filesystem.invalidate_cache()
        return filesystem, path

    @staticmethod
    def _spell(pattern: str, name: str) -> str:
        """A match, spelled as its pattern was."""
        if (asked := parse_hub(pattern)) and (found := parse_hub(f"hf://{name}")):
            return pattern.removesuffix(asked.path) + found.path
        _, chain, rest = pattern.partition("::")
        if "://" not in pattern.partition("::")[0]:
            return f"{pattern.rpartition('://')[0]}://{name.rpartition('://')[2].lstrip('/')}"
        return (name if "://" in name else f"{protocol_of(pattern)}://{name}") + chain + rest

    def describe(self, urls: Sequence[str]) -> list[Shard]:
        """Add sizes and versions, where the storage lists them, and make one shard of a split archive's parts."""
        neighbours = Counter(split_folder(url)[0] for url in urls if "://" in url)
        shards = []
        for url in urls:
            try:
                shards.append(self._describe(url, neighbours[split_folder(url)[0]]))
            except MissingFileError:
                if len(parts := self._parts_named(url)) < 2:
                    raise
                shards += parts
        return join_parts(shards, self._storage)

    def _describe(self, url: str, neighbours: int) -> Shard:
        if "://" not in url:
            return describe_local(url)
        if is_http(url):
            return Shard(url)
        if "::" in url or not (parse_hub(url) or neighbours > _FEW):
            return self._describe_one(url)
        folder, name = split_folder(url)
        return (self.folder(folder) or {}).get(name) or self._describe_one(url)

    def _parts_named(self, url: str) -> list[Shard]:
        """The parts of the split archive that `url` names as a whole, such as x.tar.aa and x.tar.ab for x.tar."""
        folder, whole = split_folder(url)
        names = (self.folder(folder) or {}) if "://" in url else glob.glob(f"{glob.escape(whole)}*", root_dir=folder)
        parts = [name for name in sorted(names) if (part := parse_part(name)) and part.whole == whole]
        return [file for name in parts if is_part(name) and (file := self.find(folder, name))]

    def _describe_one(self, url: str) -> Shard:
        pinned = pin(url, self._storage, self._commits)
        filesystem, path = self._fresh_filesystem(pinned)
        info = RetryPolicy(url, self._storage.limits).run(lambda: filesystem.info(path))
        if info["type"] != "file":
            raise MissingFileError(f"'{redact(url)}' is not a file. For a folder, use a pattern such as FOLDER/*.tar.")
        return Shard(url, int(info["size"]), version_of(info), pinned if pinned != url else None)

    def folder(self, url: str) -> dict[str, Shard | None] | None:
        """A remote folder's entries by name, with None for a subfolder. None where listing is not possible."""
        if is_http(url) or "::" in url:
            return None
        if url not in self._folders:
            pinned = pin(url, self._storage, self._commits).rstrip("/")
            filesystem, path = self._fresh_filesystem(pinned)
            try:
                infos = RetryPolicy(url, self._storage.limits).run(lambda: filesystem.ls(path, detail=True))
            except MissingFileError:
                infos = []
            except PermissionError:
                return None
            entries: dict[str, Shard | None] = {}
            for info in infos:
                name = info["name"].rstrip("/").rpartition("/")[2]
                fixed = f"{pinned}/{name}" if pinned != url else None
                is_file = info["type"] == "file"
                entries[name] = Shard(f"{url}/{name}", int(info["size"]), version_of(info), fixed) if is_file else None
            self._folders[url] = entries
        return self._folders[url]

    def find(self, folder: str, relative: str) -> Shard | None:
        """A file that may lie under `folder`. Where nothing can be listed, only reading it will tell."""
        url = f"{folder}/{relative}"
        if "://" not in url:
            return describe_local(url) if os.path.isfile(url) else None
        first, _, rest = relative.partition("/")
        if (entries := self.folder(folder)) is None:
            return None if "::" in url else Shard(url)
        if rest:
            return self.find(f"{folder}/{first}", rest) if first in entries else None
        return entries.get(first)
