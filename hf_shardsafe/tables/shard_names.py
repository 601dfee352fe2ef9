"""Which shard the `__url__` of a table's row names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from hf_shardsafe.errors import redact
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.tables.spellings import Strings

#: In place of a shard's number: the row does not tell, or it names a shard that the dataset does not have.
UNTOLD, FOREIGN = -1, -2


def _path(url: str) -> tuple[str, ...]:
    """Without a signature or a revision, which differ from one load to the next."""
    hub = parse_hub(url)
    return tuple((f"hf://{hub.root}/{hub.path}" if hub else redact(url)).split("/"))


class ShardNames:
    def __init__(self, urls: Sequence[str]) -> None:
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, path in enumerate(map(_path, urls)):
            for depth in range(len(path)):
                self._by_ending[path[depth:]].append(number)

    def _number(self, url: str, *, moved: bool) -> int:
        path = _path(url)
        for depth in range(len(path) if moved else 1):
            if numbers := self._by_ending.get(path[depth:]):
                return numbers[0] if len(numbers) == 1 else UNTOLD
        return FOREIGN

    def numbers(self, urls: Strings, *, moved: bool) -> Integers | None:
        """For each row, the shard with this URL, or whose URL ends so. None if no row names any shard.

        With `moved`, the file's name is enough, and as many folders count as agree.
        """
        encoded = pc.dictionary_encode(urls)
        numbers = [self._number(url, moved=moved) for url in encoded.dictionary.to_pylist()]
        if all(number == FOREIGN for number in numbers):
            return None
        found: Integers = np.array([*numbers, UNTOLD])[encoded.indices.fill_null(-1).to_numpy()]
        return found
