"""What the SOURCE and the OUTPUT of a command mean."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import datasets
from datasets.exceptions import DataFilesNotFoundError

from hf_shardsafe.errors import MissingFileError, ShardSafeError, redact, warn
from hf_shardsafe.formats.base import Format
from hf_shardsafe.formats.json_lines import JsonLines
from hf_shardsafe.formats.tar.layout import Finding
from hf_shardsafe.hf.builder.base import ShardBuilder
from hf_shardsafe.hf.builder.data_files import accompanies_data
from hf_shardsafe.hf.builder.json_lines import JsonLinesBuilder
from hf_shardsafe.hf.builder.options import cache_folder
from hf_shardsafe.hf.builder.parquet import PARQUET_NAMES, Parquet
from hf_shardsafe.hf.builder.selection import FORMATS, Selection, format_of
from hf_shardsafe.hf.registration import register
from hf_shardsafe.hf.routing import BUILDERS, DATA_FILE_BUILDERS, streaming_data_files
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.shard import Shard, StorageConfig, is_http
from hf_shardsafe.views.markup import count_text
from hf_shardsafe.writing.output import OutputFolder, Written
from hf_shardsafe.writing.spool import ShardSizing

Builder = ShardBuilder | Parquet


def hub_repo(source: str) -> str | None:
    """A repo id, unless it looks more like a mistyped path."""
    name = source.removeprefix("hf://datasets/")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or _is_named_as_data(name):
        return None
    return name if name != source or not os.path.exists(name) else None


def _is_named_as_data(name: str) -> bool:
    return bool(format_of(name) or PARQUET_NAMES.search(name) or JsonLines.file_names.search(name))


def storage_for(arguments: Namespace) -> StorageConfig:
    limits = Limits.from_option(arguments.limits)
    return StorageConfig(None, arguments.storage_options, datasets.config.HF_ENDPOINT, limits, cache_folder(None))


def root_of(arguments: Namespace) -> str | None:
    """The folder that SOURCE names, if it names one."""
    source: str = arguments.source
    if repo := hub_repo(source):
        revision = f"@{quote(arguments.revision, safe='')}" if arguments.revision else ""
        return f"hf://datasets/{repo}{revision}"
    if os.path.isdir(source):
        return os.path.abspath(source)
    file_like = is_http(source) or re.search(r"[*?\[{]|::", source) or _is_named_as_data(source)
    return source.rstrip("/") if "://" in source and not file_like else None


def all_shards(arguments: Namespace, lister: Lister) -> tuple[str, list[Shard]]:
    """The builder's name and every shard under SOURCE, whatever split it is in."""
    root = root_of(arguments)
    pattern = arguments.source if root is None else re.sub(r"([*?\[])", r"[\1]", root) + "/**"
    files = lister.resolve([pattern], "")
    kinds = [format_of(file.url) for file in files]
    if not any(kinds) and (found := _data_files(files)):
        return found
    kind = max(BUILDERS, key=kinds.count)
    selection = Selection(FORMATS[kind], lister, storage_for(arguments))
    if root is None:
        shards = selection.from_patterns(files)
    elif any(kinds):
        urls = [part.url for file in files for part in file.files]
        shards = selection.from_folder({"all": urls}, whole_folder=False)["all"]
    else:
        shards = []
    shards = [shard for shard in shards if format_of(shard.url) in (kind, None)]
    if not shards:
        raise _no_shards(arguments.source)
    for finding in selection.findings:
        warn(str(finding))
    return kind, shards


def _data_files(files: list[Shard]) -> tuple[str, list[Shard]] | None:
    """The builder's name and the files, if most of these are Parquet or JSON Lines, and not pictures with captions."""
    candidates = [file for file in files if not accompanies_data(file.name)]
    for kind, names in (("parquet", PARQUET_NAMES), ("json", JsonLines.file_names)):
        if 2 * len(named := [file for file in candidates if names.search(file.name)]) > len(candidates):
            return kind, named
    return None


def _no_shards(source: str) -> MissingFileError:
    advice = " To make shards of loose files, run `hf-shardsafe pack FOLDER OUTPUT`." if os.path.isdir(source) else ""
    return MissingFileError(f"No tar or TFRecord shards in '{redact(source)}'.{advice}")


