"""The builder options, and which of them a dataset card may set."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact
from hf_shardsafe.limits import Limits
from hf_shardsafe.plan.schedule import Remainder

_CALLER_ONLY = ("pool_ranks", "limits", "shard_cache_bytes")


def _leaves_the_repo(path: str) -> bool:
    path = path.replace("\\", "/")
    return ":" in path or path.startswith(("/", "~")) or posixpath.normpath(path).startswith("..")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


@dataclass(eq=False)
class ShardConfig(compat.Config):
    """docs/options.md explains each field."""

    remainder: Remainder | None = None
    batch_size: int | None = None
    pool_ranks: bool = False
    index: str = "auto"
    on_error: str = "raise"
    max_error_rate: float | None = None
    columns: list[str] | None = None
    ignore_zeros: bool = False
    limits: dict[str, Any] | None = None
    shard_cache_bytes: int = 0

    def resolve_patterns(self, resolve: Callable[[], None], base_path: str | None) -> None:
        if not isinstance(patterns := self.data_files, compat.DataFilesPatternsDict):
            return
        for listed in patterns.values():
            if "://" in (base_path or "") and any(map(_leaves_the_repo, [*listed, self.data_dir or ""])):
                raise ShardSafeError("The dataset card names data files outside its own repo, which a card may not do.")
            compat.select_extensions(listed, None)
        resolve()
        for split, listed in patterns.items():
            if listed and not self.data_files[split]:
                raise MissingFileError(
                    printable(redact(f"Unable to find {list(listed)}: no file matches for '{split}'."))
                )

    def check(self, given: Collection[str]) -> None:
        """`given` names what the caller passed. All else may come from a card, which is someone else's text."""
        rate, columns = self.max_error_rate, self.columns
        expectations = {
            "remainder": (self.remainder in (None, "pad", "drop", "keep"), '"pad", "drop" or "keep"'),
            "batch_size": (self.batch_size is None or _is_count(self.batch_size, 1), "a positive integer"),
            "pool_ranks": (isinstance(self.pool_ranks, bool), "True or False"),
            "index": (isinstance(self.index, str | os.PathLike), '"auto", "build", "off", or a path or URL'),
            "on_error": (self.on_error in ("raise", "skip"), '"raise" or "skip"'),
            "max_error_rate": (rate is None or (isinstance(rate, int | float) and 0 <= rate <= 1), "from 0 to 1"),
            "columns": (
                columns is None or (isinstance(columns, list | tuple) and all(isinstance(c, str) for c in columns)),
                "a list of field names",
            ),
            "ignore_zeros": (isinstance(self.ignore_zeros, bool), "True or False"),
            "shard_cache_bytes": (_is_count(self.shard_cache_bytes, 0), "a number of bytes"),
        }
        for name, (met, expected) in expectations.items():
            if not met:
                raise ShardSafeError(printable(f"{name} must be {expected}, not {getattr(self, name)!r}."))
        for name in _CALLER_ONLY:
            if getattr(self, name) and name not in given:
                raise ShardSafeError(f"A dataset card may not set {name}. Remove it there, or pass your own {name}=.")
        if "index" not in given and _leaves_the_repo(self.index):
            raise ShardSafeError('A dataset card may only name an index inside its own repo. Pass index="auto".')
        Limits.from_option(self.limits)

    def index_place(self, given: Collection[str], base_path: str | None) -> str:
        index = os.fspath(self.index)
        if index in ("auto", "build", "off") or "://" in index:
            return index
        base = "" if "index" in given else base_path or ""
        return f"{base}/{index}" if "://" in base else os.path.abspath(os.path.join(base, os.path.expanduser(index)))


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> str:
    root = os.fspath(cache_dir or datasets.config.HF_DATASETS_CACHE)
    return os.path.abspath(os.path.join(os.path.expanduser(root), "shardsafe"))
