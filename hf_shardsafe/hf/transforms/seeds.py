"""The seed of one call of `map(function, seed=...)`. It follows the record, and not the record's place in the order."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.pipeline.checksum import content_checksum
from hf_shardsafe.pipeline.origin import Origin, origin_of, traced
from hf_shardsafe.pipeline.row_op import RowOp
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.shard import Shard

_NO_SHARD = Shard("")


@dataclass(frozen=True)
class Seeds:
    """A record is known by its shard's file name, its offset and its key, which stay the same if the data is moved."""

    seed: int
    #: How many seeded maps come before. Without it, `.map(flip, seed=0).map(crop, seed=0)` would draw alike.
    step: int = 0
    #: By URL, a number for each shard whose file name is also used in another folder.
    namesakes: dict[str, int] = field(default_factory=dict, repr=False)

    def of(self, origins: Iterable[Origin]) -> bytes:
        """For a call on the rows with these origins."""
        text = f"{self.seed} {self.step} {' '.join(map(self._identity, origins))}"
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()

    def _identity(self, origin: Origin) -> str:
        shard, key, offset, visit, part, content = origin
        if content is not None:
            return f"{visit} {content}"
        return f"{visit} {shard.name} {self.namesakes.get(shard.url, 0)} {offset} {part} {key}"


def namesakes_among(shards: Iterable[Shard]) -> dict[str, int]:
    """`de/0.tar` and `en/0.tar` are numbered 0 and 1."""
    urls_by_name = defaultdict(set)
    for shard in shards:
        urls_by_name[shard.name].add(shard.url)
    shared = (sorted(urls) for urls in urls_by_name.values() if len(urls) > 1)
    return {url: number for urls in shared for number, url in enumerate(urls)}


def _content(row: Row) -> int | None:
    try:
        return content_checksum(row)
    except (TypeError, ValueError, RuntimeError):
        return None


def known_by_content(rows: Sequence[Row]) -> list[Row]:
    """For the new rows that a batched function made. Which rows share a batch depends on the number of workers.

    Equal rows are numbered, so that two copies of a picture get two different crops.
    """
    copies: Counter[int] = Counter()
    known = []
    for row in rows:
        origin, content = origin_of(row), _content(row)
        if origin and content is not None:
            copies[content] += 1
            origin = origin._replace(content=f"{content} {copies[content]}")
        known.append(traced(row, origin))
    return known


def origin_or_content(row: Row, context: Context) -> Origin:
    return origin_of(row) or Origin(_NO_SHARD, "", 0, context.visit, content=str(_content(row)))


class GiveOrigin(RowOp):
    """Stands above a step whose rows have no one record, such as `token_blocks`, where the lap is still known."""

    ignores_values = True

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        for row in rows:
            yield row if row is None or origin_of(row) else traced(row, origin_or_content(row, context))