def _folder_builder(arguments: Namespace, path: str, config: str | None, options: dict[str, Any]) -> Builder | None:
    """The builder that `load_dataset` would take, with the card's splits and options. None if that is not ours."""
    try:
        with streaming_data_files():
            builder = datasets.load_dataset_builder(path, config, revision=arguments.revision, **options)
    except DataFilesNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        # The builder of another format refuses our options, and prints its whole config in doing so.
        if any(f"'{name}'" in str(error)[-100:] for name in options) and not isinstance(error, ShardSafeError):
            return None
        raise
    if not isinstance(builder, ShardBuilder | Parquet):
        return None
    if builder.config.data_files is None:
        configs = list(builder.builder_configs)
        raise ShardSafeError(f"'{arguments.source}' has several configs. Pass --config with one of {configs}.")
    return builder


def open_builder(arguments: Namespace, config: str | None = None, **options: Any) -> Builder:
    """The builder for the command's source. `options` are those of `load_dataset`, beyond the common flags."""
    register()
    options["limits"] = arguments.limits
    options["ignore_zeros"] = arguments.ignore_zeros or None
    options["parse"] = False if arguments.no_parse else None
    options["key_split"] = arguments.key_split
    options["storage_options"] = arguments.storage_options or None
    given = {name: value for name, value in options.items() if value is not None}
    repo, of_folder = hub_repo(arguments.source), None
    if repo or os.path.isdir(arguments.source):
        config = config or getattr(arguments, "config", None)  # `index` has no such flag
        of_folder = _folder_builder(arguments, repo or os.path.abspath(arguments.source), config, given)
    if of_folder and not isinstance(of_folder, Parquet | JsonLinesBuilder):
        return of_folder
    # Tars may lie among more tables or manifests than there are tars, and are still what a command is meant for.
    kind, shards = all_shards(arguments, Lister(storage_for(arguments)))
    if of_folder and kind in DATA_FILE_BUILDERS:
        return of_folder
    builder: Builder = (BUILDERS | DATA_FILE_BUILDERS)[kind](
        data_files=[file.url for shard in shards for file in shard.files], **given
    )
    return builder


def unexpected(findings: Iterable[Finding], arguments: Namespace) -> list[Finding]:
    """Files that were left out have been warned of, and `--key-split first` says that the dots are meant."""
    harmless = ("left_out", "dots") if arguments.key_split == "first" else ("left_out",)
    return [finding for finding in findings if finding.kind not in harmless]


def chosen_splits(builder: Builder, arguments: Namespace) -> dict[str, list[Shard]]:
    splits = builder.splits()
    if arguments.split is None:
        return splits
    if arguments.split not in splits:
        raise ShardSafeError(f"There is no split '{arguments.split}'. The splits are {list(splits)}.")
    return {arguments.split: splits[arguments.split]}


def output_folder(arguments: Namespace, shard_format: Format, storage: StorageConfig) -> OutputFolder:
    if arguments.shards and arguments.shard_size:
        warn(f"--shard-size is ignored, since --shards {arguments.shards} decides the size. Pass only one of them.")
    sizing = ShardSizing(shards=arguments.shards) if arguments.shards else ShardSizing(shard_size=arguments.shard_size)
    output = OutputFolder(arguments.output, shard_format, storage, sizing, overwrite=arguments.overwrite)
    if os.path.isdir(arguments.source) and output.path.is_relative_to(Path(arguments.source).resolve()):
        raise ShardSafeError(
            "OUTPUT lies inside SOURCE, which would then hold every record twice. Choose another place."
        )
    return output


def described(written: Written) -> dict[str, object]:
    return {"output": written.folder, "shards": len(written.shards), "records": written.records}


def summary(written: Written) -> str:
    records, shards = count_text(sum(written.records.values()), "record"), count_text(len(written.shards), "shard")
    by_split = ", ".join(f"{split} {count:,}" for split, count in written.records.items())
    return f"wrote {records} in {shards} to {written.folder} ({by_split})"
