"""What one rank has written of a split, and how the parts of all ranks become one."""

from __future__ import annotations

import io
import logging
import os
import tarfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.writing.members import Layout, RowEncoder
from hf_shardsafe.writing.output import OutputFolder
from hf_shardsafe.writing.spool import Spool

logger = logging.getLogger("hf_shardsafe")

#: Hashes that tell a record from others: of its key, of its key and `__url__`, and of its members' bytes.
#: `source` numbers its `__url__` among those of its part.
_MARK = np.dtype([("key", "u8"), ("origin", "u8"), ("content", "u8"), ("source", "u8")])
#: All keys are checked at the end. A lone writer checks these many at once, so that a mistake shows early.
_CHECKED_EARLY = 100_000


@dataclass
class Part:
    """The records that one rank has written of one split, and what is needed to unite them with the others'."""

    spool: Spool
    marks: NDArray[np.void]
    sources: list[str]
    layout: Layout
    #: Whether any row had a `__key__` of its own.
    keyed: bool

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], encoder: RowEncoder, output: OutputFolder, rank: int | None) -> Part:
        """Encode and spool the rows of one process, numbering those without a key. `rank` is None if it is alone."""
        prefix = "" if rank is None else f"{rank:05d}_"
        marks = array("Q")
        sources: dict[str, int] = {}
        first_origins: set[int] = set()
        keyed = False

        def records() -> Iterator[Record]:
            nonlocal keyed
            for number, row in enumerate(rows):
                given_key = _key_of(row)
                keyed = keyed or given_key is not None
                record = encoder.record(row, f"{prefix}{number:09d}" if given_key is None else given_key)
                source = redact(str(row.get("__url__") or ""))
                origin = xxh3_64_intdigest(os.fsencode(f"{source}\0{record.key}"))
                if origin in first_origins:
                    raise _repeated_key(record.key)
                if number < _CHECKED_EARLY and rank is None:
                    first_origins.add(origin)
                content = xxh3_64()
                for payload in record.payloads:
                    content.update(payload)
                marks.append(xxh3_64_intdigest(os.fsencode(record.key)))
                marks.append(origin)
                marks.append(content.intdigest())
                marks.append(sources.setdefault(source, len(sources)))
                yield record

        spool = output.spool(records())
        return cls(spool, np.frombuffer(marks, _MARK), list(sources), encoder.layout, keyed)

    def saved(self, work: Path) -> dict[str, Any]:
        """JSON from which another rank can load the part. It may see `work` at another path."""
        np.savez(f"{self.spool.path}.npz", edges=self.spool.edges, marks=self.marks)
        path = str(self.spool.path.relative_to(work))
        return {"path": path, "sources": self.sources, "layout": self.layout.to_json(), "keyed": self.keyed}

    @classmethod
    def loaded(cls, work: Path, path: str, sources: list[str], layout: dict[str, Any], keyed: bool) -> Part:
        with np.load(f"{work / path}.npz") as arrays:
            edges, marks = arrays["edges"], arrays["marks"]
        return cls(Spool(work / path, edges, np.arange(len(marks))), marks, sources, Layout.from_json(layout), keyed)


def _key_of(row: object) -> str | None:
    if not isinstance(row, Mapping):
        raise ShardSafeError(f"write() takes rows that are dicts, not {type(row).__name__}.")
    key = row.get("__key__")
    if key is not None and not isinstance(key, str | int | np.integer):
        raise ShardSafeError(f"__key__ must be a string, not {type(key).__name__}. Write single rows, not batches.")
    return None if key is None else str(key)


def _repeated_key(key: str) -> ShardSafeError:
    return ShardSafeError(
        printable(
            f"Several rows have the key '{key}'. Keep the __url__ of each row if keys repeat across shards, "
            "give the rows keys of their own, or remove __key__ to have them numbered. If a loader repeats rows, "
            'load its dataset with remainder="keep".'
        )
    )


def _parsed(data: bytes) -> Record:
    """A record that `Tar.encode` has made."""
    key, fields, payloads = "", [], []
    with tarfile.open(fileobj=io.BytesIO(data + Tar.trailer), mode="r:", encoding="utf-8") as archive:
        for member in archive:
            dot = member.name.index(".", member.name.rfind("/") + 1)
            key = member.name[:dot]
            fields.append(member.name[dot + 1 :])
            payloads.append(data[member.offset_data : member.offset_data + member.size])
    return Record(key, tuple(fields), payloads, 0, Shard(""))


