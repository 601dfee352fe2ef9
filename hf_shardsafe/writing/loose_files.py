"""A folder of loose files as rows: by `metadata.csv` or class folders, as `datasets` knows them.

Every file goes into a record, or is an error that says how to go on. Where the folder can be read in two ways, the
user chooses.
"""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import datasets

from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, warn
from hf_shardsafe.formats.base import KeySplit
from hf_shardsafe.formats.tar.names import is_note, split_name
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables.inputs import FileTable
from hf_shardsafe.tables.matching.shard_names import SPLITS, splits_in
from hf_shardsafe.writing.media import FORMAT_OF, extension_of, kind_of, usual_spelling
from hf_shardsafe.writing.write import Input, checked_split_name

_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.IGNORECASE)
_NOTE = re.compile(r"(README|LICEN[CS]E)(\.(md|txt|rst))?", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"({'|'.join(SPLITS)})[-_ ]?(set|data|images)?\d*", re.IGNORECASE)
_FILE_COLUMN = re.compile(r"(.+_)?file_names?")


@dataclass(frozen=True)
class PackOptions:
    """The flags of `hf-shardsafe pack` that say how to read the folder."""

    key_split: KeySplit = "last"
    encoding: str | None = None
    exclude: Sequence[str] = ()
    skip_unmatched: bool = False
    split: str | None = None
    labels: Literal["name", "path", "none"] | None = None


@dataclass
class _Sample:
    """The makings of one record. `files` maps each field to a path in the folder."""

    stem: str
    files: dict[str, str]
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def folders(self) -> list[str]:
        return self.stem.split("/")[:-1]


def _raise(error: OSError) -> None:
    raise error


def _walk(root: Path, exclude: Sequence[str]) -> list[str]:
    def is_wanted(path: Path) -> bool:
        return not _CLUTTER.fullmatch(path.name) and not any(map(path.match, exclude))

    paths = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        here, relative = Path(folder).resolve(), Path(folder).relative_to(root)
        # A link to a folder that holds it would never end.
        subfolders[:] = [
            name
            for name in subfolders
            if is_wanted(relative / name) and not here.is_relative_to((here / name).resolve())
        ]
        paths += [(relative / name).as_posix() for name in names if is_wanted(relative / name)]
    return sorted(paths)


def _stem_and_field(path: str, key_split: KeySplit) -> tuple[str, str]:
    """The path's parts, as readers tell them in a tar. A name with no extension has the field ""."""
    folder, slash, name = path.rpartition("/")
    stem, ending = split_name(name, key_split) or (name, "")
    return folder + slash + stem, ending.lower()


def _by_stem(paths: Sequence[str], key_split: KeySplit) -> list[_Sample]:
    """`a.jpg` and `a.txt` are one record."""
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for path in paths:
        stem, name = _stem_and_field(path, key_split)
        if not name:
            continue
        if stem not in latest or name in latest[stem].files:  # the latter for a.JPG beside a.jpg
            latest[stem] = _Sample(stem, {})
            samples.append(latest[stem])
        latest[stem].files[name] = path
    return samples


def _is_media(name: str) -> bool:
    return extension_of(name) in FORMAT_OF or kind_of(extension_of(name)) is not None


def _without_strays(samples: Sequence[_Sample]) -> list[_Sample]:
    """Where there is media, a record needs some: `classes.txt` is none."""
    with_media = [sample for sample in samples if any(map(_is_media, sample.files))]
    return with_media or [sample for sample in samples if not _is_note(sample)]


def _is_note(sample: _Sample) -> bool:
    """Among text files, `license.txt` may be a record. `LICENSE.txt` and `License.md` are not."""
    names = [posixpath.basename(path) for path in sample.files.values()]
    is_markup = all(_NOTE.fullmatch(name) and extension_of(name) != "txt" for name in names)
    return is_markup or is_note(sample.stem, tuple(sample.files))


def _part_namesakes(samples: Sequence[_Sample]) -> list[_Sample]:
    """`a.jpg` and `a.png` are two records where most have one picture, and else a picture and its mask."""

    def pictures(sample: _Sample) -> list[str]:
        return [name for name in sample.files if kind_of(name) is datasets.Image]

    counts = Counter(min(len(pictures(sample)), 2) for sample in samples)
    if counts[2] >= counts[1]:
        return list(samples)
    parted = []
    for sample in samples:
        others = [_Sample(f"{sample.stem}_{name}", {name: sample.files.pop(name)}) for name in pictures(sample)[1:]]
        parted += [sample, *others]
    return parted


