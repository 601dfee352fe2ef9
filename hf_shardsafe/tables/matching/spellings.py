"""The ways in which other tools spell the key of a record.

A key that a record has always names that record. Any other is respelled in every known way, and it is an error if
two of those name different records.
"""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe import compat
from hf_shardsafe.decode.members import DECODERS
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.plan.hashing import Integers

#: In place of a key's number: no record has it.
UNKNOWN = -1
#: What may end a file's name, besides the dataset's own fields. The `v2` of `a.v2` is part of a key.
_EXTENSIONS = {*compat.MEDIA_BY_EXTENSION, *DECODERS, "aac", "avif", "heic", "m4a", "pdf", "pt", "sph", "webm", "xml"}

Strings: TypeAlias = pa.LargeStringArray


def as_strings(column: pa.ChunkedArray, name: str) -> Strings:
    """The column `name` as text. pandas reads the keys 0007 and 0008 as integers, and as floats if one is missing."""
    try:
        if getattr(column.type, "extension_name", "") == "arrow.json":  # text in some rows, and numbers in others
            texts = (text and str(json.loads(text)) for text in column.to_pylist())
            return pa.array(texts, pa.large_string())
        if pa.types.is_floating(column.type):
            if pc.any(pc.greater_equal(pc.abs(column), 2.0 ** (24 if column.type == pa.float32() else 53))).as_py():
                cause = f"The column '{name}' holds floats, which have lost the last digits of its long keys."
                raise ShardSafeError(printable(f"{cause} Read it as text: dtype=str in pandas."))
            column = column.cast(pa.int64())
        return column.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ShardSafeError(
            printable(f"The column '{name}' must hold strings or whole numbers, not {column.type}.")
        ) from None


class _Respelling(NamedTuple):
    """Another way to spell the keys that contain `sign`."""

    sign: str
    apply: Callable[[Strings], Strings]


def _replacing(sign: str, pattern: str, replacement: str) -> _Respelling:
    return _Respelling(sign, lambda keys: pc.replace_substring_regex(keys, pattern, replacement))


def _without_ending(endings: Iterable[str]) -> _Respelling:
    return _replacing(".", rf"(?i)\.({'|'.join(map(re.escape, sorted(endings)))})$", "")


def _dots_of_names_as(replacement: str) -> _Respelling:
    def apply(keys: Strings) -> Strings:
        folders, names = pc.extract_regex(keys, r"(?s)^(?P<folder>(?:.*/)?)(?P<name>[^/]*)$").flatten()
        nothing = pa.scalar("", keys.type)
        return pc.binary_join_element_wise(folders, pc.replace_substring(names, ".", replacement), nothing)

    return _Respelling(".", apply)


def _padded(width: int) -> _Respelling:
    def apply(keys: Strings) -> Strings:
        return pc.if_else(pc.match_substring_regex(keys, r"^(0|[1-9]\d*)$"), pc.ascii_lpad(keys, width, "0"), keys)

    return _Respelling("", apply)


def _normalized(form: Literal["NFC", "NFD"]) -> _Respelling:
    def apply(keys: Strings) -> Strings:
        if pc.all(pc.string_is_ascii(keys)).as_py():
            return keys
        return pa.array([unicodedata.normalize(form, key) for key in keys.to_pylist()], keys.type)

    return _Respelling("", apply)


def _inside(folder: str) -> _Respelling:
    def apply(keys: Strings) -> Strings:
        return pc.if_else(pc.starts_with(keys, folder), keys, pc.utf8_replace_slice(keys, 0, 0, folder))

    return _Respelling("", apply)