def _refuse_identical_parts(parts: Sequence[Part]) -> None:
    first = parts[0].marks["content"]
    if len(first) > 1 and all(np.array_equal(part.marks["content"], first) for part in parts):
        raise ShardSafeError(
            f"Every rank wrote the same {len(first):,} rows. Give each rank its own part, or write from one rank with "
            "all_ranks=False. If the copies are meant, give each row a __key__ of its own."
        )


def _looks_like_padding(first: Integers, again: Integers, starts: Integers) -> bool:
    """Whether a loader can have made these repeats, where row `again[n]` repeats row `first[n]`.

    A split repeats fewer rows than there are ranks. A loader that fills whole batches may repeat more, but they come
    last on their rank. The rows of rank `r` are those from `starts[r]` to `starts[r + 1]`.
    """
    if len(again) < len(starts) - 1:
        return True
    has_twin, is_shared, comes_last = np.zeros((3, starts[-1]), bool)
    has_twin[first] = has_twin[again] = True
    on_two_ranks = starts.searchsorted(first, "right") != starts.searchsorted(again, "right")
    is_shared[first[on_two_ranks]] = is_shared[again[on_two_ranks]] = True
    for start, stop in pairwise(starts):
        if stop > start and is_shared[start:stop].all():  # the rank has no row of its own
            return False
        comes_last[start:stop] = np.logical_and.accumulate(has_twin[start:stop][::-1])[::-1]
    return not has_twin.all() and bool(np.all(comes_last[first] | comes_last[again]))


def drop_padding(parts: Sequence[Part], *, may_be_padded: bool) -> None:
    """Keep one copy of the rows that a loader's padding repeated. Any other key that repeats is an error."""
    if may_be_padded and not any(part.keyed for part in parts):
        _refuse_identical_parts(parts)
        return
    marks = np.concatenate([part.marks for part in parts])
    starts = np.cumsum([0, *(len(part.marks) for part in parts)])
    order = np.lexsort((marks["key"], marks["origin"]))
    first, again = order[:-1], order[1:]
    same = (marks["origin"][first] == marks["origin"][again]) & (marks["key"][first] == marks["key"][again])
    first, again = first[same], again[same]
    if not len(again):
        return
    # Only a key with its __url__ is certain to name one record, whose values a GPU may compute a little differently.
    has_url = np.concatenate([np.array(list(map(bool, part.sources)), bool)[part.marks["source"]] for part in parts])
    differing = again[~has_url[again] & (marks["content"][first] != marks["content"][again])]
    if not may_be_padded or len(differing) or not _looks_like_padding(first, again, starts):
        example = differing[0] if len(differing) else again[0]
        rank = starts.searchsorted(example, "right") - 1
        raise _repeated_key(_parsed(parts[rank].spool.read(example - starts[rank])).key)
    is_padding = np.zeros(len(marks), bool)
    is_padding[again] = True
    for part, (start, stop) in zip(parts, pairwise(starts), strict=True):
        part.spool.leave_out(is_padding[start:stop])
    logger.warning("%d row(s) came twice, as a loader's padding does, and are kept once.", len(again))


def _source_names(urls: Iterable[str]) -> dict[str, str]:
    """The shortest ends of the URLs' paths that tell them all apart."""
    paths = {url: url.split("/") for url in urls}
    depth = 1
    while len({tuple(path[-depth:]) for path in paths.values()}) < len(paths):
        depth += 1
    return {url: "/".join(filter(None, path[-depth:])).replace("..", "%2E%2E") for url, path in paths.items()}


def _after_its_source(part: Part, folders: Mapping[str, str], number: int, data: bytes) -> Iterator[bytes]:
    record = _parsed(data)
    folder = folders[part.sources[part.marks["source"][number]]]
    return Tar().encode(record._replace(key=f"{folder}/{record.key}" if folder else record.key))


def make_keys_unique(parts: Sequence[Part]) -> None:
    """If keys repeat across the shards that the rows came from, have every key written after its shard's name."""
    keys = np.concatenate([part.marks["key"][part.spool.kept] for part in parts])
    keys.sort()
    if repeats := np.count_nonzero(keys[1:] == keys[:-1]):
        folders = _source_names({source for part in parts for source in part.sources})
        logger.warning("%d keys repeat across shards, so each key is written after the name of its shard.", repeats)
        for part in parts:
            part.spool.rewrite = partial(_after_its_source, part, folders)
