"""The ways to name many files at once: `::` lists, brace ranges and globs."""

from __future__ import annotations

import glob
import os
import re
from itertools import islice
from math import prod
from urllib.parse import urlsplit

from braceexpand import braceexpand

from hf_shardsafe.errors import ShardSafeError, redact
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.shard import is_http

_CHAINED = re.compile(r"(zip|tar|gzip|bz2|xz|zstd|lz4|libarchive)://|(simplecache|filecache|blockcache|cached)::")
_RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?(\d{1,30}))?\}")


def expand(pattern: str, limits: Limits) -> list[str]:
    """Apply `::` lists and brace ranges."""
    if pattern.lstrip().startswith("pipe:"):
        raise ShardSafeError(
            "pipe: URLs run a shell command, and are never run here. Give the shard's own URL instead "
            "(s3://, gs://, https://, hf:// or a path), with credentials in storage_options."
        )
    if _CHAINED.match(pattern):
        return [pattern]
    if len(parts := re.split(r"::(?![0-9a-fA-F:]*\])", pattern)) > 1:  # not inside an IPv6 address
        return [name for part in parts for name in expand(part, limits)]
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    return _expand_braces(pattern, limits)


def _fewest_names(pattern: str) -> int:
    """A lower bound that needs no expanding. Beside a comma, ranges may be alternatives rather than factors."""
    lengths = []
    for first, last, step in _RANGE.findall(pattern):
        lengths.append(abs(int(last) - int(first)) // max(int(step or 1), 1) + 1)
    return max(lengths, default=1) if "," in pattern else prod(lengths)


def _expand_braces(pattern: str, limits: Limits) -> list[str]:
    if _fewest_names(pattern) <= limits.brace_names:
        try:
            names = list(islice(braceexpand(pattern, escape=False), limits.brace_names + 1))
        except ValueError:  # unbalanced braces are part of the name
            return [pattern]
        if len(names) <= limits.brace_names:
            return names
    raise ShardSafeError(limits.refusal("brace_names", f"The number of names in '{redact(pattern)}'"))


def is_pattern(url: str) -> bool:
    return glob.has_magic(urlsplit(url).path if is_http(url) else url)


def count_hidden(path: str) -> int:
    """How many of a path's names are hidden. As in datasets, a match may have no more of them than its pattern."""
    *folders, name = path.split("/")
    hidden_folders = [folder for folder in folders if folder.startswith((".", "__")) and folder.strip(".")]
    return len(hidden_folders) + name.startswith(".")
