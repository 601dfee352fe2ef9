"""Bringing together the members of a key that lie apart in a shard."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import Record

_CREATE = "CREATE TABLE members (key BLOB, field BLOB, offset INT, start INT, size INT, PRIMARY KEY (key, field))"
_INSERT = "INSERT INTO members VALUES (?, ?, ?, ?, ?)"
_BY_FIRST_MEMBER = "SELECT * FROM members ORDER BY min(rowid) OVER (PARTITION BY key), rowid"


def gathered(pieces: Iterable[Record], scratch: Path, on_duplicate: Callable[[ShardError], None]) -> Iterator[Record]:
    """One shard's whole records, each where its first member was. Members wait on disk, not in memory."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        closing(sqlite3.connect(f"{folder}/members")) as database,
        open(f"{folder}/bytes", "w+b") as store,
    ):
        database.row_factory = sqlite3.Row
        database.execute(_CREATE)
        for piece in pieces:
            for name, data in zip(piece.fields, piece.payloads, strict=True):
                # Names need not be UTF-8, so they are kept as bytes.
                member = os.fsencode(piece.key), os.fsencode(name), piece.offset, store.tell(), len(data)
                try:
                    database.execute(_INSERT, member)
                except sqlite3.IntegrityError:
                    cause = f"duplicate member {piece.key}.{name}. --on-error skip keeps the first."
                    on_duplicate(ShardError(cause, shard=piece.shard.url, key=piece.key, offset=piece.offset))
                store.write(data)
        for key, group in groupby(database.execute(_BY_FIRST_MEMBER), itemgetter("key")):
            members, payloads = list(group), []
            for row in members:
                store.seek(row["start"])
                payloads.append(store.read(row["size"]))
            fields = tuple(os.fsdecode(row["field"]) for row in members)
            yield Record(os.fsdecode(key), fields, payloads, members[0]["offset"], piece.shard)
