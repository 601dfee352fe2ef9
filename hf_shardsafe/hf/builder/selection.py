"""Which of the listed files are shards. Whatever may be one, and is left out, is named."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hf_shardsafe import compat
from hf_shardsafe.errors import MissingFileError, ShardError, printable, redact
from hf_shardsafe.formats.base import HEAD_BYTES, Format
from hf_shardsafe.formats.compression import SUFFIXES
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.formats.tar.layout import Finding
from hf_shardsafe.formats.tfrecord.format import TFRecords
from hf_shardsafe.index.sidecars import is_sidecar
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder
from hf_shardsafe.storage.split_archives import is_part, parse_part

#: Each format by the name of its builder.
FORMATS: dict[str, Format] = {"webdataset": Tar(), "tfrecord": TFRecords()}

_COMPRESSION = re.compile(rf"\.({'|'.join(SUFFIXES)})$")
_OTHER_FILES = re.compile(
    r"(\.(tsv|ndjson|xml|html?|pdf|svg|arrow|np[yz]|log|lock|toml|sh|ipynb|sha1|sha512|sig|asc|crc)"
    r"|^(LICEN[CS]E|README|NOTICE|\w+SUMS|_SUCCESS))$",
    re.IGNORECASE,
)
_ARCHIVE_IN_NAME = re.compile(r"\.(tar|tgz|tfrecords?)[._-]", re.IGNORECASE)
_COPIES = re.compile(r"[._-](bak|backup|old|orig|te?mp|part|partial|incomplete|(cr)?download|aria2)$", re.IGNORECASE)
_MOST_LOOKS = 8


def format_of(url: str) -> str | None:
    """The builder for a file, if its name tells."""
    name = split_folder(url)[1]
    named = next((builder for builder, its in FORMATS.items() if its.file_names.search(name)), None)
    return named or ("webdataset" if is_part(url) else None)


def is_zip(url: str) -> bool:
    return split_folder(url)[1].lower().endswith(".zip")


def some_of(urls: Sequence[str]) -> str:
    """The first name, and how many more there are."""
    return f"'{urls[0]}'" + (f" and {len(urls) - 1:,} more" if len(urls) > 1 else "")


def repeated_shards(split: str, shards: Sequence[Shard]) -> Finding | None:
    counts = Counter(os.path.normpath(shard.url) if shard.is_local else shard.location for shard in shards)
    repeated = [url for url, count in counts.items() if count > 1]
    if not repeated:
        return None
    message = (
        f"The split '{split}' names {some_of(repeated)} more than once, so {len(shards) - len(counts):,} of "
        f"its {len(shards):,} shards repeat records. Look for patterns or ranges that overlap. "
        "To repeat data on purpose, use repeat() or interleave_datasets()."
    )
    return Finding("repeated", message)


def _is_manifest(url: str) -> bool:
    return is_sidecar(_COMPRESSION.sub("", split_folder(url)[1]))


def is_never_a_shard(url: str) -> bool:
    name = _COMPRESSION.sub("", split_folder(url)[1])
    is_media = name.rpartition(".")[2].lower() in compat.MEDIA_BY_EXTENSION
    return is_media or is_sidecar(name) or bool(_OTHER_FILES.search(name))


class ChoosesShards(Protocol):
    """Picks one format's shards among listed files. `findings` names those that were left out."""

    findings: list[Finding]

    def from_patterns(self, files: list[Shard]) -> list[Shard]: ...

    def from_folder(self, splits: Mapping[str, Sequence[str]], *, whole_folder: bool) -> dict[str, list[Shard]]: ...