def _unify_spellings(samples: Sequence[_Sample]) -> None:
    """`a.jpg` and `b.jpeg` make one column, named by the commoner spelling. Other formats are columns of their own."""
    counts = Counter(name for sample in samples for name in sample.files)
    alike: dict[tuple[str, object], list[str]] = defaultdict(list)
    for name, _ in counts.most_common():
        if kind := kind_of(extension_of(name)):
            alike[name.rpartition(".")[0], kind].append(name)
    for commonest, *others in alike.values():
        for name in others:
            holders = [sample for sample in samples if name in sample.files]
            if any(commonest in sample.files for sample in holders):  # such as a picture and its mask
                continue
            if usual_spelling(extension_of(name)) == usual_spelling(extension_of(commonest)):
                for sample in holders:
                    sample.files[commonest] = sample.files.pop(name)
            else:
                warn(f"{len(holders):,} record(s) have '{name}' in place of '{commonest}', as a column of its own.")


def _file_column(heading: str) -> str | None:
    name = re.sub(r"[ -]", "_", heading.lower())
    return name if _FILE_COLUMN.fullmatch(name) else None


def _metadata_rows(root: Path, table_path: str, encoding: str | None) -> Iterator[dict[str, Any]]:
    with Session() as session:
        file = describe_local(str(root / table_path))
        table = FileTable([file], session, StorageConfig(), _file_column, "'file_name'", encoding)
        names = table.schema.names
        if not any(map(_FILE_COLUMN.fullmatch, names)):
            raise ShardSafeError(printable(f"{file.url} has no column 'file_name'. Its columns are {names}."))
        features = datasets.Features.from_arrow_schema(table.schema)
        for batch in table.batches(names):
            yield from map(features.decode_example, batch.to_pylist())


def _by_metadata(root: Path, tables: Sequence[str], paths: Sequence[str], options: PackOptions) -> list[_Sample]:
    """A record for each row, with the files that it names, their namesakes, and the other columns as `json`."""
    # macOS spells accents in file names in another way than spreadsheets do.
    known = {unicodedata.normalize("NFC", path): path for path in paths}
    samples = []
    for table in tables:
        for number, row in enumerate(_metadata_rows(root, table, options.encoding), 1):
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
            stem = _stem_and_field(next(iter(files.values())), options.key_split)[0]
            samples.append(_Sample(stem, files, {"json": row} if row else {}))
    _add_namesakes(samples, paths, options.key_split)
    return samples


def _add_namesakes(samples: Sequence[_Sample], paths: Sequence[str], key_split: KeySplit) -> None:
    named = {path for sample in samples for path in sample.files.values()}
    rest = {sample.stem: sample.files for sample in _by_stem([p for p in paths if p not in named], key_split)}
    for sample in samples:
        sample.files = {**rest.get(sample.stem, {}), **sample.files}
    if any("json" in sample.files for sample in samples):
        for sample in samples:
            if sample.values:
                sample.values = {"metadata.json": sample.values["json"]}


def _check_all_used(paths: Sequence[str], samples: Sequence[_Sample], options: PackOptions, *, has_table: bool) -> None:
    used = {path for sample in samples for path in sample.files.values()}
    unused = [path for path in paths if path not in used and not _NOTE.fullmatch(posixpath.basename(path))]
    if not unused:
        return
    found = f"{len(unused):,} file(s) belong to no record, such as {unused[:3]}"
    if options.skip_unmatched:
        warn(f"{found}. They are left out.")
        return
    fix = "Name them in the metadata."
    if not has_table:
        fix = (
            "A file needs an extension, and the folder and name of its picture, sound or video. Move or rename them, "
            "pass --key-split first for names such as a.caption.txt, or pair them in a metadata.csv."
        )
    raise ShardSafeError(printable(f"{found}. {fix} To leave them out, pass --skip-unmatched or --exclude PATTERN."))


