"""The hooks that lead `datasets.load_dataset` to our builders.

Each takes the function that it stands in for, and passes on every argument that it does not know.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hf_shardsafe import compat
from hf_shardsafe.errors import warn
from hf_shardsafe.hf.builder.base import ShardBuilder
from hf_shardsafe.hf.builder.json_lines import JsonLinesBuilder
from hf_shardsafe.hf.builder.parquet import Parquet
from hf_shardsafe.hf.builder.selection import format_of, is_zip, some_of
from hf_shardsafe.hf.builder.tfrecord import TFRecord
from hf_shardsafe.hf.builder.webdataset import WebDataset
from hf_shardsafe.index.sidecars import without_known_sidecars
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.listing import expand

BUILDERS: dict[str, type[ShardBuilder]] = {"webdataset": WebDataset, "tfrecord": TFRecord}
#: These stand in for the stock builders only within `streaming_data_files`, since other libraries load such files too.
DATA_FILE_BUILDERS: dict[str, type[Parquet | JsonLinesBuilder]] = {"parquet": Parquet, "json": JsonLinesBuilder}

#: A function of `datasets`, whose arguments differ between its versions.
Stock = Callable[..., Any]

_OUR_SYNTAX = re.compile(r"\{|::|^pipe:")
_inferring = ContextVar("inferring", default=False)
_streams_data_files = ContextVar("streams data files", default=False)


@contextmanager
def streaming_data_files() -> Iterator[None]:
    """Within this, `datasets.load_dataset` gives Parquet and JSON files to our builders."""
    flag = _streams_data_files.set(True)
    try:
        yield
    finally:
        _streams_data_files.reset(flag)


class Extensions(list[str]):
    """Admits our further extensions while a folder's format is inferred, and at no other time."""

    def __contains__(self, extension: object) -> bool:
        return super().__contains__(extension) or (_inferring.get() and format_of(f"x{extension}") is not None)


class _Unfiltered(compat.DataFilesList):  # type: ignore[misc]
    """The stock filter cannot match `.tfrecord-00000-of-00008`; the builder picks the shards itself."""

    def filter(self, *_: object, **__: object) -> Any:
        return compat.DataFilesList(list(self), self.origin_metadata)


def infer_format(stock: Stock, data_files: Any, *args: Any, **options: Any) -> Any:
    """Choose the builder for a folder's files. It is stock's own vote, with our shards counted in."""
    shards = [url for urls in data_files.values() for url in urls if format_of(url)]
    if not shards:
        return stock(data_files, *args, **options)
    if _shards_win(lambda ballots: stock(ballots, *args, **options)[0], data_files, shards):
        for split, urls in data_files.items():
            data_files[split] = _Unfiltered(urls, urls.origin_metadata)
        return _commonest_format(shards), {}
    winner = stock(data_files, *args, **options)
    if winner[0] not in BUILDERS:
        warn(
            f"Most files here are {winner[0]} data, so those are loaded, and the shards are left out: "
            f"{some_of(shards)}. To read the tar or TFRecord shards, name them in data_files=."
        )
    return winner


def _commonest_format(shards: Sequence[str]) -> str:
    return max(BUILDERS, key=list(map(format_of, shards)).count)


def _shards_win(
    vote: Callable[[dict[str, list[str]]], str], data_files: Mapping[str, Sequence[str]], shards: Sequence[str]
) -> bool:
    """Every shard votes as a tar. Known sidecars have no vote, and nor have a few zip archives."""
    zips = sum(is_zip(url) for urls in data_files.values() for url in urls)
    ballots = {}
    for split, urls in data_files.items():
        voters = [url for url in without_known_sidecars(urls, shards) if zips > len(shards) or not is_zip(url)]
        if voters:
            ballots[split] = ["shard.tar" if format_of(url) else url for url in voters]
    # Stock refuses splits of different formats, and zips with nothing it knows. Then the splits with shards decide.
    with_shards = {split: [url for url in urls if not is_zip(url)] for split, urls in ballots.items()}
    with_shards = {split: urls for split, urls in with_shards.items() if "shard.tar" in urls}
    for attempt in (ballots, with_shards):
        try:
            return vote(attempt) == "webdataset"
        except (ValueError, FileNotFoundError):
            continue
    return False


def find_module(stock: Stock, path: str, *args: Any, **options: Any) -> Any:
    """Choose the builder for `load_dataset(path)`. For any but ours, the result is stock's."""
    files = options.get("data_files")
    lists_its_files = path in BUILDERS or (path in DATA_FILE_BUILDERS and _streams_data_files.get())
    if lists_its_files and files is not None:  # with no request for each
        settings = {"dataset_name": path, "base_path": os.fspath(options.get("data_dir") or "")}
        module = _taken_over(compat.DatasetModule(*compat.PACKAGED_MODULES[path], settings))
    elif path in compat.PACKAGED_MODULES:
        module = _taken_over(stock(path, *args, **options))
    else:
        module = _for_folder(lambda files: _inferred(stock, path, *args, **{**options, "data_files": files}), files)
    if _is_ours(module):
        module.builder_kwargs["download_config"] = options.get("download_config")
        has_card = bool(module.builder_configs_parameters.metadata_configs)
        module.builder_kwargs["whole_folder"] = files is None and not has_card
    return module


def _inferred(stock: Stock, *args: Any, **options: Any) -> Any:
    flag = _inferring.set(True)
    try:
        return _taken_over(stock(*args, **options))
    finally:
        _inferring.reset(flag)


def _taken_over(module: Any) -> Any:
    """Within `streaming_data_files`, our builder in place of the stock one of Parquet or JSON files."""
    for name, builder in DATA_FILE_BUILDERS.items() if _streams_data_files.get() else ():
        if module.module_path == compat.PACKAGED_MODULES[name][0]:
            module.module_path = builder.__module__
            if configs := (parameters := module.builder_configs_parameters).builder_configs:
                parameters.builder_configs = [builder.BUILDER_CONFIG_CLASS.like(config) for config in configs]
    return module


def _for_folder(find: Callable[[Any], Any], files: Any) -> Any:
    """`data_files` may be empty, or hold brace ranges, but only if the folder or repo turns out to hold shards."""
    if files is None or isinstance(files, compat.DataFilesDict):
        return find(files)
    patterns = compat.sanitize_patterns(os.fspath(files) if isinstance(files, os.PathLike) else files)
    names = [str(name) for listed in patterns.values() for name in listed]
    if not names:
        module = find(None)  # the folder's own files tell its format
        module.builder_kwargs.pop("data_files", None)
    elif any(map(_OUR_SYNTAX.search, names)):
        try:
            module = find({split: _expanded(listed) for split, listed in patterns.items()})
        except (ValueError, FileNotFoundError) as error:
            try:
                return find(files)  # the braces may be part of a name
            except (ValueError, FileNotFoundError):
                raise error from None
    else:
        return find(files)
    return module if _is_ours(module) else find(files)


def _expanded(patterns: Sequence[object]) -> list[str]:
    return [name for pattern in patterns for name in expand(str(pattern), Limits())]


def _is_ours(module: Any) -> bool:
    return module.module_path in [builder.__module__ for builder in (*BUILDERS.values(), *DATA_FILE_BUILDERS.values())]