class Spellings:
    """Finds a table's keys among the `stored` ones, which are distinct. `fields` are those of the stored records."""

    def __init__(self, stored: Strings, fields: Collection[str], table: str) -> None:
        self._stored, self._fields, self._table = stored, fields, table

    def _shared_folder(self) -> str:
        bounds = pc.min_max(self._stored).as_py()
        shared = os.path.commonprefix([bounds["min"] or "", bounds["max"] or ""])  # noqa: RUF071  (cut at "/" below)
        return shared[: shared.rfind("/") + 1]

    def _respellings(self, folder: str) -> Iterator[_Respelling]:
        """The respellings that may lead to a stored key, in the order in which they build on each other.

        `folder` is one that all stored keys lie in, and that the table may have left out.
        """
        stored = self._stored
        yield _replacing(".0", r"^(\d+)\.0$", r"\1")  # pandas writes 12.0 once a column has an empty cell
        for length in pc.unique(pc.binary_length(stored.filter(pc.starts_with(stored, f"{folder}0")))).to_pylist():
            yield _padded(length - len(folder.encode()))
        yield _replacing("\\", r"\\", "/")
        yield _replacing("./", r"^\./", "")
        yield _normalized("NFC")
        yield _normalized("NFD")  # macOS stores accents apart from their letters
        yield _replacing("%2E", "%2E", ".")
        yield _without_ending(_EXTENSIONS.union(self._fields))
        if any("." in field for field in self._fields):  # clip7.16k.wav may be the record clip7 or clip7.16k
            yield _without_ending(_EXTENSIONS)
        if pc.match_substring(stored, "%2").true_count:
            yield _dots_of_names_as("%2E")  # as `write` does
        if pc.match_substring(stored, "_").true_count:
            yield _dots_of_names_as("_")  # as `pack` does
            yield _replacing("/", "[./]", "_")  # as NeMo names /data/clip7.wav in a tar
        if folder:
            yield _inside(folder)
        if pc.starts_with(stored, "./").true_count:  # from `tar -C DIR .`
            yield _inside("./")

    def _find(self, given: Strings, rows: Integers, keys: Strings, folder: str) -> Integers:
        """For each of the `given` keys, the number of the one stored key that it can be respelled as, or UNKNOWN.

        The respelling starts from `keys`, each of which stands for the given key at its place in `rows`.
        """
        for sign, apply in self._respellings(folder):
            some = pc.match_substring(keys, sign).to_numpy(zero_copy_only=False)
            before = keys.filter(some)
            after = apply(before)
            changed = pc.not_equal(before, after).to_numpy(zero_copy_only=False)
            if changed.any():
                rows, keys = np.append(rows, rows[some][changed]), pa.concat_arrays([keys, after.filter(changed)])
        found = self._exact(keys)
        rows, found = rows[found != UNKNOWN], found[found != UNKNOWN]
        numbers = np.full(len(given), UNKNOWN)
        numbers[rows] = found
        if len(doubtful := np.flatnonzero(numbers[rows] != found)):
            row, other = rows[doubtful[0]], found[doubtful[0]]
            one, two = self._stored.take([other, numbers[row]]).to_pylist()
            raise self._doubt(f"{given[row].as_py()!r} may name the record {one!r} or {two!r}")
        return numbers

    def _doubt(self, cause: str) -> ShardSafeError:
        return ShardSafeError(printable(f"In {self._table}, {cause}. Spell the keys as the dataset's __key__ does."))

    def _exact(self, keys: Strings) -> Integers:
        numbers: Integers = pc.index_in(keys, self._stored).fill_null(UNKNOWN).to_numpy().astype(np.int64)
        return numbers

    def numbers(self, keys: Strings) -> Integers:
        """For each key, its place among the stored ones, or UNKNOWN."""
        numbers = self._exact(keys)
        rest = np.flatnonzero((numbers == UNKNOWN) & keys.is_valid().to_numpy(zero_copy_only=False))
        if len(rest):
            respelled = self._find(keys, rest, keys.take(rest), self._shared_folder())
            numbers[rest] = respelled[rest]
        return numbers

    def numbers_of_paths(self, paths: Strings) -> Integers:
        """Like `numbers`, for paths that end in their keys: `/data/train/7.jpg` names `7` or `train/7`."""
        rows = np.flatnonzero(paths.is_valid().to_numpy(zero_copy_only=False))
        slashed = pc.replace_substring(paths.take(rows), "\\", "/")
        depths = pc.unique(pc.count_substring(pc.utf8_ltrim(self._stored, "./"), "/")).to_pylist() or [0]
        ends = [pc.replace_substring_regex(slashed, rf"^.*/((?:[^/]*/){{{n}}}[^/]*)$", r"\1") for n in depths]
        numbers = self._find(paths, np.tile(rows, len(ends)), pa.concat_arrays(ends), folder="")
        named = np.flatnonzero(numbers != UNKNOWN)
        folders = pc.replace_substring_regex(paths.take(named), r"[^/\\]*$", "").dictionary_encode().indices.to_numpy()
        first_of_key = np.zeros(len(self._stored), np.int64)
        first_of_key[numbers[named][::-1]] = np.arange(len(named))[::-1]
        firsts = first_of_key[numbers[named]]
        if len(rivals := np.flatnonzero(folders[firsts] != folders)):
            one, two = paths.take(named[[firsts[rivals[0]], rivals[0]]]).to_pylist()
            raise self._doubt(f"{one!r} and {two!r} are different files, and only one can be that record")
        return numbers
