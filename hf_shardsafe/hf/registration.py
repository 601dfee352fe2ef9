"""Routing `datasets.load_dataset` through the plugin, and back."""

from __future__ import annotations

import os
import re
from contextvars import ContextVar
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.builder.base import ROWS_VERSION
from hf_shardsafe.hf.builder.tfrecord import TFRecord
from hf_shardsafe.hf.builder.webdataset import WebDataset
from hf_shardsafe.index.sidecars import without_known_sidecars
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.listing import expand

BUILDERS: dict[str, Any] = {"webdataset": WebDataset, "tfrecord": TFRecord}

_replaced: dict[str, tuple[str, str] | None] = {}
_inferring = ContextVar("inferring", default=False)


def builder_for(name: str) -> str | None:
    return next((kind for kind, builder in BUILDERS.items() if builder.FORMAT.file_names.search(name)), None)


class _Extensions(list[str]):
    """Admits our further extensions while a folder's format is inferred, and at no other time."""

    def __contains__(self, extension: object) -> bool:
        return super().__contains__(extension) or (_inferring.get() and builder_for(str(extension)) is not None)


class _Unfiltered(compat.DataFilesList):  # type: ignore[misc]
    """The stock filter cannot match `.tfrecord-00000-of-00008`; the builder picks the shards itself."""

    def filter(self, **_: Any) -> Any:
        return compat.DataFilesList(list(self), self.origin_metadata)


def _infer_format(data_files: Any, path: str | None = None, download_config: Any = None) -> Any:
    """Stock's own vote, in which every shard counts as a tar and no known sidecar or empty split counts at all."""
    shards = [url for urls in data_files.values() for url in urls if builder_for(url)]
    if shards:
        ballots = {
            split: ["shard.tar" if builder_for(url) else url for url in without_known_sidecars(urls, shards)]
            for split, urls in data_files.items()
        }
        try:
            winner = compat.STOCK["format"]({k: v for k, v in ballots.items() if v}, path, download_config)[0]
        except ValueError:
            winner = None
        if winner == "webdataset":
            for split, urls in data_files.items():
                data_files[split] = _Unfiltered(urls, urls.origin_metadata)
            kinds = list(map(builder_for, shards))
            return max(BUILDERS, key=kinds.count), {}
    return compat.STOCK["format"](data_files, path, download_config)


def _is_ours(module: Any) -> bool:
    return module.module_path in [builder.__module__ for builder in BUILDERS.values()]


def _find_module(path: str, *args: Any, **options: Any) -> Any:
    files, config = options.get("data_files"), options.get("download_config")
    if path in BUILDERS and files is not None:  # the builder lists them, with no request for each
        settings = {"dataset_name": path, "base_path": os.fspath(options.get("data_dir") or "")}
        module = compat.DatasetModule(*compat.PACKAGED_MODULES[path], settings)
    elif path in compat.PACKAGED_MODULES:
        module = compat.STOCK["module"](path, *args, **options)
    else:
        if files is not None and not isinstance(files, compat.DataFilesDict):
            patterns = compat.sanitize_patterns(os.fspath(files) if isinstance(files, os.PathLike) else files)
            if not any(patterns.values()):  # the folder's own files tell its format
                options["data_files"] = None
            elif any(re.search(r"\{|::|^pipe:", str(name)) for names in patterns.values() for name in names):
                limits = Limits()
                options["data_files"] = {k: [n for p in v for n in expand(str(p), limits)] for k, v in patterns.items()}
        flag = _inferring.set(True)
        try:
            module = compat.STOCK["module"](path, *args, **options)
        finally:
            _inferring.reset(flag)
        if options.get("data_files") is not files:
            if not _is_ours(module):
                return compat.STOCK["module"](path, *args, **{**options, "data_files": files})
            if options["data_files"] is None:
                module.builder_kwargs.pop("data_files", None)
    if _is_ours(module):
        module.builder_kwargs["download_config"] = config
    return module


def register() -> None:
    """Make `datasets.load_dataset` read tar and TFRecord shards through the plugin. Other formats are untouched."""
    for name, builder in BUILDERS.items():
        _replaced.setdefault(name, compat.PACKAGED_MODULES.get(name))
        compat.PACKAGED_MODULES[name] = builder.__module__, f"shardsafe{ROWS_VERSION}"
        for table in compat.MODULE_TABLES:
            table.setdefault(name, [])
    hooks = {"module": _find_module, "format": _infer_format, "extensions": _Extensions(compat.STOCK["extensions"])}
    for purpose, hook in hooks.items():
        setattr(*compat.HOOKS[purpose], hook)
    combine.install()


def unregister() -> None:
    """Undo `register`. Datasets that are already loaded can still be read."""
    while _replaced:
        name, stock = _replaced.popitem()
        if stock:
            compat.PACKAGED_MODULES[name] = stock
        else:
            for table in (compat.PACKAGED_MODULES, *compat.MODULE_TABLES):
                del table[name]  # type: ignore[attr-defined,unused-ignore]
    for purpose, stock_hook in compat.STOCK.items():
        setattr(*compat.HOOKS[purpose], stock_hook)


def load_dataset(
    path: str, name: str | None = None, data_dir: str | None = None, data_files: Any = None, *args: Any, **options: Any
) -> Any:
    """`datasets.load_dataset`, after `register()`. It also takes an empty `data_files`, for a rank with no files."""
    register()
    path = os.fspath(path)
    if (
        isinstance(data_files, list | tuple | dict)
        and not data_files
        and (path in BUILDERS or path not in compat.PACKAGED_MODULES)
    ):
        data_files = {"train": []}
    return datasets.load_dataset(path, name, data_dir, data_files, *args, **options)
