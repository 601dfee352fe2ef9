"""A folder of loose files as rows: by `metadata.csv` or class folders, as `datasets` knows them."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION
from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, warn
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables.inputs import FileTable
from hf_shardsafe.writing.media import extension_of
from hf_shardsafe.writing.write import Input

_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_NOT_DATA = re.compile(r"\..*|__.*__|__MACOSX|Thumbs\.db|desktop\.ini|(README|LICENSE)(\.(md|txt|rst))?", re.IGNORECASE)
_FILE_COLUMN = re.compile(r"(.+_)?file_names?")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


@dataclass
class _Sample:
    """One record to be. `files` maps each field to a path in the folder."""

    stem: str
    files: dict[str, str]
    values: dict[str, Any] = field(default_factory=dict)


def _raise(error: OSError) -> None:
    raise error


def _walk(root: Path) -> list[str]:
    paths = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        here = Path(folder).resolve()
        # A link to a folder that holds it would never end.
        subfolders[:] = [
            name
            for name in subfolders
            if not _NOT_DATA.fullmatch(name) and not here.is_relative_to((here / name).resolve())
        ]
        relative = Path(folder).relative_to(root)
        paths += [(relative / name).as_posix() for name in names if not _NOT_DATA.fullmatch(name)]
    return sorted(paths)


def _mention_left_out(paths: Sequence[str], why: str) -> None:
    if paths:
        warn(f"{len(paths):,} file(s) are left out, such as {list(paths[:3])}: {why}.")


def _stem_and_field(path: str, key_split: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    stem, _, ending = name.partition(".") if key_split == "first" else name.rpartition(".")
    return folder + slash + stem, ending.lower()


def _by_stem(paths: Sequence[str], key_split: str) -> list[_Sample]:
    """`a.jpg` and `a.txt` are one record."""
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for path in paths:
        stem, name = _stem_and_field(path, key_split)
        if stem not in latest or name in latest[stem].files:  # the latter for a.JPG beside a.jpg
            latest[stem] = _Sample(stem, {})
            samples.append(latest[stem])
        latest[stem].files[name] = path
    return samples


def _media_kind(name: str) -> type | None:
    kind: type | None = MEDIA_BY_EXTENSION.get(extension_of(name))
    return kind


def _part_namesakes(samples: Sequence[_Sample]) -> list[_Sample]:
    """`a.jpg` and `a.png` are two records where most have one picture, and else a picture and its mask."""

    def pictures(sample: _Sample) -> list[str]:
        return [name for name in sample.files if "." not in name and _media_kind(name) is datasets.Image]

    counts = Counter(min(len(pictures(sample)), 2) for sample in samples)
    if counts[2] >= counts[1]:
        return list(samples)
    parted = []
    for sample in samples:
        others = [_Sample(f"{sample.stem}_{name}", {name: sample.files.pop(name)}) for name in pictures(sample)[1:]]
        parted += [sample, *others]
    return parted


def _unify_extensions(samples: Sequence[_Sample]) -> None:
    """Media of one kind in several formats makes one column, named by the commonest. Decoders go by content."""
    counts = Counter(name for sample in samples for name in sample.files)
    alike: dict[tuple[str, type], list[str]] = defaultdict(list)
    for name, _ in counts.most_common():
        if kind := _media_kind(name):
            alike[name.rpartition(".")[0], kind].append(name)
    for commonest, *others in alike.values():
        for name in others:
            holders = [sample for sample in samples if name in sample.files]
            if not any(commonest in sample.files for sample in holders):
                for sample in holders:
                    sample.files[commonest] = sample.files.pop(name)


def _file_column(heading: str) -> str | None:
    name = re.sub(r"[ -]", "_", heading.lower())
    return name if _FILE_COLUMN.fullmatch(name) else None


def _metadata_rows(root: Path, table_path: str) -> Iterator[dict[str, Any]]:
    with Session() as session:
        file = describe_local(str(root / table_path))
        table = FileTable([file], session, StorageConfig(), _file_column, "'file_name'")
        names = table.schema.names
        if not any(map(_FILE_COLUMN.fullmatch, names)):
            raise ShardSafeError(printable(f"{file.url} has no column 'file_name'. Its columns are {names}."))
        features = datasets.Features.from_arrow_schema(table.schema)
        for batch in table.batches(names):
            yield from map(features.decode_example, batch.to_pylist())


def _by_metadata(root: Path, tables: Sequence[str], paths: Sequence[str], key_split: str) -> list[_Sample]:
    """A record for each row, with the files that it names, their namesakes, and the other columns as `json`."""
    # macOS spells accents in file names in another way than spreadsheets do.
    known = {unicodedata.normalize("NFC", path): path for path in paths}
    samples = []
    for table in tables:
        for number, row in enumerate(_metadata_rows(root, table), 1):
            files = {}
            for column in list(filter(_FILE_COLUMN.fullmatch, row)):
                named = row.pop(column)
                several = isinstance(named, list)
                for place, name in enumerate(named if several else [named] if named else []):
                    written = posixpath.normpath(posixpath.join(posixpath.dirname(table), str(name).replace("\\", "/")))
                    path = known.get(unicodedata.normalize("NFC", written))
                    if path is None:
                        cause = f"row {number} of {root / table} names '{name}', which is not a file in {root}"
                        raise MissingFileError(printable(f"Cannot pack: {cause}. Correct the row or remove it."))
                    parts = [column.rpartition("file_name")[0].rstrip("_"), str(place) * several, extension_of(path)]
                    files[".".join(filter(None, parts))] = path
            if not files:
                raise ShardSafeError(printable(f"Row {number} of {root / table} names no file: {str(row)[:200]}."))
            stem = _stem_and_field(next(iter(files.values())), key_split)[0]
            samples.append(_Sample(stem, files, {"json": row} if row else {}))
    _add_namesakes(samples, paths, key_split)
    return samples


def _add_namesakes(samples: Sequence[_Sample], paths: Sequence[str], key_split: str) -> None:
    named = {path for sample in samples for path in sample.files.values()}
    rest = {sample.stem: sample.files for sample in _by_stem([p for p in paths if p not in named], key_split)}
    for sample in samples:
        sample.files = {**rest.get(sample.stem, {}), **sample.files}
    if any("json" in sample.files for sample in samples):
        for sample in samples:
            if sample.values:
                sample.values = {"metadata.json": sample.values["json"]}
    used = {path for sample in samples for path in sample.files.values()}
    _mention_left_out([path for path in paths if path not in used], "no row of the metadata names them")


def _split_named(folder: str) -> str | None:
    for split, words in _SPLIT_WORDS.items():
        if re.search(rf"(^|[-._ 0-9])({words})($|[-._ 0-9])", folder, re.IGNORECASE):
            return split
    return None


def _by_split(samples: Sequence[_Sample]) -> tuple[dict[str, list[_Sample]], int]:
    """The splits, and how many levels of folders lie above their contents.

    Folders are splits only if all of one level are, since "train" may also be a class.
    """
    folders = [sample.stem.split("/")[:-1] for sample in samples]
    for level in range(min(map(len, folders))):
        splits = {name: _split_named(name) for name in {folder[level] for folder in folders}}
        if all(splits.values()):
            found: dict[str, list[_Sample]] = {split: [] for split in _SPLIT_WORDS if split in splits.values()}
            for sample, folder in zip(samples, folders, strict=True):
                found[str(splits[folder[level]])].append(sample)
            return found, level + 1
        if len(splits) > 1:
            if sum(map(bool, splits.values())) > 1:
                others = sorted(name for name, split in splits.items() if not split)
                warn(f"All files go into one split, since folders such as {others[:3]} are not named as splits.")
            break
    return {"train": list(samples)}, 0


def _label(samples: Sequence[_Sample], levels_above: int) -> datasets.ClassLabel | None:
    """Give each record the number of its folder. As in `datasets`, class folders must all lie equally deep."""
    folders = [sample.stem.split("/")[levels_above:-1] for sample in samples]
    names = sorted({folder[-1] for folder in folders if folder})
    if len(names) < 2 or any("cls" in sample.files for sample in samples):
        return None
    if len({len(folder) for folder in folders if folder}) > 1:
        warn("The folders do not give labels, since they lie at different depths.")
        return None
    numbers = {name: number for number, name in enumerate(names)}
    for sample, folder in zip(samples, folders, strict=True):
        if folder:  # a test split often has no class folders
            sample.values["cls"] = numbers[folder[-1]]
    return datasets.ClassLabel(names=names)


def _without_strays(samples: Sequence[_Sample]) -> list[_Sample]:
    """Among pictures, a file such as `classes.txt` is no record."""
    has_media = [any(map(_media_kind, sample.files)) for sample in samples]
    if sum(has_media) * 2 < len(samples):
        return list(samples)
    strays = [sample for sample, media in zip(samples, has_media, strict=True) if not media]
    _mention_left_out([path for sample in strays for path in sample.files.values()], "no media file has their name")
    return [sample for sample, media in zip(samples, has_media, strict=True) if media]


def _rows(root: Path, samples: Sequence[_Sample]) -> Iterator[Mapping[str, Any]]:
    taken: set[str] = set()
    for sample in samples:
        folder, slash, name = sample.stem.rpartition("/")
        key = plain = folder + slash + name.replace(".", "_")
        copies = 1
        while key in taken:
            copies += 1
            key = f"{plain}_{copies}"
        taken.add(key)
        contents = {name: (root / path).read_bytes() for name, path in sorted(sample.files.items())}
        yield {"__key__": key, **contents, **sample.values}


def loose_files(root: Path, key_split: str = "last") -> dict[str, Input]:
    """The folder's splits. Files whose names agree up to their first or last dot form a record."""
    paths = _walk(root)
    tables = [path for path in paths if _METADATA.fullmatch(posixpath.basename(path))]
    _mention_left_out([path for path in paths if "." not in posixpath.basename(path)], "they have no extension")
    paths = [path for path in paths if "." in posixpath.basename(path) and path not in tables]
    if tables:
        samples = _by_metadata(root, tables, paths, key_split)
    else:
        samples = _part_namesakes(_without_strays(_by_stem(paths, key_split)))
    if not samples:
        raise MissingFileError(printable(f"There is no file to pack in '{root}'."))
    _unify_extensions(samples)
    splits, levels_above = _by_split(samples)
    labels = None if tables else _label(samples, levels_above)
    features = datasets.Features({"cls": labels}) if labels else None
    return {split: Input(_rows(root, its_samples), features) for split, its_samples in splits.items()}
