"""The folder that `write`, `pack` and `repack` fill: even shards, their index and a card, all or nothing."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import yaml
from huggingface_hub import DatasetCardData

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.errors import ShardSafeError, printable, warn
from hf_shardsafe.formats.base import Format, KeySplit, ParseOptions, Record
from hf_shardsafe.index.manifest import FOLDER
from hf_shardsafe.storage.atomic import write_atomically
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables.indexer import Indexer, table_files
from hf_shardsafe.tables.small_fields import SmallFields
from hf_shardsafe.writing.spool import ShardSizing, Spool, cut_into_shards

_WORK_SUFFIX = ".shardsafe-partial"


class MergedRecordsError(ShardSafeError):
    """The shards read back with fewer records than were written, because neighbours have one key."""


@dataclass(frozen=True)
class Written:
    """What was written: the `folder`, the number of `records` in each split, and the paths of the `shards`."""

    folder: str
    records: dict[str, int]
    shards: list[str] = field(repr=False)


class OutputFolder:
    """Everything is made in a hidden work folder, and takes its final name once it has been read back.

    with OutputFolder("out", Tar(), storage, ShardSizing(shards=4)) as output:
        output.add_split("train", [output.spool(records)])
        output.finish()
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        shard_format: Format,
        storage: StorageConfig,
        sizing: ShardSizing,
        *,
        overwrite: bool = False,
    ) -> None:
        if "://" in os.fspath(folder):
            raise ShardSafeError("The output must be a local folder that is new or empty. Upload it afterwards.")
        self.path = Path(folder).expanduser().resolve()
        self._shard_format, self._storage, self._sizing = shard_format, storage, sizing
        self._overwrite = overwrite
        self._shards: dict[str, list[Path]] = {}
        self._records: dict[str, int] = {}
        self._check_vacant()
        # A mount point or a working directory cannot be swapped for another folder, so it is filled from inside.
        self._in_place = self.path.is_dir() and (
            os.path.ismount(self.path) or self.path == Path.cwd() or not os.access(self.path.parent, os.W_OK)
        )
        #: Every process that writes to this output has a folder of its own in here.
        self.work = (self.path if self._in_place else self.path.parent) / f".{self.path.name}{_WORK_SUFFIX}"
        self.scratch = self.work / uuid.uuid4().hex
        self._draft = self.scratch / "output"

    def __enter__(self) -> OutputFolder:
        self._draft.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        ended = self.scratch
        with suppress(OSError):  # under its old name, another rank could put a message in it while it is emptied
            ended = self.scratch.rename(self.scratch.with_suffix(".ended"))
        shutil.rmtree(ended, ignore_errors=True)
        with suppress(OSError):  # another process still works in it
            self.work.rmdir()

    def _contents(self) -> list[Path]:
        present = self.path.iterdir() if self.path.is_dir() else ()
        return [path for path in present if not path.name.endswith(_WORK_SUFFIX)]

    def _check_vacant(self) -> None:
        is_file = self.path.exists() and not self.path.is_dir()
        if not is_file and not self._contents():
            return
        if not self._overwrite:
            raise ShardSafeError(
                f"The output must be a folder that is new or empty, and '{self.path}' is not. "
                "Choose another, or replace an earlier output with overwrite=True (--overwrite)."
            )
        ours = re.compile(rf"\w+(\.\w+)*-\d{{6,}}\.(tar|tfrecord)|README\.md|{re.escape(FOLDER)}")
        foreign = [self.path] if is_file else [path for path in self._contents() if not ours.fullmatch(path.name)]
        if foreign or not (self.path / FOLDER).is_dir():
            example = (foreign or self._contents())[0]
            raise ShardSafeError(
                printable(f"Only an earlier output is overwritten, and '{example}' is not part of one. Move it first.")
            )

    def spool(self, records: Iterable[Record]) -> Spool:
        return Spool.of(records, self.scratch / uuid.uuid4().hex, self._shard_format)

    def add_split(self, split: str, spools: Sequence[Spool]) -> None:
        sizes = np.concatenate([spool.sizes for spool in spools])
        starts = self._sizing.starts(sizes)
        paths = [self._draft / f"{split}-{part:06d}{self._shard_format.suffix}" for part in range(len(starts))]
        cut_into_shards(spools, paths, starts, self._shard_format.trailer)
        self._shards[split], self._records[split] = paths, len(sizes)

    def finish(
        self,
        features: datasets.Features | None = None,
        key_split: KeySplit = "first",
        jobs: int = 1,
        *,
        with_metadata: bool = False,
    ) -> Written:
        """Index the shards, add the card, and give the folder its name."""
        paths = [path for split in self._shards.values() for path in split]
        if not paths:
            raise ShardSafeError("There is no record to write.")
        self._index(paths, key_split, jobs, with_metadata=with_metadata)
        (self._draft / "README.md").write_text(self._card(features, key_split), encoding="utf-8")
        self._check_vacant()  # again, since writing may have taken hours
        self._move_into_place()
        return Written(str(self.path), self._records, [str(self.path / path.name) for path in paths])

    def _index(self, paths: Sequence[Path], key_split: KeySplit, jobs: int, *, with_metadata: bool) -> None:
        shards = [describe_local(str(path)) for path in paths]
        parsing = ParseOptions(self._storage.limits, key_split=key_split)
        with Session() as session:
            indexer = Indexer(session, self._storage, Lister(self._storage), shards, self._shard_format, parsing)
            indexer.scan(jobs)
            found, written = int(indexer.catalog.counts(session).sum()), sum(self._records.values())
            if found != written:
                raise MergedRecordsError(f"{written:,} records were written, but they read back as {found:,}.")
            files, _ = indexer.files()
            for url, content in files.items():
                write_atomically(Path(url), [content])
            if with_metadata:
                self._add_metadata(indexer, jobs)

    def _add_metadata(self, indexer: Indexer, jobs: int) -> None:
        """With it, the output can be queried and joined however large it is, and wherever it is put."""
        small = SmallFields(DecodeTar(limits=self._storage.limits))
        try:
            tables = table_files(indexer, small, self.scratch, jobs, force=True)
        except ShardSafeError as error:  # the shards are whole, and may have taken hours
            warn(f"The output has no table of metadata: {error}")
            return
        for url, path in tables.items():
            path.rename(url)

    def _card(self, features: datasets.Features | None, key_split: KeySplit) -> str:
        # File names alone would not keep splits such as test_clean and test_other apart.
        suffix = self._shard_format.suffix
        files = [{"split": name, "path": f"{name}-*{suffix}" if paths else []} for name, paths in self._shards.items()]
        options = {} if key_split == "first" else {"key_split": key_split}
        header: dict[str, object] = {"configs": [{"config_name": "default", "data_files": files, **options}]}
        if features:
            splits = datasets.SplitDict()
            for name, paths in self._shards.items():
                splits.add(datasets.SplitInfo(name, sum(path.stat().st_size for path in paths), self._records[name]))
            header["dataset_info"] = dataset_info(DatasetCardData(), {"default": (features, splits)})
        return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n"

    def _move_into_place(self) -> None:
        replaced = self.scratch / "replaced"
        if self._in_place:
            replaced.mkdir()
            for path in self._contents():
                path.rename(replaced / path.name)
            for path in sorted(self._draft.iterdir(), key=lambda path: path.name == "README.md"):
                path.rename(self.path / path.name)
            return
        if self.path.exists():
            shutil.copymode(self.path, self._draft)
            self.path.rename(replaced)
        self._draft.rename(self.path)


def _has_reserved_key(feature: Feature) -> bool:
    if isinstance(feature, dict):
        return "_type" in feature or any(map(_has_reserved_key, feature.values()))
    return (element := compat.element_of(feature)) is not None and _has_reserved_key(element)


def _for_a_card(features: datasets.Features) -> datasets.Features | None:
    """A card cannot name an object's key `_type`, so such a column is JSON. None if `datasets` has no `Json`."""
    reserved = [column for column, feature in features.items() if _has_reserved_key(feature)]
    if not compat.Json:
        return None if reserved else features
    return datasets.Features({**features, **{column: compat.Json() for column in reserved}})


def dataset_info(card: DatasetCardData, configs: Mapping[str, tuple[datasets.Features, datasets.SplitDict]]) -> object:
    """The `dataset_info` of a card's header, with the features and splits of each config in place of what it had."""
    infos = datasets.info.DatasetInfosDict()
    for name, (features, splits) in configs.items():
        size = sum(split.num_bytes for split in splits.values())
        declared = _for_a_card(features)
        infos[name] = datasets.DatasetInfo(features=declared, splits=splits, download_size=size, dataset_size=size)
    infos.to_dataset_card_data(card)
    return card["dataset_info"]
