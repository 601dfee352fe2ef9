"""The ways in which other tools spell the key of a record.

One spelling serves a whole table: the one that names the most records, and of equals the plainest.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe.errors import ShardSafeError, printable

_SAMPLE = 4096
#: `write` puts the shard's name before keys that repeat across shards.
_AFTER_SHARD = r"(?s)^(?P<url>(?:.*?/)??[^/]*\.(?i:tar|t[gbx]z|tzst)[^/]*)/(?P<key>.*)$"

Strings: TypeAlias = pa.LargeStringArray


class Named(NamedTuple):
    """What the rows of a table name: a key, and perhaps a shard."""

    keys: Strings
    urls: Strings | None = None


Spelling = Callable[[Named], Named]


def as_strings(column: pa.ChunkedArray, name: str) -> Strings:
    """pandas reads the keys 0007 and 0008 as integers, and as floats if one is missing."""
    try:
        if pa.types.is_floating(column.type):
            column = column.cast(pa.int64())
        return column.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ShardSafeError(
            printable(f"The column '{name}' must hold strings or whole numbers, not {column.type}.")
        ) from None


def _replacing(*steps: tuple[str, str]) -> Spelling:
    def spell(named: Named) -> Named:
        keys = named.keys
        for pattern, replacement in steps:
            keys = pc.replace_substring_regex(keys, pattern, replacement)
        return named._replace(keys=keys)

    return spell


def _after_shard(named: Named) -> Named:
    parts = pc.extract_regex(named.keys, _AFTER_SHARD)
    return Named(pc.struct_field(parts, "key"), pc.struct_field(parts, "url"))


def _padded(width: int) -> Spelling:
    def spell(named: Named) -> Named:
        digits = named.keys
        if pc.ends_with(digits, ".0").true_count:  # pandas writes 12.0 once a column has an empty cell
            digits = pc.replace_substring_regex(digits, r"\.0$", "")
        return named._replace(
            keys=pc.if_else(pc.ascii_is_decimal(digits), pc.ascii_lpad(digits, width, "0"), named.keys)
        )

    return spell


def _normalized(form: Literal["NFC", "NFD"]) -> Spelling:
    def spell(named: Named) -> Named:
        if pc.all(pc.string_is_ascii(named.keys)).as_py():
            return named
        keys = [key and unicodedata.normalize(form, key) for key in named.keys.to_pylist()]
        return named._replace(keys=pa.array(keys, pa.large_string()))

    return spell


def _inside(folder: str, spelling: Spelling) -> Spelling:
    def spell(named: Named) -> Named:
        named = spelling(named)
        return named._replace(keys=pc.utf8_replace_slice(named.keys, 0, 0, folder))

    return spell


def _spellings(stored: Strings) -> Iterator[Spelling]:
    slashes = (r"\\", "/")
    no_extension = (r"\.[^./]*$", "")
    no_folder = (r"^.*/", "")
    no_dot_slash = (r"^\./", "")
    # Each of these replaces the last dot of a name, and few names have more than four.
    underscores, escapes = [(r"\.([^./]*)$", r"_\1")] * 4, [(r"\.([^./]*)$", r"%2E\1")] * 4
    bounds = pc.min_max(stored).as_py()
    shared = os.path.commonprefix([bounds["min"] or "", bounds["max"] or ""])  # noqa: RUF071  (cut at "/" below)
    folder = shared[: shared.rfind("/") + 1]  # such as "./", from `tar -C DIR .`
    spellings = [
        _replacing(),
        _padded(max((pc.min(pc.binary_length(stored)).as_py() or 0) - len(folder.encode()), 0)),
        _after_shard,
        _normalized("NFC"),
        _normalized("NFD"),  # macOS stores the accents of file names apart from their letters
        _replacing(("%2E", ".")),
        _replacing(*escapes),
        _replacing(slashes, no_dot_slash, no_extension),  # clip7.wav
        _replacing(slashes, no_dot_slash, (r"\.[^/]*$", "")),  # clip7.16k.wav
        _replacing(slashes, no_dot_slash, no_extension, *underscores),  # cat.0.jpg, as `pack` names it
        _replacing(slashes, no_extension, ("[./]", "_")),  # /data/clip7.wav, as NeMo names it in a tar
        _replacing(slashes, no_folder, no_extension),
    ]
    yield from spellings
    if folder:
        yield from (_inside(folder, spelling) for spelling in spellings)


def as_stored(named: Named, stored: Strings) -> Named:
    """The table's keys, spelled as the `stored` ones are."""
    spellings = list(_spellings(stored))
    rows = np.linspace(0, len(named.keys) - 1, min(len(named.keys), _SAMPLE), dtype=np.int64)
    samples = [spell(Named(named.keys.take(rows))).keys for spell in spellings]
    seen = stored.filter(pc.is_in(stored, pa.concat_arrays(samples)))
    matches = [pc.is_in(sample, seen).true_count for sample in samples]
    if any(matches) or len(named.keys) <= _SAMPLE:
        return spellings[matches.index(max(matches))](named)
    # The shards hold only a tiny part of the table, if any.
    spelled = (spell(named) for spell in spellings)
    return next((one for one in spelled if pc.is_in(stored, one.keys.drop_null()).true_count), named)