def _split_named(folder: str) -> str | None:
    """The split that the folder is named for. None for `train_test`, which names two."""
    splits = splits_in(folder)
    return splits.pop() if len(splits) == 1 else None


def _split_level(samples: Sequence[_Sample]) -> int | None:
    """The depth of the folders that are splits. All of one depth must be, since `train` may also be a class."""
    paths = {tuple(sample.folders) for sample in samples}
    levels = [set(map(_split_named, names)) for names in zip(*paths, strict=False)]
    complete = [level for level, splits in enumerate(levels) if None not in splits]
    best = max(complete, key=lambda level: len(levels[level]), default=None)
    if best is not None and len(levels[best]) > 1:
        return best
    # All files would go into one split. A class may be named test_tube, but `test` must not end up in training.
    only = "train" if best is None else next(iter(levels[best]))
    named = {name: _split_named(name) for name in sorted({name for path in paths for name in path})}
    for name, split in named.items():
        if split in (None, "train", only):
            continue
        if _SPLIT_FOLDER.fullmatch(name) or "train" in named.values():
            raise ShardSafeError(
                printable(
                    f"The folder '{name}' is named as a split, but other files lie in no split's folder. Move those, "
                    "or leave them out with --exclude PATTERN. If all files are one split, pass --split NAME."
                )
            )
    return best


def _label(samples: Sequence[_Sample], split_level: int | None, naming: str | None) -> datasets.ClassLabel | None:
    """Give each record the number of its folder. As in `datasets`, class folders must all lie equally deep."""
    paths = [[name for level, name in enumerate(sample.folders) if level != split_level] for sample in samples]
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071  (these are lists of names)
    classes = ["/".join(path[shared:]) for path in paths]
    distinct = sorted(set(classes) - {""})
    if len(distinct) < 2 or any("cls" in sample.files for sample in samples):
        return None
    if naming is None and len({path.count("/") for path in distinct}) > 1:
        warn("The folders give no labels, since they lie at different depths. To have some, pass --labels.")
        return None
    by_name: dict[str, str] = {}
    for path in distinct if naming is None else ():
        if (other := by_name.setdefault(posixpath.basename(path), path)) != path:
            raise ShardSafeError(
                printable(
                    f"The folders '{other}' and '{path}' have one name. Pass --labels name if they are one class, "
                    "--labels path if they are two, or --labels none."
                )
            )
    classes = classes if naming == "path" else list(map(posixpath.basename, classes))
    numbers = {name: number for number, name in enumerate(sorted(set(classes) - {""}))}
    for sample, name in zip(samples, classes, strict=True):
        if name:  # a test split often has no class folders
            sample.values["cls"] = numbers[name]
    return datasets.ClassLabel(names=list(numbers))


def _content(path: Path) -> object:
    data = path.read_bytes()
    return {"bytes": data, "path": path.name} if extension_of(path.name) in FORMAT_OF else data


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
        contents = {name: _content(root / path) for name, path in sorted(sample.files.items())}
        yield {"__key__": key, **contents, **sample.values}


def loose_files(root: Path, options: PackOptions) -> dict[str, Input]:
    """The folder's splits. Files whose names agree up to their first or last dot form a record."""
    paths = _walk(root, options.exclude)
    tables = [path for path in paths if _METADATA.fullmatch(posixpath.basename(path))]
    paths = sorted(set(paths).difference(tables))
    if tables:
        samples = _by_metadata(root, tables, paths, options)
    else:
        samples = _part_namesakes(_without_strays(_by_stem(paths, options.key_split)))
    _check_all_used(paths, samples, options, has_table=bool(tables))
    if not samples:
        raise MissingFileError(printable(f"There is no file to pack in '{root}'."))
    _unify_spellings(samples)
    level = None if options.split else _split_level(samples)
    splits: dict[str, list[_Sample]] = {split: [] for split in SPLITS.values()}
    for sample in samples:
        split = (options.split or "train") if level is None else _split_named(sample.folders[level])
        splits.setdefault(checked_split_name(split), []).append(sample)
    labels = None if tables or options.labels == "none" else _label(samples, level, options.labels)
    features = datasets.Features({"cls": labels}) if labels else None
    return {split: Input(_rows(root, its_samples), features) for split, its_samples in splits.items() if its_samples}
