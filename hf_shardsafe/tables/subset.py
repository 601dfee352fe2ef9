"""`subset`: the records that a table or a list of keys names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.storage.session import Session
from hf_shardsafe.tables.inputs import input_table
from hf_shardsafe.tables.matching.prepared import Prepared, release_memory
from hf_shardsafe.tables.small_fields import key_array
from hf_shardsafe.tables.sources import check_narrowable, leaves, narrowed
from hf_shardsafe.tables.text_files import as_utf8

_TABLES = str, os.PathLike, Mapping, pa.Table, pa.RecordBatch, datasets.Dataset, datasets.IterableDataset


def subset(
    dataset: datasets.IterableDataset, rows: Any, *, on: str = "__key__", encoding: str | None = None
) -> datasets.IterableDataset:
    """The records that `rows` names, in stored order. Only their bytes are fetched.

    The result is counted, like the dataset itself: it has a length, splits evenly, shuffles and resumes. Keys that
    name no record give a warning. It is an error if none does, or if a key repeats across shards and the table has
    no `__url__` to tell which is meant.

    Args:
        dataset: A streaming dataset of indexed tar shards, before any `take`, `skip` or `shard`.
        rows: Rows of `metadata(dataset)`, any other table or file that `join` takes, a list of keys, or a
            `.txt` file with a key on each line.
        on: The column of `rows` that holds the keys.
        encoding: For a text file that is not UTF-8 and has no byte order mark, such as "windows-1252".

    Example:
        >>> meta = hf_shardsafe.metadata(ds)
        >>> len(hf_shardsafe.subset(ds, meta.filter(lambda row: row["cls"] == 3)))
        12
        >>> [row["__key__"] for row in hf_shardsafe.subset(ds, ["0007", "0002"])]
        ['0002', '0007']
    """
    spec = spec_of(dataset, "subset()")
    sources = leaves(spec, "subset()")
    check_narrowable(spec, "subset()")
    with Session() as session:
        rows = _as_table(_listed_keys(rows, on, encoding) or rows, on)
        table = input_table(rows, on, session, sources[0].node.catalog.storage, encoding=encoding, keys_only=True)
        matched = Prepared.of(sources, table, on).matched()
    del rows, table
    release_memory()
    return dataset.derived(narrowed(spec, matched, "subset()"))


def _listed_keys(rows: Any, on: str, encoding: str | None) -> list[str] | None:
    """The lines of a local text file that has a key on each, and no header."""
    if not isinstance(rows, str | os.PathLike) or (path := Path(rows)).suffix.lower() != ".txt" or not path.is_file():
        return None
    text = as_utf8(path.read_bytes(), str(path), encoding).decode()
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return None if not lines or on in re.split(r'[,;\t|" ]', lines[0]) else lines


def _as_table(rows: Any, on: str) -> Any:
    """A list, an array or a column of keys becomes a table. All else stays as it is."""
    if isinstance(rows, _TABLES) or hasattr(rows, "columns") or not isinstance(rows, Iterable):
        return rows
    if isinstance(rows, pa.Array | pa.ChunkedArray):
        keys = rows
    else:
        items = rows.tolist() if hasattr(rows, "tolist") else list(rows)
        if items and isinstance(items[0], Mapping | os.PathLike):
            return items
        if isinstance(rows, set | frozenset):  # whose order differs between processes
            items.sort(key=str)
        kinds = set(map(type, items)) - {type(None)}
        if kinds <= {str}:
            keys = key_array(items)
        elif len(kinds) == 1 and kinds != {int}:
            keys = pa.array(items)
        else:  # whole numbers, which may be too long for Arrow, or text among them
            keys = key_array([None if item is None else str(item) for item in items])
    if pa.types.is_boolean(keys.type):
        raise ShardSafeError("subset() takes keys or rows, not a mask. Pass the rows that it picks: frame[mask].")
    return pa.table({on: keys})
