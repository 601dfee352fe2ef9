"""What SOURCE means."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from typing import Any
from urllib.parse import quote

import datasets

from hf_shardsafe.errors import MissingFileError, ShardSafeError, redact
from hf_shardsafe.hf.builder.options import cache_folder
from hf_shardsafe.hf.registration import BUILDERS, builder_for, register
from hf_shardsafe.index.sidecars import is_sidecar
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http, split_folder


def hub_repo(source: str) -> str | None:
    """A repo id, unless it looks more like a mistyped path."""
    name = source.removeprefix("hf://datasets/")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or builder_for(name):
        return None
    return name if name != source or not os.path.exists(name) else None


def storage_for(arguments: Namespace) -> StorageConfig:
    limits = Limits.from_option(arguments.limits)
    return StorageConfig(None, arguments.storage_options, datasets.config.HF_ENDPOINT, limits, cache_folder(None))


def root_of(arguments: Namespace) -> str | None:
    """The folder that SOURCE names, if it names one."""
    source: str = arguments.source
    if repo := hub_repo(source):
        return f"hf://datasets/{repo}" + (f"@{quote(arguments.revision, safe='')}" if arguments.revision else "")
    if os.path.isdir(source):
        return os.path.abspath(source)
    file_like = is_http(source) or re.search(r"[*?\[{]|::", source) or builder_for(source)
    return source.rstrip("/") if "://" in source and not file_like else None


def all_shards(arguments: Namespace, lister: Lister) -> tuple[str, list[Shard]]:
    """The builder's name and every shard under SOURCE, whatever split it is in."""
    root = root_of(arguments)
    pattern = arguments.source if root is None else re.sub(r"([*?\[])", r"[\1]", root) + "/**"
    found = [shard for shard in lister.resolve([pattern], "") if not is_sidecar(shard.url)]
    kinds = [builder_for(split_folder(shard.url)[1]) for shard in found]
    kind = max(BUILDERS, key=kinds.count)
    if root is not None or any(kinds):
        found = [shard for shard, its in zip(found, kinds, strict=True) if its == kind]
    if not found:
        raise MissingFileError(f"No tar or TFRecord shards in '{redact(arguments.source)}'.")
    return kind, found


def open_builder(arguments: Namespace, config: str | None = None, **options: Any) -> Any:
    register()
    source = arguments.source
    options |= {"limits": arguments.limits, "ignore_zeros": arguments.ignore_zeros or None}
    options = {name: value for name, value in options.items() if value is not None}
    options["storage_options"] = arguments.storage_options or None
    if (repo := hub_repo(source)) or os.path.isdir(source):
        path, name = repo or os.path.abspath(source), config or getattr(arguments, "config", None)
        builder = datasets.load_dataset_builder(path, name, revision=arguments.revision, **options)
        if not hasattr(builder, "resolver"):
            raise ShardSafeError(f"'{source}' holds {builder.name} data, not tar or TFRecord shards.")
        if builder.config.data_files is None:
            raise ShardSafeError(
                f"'{source}' has several configs. Pass --config with one of {list(builder.builder_configs)}."
            )
        return builder
    kind, shards = all_shards(arguments, Lister(storage_for(arguments)))
    return BUILDERS[kind](data_files=[shard.url for shard in shards], **options)


def chosen_splits(builder: Any, arguments: Namespace) -> dict[str, list[Shard]]:
    splits: dict[str, list[Shard]] = builder.splits()
    if arguments.split is None:
        return splits
    if arguments.split not in splits:
        raise ShardSafeError(f"There is no split '{arguments.split}'. The splits are {list(splits)}.")
    return {arguments.split: splits[arguments.split]}
