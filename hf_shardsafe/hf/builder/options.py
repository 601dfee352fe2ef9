"""The builder options, and which of them a dataset card may set."""

from __future__ import annotations

import inspect
import os
import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import NamedTuple

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact
from hf_shardsafe.formats.base import KeySplit
from hf_shardsafe.limits import Limits
from hf_shardsafe.plan.schedule import Remainder

_CALLER_ONLY = ("pool_ranks", "limits", "shard_cache_bytes", "decode_size")


class UnknownOptionError(ShardSafeError, TypeError):
    """A keyword that no builder takes. It is also the `TypeError` that Python would raise."""


class _Rule(NamedTuple):
    holds: Callable[[object], bool]
    expected: str


def _is_flag(value: object) -> bool:
    return isinstance(value, bool)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _is_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


_FLAG = _Rule(_is_flag, "True or False")
_POSITIVE = _Rule(lambda value: value is None or _is_count(value, 1), "a positive integer")
_RULES = {
    "remainder": _Rule(lambda value: value in (None, "pad", "drop", "keep"), '"pad", "drop" or "keep"'),
    "batch_size": _POSITIVE,
    "pool_ranks": _FLAG,
    "index": _Rule(lambda value: isinstance(value, str | os.PathLike), '"auto", "build", "off", or a path or URL'),
    "on_error": _Rule(lambda value: value in ("raise", "skip"), '"raise" or "skip"'),
    "max_error_rate": _Rule(lambda value: value is None or _is_share(value), "from 0 to 1"),
    "columns": _Rule(lambda value: value is None or _is_names(value), "a list of field names"),
    "ignore_zeros": _FLAG,
    "shard_cache_bytes": _Rule(lambda value: _is_count(value, 0), "a number of bytes"),
    "decode_size": _POSITIVE,
    "key_split": _Rule(lambda value: value in (None, "first", "last"), '"first" or "last"'),
    "parse": _FLAG,
}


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
    limits: dict[str, float] | None = None
    shard_cache_bytes: int = 0
    decode_size: int | None = None
    key_split: KeySplit | None = None
    parse: bool = True

    def resolve_patterns(self, resolve: Callable[[], None], base_path: str | None) -> None:
        """A card's patterns match files of any extension, and each split must have some."""
        patterns = self.data_files
        if not isinstance(patterns, compat.DataFilesPatternsDict):
            return
        is_remote = "://" in (base_path or "")
        for listed in patterns.values():
            if is_remote and any(map(_leaves_the_repo, [*listed, self.data_dir or ""])):
                raise ShardSafeError("The dataset card names data files outside its own repo, which a card may not do.")
            compat.select_extensions(listed, None)
        resolve()
        for split, listed in patterns.items():
            if listed and not self.data_files[split]:
                message = f"Unable to find {list(listed)}: no file matches for '{split}'."
                raise MissingFileError(printable(redact(message)))

    def check(self, given: Collection[str]) -> None:
        """Raise if an option is invalid. One that is not in `given` may come from a card, and is trusted less."""
        for name, rule in _RULES.items():
            if not rule.holds(value := getattr(self, name)):
                raise ShardSafeError(printable(f"{name} must be {rule.expected}, not {value!r}."))
        for name in _CALLER_ONLY:
            if getattr(self, name) and name not in given:
                raise ShardSafeError(f"A dataset card may not set {name}. Remove it there, or pass your own {name}=.")
        if "index" not in given and _leaves_the_repo(self.index):
            raise ShardSafeError('A dataset card may only name an index inside its own repo. Pass index="auto".')
        Limits.from_option(self.limits)

    def index_place(self, given: Collection[str], base_path: str | None) -> str:
        """The `index` option. A path counts from the working folder if the caller gave it, else from the card's."""
        index = os.fspath(self.index)
        if index in ("auto", "build", "off") or "://" in index:
            return index
        base = "" if "index" in given else base_path or ""
        if "://" in base:
            return f"{base}/{index}"
        return os.path.abspath(os.path.join(base, os.path.expanduser(index)))


def _leaves_the_repo(path: str) -> bool:
    path = path.replace("\\", "/")
    return ":" in path or path.startswith(("/", "~")) or posixpath.normpath(path).startswith("..")


def _keywords(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def check_option_names(names: Iterable[str], builder: type[datasets.DatasetBuilder]) -> None:
    """Refuse a keyword that neither `datasets` nor the builder's config takes, and suggest the nearest."""
    config_class = builder.BUILDER_CONFIG_CLASS
    if inspect.getfullargspec(config_class.__init__).varkw:  # a subclass's own config, which may take anything
        return
    known = {*_keywords(datasets.DatasetBuilder.__init__), *_keywords(config_class)}
    known.update(name for config in builder.BUILDER_CONFIGS for name in vars(config))
    unknown = next((name for name in names if name not in known), None)
    if unknown is None:
        return
    spellings = {name: f"{name}=" for name in (*_keywords(datasets.load_dataset), *_keywords(config_class))}
    spellings.pop(unknown, None)
    spellings |= {limit.name: f"limits={{'{limit.name}': ...}}" for limit in fields(Limits)}
    nearest = get_close_matches(unknown, spellings, n=1, cutoff=0.7)
    guess = f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
    ours = ", ".join(sorted([*_RULES, "limits"]))
    raise UnknownOptionError(printable(f"Unknown option {unknown!r}.{guess} The options of hf_shardsafe are {ours}."))


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> str:
    root = os.fspath(cache_dir or datasets.config.HF_DATASETS_CACHE)
    return os.path.abspath(os.path.join(os.path.expanduser(root), "shardsafe"))
