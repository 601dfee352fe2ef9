"""Choosing how much is known of a list of shards.

Ranks that chose differently would lose records, so only shared inputs count: the options, the listing and
published files. What this machine has cached never does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hf_shardsafe.errors import MissingFileError, StaleIndexError, redact, warn
from hf_shardsafe.formats.base import Format, KeySplit
from hf_shardsafe.index.columns import FileOfEach
from hf_shardsafe.index.entry import ShardIndex, fingerprint
from hf_shardsafe.index.manifest import FOLDER, MANIFEST, Entries, Manifest, decode_index
from hf_shardsafe.index.sidecars import (
    COUNT_SIDECARS,
    FOLDER_SIDECARS,
    FolderSidecar,
    read_counts,
    read_stated_count,
    stem,
)
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, split_folder

Level = Literal["offsets", "counts", "bytes"]

_FINGERPRINTS_AT_LOAD = 16
_INFLATE_COST = 4


@dataclass
class IndexInfo:
    """What is published, by shard number. Per-shard sidecars are only located here, and read when needed."""

    level: Level
    #: The published entries that are used.
    entries: Entries = field(default_factory=Entries.of)
    #: Counts from other tools, each with the file that states it.
    counts: dict[int, tuple[int, str]] = field(default_factory=dict)
    #: Files that state one shard's count, and files that list its offsets.
    stats: Mapping[int, Shard] = field(default_factory=dict)
    offset_lists: Mapping[int, Shard] = field(default_factory=dict)
    #: All that the index holds under the shards' names, even if it is stale or not used.
    listed: Entries = field(default_factory=Entries.of)
    #: The shards whose fingerprints were compared at load. The others are when they are first opened.
    fingerprinted: frozenset[int] = frozenset()
    #: The key rule to read with.
    key_split: KeySplit = "first"


def matches_fingerprint(session: Session, storage: StorageConfig, shard: Shard, entry: ShardIndex) -> bool:
    """Whether a shard still has its entry's fingerprint. True also where that cannot be told cheaply."""
    if not shard.is_local or not entry.fingerprint:
        return True
    with closing(session.open(shard, storage)) as file:
        return fingerprint(file, entry.size) == entry.fingerprint


def _agrees_with_listing(shard: Shard, size: int, version: str | None) -> bool:
    """Whether an indexed size and version fit the listed shard.

    Only a hash of the content survives a copy, so other kinds of version are not compared.
    """
    versions = {shard.version or "", version or ""}
    both_are_hashes = all(one.startswith("sha256:") for one in versions)
    return shard.size in (None, size) and (len(versions) == 1 or not both_are_hashes)


def may_scan(size: int, limits: Limits, *, remote: bool, compressed: bool) -> bool:
    """Whether shards of so many bytes in all may be read ahead of training, unasked."""
    if remote:
        return size <= limits.remote_scan_bytes
    return size * (_INFLATE_COST if compressed else 1) <= limits.local_scan_bytes


