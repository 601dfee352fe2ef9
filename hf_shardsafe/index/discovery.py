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

from hf_shardsafe.errors import MissingFileError, StaleIndexError, redact, warn
from hf_shardsafe.formats.base import Format
from hf_shardsafe.index.entry import ShardIndex, fingerprint
from hf_shardsafe.index.manifest import FOLDER, MANIFEST, decode_index
from hf_shardsafe.index.sidecars import FOLDER_SIDECARS, read_counts, read_stats, stem
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, split_folder

Level = Literal["offsets", "counts", "bytes"]

_FINGERPRINTS_AT_LOAD = 1024
_INFLATE_COST = 4


@dataclass
class IndexInfo:
    """What is published, by shard number. Per-shard sidecars are only located here, and read when needed."""

    level: Level
    entries: dict[int, ShardIndex] = field(default_factory=dict)
    counts: dict[int, tuple[int, str]] = field(default_factory=dict)
    stats: dict[int, Shard] = field(default_factory=dict)
    offset_lists: dict[int, Shard] = field(default_factory=dict)


class Discovery:
    def __init__(
        self, session: Session, storage: StorageConfig, lister: Lister, shards: Sequence[Shard], shard_format: Format
    ) -> None:
        self._session, self._storage, self._lister = session, storage, lister
        self._shards, self._shard_format = shards, shard_format
        self._remote = not all(shard.is_local for shard in shards)
        self._folders: dict[str, list[int]] = defaultdict(list)
        for number, shard in enumerate(shards):
            self._folders[split_folder(shard.url)[0]].append(number)

    def choose(self, option: str, typical_size: int, compressed: bool, skipping: bool) -> IndexInfo:
        """`typical_size` stands in for the sizes that a list of links does not give."""
        if option == "off":
            return IndexInfo("bytes")
        entries = self.published(None if option in ("auto", "build") else option)
        rest = [number for number in range(len(self._shards)) if number not in entries]
        if not rest or option == "build":
            return IndexInfo("offsets", entries)
        if lists := self._beside_each(rest, self._shard_format.offset_sidecars):
            return IndexInfo("offsets", entries, offset_lists=lists)
        # A count cannot say which records damage has taken, so it is of no use when skipping.
        if not skipping and (counted := self._counted(rest)):
            return replace(counted, entries=entries)
        limits, sizes = self._storage.limits, (self._shards[number].size for number in rest)
        unscanned = sum(typical_size if size is None else size for size in sizes)
        if self._remote:
            small = unscanned <= limits.remote_scan_bytes
        else:
            small = unscanned * (_INFLATE_COST if compressed else 1) <= limits.local_scan_bytes
        if entries and not small:
            warn(f"The index lacks {len(rest)} of the shards, so it is not used. Run `hf-shardsafe index` again.")
        return IndexInfo("offsets", entries) if small else IndexInfo("bytes")

    def _counted(self, numbers: list[int]) -> IndexInfo | None:
        if (counts := self._folder_counts()).keys() >= set(numbers):
            return IndexInfo("counts", counts=counts)
        stats = self._beside_each(numbers, ("_stats.json",))
        return (
            IndexInfo("counts", stats=stats)
            if stats and read_stats(self._read(stats[numbers[0]])) is not None
            else None
        )

    def _read(self, file: Shard | None) -> bytes | None:
        return file and self._session.read_if_present(file, self._storage)

    def manifest(self, folder: str, relative: str) -> Mapping[str, ShardIndex] | None:
        if (data := self._read(self._lister.find(folder, relative + MANIFEST))) is None:
            return None
        try:
            return decode_index(data, self._shard_format.name, lambda name: self._lister.find(folder, relative + name))
        except StaleIndexError as error:
            warn(f"The index in {folder}/{relative} is not used: {error}. Run `hf-shardsafe index` again.")
            return {}

    def _named_index(self, place: str) -> Mapping[str, ShardIndex]:
        folder = place.removesuffix(MANIFEST).rstrip("/")
        for relative in ("", f"{FOLDER}/"):
            if (index := self.manifest(folder, relative)) is not None:
                return index
        raise MissingFileError(
            f"No index at '{redact(place)}'. Write one with `hf-shardsafe index SOURCE --output PLACE`, "
            'or pass index="auto", "build" or "off".'
        )

    def listed(self, place: str | None) -> dict[int, ShardIndex]:
        """The entries that an index holds under the shards' names, fresh or not."""
        if place is None:
            found = self._session.each(lambda f: self.manifest(f, f"{FOLDER}/"), self._folders, parallel=self._remote)
            indexes = dict(zip(self._folders, found, strict=True))
        else:
            indexes = dict.fromkeys(self._folders, self._named_index(place))
        entries = {}
        for folder, numbers in self._folders.items():
            if index := indexes[folder]:
                parts = folder.split("/")
                prefixes = ["".join(f"{part}/" for part in parts[depth:]) for depth in range(len(parts) + 1)]
                for number in numbers:
                    names = (prefix + self._shards[number].name for prefix in prefixes)
                    if entry := next((index[name] for name in names if name in index), None):
                        entries[number] = entry
        return entries

    def published(self, place: str | None) -> dict[int, ShardIndex]:
        entries = self.listed(place)
        thorough = len(entries) <= _FINGERPRINTS_AT_LOAD
        stale = [number for number, entry in entries.items() if not self._fresh(self._shards[number], entry, thorough)]
        if stale:
            warn(
                f"The index is stale for {len(stale)} changed shard(s), such as {self._shards[stale[0]].url}, "
                "and is not used for them. Run `hf-shardsafe index` again."
            )
        for number in stale:
            del entries[number]
        return entries

    def _fresh(self, shard: Shard, entry: ShardIndex, thorough: bool) -> bool:
        """Whatever passes here is checked again as it is read."""
        if shard.size not in (None, entry.size):
            return False
        versions = {shard.version or "", entry.version or ""}
        if all(version.startswith("sha256:") for version in versions):
            return len(versions) == 1
        if shard.is_local and entry.fingerprint and thorough:
            with closing(self._session.open(shard, self._storage)) as file:
                return fingerprint(file, entry.size) == entry.fingerprint
        return True

    def _folder_counts(self) -> dict[int, tuple[int, str]]:
        counts: dict[int, tuple[int, str]] = {}
        for folder, numbers in self._folders.items():
            parent, _, last = folder.rpartition("/")
            places = [(folder, "")] + [(parent, f"{last}/")] * (not parent.endswith(":/") and not is_http(folder))
            if folder.startswith("hf://") and folder.count("/") <= 4:  # a repo's root has no parent
                del places[1:]
            candidates = [
                (file, reader, prefix)
                for name, reader, height in FOLDER_SIDECARS
                for place, prefix in places[: height + 1]
                if (file := self._lister.find(place, name))
            ]
            contents = self._session.each(lambda found: self._read(found[0]), candidates, parallel=self._remote)
            for (file, reader, prefix), data in zip(candidates, contents, strict=True):
                listed = read_counts(file.url, data, reader) if data else {}
                listed |= {name.removeprefix(f"{folder}/"): count for name, count in listed.items()}
                for number in numbers:
                    if (count := listed.get(prefix + self._shards[number].name)) is not None:
                        counts.setdefault(number, (count, file.url))
            if numbers[0] not in counts:  # counts for only some folders are of no use
                break
        return counts

    def _beside_each(self, numbers: list[int], suffixes: Sequence[str]) -> dict[int, Shard]:
        """A sidecar for every shard, named after it or after its stem. The first shard shows the way."""

        def find(number: int, suffix: str, whole_name: bool) -> Shard | None:
            folder, name = split_folder(self._shards[number].url)
            return self._lister.find(folder, (name if whole_name else stem(name)) + suffix)

        for suffix in suffixes:
            for whole_name in (True, False) if suffix.startswith(".") else (False,):
                first = find(numbers[0], suffix, whole_name)
                if first and (first.size is not None or self._read(first) is not None):
                    found = {number: file for number in numbers if (file := find(number, suffix, whole_name))}
                    if len({file.url for file in found.values()}) == len(numbers):
                        return found
        return {}
