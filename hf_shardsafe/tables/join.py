"""`join`: columns from a table, or from other shards, by key."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal, cast

import datasets
import numpy as np
import pyarrow as pa

from hf_shardsafe.decode.base import ORIGIN_COLUMNS, Decode
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, spec_of
from hf_shardsafe.hf.transforms.columns import Rename
from hf_shardsafe.hf.transforms.decoders import codec_of
from hf_shardsafe.pipeline.map import Map, RowOp, mapped
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.session import Session
from hf_shardsafe.tables.inputs import InputTable, input_table
from hf_shardsafe.tables.join_ops import JoinShards, JoinTable, clash
from hf_shardsafe.tables.matching.prepared import Prepared, release_memory
from hf_shardsafe.tables.matching.records import Match, Records, distinct_urls
from hf_shardsafe.tables.row_store import stored_schema, write_pages, write_slots
from hf_shardsafe.tables.shard_rows import keys_of
from hf_shardsafe.tables.sources import Leaf, check_narrowable, leaves, narrowed
from hf_shardsafe.tables.values import with_exact_json

#: A file whose presence says that a row is only found by its key and its shard together.
_BY_SHARD = "by-shard"


def join(
    dataset: datasets.IterableDataset,
    other: Any,
    *,
    on: str = "__key__",
    how: Literal["left", "inner"] = "left",
    encoding: str | None = None,
) -> datasets.IterableDataset:
    """Add the columns of `other` to each row, by key. No shard is rewritten, and the order stays as it is.

    Keys may be spelled as file names (`clip7.wav` for `clip7`), or have lost their leading zeros. A table's `__url__`
    says which shard a row belongs to. Rows that name no record give a warning. It is an error if none does, if a row
    may name several records, if two rows name one record, or if both sides have a column of one name.

    Args:
        dataset: A streaming dataset of tar shards.
        other: Parquet, JSON Lines, CSV or TSV files (a path, a URL, a pattern, a folder or a list); a pandas, Arrow
            or `datasets` table; or another streaming dataset of tar shards, in any order.
        on: The column of `other` that holds the keys. It is not added.
        how: "left" keeps every record, with None where `other` lacks its key. "inner" keeps only those that
            `other` names, as `subset` does.
        encoding: For a text file that is not UTF-8 and has no byte order mark, such as "windows-1252".

    Example:
        >>> ds = hf_shardsafe.join(ds, "captions.parquet", on="key", how="inner")
        >>> next(iter(ds))["caption"]
        'a pagoda in a park'
    """
    if how not in ("left", "inner"):
        raise ShardSafeError(printable(f'how must be "left" or "inner", not {how!r}.'))
    spec = spec_of(dataset, "join()")
    sources = leaves(spec, "join()")
    if how == "inner":
        check_narrowable(spec, "an inner join()")
    if spec.features and "__key__" not in spec.features:
        raise ShardSafeError("join() needs the column __key__. Keep it in features= and select_columns().")
    shards = _OtherShards.of(other) if on == "__key__" else None
    prepared, op = _join_shards(spec, sources, shards) if shards else _join_table(spec, sources, other, on, encoding)
    release_memory()
    if how == "inner":
        spec = narrowed(spec, prepared.matched(), "join()")
    spec = spec.edit_features(partial(_with_added, op.features))
    return dataset.derived(spec, mapped(spec.node, op))


def _with_added(added: datasets.Features, features: datasets.Features) -> datasets.Features:
    return datasets.Features({**features, **added})


def _check_columns(spec: DatasetSpec, added: Sequence[str]) -> None:
    if shared := [name for name in added if name in (spec.features or ())]:
        raise clash(shared)
    if len(set(added)) < len(added):
        raise ShardSafeError(printable(f"The table has two columns of one name, among {list(added)}. Rename one."))


def _check_types(schema: pa.Schema, table: str) -> None:
    for field in schema:
        try:
            datasets.Features.from_arrow_schema(pa.schema([field]))
        except ValueError:
            cause = f"The column '{field.name}' of {table} is of the type {field.type}, which `datasets` does not have."
            raise ShardSafeError(printable(f"{cause} Convert the column, or remove it.")) from None


def _keep_slots(folder: Path, records: Records, found: Match) -> None:
    write_slots(folder, records.keys, records.shard_numbers if records.keys_repeat else None, found.rows)
    if records.keys_repeat:
        (folder / _BY_SHARD).touch()


def _shard_numbers(prepared: Prepared) -> dict[str, int] | None:
    urls = distinct_urls([leaf.shard_set for leaf in prepared.sources])
    return {url: number for number, url in enumerate(urls)} if (prepared.folder / _BY_SHARD).exists() else None


def _join_table(
    spec: DatasetSpec, sources: Sequence[Leaf], other: Any, on: str, encoding: str | None
) -> tuple[Prepared, JoinTable]:
    def keep_rows(folder: Path, records: Records, found: Match) -> None:
        added = [name for name in table.schema.names if name not in (on, *ORIGIN_COLUMNS)]
        if not added:
            raise ShardSafeError(printable(f"There is no column to add: {table.name} has only keys. See subset()."))
        _check_columns(spec, added)
        _keep_slots(folder, records, found)
        schema = pa.schema(map(table.schema.field, added), table.schema.metadata)
        _check_types(schema, table.name)
        write_pages(folder, schema, table.batches(added))

    with Session() as session:
        table = input_table(other, on, session, sources[0].node.catalog.storage, encoding=encoding)
        prepared = Prepared.of(sources, table, on, keep_rows)
    features = with_exact_json(datasets.Features.from_arrow_schema(stored_schema(prepared.folder)))
    _check_columns(spec, list(features))
    codec = codec_of(spec.node, spec.token_per_repo_id)
    return prepared, JoinTable(prepared.folder, features, _shard_numbers(prepared), codec)


def _join_shards(spec: DatasetSpec, sources: Sequence[Leaf], other: _OtherShards) -> tuple[Prepared, JoinShards]:
    _check_columns(spec, list(other.features))
    prepared = Prepared.of(sources, other, "__key__", _keep_slots)
    return prepared, JoinShards(prepared.folder, other.features, _shard_numbers(prepared), other.node)


def _keeps_keys(op: RowOp) -> bool:
    if isinstance(op, Rename):
        return "__key__" not in op.new_names.values()
    return isinstance(op, Decode) or op.ignores_values


class _OtherShards(InputTable):
    """The keys of indexed shards whose rows `node` can make one at a time, in stored order."""

    name = "the other dataset"
    own_shards = True

    def __init__(self, spec: DatasetSpec, node: Node) -> None:
        (self._leaf,) = leaves(spec, "join()")
        self.node = node
        self._columns = [name for name in ORIGIN_COLUMNS if name == "__key__" or name in spec.features]
        self.features = datasets.Features({k: v for k, v in spec.features.items() if k not in ORIGIN_COLUMNS})

    @classmethod
    def of(cls, other: object) -> _OtherShards | None:
        """The other side of a join, if its records can be fetched one by one. Anything else is joined as a table."""
        if not isinstance(other, StreamingDataset):
            return None
        spec = spec_of(other, "join()")
        *steps, source = spec.node.walk()
        ops = [step.op for step in reversed(steps) if isinstance(step, Map)]
        if (
            not spec.features
            or not all(map(_keeps_keys, ops))
            or not all(isinstance(step, Map | Shuffle) for step in steps)
        ):
            return None
        if not isinstance(source, IndexedShards):
            check_narrowable(spec, "join()")  # raises, since the shards have no index
            return None
        return cls(spec, reduce(Map, ops, cast(Node, source)))

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(dict.fromkeys(self._columns, pa.large_string()))

    def fingerprint(self, columns: Sequence[str] | None = None) -> str | None:
        version, selection = self._leaf.shard_set.version, self._leaf.selection
        return version and digest("shards", version, selection and selection.digest, self._columns)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        shard_set, selection = self._leaf.shard_set, self._leaf.selection
        keys, counts = keys_of(shard_set)
        urls = pa.array([shard.public_url for shard in shard_set.shards], pa.large_string())
        table = pa.table({"__key__": keys, "__url__": urls.take(np.arange(len(counts)).repeat(counts))})
        yield (table.filter(selection.mask()) if selection else table).select(columns)
