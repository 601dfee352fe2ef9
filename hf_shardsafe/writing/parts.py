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
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from hf_shardsafe.decode.inference import Shape
from hf_shardsafe.errors import ShardSafeError, printable, redact, warn
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.writing.members import RowEncoder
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
    spool: Spool
    marks: NDArray[np.void]
    sources: list[str]
    #: The field of each column, and what each field holds.
    fields: dict[str, str]
    shapes: dict[str, Shape]
    #: Whether any row had a `__key__` of its own.
    keyed: bool

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], encoder: RowEncoder, output: OutputFolder, rank: int | None) -> Part:
        """`rank` is None for a process that writes alone. Rows without a key are numbered."""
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
        return cls(spool, np.frombuffer(marks, _MARK), list(sources), encoder.fields, encoder.shapes, keyed)

    def saved(self, work: Path) -> dict[str, Any]:
        """JSON from which another rank can load the part. It may see `work` at another path."""
        np.savez(f"{self.spool.path}.npz", edges=self.spool.edges, marks=self.marks)
        described = {"sources": self.sources, "fields": self.fields, "shapes": self.shapes, "keyed": self.keyed}
        return {"path": str(self.spool.path.relative_to(work)), **described}

    @classmethod
    def loaded(cls, work: Path, path: str, **described: Any) -> Part:
        with np.load(f"{work / path}.npz") as arrays:
            edges, marks = arrays["edges"], arrays["marks"]
        return cls(Spool(work / path, edges, np.arange(len(marks))), marks, **described)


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
            "give the rows keys of their own, or remove __key__ to have them numbered."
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


def _drop_identical_parts(parts: Sequence[Part]) -> None:
    """Rows without keys cannot be told apart, unless every rank was given all of them."""
    first = parts[0].marks["content"]
    if len(first) > 1 and all(np.array_equal(part.marks["content"], first) for part in parts):
        warn(f"Every rank wrote the same {len(first):,} rows, which are kept once. Give each rank its own part.")
        for part in parts[1:]:
            part.spool.leave_out(np.ones(len(first), bool))


def drop_repeats(parts: Sequence[Part]) -> None:
    """Keep one copy of a record that the ranks wrote twice, as a loader's padding makes them do."""
    if len(parts) > 1 and not any(part.keyed for part in parts):
        _drop_identical_parts(parts)
        return
    marks = np.concatenate([part.marks for part in parts])
    counts = [len(part.marks) for part in parts]
    ranks, starts = np.arange(len(parts)).repeat(counts), np.cumsum([0, *counts])
    order = np.lexsort((marks["key"], marks["origin"]))
    earlier, later = order[:-1], order[1:]
    same = (marks["origin"][earlier] == marks["origin"][later]) & (marks["key"][earlier] == marks["key"][later])
    earlier, later = earlier[same], later[same]
    # A GPU may give one record other bytes in another batch. Padding repeats fewer records than there are ranks.
    doubtful = later[marks["content"][earlier] != marks["content"][later]] if len(parts) > 1 else later
    if len(doubtful):
        rank = ranks[doubtful[0]]
        key = _parsed(parts[rank].spool.read(doubtful[0] - starts[rank])).key
        if len(doubtful) >= len(parts):
            raise _repeated_key(key)
        warn(
            f"{len(doubtful)} key(s), such as '{key}', came twice with different values. That is taken for a loader's "
            "padding, and the first is kept. If keys repeat across shards, keep each row's __url__."
        )
    repeated = np.zeros(len(marks), bool)
    repeated[later] = True
    for rank, part in enumerate(parts):
        part.spool.leave_out(repeated[starts[rank] : starts[rank + 1]])
    if len(later):
        logger.warning("The ranks wrote %d row(s) twice, which are kept once.", len(later))


def _source_names(urls: Iterable[str]) -> dict[str, str]:
    """The shortest ends of the URLs' paths that tell them all apart."""
    paths = {url: url.split("/") for url in urls}
    depth = 1
    while len({tuple(path[-depth:]) for path in paths.values()}) < len(paths):
        depth += 1
    return {url: "/".join(filter(None, path[-depth:])) for url, path in paths.items()}


def _rewritten(
    part: Part, folders: Mapping[str, str], fields: Mapping[str, str], number: int, data: bytes
) -> Iterator[bytes]:
    record = _parsed(data)
    folder = folders.get(part.sources[part.marks["source"][number]])
    key = f"{folder}/{record.key}" if folder else record.key
    return Tar().encode(record._replace(key=key, fields=tuple(fields[field] for field in record.fields)))


def unify_names(parts: Sequence[Part], fields: Mapping[str, str]) -> None:
    """Have every part write its columns as `fields`, and put its shard's name before each key if keys repeat."""
    keys = np.concatenate([part.marks["key"][part.spool.kept] for part in parts])
    keys.sort()
    folders = {}
    if repeats := np.count_nonzero(keys[1:] == keys[:-1]):
        folders = _source_names({source for part in parts for source in part.sources})
        logger.warning("%d keys repeat across shards, so each key is written after the name of its shard.", repeats)
    for part in parts:
        renamed = {field: fields[column] for column, field in part.fields.items()}
        if folders or any(old != new for old, new in renamed.items()):
            part.spool.rewrite = partial(_rewritten, part, folders, renamed)
