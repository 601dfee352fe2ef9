"""From names, `::` lists, brace ranges and globs to shards, with no request for each shard."""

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

from hf_shardsafe.errors import MissingFileError, ShardSafeError, redact
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.aliases import Aliases
from hf_shardsafe.storage.failures import AccessDeniedError, shown
from hf_shardsafe.storage.filesystem import open_filesystem, version_of
from hf_shardsafe.storage.hub import as_hub_url, is_on_hub, parse_hub, pin
from hf_shardsafe.storage.local import describe_local, with_slashes
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, protocol_of, split_folder
from hf_shardsafe.storage.split_archives import is_part, join_parts, parse_part

_CHAINED = re.compile(r"(zip|tar|gzip|bz2|xz|zstd|lz4|libarchive)://|(simplecache|filecache|blockcache|cached)::")
_RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?(\d{1,30}))?\}")


#: Up to this many files of a folder are asked for one by one, since the folder may hold millions.
_FEW = 4

#: A folder's entries by name, with None for a subfolder.
Entries = dict[str, Shard | None]


def expand(pattern: str, limits: Limits) -> list[str]:
    """The names that a pattern's `::` lists and brace ranges stand for. Globs are left as they are."""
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
    return _expand_braces(pattern, limits)


def _fewest_names(pattern: str) -> int:
    """At least how many names a brace pattern stands for, found without expanding it.

    If it has a comma, its ranges may be alternatives, so their lengths are not multiplied.
    """
    lengths = []
    for first, last, step in _RANGE.findall(pattern):
        lengths.append(abs(int(last) - int(first)) // max(int(step or 1), 1) + 1)
    return max(lengths, default=1) if "," in pattern else prod(lengths)


def _expand_braces(pattern: str, limits: Limits) -> list[str]:
    if _fewest_names(pattern) <= limits.brace_names:
        try:
            names = list(islice(braceexpand(pattern, escape=False), limits.brace_names + 1))
        except ValueError:  # unbalanced braces are part of the name
            return [pattern]
        if len(names) <= limits.brace_names:
            return names
    raise ShardSafeError(limits.refusal("brace_names", f"The number of names in '{redact(pattern)}'"))


def is_pattern(url: str) -> bool:
    return glob.has_magic(urlsplit(url).path if is_http(url) else url)


def count_hidden(path: str) -> int:
    """How many of a path's names are hidden. As in datasets, a match may have no more of them than its pattern."""
    *folders, name = path.split("/")
    hidden_folders = [folder for folder in folders if folder.startswith((".", "__")) and folder.strip(".")]
    return len(hidden_folders) + name.startswith(".")


def _absolute(pattern: str, base: str) -> str:
    pattern = pattern.removeprefix("file://")
    if "://" in pattern or "::" in pattern:
        return pattern
    pattern = os.path.expanduser(pattern)
    if os.path.isabs(pattern):
        return with_slashes(pattern)
    if "://" in base:
        return f"{base.rstrip('/')}/{pattern}"
    return with_slashes(os.path.normpath(os.path.join(os.path.abspath(base), pattern)))


def _glob_local(pattern: str) -> list[str]:
    """The local files that match a pattern. A broken link counts as a match, so that it is reported."""
    paths = glob.glob(pattern, recursive=True)
    return [with_slashes(path) for path in paths if os.path.isfile(path) or os.path.islink(path)]


class Lister:
    """Finds the files of one load. It remembers folders, so that looking for sidecars costs nothing more."""

    def __init__(self, storage: StorageConfig) -> None:
        self._storage = storage
        self._aliases = Aliases()
        self._commits: dict[tuple[str, str], str] = {}
        self._folders: dict[str, Entries | None] = {}

    def resolve(self, patterns: Iterable[str], base: str) -> list[Shard]:
        """The shards that the patterns name, in the patterns' order. Each one's matches are sorted.

        Relative patterns count from `base`. One that matches nothing is an error.
        """
        urls = []
        for given in patterns:
            given = os.fspath(given)
            has_braces_in_its_name = "{" in given and os.path.exists(_absolute(given, base))
            for pattern in [given] if has_braces_in_its_name else expand(given, self._storage.limits):
                url = as_hub_url(_absolute(pattern, base), self._storage)
                urls += self._glob(url) if is_pattern(url) and not os.path.isfile(url) else [url]
        return self.describe(urls)

    def _glob(self, pattern: str) -> list[str]:
        found = self._glob_remote(pattern) if "://" in pattern else _glob_local(pattern)
        most_hidden = count_hidden(pattern)
        found = [url for url in found if count_hidden(url) <= most_hidden]
        if not found:
            raise MissingFileError(f"Unable to find '{shown(pattern)}': the pattern matches no file.")
        return sorted(found)

    def _glob_remote(self, pattern: str) -> list[str]:
        try:
            infos = self._ask("glob", pattern, detail=True)
        except MissingFileError:
            return []
        except AccessDeniedError as error:
            if parse_hub(pattern):
                raise
            advice = "A pattern needs the right to list. Without it, name the files, as in shard-{000..127}.tar."
            raise AccessDeniedError(f"{error} {advice}") from None
        return [self._spell(pattern, name) for name, info in infos.items() if info["type"] == "file"]

    def _pin(self, url: str) -> str:
        return pin(url, self._storage, self._commits)

    def _ask(self, method: str, url: str, **options: Any) -> Any:
        """Call one of the file system's methods, and take no stale answer."""
        filesystem, path = open_filesystem(self._pin(url), self._storage)
        if parse_hub(url):  # a commit's listing cannot go stale
            options["expand_info"] = False  # or older releases of huggingface_hub list 50 files to a page
        else:
            filesystem.invalidate_cache()
        return RetryPolicy(url, self._storage.limits).run(lambda: getattr(filesystem, method)(path, **options))

    @staticmethod
    def _spell(pattern: str, name: str) -> str:
        """The URL of a file that a pattern matched, with the protocol and revision as the pattern spelled them."""
        if (asked := parse_hub(pattern)) and (found := parse_hub(f"hf://{name}")):
            return pattern.removesuffix(asked.path) + found.path
        _, chain, rest = pattern.partition("::")
        if "://" not in pattern.partition("::")[0]:
            return f"{pattern.rpartition('://')[0]}://{name.rpartition('://')[2].lstrip('/')}"
        return (name if "://" in name else f"{protocol_of(pattern)}://{name}") + chain + rest

    def describe(self, urls: Sequence[str]) -> list[Shard]:
        """Add sizes and versions, where the storage lists them, and make one shard of a split archive's parts."""
        neighbours = Counter(split_folder(url)[0] for url in urls if "://" in url)
        listed = [self._listed(url, neighbours) for url in urls]
        unlisted = [url for url, shard in zip(urls, listed, strict=True) if shard is None]
        with Session() as session:
            many_requests = sum("://" in url for url in unlisted) > _FEW
            asked = iter(session.each(self._files_named, unlisted, parallel=many_requests))
            shards = [file for shard in listed for file in ([shard] if shard else next(asked))]
            return self._aliases.added_to(join_parts(shards, session, self._storage))

    def _listed(self, url: str, neighbours: Counter[str]) -> Shard | None:
        """The file, if it can be described with no call of its own."""
        if is_http(url):
            return Shard(url)
        folder, name = split_folder(url)
        if is_on_hub(url) or neighbours[folder] > _FEW:
            return (self.folder(folder) or {}).get(name)
        return None

    def _files_named(self, url: str) -> list[Shard]:
        try:
            return [self._describe_one(url) if "://" in url else describe_local(url)]
        except MissingFileError:
            if len(parts := self._parts_named(url)) < 2:
                raise
            return parts

    def _parts_named(self, url: str) -> list[Shard]:
        """The parts of the split archive that `url` names as a whole, such as x.tar.aa and x.tar.ab for x.tar."""
        folder, whole = split_folder(url)
        names = (self.folder(folder) or {}) if "://" in url else glob.glob(f"{glob.escape(whole)}*", root_dir=folder)
        parts = [name for name in sorted(names) if (part := parse_part(name)) and part.whole == whole]
        return [file for name in parts if is_part(name) and (file := self.find(folder, name))]

    def _describe_one(self, url: str) -> Shard:
        info = self._ask("info", url)
        if info["type"] != "file":
            raise MissingFileError(f"'{redact(url)}' is not a file. For a folder, use a pattern such as FOLDER/*.")
        pinned = self._pin(url)
        return Shard(url, int(info["size"]), version_of(info), pinned if pinned != url else None)

    def folder(self, url: str) -> Entries | None:
        """A remote folder's entries. None where listing is not possible, or not allowed."""
        if is_http(url) or "::" in url:
            return None
        if url not in self._folders:
            self._folders[url] = self._list(url)
        return self._folders[url]

    def _list(self, folder: str) -> Entries | None:
        pinned = self._pin(folder).rstrip("/")
        try:
            infos = self._ask("ls", folder, detail=True)
        except MissingFileError:
            return {}
        except AccessDeniedError:
            return None
        entries: Entries = {}
        for info in infos:
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "file":
                location = f"{pinned}/{name}" if pinned != folder else None
                entries[name] = Shard(f"{folder}/{name}", int(info["size"]), version_of(info), location)
            else:
                entries[name] = None
        return entries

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