class Discovery:
    """Looks for an index, and then for other tools' sidecars, beside `shards`."""

    def __init__(
        self, session: Session, storage: StorageConfig, lister: Lister, shards: Sequence[Shard], shard_format: Format
    ) -> None:
        self._session, self._storage, self._lister = session, storage, lister
        self._shards, self._shard_format = shards, shard_format
        self._remote = not all(shard.is_local for shard in shards)
        self._folders: dict[str, list[int]] = defaultdict(list)
        for number, shard in enumerate(shards):
            self._folders[split_folder(shard.url)[0]].append(number)

    def choose(
        self, option: str, typical_size: int, compressed: bool, skipping: bool, key_split: KeySplit | None = None
    ) -> IndexInfo:
        """What is known of the shards, and the level to read them at. `option` is the user's `index=`.

        `typical_size` stands in for the sizes that a list of links does not give. With no `key_split`, the rule that
        the index was made with is taken.
        """
        if option == "off":
            return IndexInfo("bytes", key_split=key_split or "first")
        known = self._published(None if option in ("auto", "build") else option, key_split)
        rest = np.setdiff1d(np.arange(len(self._shards)), known.entries.numbers, assume_unique=True).tolist()
        if not rest or option == "build":
            return known
        if lists := self._beside_each(rest, self._shard_format.offset_sidecars):
            return replace(known, offset_lists=lists)
        small = self._is_small(rest, typical_size, compressed)
        # A count cannot say which records damage has taken, and other tools end a key at the first dot.
        if not skipping and known.key_split == "first" and (counted := self.counted(rest, small)):
            return replace(known, level="counts", counts=counted.counts, stats=counted.stats)
        if small:
            return known
        if known.entries:
            warn(f"The index lacks {len(rest)} of the shards, so it is not used. Run `hf-shardsafe index` again.")
        return replace(known, level="bytes", entries=Entries.of())

    def _is_small(self, numbers: list[int], typical_size: int, compressed: bool) -> bool:
        """Whether these shards may be scanned unasked."""
        sizes = (self._shards[number].size for number in numbers)
        total = sum(typical_size if size is None else size for size in sizes)
        return may_scan(total, self._storage.limits, remote=self._remote, compressed=compressed)

    def counted(self, numbers: list[int], can_scan: bool = False) -> IndexInfo | None:
        """Other tools' counts, if they cover all of these shards."""
        of_folders = [sidecar for sidecar in FOLDER_SIDECARS if sidecar.precedes_a_scan or not can_scan]
        if (counts := self._folder_counts(of_folders)).keys() >= set(numbers):
            return IndexInfo("counts", counts=counts)
        for sidecar in COUNT_SIDECARS:
            stats = self._beside_each(numbers, [sidecar.suffix]) if sidecar.precedes_a_scan or not can_scan else {}
            if stats and read_stated_count(self._session, self._storage, stats[numbers[0]]) is not None:
                return IndexInfo("counts", stats=stats)
        return None

    def _read(self, file: Shard | None) -> bytes | None:
        return file and self._session.read_if_present(file, self._storage)

    def manifest(self, folder: str, relative: str) -> Manifest | None:
        """The index at `relative` under `folder`. None if there is none, and an empty one if it cannot be used."""
        if (data := self._read(self._lister.find(folder, relative + MANIFEST))) is None:
            return None
        try:
            return decode_index(data, self._shard_format.name, lambda name: self._lister.find(folder, relative + name))
        except StaleIndexError as error:
            warn(f"The index in {folder}/{relative} is not used: {error}. Run `hf-shardsafe index` again.")
            return Manifest.empty()

    def _named_index(self, place: str) -> Manifest:
        folder = place.removesuffix(MANIFEST).rstrip("/")
        for relative in ("", f"{FOLDER}/"):
            if (index := self.manifest(folder, relative)) is not None:
                return index
        raise MissingFileError(
            f"No index at '{redact(place)}'. Write one with `hf-shardsafe index SOURCE --output PLACE`, "
            'or pass index="auto", "build" or "off".'
        )

    def listed(self, place: str | None) -> Entries:
        """The entries that an index holds under the shards' names, fresh or not."""
        if place is not None:
            index = self._named_index(place)
            rows = {number: row for folder in self._folders for number, row in self._rows(index, folder).items()}
            return Entries.of([(index, rows)])
        found = self._session.each(lambda f: self.manifest(f, f"{FOLDER}/"), self._folders, parallel=self._remote)
        indexes = zip(self._folders, found, strict=True)
        return Entries.of([(index, self._rows(index, folder)) for folder, index in indexes if index])

    def _rows(self, index: Manifest, folder: str) -> dict[int, int]:
        """The index's row for each shard of a folder: the one whose name is the longest end of the shard's path."""
        parts, rows = folder.split("/"), {}
        prefixes = ["".join(f"{part}/" for part in parts[depth:]) for depth in range(len(parts) + 1)]
        for number in self._folders[folder]:
            name = self._shards[number].name
            for prefix in prefixes:
                if (row := index.rows.get(prefix + name)) is not None:
                    rows[number] = row
                    break
        return rows

    def _published(self, place: str | None, key_split: KeySplit | None) -> IndexInfo:
        entries = listed = self.listed(place)
        key_split = key_split or (entries[next(iter(entries))].key_split if entries else "first")
        if not (same_rule := entries.having("key_split", key_split)).all():
            warn(
                f"The index of {(~same_rule).sum()} shard(s) was not made with key_split={key_split!r}, and is not "
                f"used for them. Run `hf-shardsafe index --key-split {key_split}`."
            )
        entries, fingerprinted = self._fresh(entries.only(same_rule))
        return IndexInfo("offsets", entries, listed=listed, fingerprinted=fingerprinted, key_split=key_split)

    def _fresh(self, entries: Entries) -> tuple[Entries, frozenset[int]]:
        """The entries that still fit their shards, and the numbers of the shards whose fingerprints were compared.

        An entry that passes here is checked again as its shard is read.
        """
        stale, touched = [], []
        for number, size, version in zip(entries, entries.column("size"), entries.column("version"), strict=True):
            if not _agrees_with_listing(shard := self._shards[number], size, version):
                stale.append(number)
            elif shard.version != version:
                touched.append(number)
        # A fingerprint takes 16 reads, so only a few are compared now, while a stale count can still be put right.
        suspects = next((some for some in (list(entries), touched) if len(some) <= _FINGERPRINTS_AT_LOAD), [])
        for number in sorted(set(suspects).difference(stale)):
            if not matches_fingerprint(self._session, self._storage, self._shards[number], entries[number]):
                stale.append(number)
        if stale:
            warn(
                f"The index is stale for {len(stale)} changed shard(s), such as {self._shards[min(stale)].url}, "
                "and is not used for them. Run `hf-shardsafe index` again."
            )
        return entries.only(~np.isin(entries.numbers, stale)), frozenset(suspects)

    def _folder_counts(self, sidecars: list[FolderSidecar]) -> dict[int, tuple[int, str]]:
        counts: dict[int, tuple[int, str]] = {}
        for folder, numbers in self._folders.items():
            candidates = [
                (file, sidecar, prefix)
                for sidecar in sidecars
                for place, prefix in _places(folder)[: sidecar.height + 1]
                if (file := self._lister.find(place, sidecar.name))
            ]
            contents = self._session.each(lambda found: self._read(found[0]), candidates, parallel=self._remote)
            for (file, sidecar, prefix), data in zip(candidates, contents, strict=True):
                listed = read_counts(file.url, data, sidecar) if data else {}
                listed |= {name.removeprefix(f"{folder}/"): count for name, count in listed.items()}
                for number in numbers:
                    if (count := listed.get(prefix + self._shards[number].name)) is not None:
                        counts.setdefault(number, (count, file.url))
            if numbers[0] not in counts:  # counts for only some folders are of no use
                break
        return counts

    def _beside_each(self, numbers: list[int], suffixes: Sequence[str]) -> Mapping[int, Shard]:
        """A sidecar for every shard, or none at all. All are named as the first shard's is: after it, or its stem."""

        def find(number: int, suffix: str, whole_name: bool) -> Shard | None:
            folder, name = split_folder(self._shards[number].url)
            return self._lister.find(folder, (name if whole_name else stem(name)) + suffix)

        for suffix in suffixes:
            for whole_name in (True, False) if suffix.startswith(".") else (False,):
                first = find(numbers[0], suffix, whole_name)
                if first and (first.size is not None or self._read(first) is not None):
                    found = {number: file for number in numbers if (file := find(number, suffix, whole_name))}
                    if len({file.url for file in found.values()}) == len(numbers):
                        return FileOfEach(found)
        return {}


def _places(folder: str) -> list[tuple[str, str]]:
    """The folder and then its parent, if that can be looked at, each with the way from there to the shards."""
    parent, _, last = folder.rpartition("/")
    is_repo_root = folder.startswith("hf://") and folder.count("/") <= 4
    if is_repo_root or parent.endswith(":/") or is_http(folder):
        return [(folder, "")]
    return [(folder, ""), (parent, f"{last}/")]
