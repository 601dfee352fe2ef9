"""Which shard the `__url__` of a table's row names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.tables.matching.spellings import Strings

#: In place of a shard's number: the row does not tell, or it names a shard that the dataset does not have.
UNTOLD, FOREIGN = -1, -2
_COMPARED_BYTES = 64 << 10
#: The split that each word names.
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class _Place(NamedTuple):
    """A URL without its signature or revision, which differ from one load to the next."""

    #: The repo, bucket or host. It is "/" for this machine, and "" for a relative name.
    store: str
    path: tuple[str, ...]

    @classmethod
    def of(cls, url: str) -> _Place:
        if hub := parse_hub(url):
            return cls(f"hf://{hub.root}", tuple(hub.path.split("/")))
        text = redact(url).removeprefix("file://").replace("\\", "/")
        store = re.match(r"[\w+]+://[^/]*|[A-Za-z]:|/|", text)[0]  # type: ignore[index]
        return cls(store, tuple(name for name in text[len(store) :].split("/") if name not in ("", ".")))


def splits_in(name: str) -> set[str]:
    """The splits that a file or folder is named for, as `val2017`, `TestImages` and `trainset` are."""
    words = (word.lower().removesuffix("set").removesuffix("data") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))
    return {SPLITS[word] for word in words if word in SPLITS}


def _name_other_splits(ones: Sequence[str], others: Sequence[str]) -> bool:
    """Whether the first names that differ are those of two splits, as `train2017` and `val2017` are."""
    differing = next((pair for pair in zip(ones, others, strict=False) if pair[0] != pair[1]), ("", ""))
    one, other = map(splits_in, differing)
    return bool(one and other) and one.isdisjoint(other)


def _start_of(place: _Place) -> tuple[int, bytes] | None:
    """The size and the first bytes of a local file, if it is there."""
    path = os.path.join("/", *place.path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        return os.path.getsize(path), file.read(_COMPARED_BYTES)


def _may_be_a_copy(shard: _Place, named: _Place) -> bool:
    """Whether a shard can be a copy of the file that a table names. The two have the same file name."""
    if not named.store or _name_other_splits(shard.path[::-1], named.path[::-1]):
        return False
    if named.store == shard.store == "/":
        return _start_of(named) in (None, _start_of(shard))
    return named.store != shard.store


class ShardNames:
    """Finds the shards, among those with these `urls`, that the rows of a table name. `table` is for messages."""

    def __init__(self, urls: Sequence[str], table: str) -> None:
        self._urls, self._table = urls, table
        self._places = list(map(_Place.of, urls))
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, place in enumerate(self._places):
            for depth in range(len(place.path)):
                self._by_ending[place.path[depth:]].append(number)

    def _exact(self, named: _Place) -> int:
        """The shard at this place, or whose path ends in this relative name."""
        numbers = self._by_ending.get(named.path, [])
        numbers = [number for number in numbers if not named.store or self._places[number] == named]
        return _the_only(numbers)

    def _namesakes(self, named: _Place) -> tuple[int, list[int]]:
        """The shards whose paths end most like this one, and how many names of those agree."""
        endings = (named.path[depth:] for depth in range(len(named.path)))
        return next(((len(end), self._by_ending[end]) for end in endings if end in self._by_ending), (0, []))

    def _copies(self, places: Sequence[_Place]) -> list[int]:
        """For each place, the shard that is its copy. Of the places that a shard may stem from, the closest wins."""
        agreements: dict[int, dict[_Place, int]] = defaultdict(dict)
        for place in places:
            agreement, numbers = self._namesakes(place)
            for number in numbers:
                if _may_be_a_copy(self._places[number], place):
                    agreements[number][place] = agreement
        copies = defaultdict(list)
        for number, of_place in agreements.items():
            most = max(of_place.values())
            closest = [place for place, agreement in of_place.items() if agreement == most]
            if len(closest) == 1:
                copies[closest[0]].append(number)
        return [_the_only(copies[place]) for place in places]

    def _paired(self, places: Sequence[_Place], *, keys_repeat: bool) -> list[int]:
        """For each shard of another dataset, such as one of captions, the shard that its keys must be in."""
        store, path = places[0]
        if all(shard.store == store and _name_other_splits(shard.path, path) for shard in self._places):
            return [FOREIGN] * len(places)
        numbers = [_the_only(self._namesakes(place)[1]) for place in places]
        return numbers if keys_repeat and set(numbers) != {FOREIGN} else [UNTOLD] * len(places)

    def _refusal(self, url: str) -> ShardSafeError:
        return ShardSafeError(
            printable(
                redact(
                    f"The rows of {self._table} belong to other shards: they name {url[:300]} where the dataset has "
                    f"{self._urls[0]}. If they do describe these records, drop the column __url__ to match by key "
                    "alone, or cut it down to file names to pair the shards by name."
                )
            )
        )

    def exact_numbers(self, names: Strings) -> Integers:
        """For each row, the number of the shard whose path ends in its name, UNTOLD or FOREIGN."""
        encoded = pc.dictionary_encode(names)
        return _by_row([self._exact(_Place.of(name)) for name in encoded.dictionary.to_pylist()], encoded)

    def numbers(self, urls: Strings, *, own_shards: bool, keys_repeat: bool) -> Integers:
        """For each row, the number of its shard, UNTOLD or FOREIGN. It is an error if all URLs are foreign.

        With `own_shards`, the table is a stream, whose rows may come from shards of their own, such as captions.
        Those pair up with the dataset's by name if `keys_repeat`, and are otherwise not heeded.
        """
        encoded = pc.dictionary_encode(pc.if_else(pc.equal(urls, ""), None, urls))
        places = list(map(_Place.of, encoded.dictionary.to_pylist()))
        numbers = list(map(self._exact, places))
        if set(numbers) == {FOREIGN}:
            numbers = self._paired(places, keys_repeat=keys_repeat) if own_shards else self._copies(places)
        if set(numbers) == {FOREIGN}:
            raise self._refusal(encoded.dictionary[0].as_py())
        return _by_row(numbers, encoded)


def _by_row(numbers: Sequence[int], encoded: pa.DictionaryArray) -> Integers:
    by_row: Integers = np.array([*numbers, UNTOLD])[encoded.indices.fill_null(-1).to_numpy()]
    return by_row


def _the_only(numbers: Sequence[int]) -> int:
    return FOREIGN if not numbers else numbers[0] if len(numbers) == 1 else UNTOLD