@dataclass
class Selection:
    """The choice of one load's shards, and what the user should hear of it."""

    shard_format: Format
    lister: Lister
    storage: StorageConfig
    findings: list[Finding] = field(default_factory=list)
    _looks: dict[str, bool] = field(default_factory=dict)

    def from_patterns(self, files: list[Shard]) -> list[Shard]:
        """The user chose these, so a file is a shard whatever its name, unless that says it is something else."""
        if any(self._is_named(file.url) for file in files):
            self._leave_out([file.url for file in files if is_zip(file.url)], "zip archives are not read")
            return [file for file in files if not (is_zip(file.url) or is_never_a_shard(file.url))]
        shards = [file for file in files if not _is_manifest(file.url)]
        if files and not shards:
            raise MissingFileError(
                printable(f"data_files names no shard, only files such as '{redact(files[0].url)}'.")
            )
        return shards

    def from_folder(self, splits: Mapping[str, Sequence[str]], *, whole_folder: bool) -> dict[str, list[Shard]]:
        """A folder, or a card's patterns, may hold anything beside the shards."""
        any_named = any(self._is_named(url) for urls in splits.values() for url in urls)
        chosen = {}
        for split, urls in splits.items():
            if any(map(self._is_named, urls)):
                chosen[split] = self._among_others(urls)
            elif urls and any_named and whole_folder:
                self._leave_out(urls, f"the split '{split}' has no {self.shard_format.name} shard")
            else:
                chosen[split] = self.from_patterns(self.lister.describe(urls))
        if whole_folder:
            self._check_neighbours(splits)
        return chosen

    def _check_neighbours(self, splits: Mapping[str, Sequence[str]]) -> None:
        """`datasets` passes over files with an unknown extension, or with no split's name where others have one."""
        listed = {url for urls in splits.values() for url in urls}
        for folder in sorted({split_folder(url)[0] for url in listed if self._is_named(url)}):
            urls = (f"{folder}/{name}" for name in self._file_names(folder) if not name.startswith("."))
            unlisted = [url for url in urls if url not in listed and not is_never_a_shard(url)]
            named = [url for url in unlisted if format_of(url)]
            self._leave_out(named, "other files are named for a split, such as train or test, and these are not")
            unnamed = [url for url in unlisted if not format_of(url) and self._may_be_a_shard(url)]
            self._leave_out(unnamed, f"the names do not end in {self.shard_format.suffix}")

    def _is_named(self, url: str) -> bool:
        builder = format_of(url)
        return builder is not None and FORMATS[builder].name == self.shard_format.name

    def _among_others(self, urls: Sequence[str]) -> list[Shard]:
        # x.tar.md is a part if it follows x.tar.mc, which is only known once the parts are joined.
        files = self.lister.describe([url for url in urls if parse_part(url) or not is_never_a_shard(url)])
        shards, doubtful, zips = [], [], []
        for file in files:
            if self._is_named(file.url):
                shards.append(file)
            elif is_zip(file.url):
                zips.append(file.url)
            elif is_never_a_shard(file.url):
                continue
            elif _ARCHIVE_IN_NAME.search(file.name):  # such as x.tar.v2, which stock reads
                if not _COPIES.search(file.name) and self._has_format(file.url):
                    shards.append(file)
                else:
                    doubtful.append(file.url)
            elif format_of(file.url) or self._may_be_a_shard(file.url):
                doubtful.append(file.url)
        self._leave_out(zips, "zip archives are not read")
        self._leave_out(doubtful, f"the names do not end in {self.shard_format.suffix}")
        return shards

    def _may_be_a_shard(self, url: str) -> bool:
        return self._has_format(url) is not False

    def _has_format(self, url: str) -> bool | None:
        """By its first bytes. One look serves for all names that differ only in digits. None after too many looks."""
        series = re.sub(r"\d+", "0", split_folder(url)[1])
        if series not in self._looks and len(self._looks) < _MOST_LOOKS:
            with Session() as session:
                raw = session.open(self.lister.describe([url])[0], self.storage)
                try:
                    with self.shard_format.opened(raw) as file:
                        self._looks[series] = self.shard_format.recognises(file.read(0, HEAD_BYTES))
                except (ShardError, ImportError):
                    return None
        return self._looks.get(series)

    def _file_names(self, folder: str) -> Iterable[str]:
        if "://" in folder:
            return sorted(name for name, file in (self.lister.folder(folder) or {}).items() if file)
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if entry.is_file())

    def _leave_out(self, urls: Sequence[str], why: str) -> None:
        if urls:
            message = f"Left out {some_of(urls)}: {why}. To choose the files yourself, pass data_files=."
            self.findings.append(Finding("left_out", message))
