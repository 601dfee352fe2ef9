"""Routing `datasets.load_dataset` through the plugin, and back."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf import combine, routing
from hf_shardsafe.hf.builder.base import ROWS_VERSION
from hf_shardsafe.hf.builder.data_files import LeftToStock
from hf_shardsafe.hf.builder.options import ShardConfig
from hf_shardsafe.hf.routing import BUILDERS


@dataclass
class _Patch:
    """One name in `datasets` that we have replaced."""

    replaced: Any
    ours: Any = None
    is_active: bool = True


_OUR_OPTIONS = {option.name for option in fields(ShardConfig)} - {
    option.name for option in fields(compat.ParquetConfig)
}
_patches: dict[str, _Patch] = {}
_replaced_builders: dict[str, tuple[str, str] | None] = {}


def _patch_function(stock: routing.Stock, hook: Callable[..., Any]) -> _Patch:
    patch = _Patch(stock)

    @wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        # Another library may have wrapped this since. Then it cannot be taken out, and has to stand aside.
        return hook(stock, *args, **kwargs) if patch.is_active else stock(*args, **kwargs)

    patch.ours = hooked
    return patch


#: For each of `compat.HOOKS` that registration owns, how to make our version from the one in place.
_PATCH_MAKERS: dict[str, Callable[[Any], _Patch]] = {
    "module": lambda stock: _patch_function(stock, routing.find_module),
    "format": lambda stock: _patch_function(stock, routing.infer_format),
    "extensions": lambda stock: _Patch(stock, routing.Extensions(stock)),
}


def register() -> None:
    """Make `datasets.load_dataset` read tar and TFRecord shards through the plugin. Other formats are untouched.

    It takes no arguments, holds for the whole process, and may be called again. Use it where other code, such
    as a training script that you did not write, calls `datasets.load_dataset`.

    Example:
        >>> hf_shardsafe.register()
        >>> dataset = datasets.load_dataset("webdataset", data_files="data/*.tar", split="train", streaming=True)
    """
    for name, builder in BUILDERS.items():
        _replaced_builders.setdefault(name, compat.PACKAGED_MODULES.get(name))
        compat.PACKAGED_MODULES[name] = builder.__module__, f"shardsafe{ROWS_VERSION}"
        for table in compat.MODULE_TABLES:
            table.setdefault(name, [])
    for purpose, make_patch in _PATCH_MAKERS.items():
        current = getattr(*compat.HOOKS[purpose])
        if (patch := _patches.get(purpose)) is not None:
            if patch.ours is current:
                continue
            patch.is_active = False
        _patches[purpose] = make_patch(current)
        setattr(*compat.HOOKS[purpose], _patches[purpose].ours)
    combine.install()


def unregister() -> None:
    """Undo `register`, so that `datasets.load_dataset` uses the stock builder again. It takes no arguments.

    Datasets that are already loaded keep working. For as long as one is alive, `split_dataset_by_node`,
    `interleave_datasets` and `concatenate_datasets` keep their hooks, which act on no other dataset.

    Example:
        >>> hf_shardsafe.unregister()
        >>> stock = datasets.load_dataset("webdataset", data_files="data/*.tar", split="train", streaming=True)
    """
    for name, stock in _replaced_builders.items():
        if stock:
            compat.PACKAGED_MODULES[name] = stock
            continue
        compat.PACKAGED_MODULES.pop(name, None)
        for table in compat.MODULE_TABLES:
            table.pop(name, None)
    _replaced_builders.clear()
    for purpose, patch in _patches.items():
        patch.is_active = False
        if getattr(*compat.HOOKS[purpose]) is patch.ours:
            setattr(*compat.HOOKS[purpose], patch.replaced)
    _patches.clear()
    combine.uninstall_if_unused()


def load_dataset(
    path: str | os.PathLike[str],
    name: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Call `register()`, and then `datasets.load_dataset`. docs/options.md has each option in full.

    With `streaming=True`, it also reads Parquet and JSON Lines files, which `register()` leaves to `datasets`.

    Args:
        path: "webdataset", "tfrecord", "parquet", "json", a folder, or the id of a Hub repo.
        name: The configuration, if the dataset card has several.
        data_dir: A folder within `path` to take the files from.
        data_files: Paths, URLs, globs or brace ranges: one, a list, or a dict of them by split. It may be empty,
            for a rank with no files.
        *args: The further arguments of `datasets.load_dataset`.
        **options: Its keywords, such as `split`, `streaming` and `features`, and these:

            - `remainder`: "pad", "drop" or "keep" the records that do not divide among the ranks.
            - `batch_size`: give each DataLoader worker whole batches of this size.
            - `pool_ranks`: unite the ranks' file lists, and take this rank's share.
            - `index`: "auto", "build", "off", or the path or URL of an index.
            - `on_error`, `max_error_rate`: "raise" at damage, or "skip" up to a share of the records.
            - `columns`: the fields to read.
            - `filters`: the rows of Parquet files to keep, as in `datasets`.
            - `decode_size`: decode JPEGs at a smaller scale that leaves both sides at least this long.
            - `key_split`: end a tar member's key at the "first" or the "last" dot of its file name.
            - `parse`: False gives TFRecord records as bytes.
            - `ignore_zeros`: read on past the end blocks of concatenated tars.
            - `shard_cache_bytes`: keep this many remote bytes on the local disk.
            - `limits`: a dict of bounds on sizes, retries and waits.

    Returns:
        What `datasets.load_dataset` does. With `streaming=True`, that is an `IterableDataset` (or a dict of them,
        without `split`) that splits by record and resumes exactly.

    Example:
        >>> files = "data/train-{000..127}.tar"
        >>> dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True)
        >>> row = next(iter(dataset.shuffle(seed=0)))
    """
    register()
    path = os.fspath(path)
    if options.get("streaming"):
        try:
            with routing.streaming_data_files():
                return _load(path, [*BUILDERS, *routing.DATA_FILE_BUILDERS], name, data_dir, data_files, args, options)
        except LeftToStock as reason:
            if ours := [option for option in options if option in _OUR_OPTIONS]:
                cause = f"{reason}, so datasets itself would have to read these files, and it lacks {ours[0]}=."
                raise ShardSafeError(f"{cause} Leave that out.") from None
            warn(f"{reason}, so datasets itself reads these files. To say that you mean this, call its load_dataset.")
    return _load(path, BUILDERS, name, data_dir, data_files, args, options)


def _load(
    path: str,
    builders: Collection[str],
    name: str | None,
    data_dir: str | None,
    data_files: Any,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    may_be_ours = path in builders or path not in compat.PACKAGED_MODULES
    if may_be_ours and isinstance(data_files, list | tuple | dict) and not data_files:
        data_files = {"train": []}  # datasets refuses an empty list before any hook is called
    return datasets.load_dataset(path, name, data_dir, data_files, *args, **options)
