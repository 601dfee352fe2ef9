"""The records of a dataset, and the row of a table that names each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.tables.matching.shard_names import FOREIGN, UNTOLD, ShardNames
from hf_shardsafe.tables.matching.spellings import UNKNOWN, Spellings, Strings
from hf_shardsafe.tables.shard_rows import ShardSet, keys_of

NO_ROW = -1
_EXAMPLES = 3
#: `write` puts the shard's name before keys that repeat across shards.
_AFTER_SHARD = r"(?s)^(?P<url>(?:.*?/)??[^/]*\.(?i:tar|t[gbx]z|tzst)[^/]*)/(?P<key>.*)$"


class Named(NamedTuple):
    """What the rows of a table name: a key, and perhaps a shard."""

    keys: Strings
    urls: Strings | None
    #: The table is a stream of shards, so `urls` says where its rows were read.
    own_shards: bool


def distinct_urls(shard_sets: Sequence[ShardSet]) -> list[str]:
    return list(dict.fromkeys(shard.public_url for shard_set in shard_sets for shard in shard_set.catalog.shards))


def _check_told_apart(shard_sets: Sequence[ShardSet]) -> None:
    """Links that differ only in their query get different names within one load, but may not in two."""
    contents: dict[str, tuple[int | None, str | None]] = {}
    for shard in (shard for shard_set in shard_sets for shard in shard_set.shards):
        if contents.setdefault(shard.public_url, (shard.size, shard.version)) != (shard.size, shard.version):
            cause = f"Two different shards have the __url__ {shard.public_url}. Name both in one call of load_dataset."
            raise ShardSafeError(printable(cause))


def fields_of(shard_sets: Sequence[ShardSet]) -> list[str]:
    return sorted({name for shard_set in shard_sets for name in shard_set.small.decode.features} - {*ORIGIN_COLUMNS})


class Records:
    """The records of some sets of shards, numbered in order. A shard that is named twice counts once."""

    def __init__(self, shard_sets: Sequence[ShardSet]) -> None:
        if len(shard_sets) > 1:
            _check_told_apart(shard_sets)
        by_url: dict[str, pa.ChunkedArray] = {}
        for shard_set in shard_sets:
            keys, counts = keys_of(shard_set)
            starts = counts.cumsum() - counts
            for shard, start, count in zip(shard_set.catalog.shards, starts.tolist(), counts.tolist(), strict=True):
                by_url.setdefault(shard.public_url, keys.slice(start, count))
        self.urls = list(by_url)
        self.fields = fields_of(shard_sets)
        self.counts = np.array(list(map(len, by_url.values())), np.int64)
        chunks = [chunk for keys in by_url.values() for chunk in keys.chunks]
        self.keys: Strings = pa.chunked_array(chunks, pa.large_string()).combine_chunks()
        encoded = pc.dictionary_encode(self.keys)
        self.distinct_keys: Strings = encoded.dictionary
        #: Each record's place in `distinct_keys`. A damaged record has no key, and gets the place after the last.
        self.codes = encoded.indices.fill_null(len(self.distinct_keys)).to_numpy()
        #: How many records have each code.
        self.frequency = np.bincount(self.codes, minlength=len(self.distinct_keys) + 1)
        self.frequency[-1] = 0

    @property
    def keys_repeat(self) -> bool:
        return bool(self.frequency.max() > 1)

    @cached_property
    def shard_numbers(self) -> NDArray[np.int32]:
        return np.arange(len(self.urls), dtype=np.int32).repeat(self.counts)

    def by_position(self, values: NDArray[np.bool_], shard_set: ShardSet) -> NDArray[np.bool_]:
        """`values`, which has one for each of these records, in the order of the positions of `shard_set`."""
        of_shard = dict(zip(self.urls, np.split(values, self.counts.cumsum()[:-1]), strict=False))
        parts = [of_shard[shard.public_url] for shard in shard_set.catalog.shards]
        return np.concatenate([values[:0], *parts])


@dataclass(frozen=True)
class Match:
    #: For each record, the row that names it, or NO_ROW.
    rows: Integers
    #: A warning about the rows that name no record, if there are any.
    unknown: str


def _examples(keys: Strings, rows: Integers | None = None) -> str:
    some = keys[:_EXAMPLES] if rows is None else keys.take(rows[:_EXAMPLES])
    return ", ".join(repr(key and key[:100]) for key in some.to_pylist())


def _keys_and_shards(records: Records, given: Named, table: str) -> tuple[Integers, Integers]:
    """For each row, the code of its key and the number of its shard."""
    spellings, names = Spellings(records.distinct_keys, records.fields, table), ShardNames(records.urls, table)
    codes = spellings.numbers(given.keys)
    rest = np.flatnonzero(codes == UNKNOWN)
    prefixed = rest[pc.match_substring_regex(given.keys.take(rest), _AFTER_SHARD).fill_null(False).to_numpy(False)]
    prefixes, keys = pc.extract_regex(given.keys.take(prefixed), _AFTER_SHARD).flatten()
    if len(prefixed):
        codes[prefixed] = spellings.numbers(keys)
    if (codes == UNKNOWN).all():
        codes = spellings.numbers_of_paths(given.keys)
    shards = np.full(len(codes), UNTOLD)
    if given.urls is not None:
        known = codes[codes != UNKNOWN]
        repeat = len(known) > 0 and max(records.frequency[known].max(), np.bincount(known).max()) > 1
        shards = names.numbers(given.urls, own_shards=given.own_shards, keys_repeat=repeat)
    if len(prefixed):
        shards[prefixed] = names.exact_numbers(prefixes)
    return codes, shards


def _ambiguous(records: Records, codes: Integers, table: str) -> ShardSafeError:
    code = int(codes[0])
    urls = [records.urls[number] for number in records.shard_numbers[records.codes == code].tolist()]
    if len(set(urls)) < len(urls):
        fix = "A shard holds it twice, so nothing can tell those apart: write the shard again with keys of their own."
    else:
        fix = "Give the table a __url__ column with each row's shard, as metadata() has, or `repack --prefix-keys`."
    return ShardSafeError(
        printable(
            redact(
                f"{len(codes):,} row(s) of {table} name several records: the key "
                f"{records.distinct_keys[code].as_py()!r} is in {urls[0]} and in {urls[1]}. {fix}"
            )
        )
    )


def _among_repeated(records: Records, codes: Integers, shards: Integers, table: str) -> Integers:
    """The record for each pair of a key that repeats and a shard, or NO_ROW."""
    if (shards == UNTOLD).any():
        raise _ambiguous(records, codes[shards == UNTOLD], table)
    candidates = np.flatnonzero(records.frequency[records.codes] > 1)
    pairs = records.codes[candidates].astype(np.int64) * len(records.urls) + records.shard_numbers[candidates]
    order = pairs.argsort()
    pairs, wanted = pairs[order], codes * len(records.urls) + shards
    first, stop = pairs.searchsorted(wanted, "left"), pairs.searchsorted(wanted, "right")
    if (stop - first > 1).any():
        raise _ambiguous(records, codes[stop - first > 1], table)
    return np.where(stop > first, candidates[order[np.minimum(first, len(order) - 1)]], NO_ROW)


def _records_of_rows(records: Records, given: Named, table: str) -> Integers:
    codes, shards = _keys_and_shards(records, given, table)
    frequency = records.frequency[codes]  # UNKNOWN is the last place, where it is 0
    record_of_code = np.zeros(len(records.frequency), np.int64)
    record_of_code[records.codes] = np.arange(len(records.codes))
    found = np.where(frequency == 1, record_of_code[codes], NO_ROW)
    told = np.flatnonzero((found != NO_ROW) & (shards != UNTOLD))
    found[told[records.shard_numbers[found[told]] != shards[told]]] = NO_ROW
    repeated = np.flatnonzero((frequency > 1) & (shards != FOREIGN))
    if len(repeated):
        found[repeated] = _among_repeated(records, codes[repeated], shards[repeated], table)
    return found


def match(records: Records, given: Named, table: str, *, one_row_each: bool) -> Match:
    """Find the row that names each record. With `one_row_each`, two rows for one record are an error.

    `table` is the table's name, for messages.
    """
    if not len(given.keys):
        raise ShardSafeError(printable(f"No record matches, since {table} has no rows."))
    found = _records_of_rows(records, given, table)
    matched, unknown = np.flatnonzero(found != NO_ROW), np.flatnonzero(found == NO_ROW)
    if not len(matched):
        raise ShardSafeError(
            printable(
                f"No row of {table} names a record. It has keys such as {_examples(given.keys)}, and the dataset has "
                f"{_examples(records.distinct_keys) or 'none'}. Check the column of keys, and the split."
            )
        )
    rows = np.full(len(records.codes), NO_ROW)
    rows[found[matched]] = matched
    if one_row_each and len(extra := matched[rows[found[matched]] != matched]):
        raise ShardSafeError(
            printable(
                f"{len(extra):,} row(s) of {table} repeat a key, such as {_examples(given.keys, extra)}, and a record "
                "can take only one. Drop the repeats, or gather them in lists: df.groupby(on).agg(list)."
            )
        )
    if not len(unknown):
        return Match(rows, "")
    counted = f"{len(unknown):,} of the {len(found):,} rows of {table} name no record of the dataset"
    return Match(rows, f"{counted}, such as {_examples(given.keys, unknown)}. They are left out.")
